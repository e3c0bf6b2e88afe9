"""The trials of a sweep: a run for each seed and each combination of the varied settings."""

import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from repertory.actors.settings import REMOTE
from repertory.config.layers import Layer, merge, parse_assignments
from repertory.config.loading import Config, load_config
from repertory.protos.support.errors import InputError
from repertory.store import migrate
from repertory.store.directory import RunDirectory, write_output
from repertory.studies.groups import SWEEP_FILES

MAX_TRIALS = 1000
MANIFEST = "sweep.json"
_MAX_NAME = 120
# These may differ when a sweep is run again.
_FREE = re.compile(r"(cluster|metrics|checkpoint)\..*|run\.(env_steps|dir|resume)|offline\.updates")
_OWN_TO_EACH_RUN = ("run.seed", "run.dir", "run.resume")


class Trial(NamedTuple):
    """One run of a sweep."""

    directory: RunDirectory
    config: Config

    @property
    def name(self) -> str:
        return self.directory.path.name

    @property
    def config_file(self) -> Path:
        """What `train` is given, so that editing the user's own file changes no run of a sweep."""
        return self.directory.path.parent / SWEEP_FILES / f"{self.name}.yaml"

    @property
    def interruption_mark(self) -> Path:
        """A run that was told to stop may have finished, but without its last evaluation."""
        return self.config_file.with_suffix(".interrupted")

    def is_done(self) -> bool:
        """Whether it has finished, and not on a budget that has been raised since."""
        try:
            summary = self.directory.read_summary()
            earlier = load_config(self.directory.config).run.env_step_budget or math.inf
        except InputError:
            return False
        is_extended = (
            earlier <= summary["env_steps"] < (self.config.run.env_step_budget or math.inf)
        )
        if not summary["env_steps"] and (updates := self.config.offline.updates):
            is_extended = self.config.run.has_live_limit or summary["updates"] < updates
            is_extended = is_extended and str(summary["reason"]).startswith("reached")
        return summary["status"] == "finished" and not (
            is_extended or self.interruption_mark.exists()
        )


def plan_trials(
    source: str | None, given: Layer, seeds: str, variations: Sequence[str], folder: Path
) -> list[Trial]:
    """Seed by seed, so that a sweep that is cut short has tried every setting. Each config is
    checked here, before anything trains."""
    for key in (key for key in _OWN_TO_EACH_RUN if key != "run.resume" and key in _flat(given)):
        raise InputError(f"a sweep sets {key} for each run itself: see --seeds and --run-dir")
    axes = [_read_seeds(seeds), *map(_read_variation, variations)]
    keys = [next(iter(_flat(parse_assignments(axis[:1])))) for axis in axes[1:]]
    for key in (key for key in keys if key in _OWN_TO_EACH_RUN or keys.count(key) > 1):
        raise InputError(f"--vary cannot take {key}" + " twice" * (keys.count(key) > 1))
    if (count := math.prod(map(len, axes))) > MAX_TRIALS:
        raise InputError(f"that is {count:,} runs, and a sweep has at most {MAX_TRIALS:,}")
    combinations = ([*varied, seed] for seed, *varied in itertools.product(*axes))
    return [_trial(source, given, own, folder / name) for name, own in _named(combinations).items()]


