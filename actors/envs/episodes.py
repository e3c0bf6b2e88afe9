"""Finished episodes, as columns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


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
    info: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        returns: ArrayLike = (),
        lengths: ArrayLike = 0,
        success: ArrayLike = np.nan,
        info: Mapping[str, np.ndarray] | None = None,
        terminated: ArrayLike = False,
    ) -> "Episodes":
        """For those whose copies are not known."""
        count = len(returns := np.asarray(returns, np.float64))
        columns = np.zeros(count, np.int64), returns, np.full(count, lengths, np.int64)
        endings = np.zeros(count, bool), np.full(count, terminated, bool)
        return cls(*columns, *endings, np.full(count, success, np.float64), info or {})

    @classmethod
    def join(cls, parts: Iterable["Episodes"]) -> "Episodes":
        if len(parts := [part for part in parts if part]) < 2:
            return parts[0] if parts else NO_EPISODES
        columns: Any = map(np.concatenate, zip(*(part._columns for part in parts), strict=True))
        info = {
            key: np.concatenate([part.info.get(key, np.full(len(part), np.nan)) for part in parts])
            for key in dict.fromkeys(key for part in parts for key in part.info)
        }
        return replace(cls(*columns), info=info)

    def __len__(self) -> int:
        return len(self.returns)

    def __getitem__(self, which: Any) -> "Episodes":
        """Takes a slice or a mask."""
        info = {key: values[which] for key, values in self.info.items()}
        return replace(Episodes(*(each[which] for each in self._columns)), info=info)

    @property
    def _columns(self) -> tuple[np.ndarray, ...]:
        return self.copies, self.returns, self.lengths, self.capped, self.terminated, self.success


NO_EPISODES = Episodes.of()


class TaskReport(NamedTuple):
    """What some episodes reported, on average."""

    success_rate: float | None
    info: dict[str, float]

    @classmethod
    def of(cls, episodes: Episodes) -> "TaskReport":
        """An episode that does not speak of success has failed, unless none does."""
        spoken = _known(episodes.success)
        columns = {key: _known(values) for key, values in episodes.info.items()}
        return cls(
            float(spoken.sum()) / len(episodes) if len(spoken) else None,
            {key: float(values.mean()) for key, values in columns.items() if len(values)},
        )


def _known(values: np.ndarray) -> np.ndarray:
    return values[values == values]
