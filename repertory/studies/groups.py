"""Finds runs in folders, and groups those that differ only in their seed."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from repertory.config.files import read_config
from repertory.config.sections import SECTIONS
from repertory.protos.support.errors import InputError
from repertory.protos.support.settings import Trait, having
from repertory.store.changes import read_changes
from repertory.store.contents import IDENTITY
from repertory.store.directory import RunDirectory

Paths = Sequence[str | os.PathLike[str]]

ALWAYS_NAMED = ("env.id", "algo.name")
# In a sweep's folder: its own files, and the lock that it holds while it goes on.
SWEEP_FILES = ".sweep"
# A resume has changed how it learns, or how it is scored.
CHANGED = "changed"
# These mostly say where and for how long a run goes on, and not how it learns.
_INCIDENTAL_SECTIONS = {"run", "cluster", "metrics", "checkpoint", "eval"}
_LIMITS = ("env_steps", "time_limit_s", "stop_return", "stop_success")


class StoredRun(NamedTuple):
    """A run directory, and what decides which group it belongs to."""

    path: Path
    seed: int
    # Whatever shapes its curves, apart from the seed.
    settings: dict[str, Any]
    limits: dict[str, Any]
    # For each fitted setting, those that it follows.
    follows: Mapping[str, Iterable[str]]

    def differing(self, others: Iterable[dict[str, Any]]) -> dict[str, Any]:
        """Its settings for which any of the others has another value, but for those that only
        follow such a setting."""
        others = list(others)
        found = {
            key: value
            for key, value in self.settings.items()
            if any(each.get(key, value) != value for each in others)
        }
        causes = found.keys() - set(ALWAYS_NAMED)
        return {key: v for key, v in found.items() if causes.isdisjoint(self.follows.get(key, ()))}


def find_runs(folders: Paths) -> list[Path]:
    """Each folder that is a run, or else the runs at any depth in it. None comes twice."""
    found: dict[str, Path] = {}
    for folder in (Path(each).expanduser() for each in folders):
        runs = list(_runs_in(folder))
        # A pattern such as `runs/*` also matches the files beside runs.
        if not runs and not (folder.is_file() and len(folders) > 1):
            raise InputError(f"{folder} holds no run")
        found |= {os.path.realpath(run): run for run in runs}
    if not found:
        raise InputError("no run directory was given")
    return list(found.values())


def _runs_in(folder: Path) -> Iterator[Path]:
    for parent, inner, files in os.walk(folder):
        directory = RunDirectory(Path(parent))
        if IDENTITY in files or directory.holds_a_run() or directory.is_live():
            inner.clear()
            yield Path(parent)
        else:
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            links = (Path(parent, name) for name in inner if Path(parent, name).is_symlink())
            yield from (link for link in links if RunDirectory(link).holds_a_run())


def read_run(path: Path) -> StoredRun:
    directory = RunDirectory(path)
    if not directory.holds_a_run():
        raise InputError(f"{path} holds no run")
    values = (config := read_config(directory.config)).values
    if "env.id" not in values or "algo.name" not in values:
        raise InputError(f"{directory.config} is not the config of a run")
    settings = {key: values[key] for key in ALWAYS_NAMED}
    for name, kind in SECTIONS.items():
        # A run from before a setting existed has its default.
        fields = kind.model_fields.items()
        own = {
            key: to_jsonable_python(each.get_default(call_default_factory=True))
            for key, each in fields
            if not each.is_required()
        }
        values = {f"{name}.{key}": value for key, value in own.items()} | values
    settings |= {key: value for key, value in values.items() if _shapes_curves(key)}
    settings["run.init_from"] = (source := values["run.init_from"]) and os.path.normpath(
        str(source)
    )
    # config.yaml has only the settings that the run ended with.
    changed = (key for record in read_changes(directory) for key in record.replaced)
    settings[CHANGED] = any(map(_shapes_curves, changed))
    limits = {f"run.{key}": values[f"run.{key}"] for key in _LIMITS}
    if limits["run.stop_return"] is not None or limits["run.stop_success"] is not None:
        limits["run.env_steps"] = None  # It is only a safeguard, which a sweep may raise.
    return StoredRun(path, values["run.seed"], settings, limits, config.inputs)


def _shapes_curves(whole_name: str) -> bool:
    name, _, key = whole_name.partition(".")
    if name in _INCIDENTAL_SECTIONS:
        return whole_name == "run.inline" or key in having(SECTIONS[name], Trait.SHAPES_RETURNS)
    return name in SECTIONS and key not in having(SECTIONS[name], Trait.INCIDENTAL)


def group_seeds(runs: Iterable[StoredRun]) -> list[list[StoredRun]]:
    """A seed that comes again is a repeat, and would count twice, so it begins another group."""
    groups: list[list[StoredRun]] = []
    for run in runs:
        for group in groups:
            if group[0].settings == run.settings and all(run.seed != each.seed for each in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def kin_of(settings: dict[str, Any], everyone: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those with the same task and algorithm. Between others, most defaults differ too."""
    return [each for each in everyone if all(each[key] == settings[key] for key in ALWAYS_NAMED)]
