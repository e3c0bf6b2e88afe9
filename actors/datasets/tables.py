"""Turns a table of logged steps into episodes, and names what is wrong with a bad one."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from repertory.actors.datasets.reading import RECORDED_MASK
from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.action_spaces import describe_actions
from repertory.actors.envs.encoding import each_leaf
from repertory.actors.settings import REMOTE, EnvSettings
from repertory.protos.support.errors import InputError, nearest

# One column, several that make a vector, or a mapping of those that makes a `Dict`.
Names = str | Sequence[str] | Mapping[str, Any]
# Times that are this many usual intervals apart have lost a step between them.
GAP_INTERVALS = 1.5
_REMEDY = "truncate=True cuts the episode there"


class Columns(NamedTuple):
    """Where a table has each part of a step. One that is left at its default may be absent, but
    for the first three."""

    observation: Names = "observation"
    action: Names = "action"
    reward: str = "reward"
    terminated: str = "terminated"
    truncated: str = "truncated"
    next_observation: Names = "next_observation"
    action_mask: Names = "action_mask"
    episode: str = "episode"
    time: str = "time"


class StepTable:
    """A table with a row for each step, in order. Rows are counted from 0."""

    def __init__(self, table: Any, columns: Columns) -> None:
        if not hasattr(table, "keys"):
            raise InputError("the steps must be a pandas DataFrame, or a mapping of arrays")
        self._table, self._columns = table, columns
        self._count = len(self._column(columns.reward))
        if not self._count:
            raise InputError("the table has no rows")
        self._obs, self._actions = self._numbers(columns.observation), self._numbers(columns.action)
        self._rewards = self._numbers(columns.reward).reshape(-1)
        if len(self._rewards) != self._count:
            raise InputError(f"column {columns.reward!r} must hold one number in each row")

    def observation_space(self) -> spaces.Space:
        """Bytes stay bytes, so that images are taken for images."""

        def box(values: np.ndarray) -> spaces.Space:
            if values.dtype == np.uint8:
                return spaces.Box(0, 255, values.shape[1:], np.uint8)
            return spaces.Box(-np.inf, np.inf, values.shape[1:], np.float32)

        return _as_space(each_leaf(box, self._obs))

    def episodes(self, seen: spaces.Space, done: spaces.Space, truncate: bool) -> list[Any]:
        """`EpisodeBuffer`s in these spaces of observations and actions."""
        from minari.data_collector import EpisodeBuffer

        codec = ActionCodec(describe_actions(done, EnvSettings(id=REMOTE), False))
        codec.encode_batch(self._actions, self._count)
        obs, actions = (
            _shaped(self._obs, seen, "observation"),
            _shaped(self._actions, done, "action"),
        )
        following = self._optional("next_observation")
        following = None if following is None else _shaped(following, seen, "next observation")
        terminated, masks, found = self._flags("terminated"), self._optional("action_mask"), []
        ends = np.flatnonzero(self._ends(terminated, obs, following, truncate)) + 1
        for start, end in pairwise([0, *ends]):
            rows = np.append(np.arange(start, end), end - 1)
            # Without a next observation, the last row of a cut episode only supplies that.
            rows = rows[:-1] if following is None and not terminated[end - 1] else rows
            if not len(steps := rows[:-1]):
                continue
            observations = _rows(obs, rows)
            for own, later in zip(_leaves(observations), _leaves(following), strict=False):
                own[-1] = later[end - 1]
            episode = EpisodeBuffer(
                observations=observations,
                actions=_rows(actions, steps),
                rewards=self._rewards[steps].astype(np.float64),
                terminations=terminated[steps],
                truncations=(steps == steps[-1]) & ~terminated[steps],
                infos={} if masks is None else {RECORDED_MASK: masks[rows].astype(np.int8)},
            )
            found.append(episode)
        if not found:
            raise InputError("no row has a next observation: every episode is cut after one row")
        return found

    def _ends(self, terminated: np.ndarray, obs: Any, following: Any, truncate: bool) -> np.ndarray:
        """Which rows are an episode's last."""
        ends = terminated | self._flags("truncated")
        for is_broken, problem in self._breaks(ends, obs, following):
            if (is_broken & ~ends).any() and not truncate:
                row = int((is_broken & ~ends).argmax())
                raise InputError(f"{problem.format(row=row, next=row + 1)}. {_REMEDY}")
            ends = ends | is_broken
        return ends

    def _breaks(
        self, ends: np.ndarray, obs: Any, following: Any
    ) -> Iterator[tuple[np.ndarray, str]]:
        """Each kind of place where a row is not followed by its next step."""
        unmarked = "is neither terminated nor truncated, so an end is missing"
        if (episodes := self._labels("episode")) is not None:
            changes = np.append(episodes[1:] != episodes[:-1], False)
            firsts = episodes[np.append(True, changes[:-1])].tolist()
            if len(set(firsts)) < len(firsts):
                raise InputError("the rows of an episode lie apart. Sort them by episode and time")
            ends = ends | changes
            yield changes, f"another episode begins after row {{row}}, which {unmarked}"
        if (times := self._labels("time")) is not None and not ends[:-1].all():
            intervals = _intervals(times, self._columns.time)
            usual = np.median(intervals[~ends[:-1]])
            is_gap = ~((intervals > 0) & (intervals < GAP_INTERVALS * usual))
            yield np.append(is_gap, False), "time has a gap, or goes back, from row {row} to {next}"
        for own, later in zip(_leaves(obs), _leaves(following), strict=False):
            is_near = np.isclose(own[1:], later[:-1], rtol=1e-4, atol=1e-6)
            is_gap = np.append(~is_near.all(tuple(range(1, is_near.ndim))), False)
            yield is_gap, "there is a gap: row {next} does not begin where row {row} leads"
        yield np.arange(self._count) == self._count - 1, f"the last row, {{row}}, {unmarked}"

    def _is_absent(self, role: str) -> bool:
        name = getattr(self._columns, role)
        return name == Columns._field_defaults[role] and name not in self._table

    def _optional(self, role: str) -> Any:
        return None if self._is_absent(role) else self._numbers(getattr(self._columns, role))

    def _labels(self, role: str) -> np.ndarray | None:
        return None if self._is_absent(role) else self._whole_column(getattr(self._columns, role))

    def _flags(self, role: str) -> np.ndarray:
        if (flags := self._optional(role)) is None:
            return np.zeros(self._count, bool)
        if flags.size != self._count or not np.isin(flags, (0, 1)).all():
            raise InputError(f"column {getattr(self._columns, role)!r} must hold true or false")
        return flags.reshape(-1).astype(bool)

    def _numbers(self, names: Names) -> Any:
        if isinstance(names, Mapping):
            return {key: self._numbers(own) for key, own in names.items()}
        if not isinstance(names, str):
            return np.hstack([self._numbers(name).reshape(self._count, -1) for name in names])
        values = self._whole_column(names)
        try:
            # A DataFrame holds a column of arrays as objects.
            values = np.array(values.tolist()) if values.dtype == object else values
            values = values if values.dtype.kind in "biuf" else values.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"column {names!r} must hold numbers of one shape: {error}") from None
        if not (is_sound := np.isfinite(values).reshape(self._count, -1).all(1)).all():
            raise InputError(
                f"column {names!r} is NaN or infinite in {np.count_nonzero(~is_sound):,} of its "
                f"rows, first in row {is_sound.argmin()}"
            )
        return values

    def _whole_column(self, name: str) -> np.ndarray:
        if len(values := self._column(name)) != self._count:
            raise InputError(
                f"column {name!r} has {len(values):,} rows, and the rewards have {self._count:,}"
            )
        return values

    def _column(self, name: str) -> np.ndarray:
        if name not in self._table:
            known = [str(key) for key in self._table]
            hint = f"The nearest is {near!r}" if (near := nearest(name, known)) else ""
            raise InputError(f"the table has no column {name!r}. {hint or f'It has {known[:20]}'}")
        try:
            return np.atleast_1d(self._table[name])
        except ValueError:
            raise InputError(f"the rows of column {name!r} differ in shape") from None


