"""Describes a Gymnasium action space as continuous and discrete actions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from pydantic import TypeAdapter, ValidationError

from repertory.actors.settings import EnvSettings
from repertory.protos.actions import (
    Actions,
    BoxActions,
    ChoiceActions,
    DiscreteActions,
    Key,
    NestedActions,
    Path,
    subscripts,
)
from repertory.protos.support.errors import InputError

# Simulators write "no limit" as float32's maximum, or as some other huge number.
MAX_ACTION_BOUND = 1e9
# An integer Box with more values than this in any element is learned as continuous, and rounded.
MAX_BOX_OPTIONS = 64
# Isaac Lab and mjlab declare no bounds, and scale their actions for a policy of unit size.
BATCH_BOUNDS = (-1.0, 1.0)

_KEY: TypeAdapter[Key] = TypeAdapter(Key)


def describe_actions(space: Any, settings: EnvSettings, is_batch: bool = False) -> Actions:
    filled: list[Path] = []
    bounds = settings.action_bounds or (BATCH_BOUNDS if is_batch else None)

    def describe(space: Any, path: Path) -> Actions:
        name = subscripts("action", path)
        if isinstance(space, spaces.Dict | spaces.Tuple):
            described = [(key, describe(each, (*path, key))) for key, each in children(space, name)]
            return NestedActions(
                container="dict" if isinstance(space, spaces.Dict) else "tuple",
                children=tuple(described),
            )
        if isinstance(space, spaces.Discrete):
            return DiscreteActions(size=int(space.n), start=int(space.start))
        if isinstance(space, spaces.MultiDiscrete):
            return _choices(space, space.start, space.nvec)
        if isinstance(space, spaces.MultiBinary):
            return _choices(space, np.zeros(space.shape), np.full(space.shape, 2))
        if not isinstance(space, spaces.Box):
            raise unsupported(space, name)
        ends = np.array([space.low, space.high], np.float64)
        if _is_open(space, ends).any():
            ends = _fill_bounds(space, ends, name, bounds)
            filled.append(path)
        return _box(space, *ends)

    actions = describe(space, ())
    if not actions.size:
        raise InputError(f"the action space {space} holds nothing to choose")
    if settings.action_bounds and not filled:
        raise InputError(f"env.action_bounds has no effect: the action space {space} is bounded")
    return actions


def children(space: spaces.Dict | spaces.Tuple, name: str) -> Iterator[tuple[Key, Any]]:
    """Its spaces by key or index. A key must survive being stored as JSON."""
    for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        try:
            stored = _KEY.validate_python(key)
        except ValidationError:
            stored = None
        if stored is None or stored != key:
            raise InputError(
                f"{name} has the key {key!r}. Keys must be strings, integers, or tuples of them"
            )
        yield stored, child


def unsupported(space: Any, name: str, remedy: str = "") -> InputError:
    package = type(space).__module__.partition(".")[0]
    if package == "gym":
        return InputError(
            f"the space of {name} is from the old package `gym`. Use `gymnasium.spaces`"
        )
    return InputError(
        f"{name}: spaces of type {type(space).__name__} are not supported. Use Box, Discrete, "
        f"MultiDiscrete or MultiBinary from gymnasium.spaces, alone or in a Dict or Tuple{remedy}"
    )


def _is_open(box: spaces.Box, ends: np.ndarray) -> np.ndarray:
    # A Box of integers keeps an infinite bound as its type's limit.
    return (abs(ends) >= MAX_ACTION_BOUND) | ~np.array([box.bounded_below, box.bounded_above])


def _fill_bounds(box: spaces.Box, ends: np.ndarray, name: str, bounds: Any) -> np.ndarray:
    if bounds is None:
        raise InputError(
            f"the space of {name}, {box}, is unbounded, so actions cannot be scaled to it. Give "
            "finite bounds that cover the useful actions, as in --set env.action_bounds=-1,1"
        )
    if any(np.size(end) not in (1, box.low.size) for end in bounds):
        raise InputError(
            f"env.action_bounds: each end is one number, or {box.low.size} for {name}'s elements"
        )
    given = np.array([np.resize(end, box.shape) for end in bounds])
    ends = np.where(_is_open(box, ends), given, ends)
    if box.low.dtype.kind != "f":
        ends = np.array([np.ceil(ends[0]), np.floor(ends[1])])
    if (ends[0] > ends[1]).any() or (abs(ends) >= MAX_ACTION_BOUND).any():
        raise InputError(
            f"env.action_bounds must leave {name} a range from low to high, within "
            f"±{MAX_ACTION_BOUND:g}. Its space is {box}"
        )
    return ends


def _box(box: spaces.Box, low: np.ndarray, high: np.ndarray) -> Actions:
    if box.low.dtype.kind != "f" and (high - low < MAX_BOX_OPTIONS).all():
        return _choices(box, low, high - low + 1)
    low, high = (np.ravel(end).tolist() for end in (low, high))
    return BoxActions.model_validate(
        {"shape": box.shape, "dtype": box.low.dtype.name, "low": low, "high": high}
    )


def _choices(space: Any, starts: np.ndarray, sizes: np.ndarray) -> ChoiceActions:
    firsts, counts = (np.ravel(values).astype(np.int64).tolist() for values in (starts, sizes))
    return ChoiceActions.model_validate(
        {"shape": space.shape, "dtype": space.dtype.name, "sizes": counts, "starts": firsts}
    )
