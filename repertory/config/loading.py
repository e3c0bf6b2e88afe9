"""Gathers a request: from a preset or file, from flags or Python, and from the runs it names."""

import logging
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import PrivateAttr, SerializeAsAny
from pydantic_core import to_jsonable_python

from repertory.actors.settings import REMOTE, EnvSettings, ExplorationSettings, SelfPlaySettings
from repertory.config import sections, yaml_text
from repertory.config.files import ConfigFile, parse_config, read_config
from repertory.config.layers import Fit, Layer, as_layer, merge, parse_assignments, plain
from repertory.config.resolver import preview
from repertory.config.values import Request, inherited
from repertory.learner.algorithms import find_entry
from repertory.learner.settings import AlgorithmSettings
from repertory.presets import preset_files
from repertory.protos.support import definitions
from repertory.protos.support.errors import InputError, nearest, warn_once
from repertory.protos.support.settings import Fixed, Section, Trait, having, marks
from repertory.store.directory import RunDirectory, anchor
from repertory.store.migrate import ANY_PRESET
from repertory.store.mirror import Mirror
from repertory.store.policy_file import read_policy

logger = logging.getLogger(__name__)


class Asked(NamedTuple):
    """A preset or a file, and the settings that were given on top of it."""

    file: ConfigFile
    changes: Layer

    @property
    def layer(self) -> Layer:
        return merge(self.file.layer, self.changes)


class Config(Section):
    """The settings that you give, checked, over the algorithm's defaults. A run fits the rest to
    its task. Each section is given as a mapping, and bad settings raise `InputError`.

    Config(env={"id": "Pendulum-v1"}, algo={"name": "td3"}, run={"env_steps": 50_000})
    """

    run: sections.RunSection
    env: EnvSettings
    algo: SerializeAsAny[AlgorithmSettings | sections.UnchosenAlgorithm]
    exploration: ExplorationSettings
    actors: sections.ActorsSection
    replay: sections.ReplaySection
    offline: sections.OfflineSection
    selfplay: SelfPlaySettings
    learner: sections.LearnerSection
    pacing: sections.PacingSection
    eval: sections.EvalSection
    checkpoint: sections.CheckpointSection
    cluster: sections.ClusterSection
    metrics: sections.MetricsSection

    _asked: Asked = PrivateAttr()
    # The config of the run that it resumes.
    _stored: Layer | None = PrivateAttr(None)

    def __init__(self, /, **given: Any) -> None:
        layer = as_layer(given)
        super().__init__(**preview(Request(_with_logged_env(layer)))[0])
        self._asked = Asked(ConfigFile({}), layer)

    @staticmethod
    def _of(asked: Asked, request: Request) -> "Config":
        config = Config.model_construct(**preview(request)[0])
        config._asked, config._stored = asked, request.stored
        return config

    def given(self) -> Layer:
        """The settings as they were given, without any default."""
        return self._asked.layer

    def replace(self, **changes: Any) -> "Config":
        """A copy with some settings changed: `config.replace(run={"seed": 1})`."""
        asked = _ask(self, changes)
        return Config._of(asked, _request(asked) if self._stored else _new_run(asked))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and dict(self) == dict(other)


Source = Config | Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: Source | None = None, **changes: Any) -> Config:
    """A preset's name, a YAML file, a mapping or a `Config`, with `changes` by section on top.

    With `run.resume`, the saved config of the run lies beneath them all.
    """
    asked = _ask(source, changes)
    return Config._of(asked, _request(asked))


def load_request(source: Source | None = None, **changes: Any) -> Request:
    """As `load_config`, for the resolver."""
    request = _request(_ask(source, changes))
    # A run must be able to read what it will write.
    parse_config(preview(request)[1].text(), "the config")
    return request


def other_env(settings: EnvSettings, changes: Any) -> EnvSettings:
    """A run's `env` section, for a policy or an actor that meets other conditions. `changes` is an
    id, a class or function, or a mapping of settings."""
    own, layer = settings.model_dump(mode="json"), as_layer({"env": changes})
    if is_another_env(settings.id, layer["env"].get("id", settings.id)):
        if left_out := own["kwargs"].keys() - (layer["env"].get("kwargs") or {}):
            names = ", ".join(sorted(left_out))
            warn_once(f"These env.kwargs were for {settings.id}, and are left out: {names}")
        own["kwargs"] = {}
    return Config(**merge({"env": own}, layer)).env


