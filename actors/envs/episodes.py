"""Finished episodes, as columns."""

import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from repertory.protos.spec import TASK

# Characters of a task's name, or of other text from an environment.
MAX_TEXT = 200
UNNAMED_TASK, OTHER_TASKS = "unnamed", "(others)"

# Columns of `info` for a scored game: `OUTCOME/OPPONENT`, and which past policy that was, if one.
OUTCOMES, PAST_UPDATES = ("wins", "draws", "losses"), "past_updates"

Columns = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Episodes:
    """The results of E episodes. Every array is [E]. With many agents, a return and what is
    reported are means over them."""

    copies: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    capped: np.ndarray
    terminated: np.ndarray
    # NaN where the last step's `info` did not say.
    success: np.ndarray
    info: Columns = field(default_factory=dict)
    # Strings or None: the `task`, and as `info/KEY`, what was reported as text.
    texts: Columns = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        returns: ArrayLike = (),
        lengths: ArrayLike = 0,
        success: ArrayLike = np.nan,
        info: Columns | None = None,
        terminated: ArrayLike = False,
        texts: Columns | None = None,
    ) -> "Episodes":
        """For those whose copies are not known."""
        count = len(returns := np.asarray(returns, np.float64))
        columns = np.zeros(count, np.int64), returns, np.full(count, lengths, np.int64)
        endings = np.zeros(count, bool), np.full(count, terminated, bool)
        return cls(*columns, *endings, np.full(count, success, np.float64), info or {}, texts or {})

    @classmethod
    def join(cls, parts: Iterable["Episodes"]) -> "Episodes":
        if len(parts := [part for part in parts if part]) < 2:
            return parts[0] if parts else NO_EPISODES
        columns: Any = map(np.concatenate, zip(*(part._columns for part in parts), strict=True))
        sizes = [len(part) for part in parts]
        info = join_columns([part.info for part in parts], sizes, np.nan)
        texts = join_columns([part.texts for part in parts], sizes, None)
        fields: Any = *columns, info, texts
        return cls(*fields)

    def __len__(self) -> int:
        return len(self.returns)

    def __getitem__(self, which: Any) -> "Episodes":
        """Takes a slice, indices or a mask."""
        named = ({key: each[which] for key, each in own.items()} for own in (self.info, self.texts))
        fields: Any = *(each[which] for each in self._columns), *named
        return Episodes(*fields)

    def by_task(self, known: Collection[str] | None = None) -> dict[str, "Episodes"]:
        """Empty without `env.task_key`. Those that are not `known` go together."""
        places: dict[str, list[int]] = {}
        for place, task in enumerate(self.texts.get(TASK, ())):
            name = task if not task or known is None or task in known else OTHER_TASKS
            places.setdefault(name or UNNAMED_TASK, []).append(place)
        return {task: self[own] for task, own in sorted(places.items())}

    @property
    def _columns(self) -> tuple[np.ndarray, ...]:
        return self.copies, self.returns, self.lengths, self.capped, self.terminated, self.success


NO_EPISODES = Episodes.of()


def join_columns(parts: list[Columns], sizes: list[int], blank: Any) -> dict[str, np.ndarray]:
    """With `blank` where a part lacks a column."""
    return {
        key: np.concatenate(
            [
                part[key] if key in part else np.full(size, blank)
                for part, size in zip(parts, sizes, strict=True)
            ]
        )
        for key in dict.fromkeys(key for part in parts for key in part)
    }


class TaskReport(NamedTuple):
    """What some episodes reported, on average."""

    success_rate: float | None
    info: dict[str, float]

    @classmethod
    def of(cls, episodes: Episodes) -> "TaskReport":
        """An episode that does not speak of success has failed, unless none does. Each task counts
        as much as any other."""
        columns = {key: _known(values) for key, values in episodes.info.items()}
        info = {key: float(values.mean()) for key, values in columns.items() if len(values)}
        if not len(_known(episodes.success)):
            return cls(None, info)
        tasks = episodes.by_task().values() or [episodes]
        return cls(fmean(_known(each.success).sum() / len(each) for each in tasks), info)


def mean_return(episodes: Episodes) -> float:
    """Each task counts as much as any other."""
    return fmean(each.returns.mean() for each in episodes.by_task().values() or [episodes])


def task_scores(tasks: Mapping[str, Episodes]) -> dict[str, dict[str, float]]:
    """Each one's `return` and `episodes`, and its `success_rate` if any task speaks of success."""
    speaks = any(len(_known(own.success)) for own in tasks.values())
    return {
        task: {"return": float(own.returns.mean()), "episodes": len(own)}
        | ({"success_rate": float(_known(own.success).sum() / len(own))} if speaks else {})
        for task, own in tasks.items()
    }


def task_code(task: str | None) -> int:
    """Every actor finds the same, and a float32 holds it exactly."""
    return 1 + zlib.crc32(task.encode(errors="replace")) % (2**24 - 1) if task else 0


def _known(values: np.ndarray) -> np.ndarray:
    return values[values == values]