def claim_folder(folder: Path, trials: Sequence[Trial]) -> None:
    """Records what each run was asked for, and refuses to go on with one under other settings."""
    path = folder / MANIFEST
    try:
        earlier = dict(json.loads(path.read_bytes())["runs"]) if path.exists() else {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the record of a sweep: {error!r}") from None
    asked = {trial.name: _asked(trial.config) for trial in trials}
    for trial in (each for each in trials if each.directory.holds_a_run()):
        now = asked[trial.name]
        before = migrate.sweep_record(earlier.get(trial.name, now), now)
        for key in sorted(key for key in now | before if now.get(key) != before.get(key)):
            raise InputError(
                f"{trial.directory.path} was run with {key} {before.get(key, 'not given')}, and "
                f"now it is {now.get(key, 'not given')}. Choose another --run-dir"
            )
    write_output(path, json.dumps({"format": 1, "runs": earlier | asked}, indent=1).encode())


def memory_share(folder: Path, size_bytes: int) -> int:
    """The first that the sweep has had. It decides a default, on which all its seeds must agree."""
    path = folder / SWEEP_FILES / "memory-share"
    if not path.exists():
        write_output(path, b"%d" % size_bytes)
    return int(path.read_bytes())


def _trial(source: str | None, given: Layer, own: list[str], path: Path) -> Trial:
    base = load_config(source, **merge(given, parse_assignments(own), {"run": {"resume": False}}))
    for cause, holds in {
        "--env remote": base.env.id == REMOTE
        and (base.run.has_live_limit or not base.offline.datasets),
        "replay.addresses": base.replay.addresses,
    }.items():
        if holds:
            raise InputError(f"a sweep cannot go with {cause}, which only one run can use")
    run = {"dir": str(path), "resume": True, "time_limit_spans_resumes": True}
    mirror = base.checkpoint.mirror
    checkpoint = {"mirror": f"{mirror.rstrip('/')}/{path.name}"} if mirror else {}
    return Trial(RunDirectory(path), base.replace(run=run, checkpoint=checkpoint))


def _named(combinations: Iterable[list[str]]) -> dict[str, list[str]]:
    """Each distinct combination, by the name of its folder."""
    distinct = {repr(sorted(_flat(parse_assignments(own)).items())): own for own in combinations}
    # Some file systems ignore case.
    clashes = Counter(_name(own).lower() for own in distinct.values())
    named = {}
    for values, own in distinct.items():
        mark = (
            hashlib.sha256(values.encode()).hexdigest()[:8] + ","
            if clashes[_name(own).lower()] > 1
            else ""
        )
        *varied, seed = _name(own).rpartition(",")
        named["".join([*varied, mark, seed])] = own
    return named


def _name(assignments: list[str]) -> str:
    """From the values as they are read, so that `1e-3` and `0.001` name one run."""
    values = _flat(parse_assignments(assignments)).items()
    texts = (
        f"{key.removeprefix('run.')}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in values
    )
    *varied, seed = sorted(texts, key=lambda text: (text.startswith("seed="), text))
    name = quote(",".join(varied).replace(", ", "_").replace("[", "").replace("]", ""), safe="=,")
    if len(name) > _MAX_NAME:
        name = f"{name[:_MAX_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return f"{name},{seed}" if name else seed


def _read_seeds(text: str) -> list[str]:
    seeds: list[int] = []
    for item in text.strip("[] ").replace(",", " ").split():
        if not (match := re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", item)):
            raise InputError(f"--seeds takes numbers and ranges, as in 0,1,2 or 0-9, not {item!r}")
        if not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise InputError(f"--seeds: a range goes from low to high, and {item} does not")
        seeds += span[: MAX_TRIALS + 1]
    if not seeds:
        raise InputError("--seeds names no seed")
    return [f"run.seed={seed}" for seed in dict.fromkeys(seeds)]


def _read_variation(text: str) -> list[str]:
    key, _, listed = text.partition("=")
    values = [value.strip() for value in _split(listed) if value.strip()]
    if not values or "." not in key:
        raise InputError(f"--vary takes section.key=a,b, not {text!r}")
    return [f"{key}={value}" for value in values]


def _split(text: str) -> Iterator[str]:
    """At the commas outside brackets and quotes."""
    depth = start = 0
    for mark in re.finditer(r"""[][{},]|"[^"]*"|'[^']*'""", text):
        depth += (mark[0] in "[{") - (mark[0] in "]}")
        if mark[0] == "," and not depth:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]


def _flat(layer: Layer) -> dict[str, Any]:
    """By whole names. A mapping, such as `env.kwargs`, gives one for each of its items."""
    flat: dict[str, Any] = {}
    for name, section in layer.items():
        for key, value in section.items():
            items = value.items() if isinstance(value, dict) and value else [("", value)]
            flat |= {f"{name}.{key}.{item}".rstrip("."): each for item, each in items}
    return flat


def _asked(config: Config) -> dict[str, Any]:
    """The given settings, as they were understood."""
    read = config.model_dump(mode="json")
    given = {name: {key: read[name][key] for key in own} for name, own in config.given().items()}
    return {key: value for key, value in _flat(given).items() if not _FREE.fullmatch(key)}