def is_another_env(old_id: str, new_id: str) -> bool:
    """`remote` and a script's own code stand for an environment that has to be given again."""
    return old_id not in (new_id, REMOTE) and not old_id.startswith(definitions.PREFIX)


def env_changes(env_id: str | None, assignments: Iterable[str]) -> dict[str, Any]:
    """From a command's `--env` and `--set`."""
    layer = merge({"env": {"id": env_id} if env_id else {}}, parse_assignments(assignments))
    for name in layer.keys() - {"env"}:
        raise InputError(
            f"--set takes only env settings here, not {name}.{next(iter(layer[name]))}"
        )
    return layer["env"]


def _ask(source: Source | None, changes: Mapping[str, Any]) -> Asked:
    if isinstance(source, Config):
        file, layer = source._asked.file, as_layer(changes)
        if source._stored and layer.get("run", {}).keys() & {"dir", "resume"}:
            # It may now lead away from the run that has supplied its settings.
            file = file._replace(layer=merge(inherited(source._stored), file.layer))
        return Asked(file, merge(source._asked.changes, layer))
    if source is None or isinstance(source, Mapping):
        return Asked(ConfigFile(as_layer(source or {})), as_layer(changes))
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a config is a preset's name, a file or a mapping, not {reprlib.repr(source)}. Give "
            "an environment's class as env=..."
        )
    presets, path = preset_files(), Path(source).expanduser()
    if (name := str(source).lower()) in presets:
        return Asked(ConfigFile(read_config(presets[name]).layer, name), as_layer(changes))
    if not os.path.lexists(path) and not path.suffix:
        near = nearest(name, presets)
        hint = f"The nearest is {near}" if near else "`repertory presets` lists the presets"
        raise InputError(f"no preset or file is named {str(source)!r}. {hint}")
    return Asked(ConfigFile(read_config(path).layer), as_layer(changes))


def _request(asked: Asked) -> Request:
    given, preset = asked.layer, asked.file.preset
    run = given.get("run", {})
    if run.get("resume") is True and run.get("dir"):
        directory = RunDirectory(anchor(str(run["dir"])))
        if stored := _stored_config(directory, given):
            given = merge(_still_open(asked.file, stored), asked.changes)
            given = merge(_without_fits(given), _located(given, stored.layer, directory))
            given, steered = _as_steered(given, stored)
            return Request(given, preset or stored.preset, stored.layer, steered=steered)
    return _new_run(asked)


def _as_steered(given: Layer, stored: ConfigFile) -> tuple[Layer, dict[str, Any]]:
    """A job that is restarted with its first command must not undo what was set in the live run.
    Any other value is meant, and wins. Returns what is given, and what stays overruled."""
    given, steered = merge(given), dict(stored.steered)
    for whole_name, first in stored.steered.items():
        name, _, key = str(whole_name).partition(".")
        if key not in given.get(name, {}):
            continue
        if to_jsonable_python(given[name][key], fallback=repr) == first:
            del given[name][key]
            warn_once(
                f"{whole_name} stays as it was set in the live run. `repertory set` changes it"
            )
        else:
            del steered[whole_name]
    return given, steered


def _with_logged_env(given: Layer) -> Layer:
    """Where no environment is named, that of the first data set."""
    if given.get("env", {}).get("id") or not given.get("offline", {}).get("datasets"):
        return given
    from repertory.actors.datasets.origin import env_of  # It is slow to import.

    # Any id will do for reading the sets' names, but for `remote`, which rules out other settings.
    first = preview(Request(merge(given, {"env": {"id": "unknown"}})))[0]["offline"].datasets[0]
    return merge({"env": env_of(first)}, given)


def _new_run(asked: Asked) -> Request:
    given = asked.layer
    init_from = given.get("run", {}).get("init_from")
    source = _networks_of(str(init_from)) if init_from else {}
    given = _with_logged_env(given)
    return Request(merge(given, _located(given)), asked.file.preset, None, source)


