"""The values that `train` returns or passes to its callback, and the curves of a run."""

import math
import os
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from repertory.store.directory import RunDirectory
from repertory.store.journal import JournalSnapshot, parse_records


@dataclass(frozen=True)
class EvaluationReport:
    """The result of one evaluation, as `on_evaluation` receives it."""

    env_steps: int
    updates: int
    wall_s: float
    mean_return: float
    std_return: float


class Curve(NamedTuple):
    """Returns against env steps and time, as three arrays of one length."""

    env_steps: np.ndarray
    wall_s: np.ndarray
    returns: np.ndarray


class Curves(NamedTuple):
    """The returns of a run's training episodes and of its evaluations."""

    # Each point is the mean of the training episodes that ended since the one before.
    episodes: Curve
    evaluations: Curve


@dataclass(frozen=True)
class Result:
    """How a run ended: `finished` or `stopped`. Totals and curves count across resumes."""

    run_dir: Path
    status: str
    reason: str
    env_steps: int
    updates: int
    wall_s: float
    eval_return: float | None
    curves: Curves = field(repr=False, compare=False)

    @classmethod
    def of_run(
        cls,
        run_dir: Path,
        status: str,
        reason: str,
        env_steps: int,
        updates: int,
        wall_s: float,
        eval_return: float | None,
    ) -> "Result":
        """The result of a run that has just ended. Its journal is parsed when `curves` is first
        used, since a week's takes seconds."""
        journal: Any = JournalSnapshot(RunDirectory(run_dir).journal)
        return cls(run_dir, status, reason, env_steps, updates, wall_s, eval_return, journal)

    # Not a property, because `curves` must stay a field for the constructor, asdict and replace.
    if not TYPE_CHECKING:  # Or a type checker would accept any attribute.

        def __getattribute__(self, name: str) -> Any:
            value = object.__getattribute__(self, name)
            if isinstance(value, JournalSnapshot):
                value = _read_curves(value)
                object.__setattr__(self, name, value)
            return value

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"curves": self.curves}


def load_curves(run_dir: str | os.PathLike[str]) -> Curves:
    """The returns so far of a live run, or all those of one that has ended."""
    return _read_curves(JournalSnapshot(RunDirectory(Path(run_dir).expanduser()).journal))


def _read_curves(journal: JournalSnapshot) -> Curves:
    """Keeps 24 bytes for each point, and nothing of the other records."""
    # Each is flat: env steps, wall_s and return of the first point, then of the second, and so on.
    points = {"episode_return": array("d"), "eval_return": array("d")}
    latest_s = 0.0
    for record in parse_records(journal.lines()):
        wall_s = record["wall_s"]
        for key, flat in points.items():
            while wall_s < latest_s and flat and flat[-2] > wall_s:  # A resume undid these.
                del flat[-3:]
            if key in record:
                value = record[key]
                flat.extend((record["env_steps"], wall_s, math.nan if value is None else value))
        latest_s = wall_s
    return Curves(*(Curve(*np.frombuffer(flat).reshape(-1, 3).T) for flat in points.values()))
