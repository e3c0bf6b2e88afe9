"""Describes Gymnasium spaces as an `EnvSpec`, and refuses those that cannot be trained on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.actors.envs.action_spaces import children, describe_actions, unsupported
from repertory.actors.settings import EnvSettings
from repertory.protos.actions import Path, dotted, subscripts
from repertory.protos.spec import EnvSpec, Leaf
from repertory.protos.support.errors import InputError
from repertory.protos.wording import numbers

MIN_IMAGE_SIDE = 5
MIN_GREY_IMAGE_SIDE = 16
KERNEL_SIDE = 3
# Two observations of this many floats fill the largest message to a shard.
MAX_ONE_HOT_COLUMNS = 2**25
# What Isaac Lab, mjlab and MuJoCo Playground call the policy's input, and the critic's.
_POLICY_KEYS, _PRIVILEGED_KEYS = {"policy", "actor", "state"}, ("critic", "privileged_state")


def describe(
    observation_space: Any, action_space: Any, settings: EnvSettings, is_batch: bool = False
) -> EnvSpec:
    """Without the action mask, which no space declares."""
    _require_known_keys(observation_space, settings)
    leaves = tuple(_leaves(observation_space, (), settings, is_critic_only=False))
    if all(leaf.is_critic_only for leaf in leaves):
        cause = " for the policy, after env.ignore and env.critic_only"
        cause *= bool(settings.ignore or settings.critic_only)
        raise InputError(
            f"the observation space {observation_space} holds nothing to learn from{cause}"
        )
    frame_stack = settings.frame_stack
    if (columns := frame_stack * sum(sum(leaf.sizes) for leaf in leaves)) > MAX_ONE_HOT_COLUMNS:
        raise InputError(
            f"the observation's categories need {columns:,} one-hot columns, and a transition "
            f"holds at most {MAX_ONE_HOT_COLUMNS:,}. Describe the state by its parts, with a "
            "MultiDiscrete or a Box"
        )
    if isinstance(settings.read_as, str) and all(len(leaf.shape) < 2 for leaf in leaves):
        raise InputError("env.read_as has no effect: no observed array has two or more axes")
    actions = describe_actions(action_space, settings, is_batch)
    return EnvSpec(leaves=leaves, actions=actions, frame_stack=frame_stack)


def privileged_keys(space: Any) -> tuple[str, ...]:
    """The parts of a batched simulator's observation that a deployed policy would not have."""
    if not isinstance(space, spaces.Dict) or _POLICY_KEYS.isdisjoint(space.spaces):
        return ()
    return tuple(key for key in _PRIVILEGED_KEYS if key in space.spaces)


def _require_known_keys(space: Any, settings: EnvSettings) -> None:
    known = list(_keys(space, ()))
    by_key = settings.read_as if isinstance(settings.read_as, dict) else ()
    named = {"critic_only": settings.critic_only, "ignore": settings.ignore, "read_as": by_key}
    for setting, keys in named.items():
        for key in keys:
            if key not in known:
                has = f"It has: {', '.join(known[:30])}" if known else "It is not a Dict"
                raise InputError(f"env.{setting}: the observation has no key {key!r}. {has}")
    if both := set(settings.ignore) & set(settings.critic_only):
        raise InputError(f"{min(both)!r} is in both env.ignore and env.critic_only")


def _keys(space: Any, path: tuple[Any, ...]) -> Iterator[str]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in items:
            yield dotted(*path, key)
            yield from _keys(child, (*path, key))


def _leaves(space: Any, path: Path, settings: EnvSettings, is_critic_only: bool) -> Iterator[Leaf]:
    if dotted(*path) in settings.ignore:
        return
    is_critic_only = is_critic_only or dotted(*path) in settings.critic_only
    place: dict[str, Any] = {"path": path, "is_critic_only": is_critic_only}
    reading = _reading(space, path, settings)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in children(space, subscripts("obs", path)):
            yield from _leaves(child, (*path, key), settings, is_critic_only)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        yield Leaf(
            **place,
            kind="categorical",
            shape=np.shape(sizes),
            sizes=tuple(np.ravel(sizes).tolist()),
            starts=tuple(np.ravel(space.start).tolist()),
        )
    elif not isinstance(space, spaces.Box | spaces.MultiBinary):
        remedy = f", or leave it out with env.ignore={dotted(*path)}" if path else ""
        raise unsupported(space, subscripts("obs", path), remedy)
    elif 0 not in space.shape:
        yield _array_leaf(space, place, reading)


def _reading(space: Any, path: Path, settings: EnvSettings) -> str | None:
    """What `env.read_as` asks for this part."""
    can_choose = isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) >= 2
    if not isinstance(settings.read_as, dict):
        return settings.read_as if can_choose else None
    if (reading := settings.read_as.get(dotted(*path))) and not can_choose:
        raise InputError(
            f"env.read_as: {subscripts('obs', path)} is not an array of two or more axes"
        )
    return reading


def _array_leaf(
    space: spaces.Box | spaces.MultiBinary, place: dict[str, Any], reading: str | None
) -> Leaf:
    shape, low, high = space.shape, 0.0, 1.0
    if isinstance(space, spaces.Box):
        low, high = float(space.low.min()), float(space.high.max())
        ends = (numbers(np.float32(end).ravel().tolist()) for end in _bounded(space))
        place |= {"bounds": " to ".join(ends)}
    fits_a_byte = np.dtype(space.dtype).kind in "biu" and low >= 0 and high <= 255
    channels_last = len(shape) > 2 and (
        reading == "channels_last" if reading else _has_channels_last(shape)
    )
    side = min(shape[-3:-1] if channels_last else shape[-2:], default=0)
    if reading:
        is_image = reading != "vector"
        if is_image and (side < KERNEL_SIDE or len(shape) > 4):
            raise InputError(
                f"env.read_as: as {reading}, an array of shape {shape} is not an image, which has "
                f"two to four axes and sides of at least {KERNEL_SIDE}"
            )
    elif len(shape) == 2:
        is_grey = isinstance(space, spaces.Box) and (low, high) in ((0, 1), (0, 255))
        is_image = is_grey and side >= MIN_GREY_IMAGE_SIDE
    else:
        is_image = len(shape) in (3, 4) and side >= MIN_IMAGE_SIDE and low >= 0 and high <= 255
    if not is_image:
        return Leaf(**place, kind="binary" if fits_a_byte and high <= 1 else "real", shape=shape)
    return Leaf(
        **place,
        kind="image",
        shape=shape,
        channels_last=channels_last,
        dtype="uint8" if fits_a_byte else "float32",
        peak=high if 0 < high <= 255 else 1.0,
        is_fitted=True,
    )


def _bounded(box: spaces.Box) -> Iterator[np.ndarray]:
    """Its two ends, with one value for an end that is the same everywhere."""
    for end in box.low, box.high:
        end = (end.flat[:1] if end.min() == end.max() else end).astype(np.float64)
        yield np.where(abs(end) > np.finfo(np.float32).max, np.copysign(np.inf, end), end)


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    """A square says where the sides are, as on a (17, 9, 9) board. Otherwise channels are few."""
    first, middle, last = shape[-3:]
    if (first == middle) != (middle == last):
        return first == middle
    return last <= first
