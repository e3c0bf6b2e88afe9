"""Describes Gymnasium spaces as an `EnvSpec`, and refuses those that cannot be trained on."""

from collections.abc import Iterator

import numpy as np
from gymnasium import Space, spaces

from protos.spec import BoxActions, DiscreteActions, EnvSpec, Leaf
from protos.support.errors import InputError

# Simulators write "no limit" as float32's maximum, or as some other huge number.
MAX_ACTION_BOUND = 1e9
MIN_IMAGE_SIDE = 5
MIN_GREY_IMAGE_SIDE = 16
# Two observations of this many floats fill the largest message to a shard.
MAX_ONE_HOT_COLUMNS = 2**25


def describe(observation_space: Space, action_space: Space, frame_stack: int = 1) -> EnvSpec:
    leaves = tuple(_leaves(observation_space, ()))
    if not leaves:
        raise InputError(f"the observation space {observation_space} holds nothing to learn from")
    if (columns := frame_stack * sum(sum(leaf.sizes) for leaf in leaves)) > MAX_ONE_HOT_COLUMNS:
        raise InputError(
            f"the observation's categories need {columns:,} one-hot columns, and a row of replay "
            f"holds at most {MAX_ONE_HOT_COLUMNS:,}. Describe the state by its parts, with a "
            "MultiDiscrete or a Box"
        )
    return EnvSpec(leaves=leaves, actions=_actions(action_space), frame_stack=frame_stack)


def _leaves(space: Space, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _leaves(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _leaves(child, (*path, index))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        yield Leaf(
            path=path,
            kind="categorical",
            shape=np.shape(sizes),
            sizes=tuple(np.ravel(sizes).tolist()),
            starts=tuple(np.ravel(space.start).tolist()),
        )
    elif not isinstance(space, spaces.Box | spaces.MultiBinary):
        raise InputError(
            f"observations of type {type(space).__name__} are not supported. Use Box, Discrete, "
            "MultiDiscrete or MultiBinary, alone or in a Dict or Tuple"
        )
    elif 0 not in space.shape:
        yield _array_leaf(space, path)


def _array_leaf(space: spaces.Box | spaces.MultiBinary, path: tuple[str | int, ...]) -> Leaf:
    shape = space.shape
    box = isinstance(space, spaces.Box)
    low, high = (
        (float(space.low.min()), float(space.high.max()))
        if isinstance(space, spaces.Box)
        else (0.0, 1.0)
    )
    integral = np.dtype(space.dtype).kind in "biu"
    fits_a_byte = integral and low >= 0 and high <= 255
    channels_last = len(shape) in (3, 4) and shape[-1] <= shape[-3]
    side = min(shape[-3:-1] if channels_last else shape[-2:], default=0)
    if len(shape) == 2:
        is_image = box and side >= MIN_GREY_IMAGE_SIDE and (low, high) in ((0, 1), (0, 255))
    else:
        is_image = len(shape) in (3, 4) and side >= MIN_IMAGE_SIDE and low >= 0 and high <= 255
    if not is_image:
        return Leaf(path=path, kind="binary" if fits_a_byte and high <= 1 else "real", shape=shape)
    return Leaf(
        path=path,
        kind="image",
        shape=shape,
        channels_last=channels_last,
        dtype="uint8" if fits_a_byte else "float32",
        peak=high or 1.0,
    )


def _actions(space: Space) -> BoxActions | DiscreteActions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(size=int(space.n), start=int(space.start))
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f" or space.low.size == 0:
        raise InputError(
            f"the action space {space} is not supported. Use a Box of floats or a Discrete, or "
            "convert to one with a wrapper in env.wrappers"
        )
    low, high = space.low.ravel().tolist(), space.high.ravel().tolist()
    if max(map(abs, low + high)) >= MAX_ACTION_BOUND:
        raise InputError(
            f"the action space {space} is unbounded, so actions cannot be scaled to it. Give "
            "the Box finite bounds that cover the useful actions, in the environment or with a "
            "wrapper in env.wrappers"
        )
    return BoxActions.model_validate(
        {"shape": space.shape, "dtype": space.low.dtype.name, "low": low, "high": high}
    )
