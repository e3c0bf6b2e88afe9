"""The values that `train` returns or passes to its callback, and the curves of a run."""

import io
import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from repertory.store.directory import RunDirectory
from repertory.store.journal import parse_records

if TYPE_CHECKING:
    from repertory.handle import RunHandle

RETURN = "return"
# A figure's key in the journal is one of these, an underscore, and its name.
_PHASES = ("episode", "eval")
_FIGURE = re.compile(r"(episode|eval)_(return|success_rate|info/.+|task/.+)", re.DOTALL)


class _WithRun:
    """Gives a report its `run`, which is no field, and so is left out of copies and of `asdict`."""

    __slots__ = ("run",)
    run: "RunHandle"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True)
class EvaluationReport(_WithRun):
    """The result of one evaluation, as `on_evaluation` receives it. `run` steers the run."""

    env_steps: int
    updates: int
    wall_s: float
    mean_return: float
    std_return: float
    # As in `Evaluation`.
    success_rate: float | None = None
    info: dict[str, float] = field(default_factory=dict, hash=False)
    tasks: dict[str, dict[str, float]] = field(default_factory=dict, hash=False)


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
    # Of the last evaluation, as in `Evaluation`.
    success_rate: float | None
    eval_info: dict[str, float] = field(hash=False)
    _journal: bytes = field(repr=False, compare=False)

    @cached_property
    def curves(self) -> Curves:
        """As they stood when the run ended. Parsed on first use, since a week's take seconds."""
        return _read_curves(io.BytesIO(self._journal), RETURN)[RETURN]


def load_curves(run_dir: str | os.PathLike[str]) -> Curves:
    """The returns so far of a live run, or all those of one that has ended."""
    return _read_curves(_journal(run_dir), RETURN)[RETURN]


def load_task_curves(run_dir: str | os.PathLike[str]) -> dict[str, Curves]:
    """Those of `return`, and of what the task reports: `success_rate`, `info/KEY` for each of
    `env.info_keys` and `env.info_sums`, and with `env.task_key`, `task/NAME/return` and
    `task/NAME/success_rate`. Each figure's values are in its curves' `returns`."""
    return _read_curves(_journal(run_dir))


def _journal(run_dir: str | os.PathLike[str]) -> Iterator[bytes]:
    path = RunDirectory(Path(run_dir).expanduser()).journal
    with suppress(FileNotFoundError), path.open("rb") as lines:
        yield from lines


def _read_curves(lines: Iterable[bytes], only: str | None = None) -> dict[str, Curves]:
    """Keeps 24 bytes for each point, and nothing of the other records."""
    # Each is flat: env steps, wall_s and value of the first point, then of the second, and so on.
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    names, latest_s = {RETURN: None}, 0.0
    is_wanted: dict[str, bool] = {}
    for record in parse_records(lines):
        wall_s = record["wall_s"]
        for flat in points.values() if wall_s < latest_s else ():
            while flat and flat[-2] > wall_s:  # A resume undid these.
                del flat[-3:]
        for key in [key for key in record if key not in is_wanted]:
            figure = _FIGURE.fullmatch(key)
            is_wanted[key] = bool(figure and only in (None, figure[2]))
            names |= {figure[2]: None} if figure and is_wanted[key] else {}
        for key in filter(is_wanted.get, record):
            value = record[key]
            points[key].extend((record["env_steps"], wall_s, math.nan if value is None else value))
        latest_s = wall_s

    def curve(key: str) -> Curve:
        return Curve(*np.frombuffer(points[key]).reshape(-1, 3).T)

    return {name: Curves(*(curve(f"{phase}_{name}") for phase in _PHASES)) for name in names}