def _stored_config(directory: RunDirectory, given: Layer) -> ConfigFile | None:
    """That of the state which a resume would continue: the directory's, or its mirror's."""
    stored = read_config(directory.config) if directory.holds_a_run() else None
    layer = stored.layer if stored else {}
    located = merge(layer, given, _located(given, layer, directory))
    if not (uri := located.get("checkpoint", {}).get("mirror")):
        return stored
    try:
        text = Mirror(str(plain(uri)), directory).newer_config(yaml_text.MAX_BYTES + 1)
    except InputError as error:
        if stored is None:
            raise
        logger.warning("Using the config in %s: %s", directory.path, error)
        return stored
    if text is None:
        return stored
    newer = parse_config(text, f"{plain(uri)}/{directory.config.name}")
    return newer._replace(layer=merge(newer.layer, {"checkpoint": {"mirror": uri}}))


def _still_open(file: ConfigFile, stored: ConfigFile) -> Layer:
    """A preset may have been retuned since a run began with it, and must still resume that run."""
    if not file.preset or stored.preset not in (file.preset, ANY_PRESET):
        return file.layer
    tuning, own = file.layer.get("algo", {}), stored.values
    fixed = marks(find_entry(tuning["name"]).Settings, Fixed) if "name" in tuning else {}
    kept = [key for key in fixed if key != "name" and key in tuning]
    for key in (key for key in kept if tuning[key] != own.get(f"algo.{key}")):
        warn_once(f"The run keeps its algo.{key}, and does not take that of {file.preset}")
    return file.layer | {"algo": {key: v for key, v in tuning.items() if key not in kept}}


def _without_fits(layer: Layer) -> Layer:
    return {
        name: {key: value for key, value in own.items() if not isinstance(value, Fit)}
        for name, own in layer.items()
    }


def _networks_of(run_dir: str) -> Layer:
    """The settings that the networks of a warm start's source were trained with."""
    source = RunDirectory(anchor(run_dir))
    try:
        policy = read_policy(source.policy)
    except InputError as error:
        if source.checkpoints.exists():  # Otherwise the start is refused for that.
            logger.warning("--init-from: only the networks' shapes can be checked: %s", error)
        return {}
    return {name: getattr(policy, name).model_dump(mode="json") for name in ("algo", "env")}


def _located(
    given: Layer, stored: Layer | None = None, directory: RunDirectory | None = None
) -> Layer:
    """Each relative path as an absolute one. One that a run has used names the same place again."""
    located: Layer = {}
    for name, key in _path_settings():
        before = (stored or {}).get(name, {}).get(key)
        typed_before = before.inputs.get("path") if isinstance(before, Fit) else before
        typed = given.get(name, {}).get(key, typed_before)
        if isinstance(typed, Fit):  # A printed config has located it already.
            if typed.inputs.get("path") != typed_before:
                located.setdefault(name, {})[key] = typed
                continue
            typed = typed_before
        if not isinstance(typed, str | os.PathLike) or not _is_relative(typed := str(typed)):
            continue
        place = Path(typed).absolute()
        if stored and directory and typed == typed_before:
            recorded = Path(before.value) if isinstance(before, Fit) else None
            # The folder that the run was started from may have been moved, with the run in it.
            moved = (folder := _started_from(stored, directory)) and folder / typed
            known = [each for each in (moved, recorded, place) if each and each.exists()]
            if not (known or recorded or moved or key in given.get(name, {})):
                raise InputError(
                    f"{name}.{key}: the run used {typed}, from a folder that it did not record. "
                    "Resume from there, or give the setting again"
                )
            place = known[0] if known else recorded or moved or place
        located.setdefault(name, {})[key] = Fit(str(place), {"path": typed})
    return located


def _path_settings() -> Iterator[tuple[str, str]]:
    for name, kind in sections.SECTIONS.items():
        yield from ((name, key) for key in having(kind, Trait.PATH))


def _is_relative(path: str) -> bool:
    return bool(path.strip()) and not (path.startswith(("/", "~")) or "://" in path)


def _started_from(stored: Layer, directory: RunDirectory) -> Path | None:
    """The folder from which the run's own `run.dir` leads to it, if there is one."""
    parts = Path(str(stored.get("run", {}).get("dir") or "/")).parts
    is_below = parts and parts[0] != "/" and directory.path.parts[-len(parts) :] == parts
    return directory.path.parents[len(parts) - 1] if is_below else None
