"""A finished episode, with what its environment reported in `info`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from repertory.actors.envs.calls import as_number
from repertory.protos.support.errors import InputError, warn_once

SUCCESS_KEYS = ("is_success", "success")


class Episode(NamedTuple):
    """A finished episode's results. With many agents, the return and what is reported are means
    over them."""

    env: int
    total_reward: float
    length: int
    capped: bool
    # None if the last step's `info` did not say.
    success: float | None = None
    info: Mapping[str, float] = {}


class TaskReport(NamedTuple):
    """What some episodes reported, on average."""

    success_rate: float | None
    info: dict[str, float]

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "TaskReport":
        """An episode that does not speak of success has failed, unless none does."""
        is_known = any(episode.success is not None for episode in episodes)
        return cls(
            fmean(episode.success or 0 for episode in episodes) if is_known else None,
            _means([episode.info for episode in episodes]),
        )


def read_success(infos: Sequence[Mapping[str, Any]]) -> float | None:
    """`infos` has the last `info` of each agent."""
    flags = [_first_number(info, SUCCESS_KEYS) for info in infos]
    return None if flags.count(None) == len(flags) else fmean(bool(flag) for flag in flags)


def read_info(infos: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, float]:
    found = _means([{key: _first_number(info, [key]) for key in keys} for info in infos])
    for key in keys:
        if key not in found:
            has = ", ".join(list(map(str, infos[0]))[:20]) or "nothing"
            warn_once(
                f"env.info_keys: an episode ended with no finite number for {key!r} in its last "
                f"info, which has: {has}",
                topic=f"info {key}",
            )
    return found


def _first_number(info: Mapping[str, Any], keys: Iterable[str]) -> float | None:
    for key in keys:
        if (value := _look_up(info, key)) is not None:
            try:
                number = float(as_number(value, key))
            except InputError:
                continue
            if math.isfinite(number):
                return number
    return None


def _look_up(info: Any, key: str) -> Any:
    if not isinstance(info, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return _look_up(info.get(outer), inner) if dot and key not in info else info.get(key)


def _means(tables: Sequence[Mapping[str, float | None]]) -> dict[str, float]:
    """Each over the tables that have it."""
    columns: dict[str, list[float]] = {}
    for table in tables:
        for key, value in table.items():
            if value is not None:
                columns.setdefault(key, []).append(value)
    return {key: fmean(values) for key, values in columns.items()}
