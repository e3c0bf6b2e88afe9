"""Reads success and other numbers from the `info` of episodes' last steps."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from repertory.actors.envs.calls import as_number
from repertory.actors.envs.encoding import from_tensor
from repertory.actors.envs.episodes import MAX_TEXT
from repertory.protos.support.errors import InputError

# The first that is there counts. The last is MyoSuite's.
SUCCESS_KEYS = ("is_success", "success", "solved")

Info = Mapping[str, Any]


class Reported(NamedTuple):
    """Every array is [E], with NaN for an episode that did not say."""

    success: np.ndarray
    info: dict[str, np.ndarray]
    # As in `Episodes`.
    texts: dict[str, np.ndarray]


def read_each(episodes: Sequence[Sequence[Info]], keys: Sequence[str]) -> Reported:
    """Each episode has the last `info` of each of its agents."""
    success = np.array([read_success(infos) for infos in episodes], np.float64)
    columns = {key: np.array([_mean(infos, key) for infos in episodes]) for key in keys}
    texts = {
        f"info/{key}": np.array(own, object)
        for key, values in columns.items()
        if np.isnan(values).any() and any(own := [_text(infos, key) for infos in episodes])
    }
    return Reported(success, columns, texts)


def read_columns(
    info: Info, copies: np.ndarray, count: int, keys: Sequence[str]
) -> Reported | None:
    """From the `info` of a batch of `count`. None unless it holds these keys as plain arrays."""
    if not keys and isinstance(info, Mapping) and info.keys().isdisjoint(SUCCESS_KEYS):
        return Reported(np.full(len(copies), np.nan), {}, {})
    found = {key: _column(info, key, copies, count) for key in (*SUCCESS_KEYS, *keys)}
    columns = {key: values for key, values in found.items() if values is not None}
    if len(columns) < len(found):
        return None
    flags = reduce(lambda a, b: np.where(a == a, a, b), (columns[key] for key in SUCCESS_KEYS))
    return Reported(abs(np.sign(flags)), {key: columns[key] for key in keys}, {})


def read_success(infos: Sequence[Info]) -> float | None:
    """`infos` has the last `info` of each agent."""
    flags = [_first_number(info, SUCCESS_KEYS) for info in infos]
    return None if flags.count(None) == len(flags) else fmean(bool(flag) for flag in flags)


def _column(info: Any, key: str, copies: np.ndarray, count: int) -> np.ndarray | None:
    if not isinstance(info, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    name = outer if dot and key not in info else key
    if info.get(name) is None:
        return np.full(len(copies), np.nan)
    if name != key:
        values = _column(info[name], inner, copies, count)
    elif isinstance(given := from_tensor(info[key]), np.ndarray) and given.dtype.kind in "biuf":
        is_one_each = given.shape[:1] == (count,) and given.size == count
        values = given.ravel()[copies].astype(np.float64) if is_one_each else None
    else:
        values = None
    if values is None:
        return None
    is_present = np.asarray(from_tensor(info[f"_{name}"]))[copies] if f"_{name}" in info else True
    return np.where(is_present & np.isfinite(values), values, np.nan)


def _mean(infos: Sequence[Info], key: str) -> float:
    numbers = [each for info in infos if (each := _first_number(info, [key])) is not None]
    return fmean(numbers) if numbers else math.nan


def _text(infos: Sequence[Info], key: str) -> str | None:
    texts = (str(each)[:MAX_TEXT] for info in infos if isinstance(each := look_up(info, key), str))
    return next(texts, None)


def _first_number(info: Info, keys: Iterable[str]) -> float | None:
    for key in keys:
        if (value := look_up(info, key)) is not None and not isinstance(value, str):
            try:
                number = float(as_number(value, key))
            except InputError:
                continue
            if math.isfinite(number):
                return number
    return None


def look_up(info: Any, key: str) -> Any:
    if not isinstance(info, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return look_up(info.get(outer), inner) if dot and key not in info else info.get(key)