def _intervals(times: np.ndarray, name: str) -> np.ndarray:
    try:
        if times.dtype.kind in "iuf":
            return np.diff(times.astype(np.float64))
        # The difference of two timestamps is free of their time zone.
        if isinstance(times[0], str):
            times = np.array([datetime.fromisoformat(time) for time in times])
        return np.diff(times).astype("timedelta64[us]").astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"column {name!r} must hold numbers or timestamps: {error}") from None


def _as_space(nested: Any) -> spaces.Space:
    if isinstance(nested, dict):
        return spaces.Dict({key: _as_space(own) for key, own in nested.items()})
    return nested


def _shaped(values: Any, space: Any, name: str) -> Any:
    """In the space's own structure, shapes and dtypes."""
    if isinstance(space, spaces.Dict):
        if not isinstance(values, dict) or values.keys() != space.spaces.keys():
            raise InputError(f"the {name} needs a mapping with columns for {list(space.spaces)}")
        return {key: _shaped(values[key], own, f"{name} {key!r}") for key, own in space.items()}
    if space.shape is None or isinstance(values, dict) or values[0].size != np.prod(space.shape):
        raise InputError(f"the columns of the {name} do not fit its space, {space}")
    shaped = values.astype(space.dtype).reshape(len(values), *space.shape)
    if space.dtype.kind != "f" and (shaped.ravel() != values.ravel()).any():
        raise InputError(f"the {name} holds numbers that its space, {space}, cannot")
    return shaped


def _rows(values: Any, rows: np.ndarray) -> Any:
    return each_leaf(lambda leaf: leaf[rows], values)


def _leaves(values: Any) -> list[np.ndarray]:
    if isinstance(values, dict):
        return [leaf for own in values.values() for leaf in _leaves(own)]
    return [] if values is None else [values]
