"""Builds a config from its layers: a saved run, a preset or file, flags, and `--set`."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from repertory.actors.settings import FORMAT_1_ENV
from repertory.config import yaml_text
from repertory.config.changes import cannot_change, check_resume, fixed_settings
from repertory.config.presets import preset_files
from repertory.config.schema import Config, Layer, algorithm_name, as_layer, merge
from repertory.protos.support.definitions import PREFIX
from repertory.protos.support.errors import InputError
from repertory.protos.support.hints import nearest
from repertory.protos.support.settings import ShapesNetworks
from repertory.store.directory import RunDirectory, anchor
from repertory.store.mirror import Mirror

logger = logging.getLogger(__name__)

FORMAT = 2
_FORMAT_1: Layer = {"env": FORMAT_1_ENV, "run": {"defaults": "plain"}, "replay": {"hindsight": 0}}

# These belong to one invocation.
_NOT_INHERITED = {
    "run": ("time_limit_s", "time_limit_spans_resumes", "resume", "dir"),
    "cluster": ("address",),
    "metrics": ("port",),
}

Source = Config | Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: Source | None = None, **changes: Any) -> Config:
    """A preset's name, a YAML file, a mapping or a `Config`, with `changes` by section on top.

    With `run.resume`, the saved config of the run lies beneath them all.
    """
    layer = merge(_read_source(source), as_layer(changes))
    run = layer.get("run", {})
    saved = _saved_layer(layer) if run.get("resume") is True and run.get("dir") else None
    if saved is None:
        return Config(**layer)
    before = Config(**_given_again(saved, layer))
    if isinstance(source, str) and source.lower() in preset_files():
        layer = merge(_without_fixed_tuning(_read_source(source), before), as_layer(changes))
    if str(layer.get("algo", {}).get("name")).lower() == "auto":
        del layer["algo"]["name"]
    name = algorithm_name(layer.get("algo", {}).get("name", before.algo.name))
    if name != before.algo.name:
        raise cannot_change("algo.name", before.algo.name, name, ShapesNetworks)
    config = Config(**merge(saved, layer))
    check_resume(before, config)
    return config


def parse_assignments(assignments: Iterable[str]) -> Layer:
    """`section.key=value`, or `section.key.item=value` inside a mapping. Values are YAML."""
    layer: Layer = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        section, *keys = path.strip().split(".", 2)
        if not equals or not keys:
            raise InputError(f"--set takes section.key=value, not {assignment!r}")
        value = yaml_text.parse_argument(text, f"--set {path}")
        if len(keys) == 2:
            value = {keys[1]: value}
        layer = merge(layer, as_layer({section: {keys[0]: value}}))
    return layer


def to_sections(config: Config) -> Layer:
    """Every setting, as plain data from which the same config can be built."""
    sections = config.model_dump(mode="json")
    sections["algo"] = {"name": config.algo.name} | sections["algo"]
    if config.exploration.kind == "none":
        del sections["exploration"]["scale"]  # It would be refused when it is read back.
    return sections


def to_yaml(config: Config) -> str:
    return yaml_text.dump({"format": FORMAT} | to_sections(config))


def _read_source(source: Source | None) -> Layer:
    if isinstance(source, Config):
        return source.given()
    if source is None or isinstance(source, Mapping):
        return as_layer(source or {})
    presets, path = preset_files(), Path(source).expanduser()
    if (name := str(source).lower()) in presets:
        return _read_file(presets[name])
    if not os.path.lexists(path) and not path.suffix:
        near = nearest(name, presets)
        hint = f"The nearest is {near}" if near else "`repertory presets` lists the presets"
        raise InputError(f"no preset or file is named {str(source)!r}. {hint}")
    return _read_file(path)


def _read_file(path: Path) -> Layer:
    return _as_sections(yaml_text.read_file(path), str(path))


def _as_sections(data: Any, path: str) -> Layer:
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold sections of settings, such as `env:` with `id:` below")
    if (version := data.pop("format", FORMAT)) not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {version}, and this Repertory reads up to {FORMAT}")
    return merge(_FORMAT_1 if version == 1 else {}, as_layer(data))


def _saved_layer(layer: Layer) -> Layer | None:
    """The config of the state that a resume would continue: the directory's, or its mirror's."""
    directory = RunDirectory(anchor(str(layer["run"]["dir"])))
    saved = _read_file(directory.config) if directory.holds_a_run() else None
    if uri := merge(saved or {}, layer).get("checkpoint", {}).get("mirror"):
        try:
            text = Mirror(str(uri), directory).newer_config(yaml_text.MAX_BYTES + 1)
        except InputError as error:
            if saved is None:
                raise
            logger.warning("Using the config in %s: %s", directory.path, error)
            text = None
        if text is not None:
            path = f"{uri}/{directory.config.name}"
            saved = _as_sections(yaml_text.read_bytes(text, path), path)
            saved = merge(saved, {"checkpoint": {"mirror": uri}})  # As this node reaches it.
    if saved is None:
        return None
    return {
        name: {key: v for key, v in values.items() if key not in _NOT_INHERITED.get(name, ())}
        for name, values in saved.items()
    }


def _given_again(saved: Layer, layer: Layer) -> Layer:
    """Code from a script or notebook is not stored, so whatever is given in its place counts."""
    again: Layer = {}
    for name, key in ("env", "id"), ("algo", "name"), ("algo", "policy"), ("algo", "critic"):
        if str(saved.get(name, {}).get(key)).startswith(PREFIX) and key in layer.get(name, {}):
            again = merge(again, {name: {key: layer[name][key]}})
    return merge(saved, again)


def _without_fixed_tuning(preset: Layer, saved: Config) -> Layer:
    """A preset may have been retuned since a run began with it, and must still resume that run."""
    tuning = set(fixed_settings(type(saved.algo))) - {"name"}
    return preset | {"algo": {k: v for k, v in preset.get("algo", {}).items() if k not in tuning}}
