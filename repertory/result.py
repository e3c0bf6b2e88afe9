"""What `train` hands back, during a run and after it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from repertory.store.directory import RunDirectory
from repertory.store.journal import read_journal


@dataclass(frozen=True)
class EvaluationReport:
    env_steps: int
    updates: int
    wall_s: float
    mean_return: float
    std_return: float


class Curve(NamedTuple):
    """Three arrays of one length."""

    env_steps: np.ndarray
    wall_s: np.ndarray
    returns: np.ndarray


class Curves(NamedTuple):
    # Each point is the mean of the training episodes that ended since the one before.
    episodes: Curve
    evaluations: Curve


@dataclass(frozen=True)
class Result:
    """`status` is `finished` or `stopped`. Totals and curves count across resumes."""

    run_dir: Path
    status: str
    reason: str
    env_steps: int
    updates: int
    wall_s: float
    eval_return: float | None
    curves: Curves = field(repr=False, compare=False)


def load_curves(run_dir: str | os.PathLike[str]) -> Curves:
    """The returns so far of a live run, or all those of one that has ended."""
    records = read_journal(RunDirectory(Path(run_dir).expanduser()).journal)

    def curve(key: str) -> Curve:
        points = [(r["env_steps"], r["wall_s"], r[key]) for r in records if key in r]
        return Curve(*np.array(points, float).reshape(-1, 3).T)

    return Curves(curve("episode_return"), curve("eval_return"))
