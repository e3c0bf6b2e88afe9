"""Resumes after which returns mean something else, as recorded in `changes.jsonl`."""

import itertools
import json
from typing import Any

from repertory.config import yaml_text
from repertory.config.schema import Config
from repertory.store.directory import RunDirectory, write_atomically

# Each setting that has changed, with its old value and its new one.
Changes = dict[str, tuple[Any, Any]]

_SCORED_UNDER = {
    "env": ("kwargs", "wrappers", "max_episode_steps"),
    "eval": ("max_episode_steps",),
}


def find_changes(directory: RunDirectory, config: Config) -> Changes:
    """How `config` differs from the run's saved one, in what decides an episode's return."""
    if not directory.config.exists():
        return {}
    saved = yaml_text.read_file(directory.config)
    changes: Changes = {}
    for name, keys in _SCORED_UNDER.items():
        new = getattr(config, name).model_dump(mode="json")
        old = new | saved.get(name, {})
        changes |= {f"{name}.{key}": (old[key], new[key]) for key in keys if old[key] != new[key]}
    return changes


def record_changes(directory: RunDirectory, changes: Changes, env_steps: int) -> None:
    """Sets the best policy so far aside, since no later score can be compared with its own."""
    kept = None
    if directory.best.exists():
        names = map(directory.earlier_best, itertools.count(env_steps))
        kept = directory.best.rename(next(path for path in names if not path.exists())).name
    record = {
        "format": 1,
        "env_steps": env_steps,
        "changes": {key: {"from": old, "to": new} for key, (old, new) in changes.items()},
        "earlier_best": kept,
    }
    before = directory.changes.read_bytes() if directory.changes.exists() else b""
    write_atomically(directory.changes, before + json.dumps(record).encode() + b"\n")
