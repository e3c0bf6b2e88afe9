"""Finds runs in folders, and groups those that differ only in their seed."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from repertory.config import yaml_text
from repertory.protos.support.errors import InputError
from repertory.store.contents import IDENTITY
from repertory.store.directory import RunDirectory

Paths = Sequence[str | os.PathLike[str]]

ALWAYS_NAMED = ("env.id", "algo.name")
# In a sweep's folder: its own files, and the lock that it holds while it goes on.
SWEEP_FILES = ".sweep"
# Its environment changed on a resume.
CHANGED = "changed"
# These mostly say where and for how long a run goes on, and not how it learns.
_INCIDENTAL_SECTIONS = {"format", "run", "cluster", "metrics", "checkpoint", "eval"}
_INCIDENTAL = {"learner.threads", "actors.absence_timeout_s"}
_LIMITS = ("env_steps", "time_limit_s", "stop_return", "stop_success")


class StoredRun(NamedTuple):
    """A run directory, and what decides which group it belongs to."""

    path: Path
    seed: int
    # Whatever shapes its curves, apart from the seed.
    settings: dict[str, Any]
    limits: dict[str, Any]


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
    try:
        sections = yaml_text.read_file(directory.config)
        run = sections["run"]
        settings = {
            "env.id": sections["env"]["id"],
            "algo.name": sections["algo"]["name"],
            "run.inline": run.get("inline", False),
            "run.init_from": run.get("init_from") and os.path.normpath(run["init_from"]),
            # config.yaml has only the settings that the run ended with.
            CHANGED: directory.changes.exists(),
            "eval.max_episode_steps": sections.get("eval", {}).get("max_episode_steps"),
        } | {
            f"{name}.{key}": value
            for name, values in sections.items()
            if name not in _INCIDENTAL_SECTIONS
            for key, value in values.items()
            if f"{name}.{key}" not in _INCIDENTAL
        }
        limits = {f"run.{key}": run.get(key) for key in _LIMITS}
        if limits["run.stop_return"] is not None or limits["run.stop_success"] is not None:
            limits["run.env_steps"] = None  # It is only a safeguard, which a sweep may raise.
        return StoredRun(path, run.get("seed", 0), settings, limits)
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{directory.config} is not the config of a run") from None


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


def differing(settings: dict[str, Any], others: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Those of `settings` for which any of the others has another value."""
    others = list(others)
    return {
        key: value
        for key, value in settings.items()
        if any(each.get(key, value) != value for each in others)
    }


def kin_of(settings: dict[str, Any], everyone: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those with the same task and algorithm. Between others, most defaults differ too."""
    return [each for each in everyone if all(each[key] == settings[key] for key in ALWAYS_NAMED)]
