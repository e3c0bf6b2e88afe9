"""Turns raw observations into parts. Training and saved policies share it, so they cannot
disagree."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from repertory.protos.actions import Path, subscripts
from repertory.protos.data import Arrays
from repertory.protos.spec import MASK, EnvSpec, Leaf
from repertory.protos.support.errors import InputError


def reach(value: Any, path: Path, root: str) -> Any:
    try:
        for key in path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        whole = "observation" if root == "obs" else root
        raise InputError(f"the {whole} has no {subscripts(root, path)}") from None
    return value


def from_tensor(value: Any) -> Any:
    """A torch tensor as an array, from whichever device. Anything else stays as it is."""
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value


def each_leaf(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested mappings and tuples, with all else changed."""
    if isinstance(value, Mapping):
        return {key: each_leaf(change, item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(each_leaf(change, item) for item in value)
    return change(value)


def as_array(value: Any, dtype: np.dtype, name: str) -> np.ndarray:
    """A copy. An integer `dtype` must hold the values exactly."""
    value = from_tensor(value)
    try:
        if value is None:  # NumPy would make NaN of it.
            raise TypeError
        if dtype.kind == "f":
            return np.array(value, dtype)
        if (given := np.array(value)).dtype == dtype:
            return given
        with np.errstate(invalid="ignore"):
            converted = given.astype(dtype)
    except (TypeError, ValueError):
        raise InputError(f"{name} is {reprlib.repr(value)}, not an array of numbers") from None
    if (is_changed := converted != given).any():
        held = "floats" if given.dtype.kind == "f" else "values"
        raise InputError(
            f"{name} holds {held} such as {given[is_changed].flat[0]}, where its space declares "
            f"whole numbers ({dtype}). Return those, or declare a Box of float32"
        )
    return converted


class ObservationEncoder:
    """Works in two stages, so that N observations are copied one by one and encoded at once."""

    def __init__(self, spec: EnvSpec) -> None:
        self._leaves = spec.leaves
        self._readings = [
            (leaf.path, np.dtype("int64" if leaf.sizes else leaf.dtype), leaf.name)
            for leaf in spec.leaves
        ]
        images = {leaf.path: name for name, leaf in spec.images.items()}
        self._parts = [
            images.get(leaf.path) or (spec.critic_only if leaf.is_critic_only else spec.seen).vector
            for leaf in spec.leaves
        ]

    def copy_leaves(self, obs: Any) -> list[np.ndarray]:
        """Copies, because environments may write their next observation into the same array."""
        return [
            as_array(reach(obs, path, "obs") if path else obs, dtype, name)
            for path, dtype, name in self._readings
        ]

    def encode_each(self, copies: Sequence[list[np.ndarray]]) -> Arrays:
        """Encodes the leaves of N single observations. What follows the leaves is left out."""
        columns = zip(self._leaves, zip(*copies, strict=True), strict=False)
        return self.encode([_stack(leaf, values) for leaf, values in columns])

    def encode(self, batches: list[Any], xp: Any = np) -> dict[str, Any]:
        """Encodes leaves whose first axis runs over N environments. With torch for `xp` they are
        tensors, none of them categorical."""
        pieces: dict[str, list[np.ndarray]] = {}
        for leaf, part, values in zip(self._leaves, self._parts, batches, strict=True):
            if values.shape[1:] != leaf.shape or not values.ndim:
                values = _squeeze_to_fit(leaf, values)
            if leaf.kind == "image":
                planes = xp.moveaxis(values, -1, -3) if leaf.channels_last else values
                piece = planes.ravel().reshape(len(values), *leaf.planes)
            else:
                flat = values.reshape(len(values), -1)
                piece = _one_hot(leaf, flat) if leaf.sizes else flat
            pieces.setdefault(part, []).append(piece)
        if len(batches) > 1 and len(set(map(len, batches))) > 1:
            raise InputError("the arrays of a batch of observations differ in length")
        return {
            part: own[0] if len(own) == 1 else xp.concatenate(own, axis=1)
            for part, own in pieces.items()
        }


def _stack(leaf: Leaf, values: Sequence[np.ndarray]) -> np.ndarray:
    try:
        return np.array(values)
    except ValueError:  # Their shapes differ.
        return np.concatenate([_squeeze_to_fit(leaf, each[None]) for each in values])


def _squeeze_to_fit(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    if not values.ndim:
        raise InputError(f"{leaf.name} is one number, where a batch of them is needed")
    shape = values.shape[1:]
    if [length for length in shape if length != 1] != [n for n in leaf.shape if n != 1]:
        raise InputError(f"{leaf.name} has shape {shape}, but its space declares {leaf.shape}")
    return values.reshape(len(values), *leaf.shape)


def _one_hot(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    indices = values - leaf.starts
    outside = (indices < 0) | (indices >= leaf.sizes)
    if outside.any():
        raise InputError(f"{leaf.name} holds {values[outside][0]}, which is outside its space")
    encoded = np.zeros((len(values), leaf.width), np.float32)
    np.put_along_axis(encoded, indices + np.cumsum((0, *leaf.sizes[:-1])), 1, axis=1)
    return encoded


def decode_observations(spec: EnvSpec, parts: Arrays) -> Any:
    """The reverse of encoding, from parts [N, ...]. Stacked frames get an axis after the first."""
    whole: dict[Any, Any] = {}
    for leaf in spec.leaves:
        name, place = spec.place_of(leaf)
        frames = parts[name].reshape(len(parts[name]) * spec.frame_stack, -1)[:, place]
        if leaf.sizes:
            hot = frames.nonzero()
            values = np.zeros((len(frames), len(leaf.sizes)), np.int64)  # Padding has no 1.
            ends = np.cumsum(leaf.sizes)
            elements = np.searchsorted(ends, hot[1], "right")
            values[hot[0], elements] = hot[1] - (ends - leaf.sizes)[elements]
            frames = values + leaf.starts
        elif leaf.channels_last:
            *outer, height, width, channels = leaf.shape
            frames = np.moveaxis(frames.reshape(-1, *outer, channels, height, width), -3, -1)
        stack = (spec.frame_stack,) * (spec.frame_stack > 1)
        *above, key = "obs", *leaf.path
        holder = reduce(lambda inner, step: inner.setdefault(step, {}), above, whole)
        holder[key] = frames.reshape(-1, *stack, *leaf.shape)
    return whole["obs"]


class FrameStack:
    """Joins each environment's latest frames. An episode's first stands in for earlier ones.

    An action mask is no frame: only the newest counts.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._stacks: Arrays = {}

    def peek(self, frames: Arrays) -> Arrays:
        """The stacks with these frames added, without keeping them."""
        if self._depth == 1:
            return frames
        return frames | {
            name: np.concatenate([stack[:, frames[name].shape[1] :], frames[name]], axis=1)
            for name, stack in self._stacks.items()
        }

    def push(self, frames: Arrays, first: np.ndarray) -> Arrays:
        """`first` [N] marks the frames that begin an episode."""
        if self._depth == 1:
            return frames
        fresh = {
            name: np.concatenate([frame[first]] * self._depth, axis=1)
            for name, frame in frames.items()
            if name != MASK
        }
        if first.all():
            self._stacks = fresh
        else:
            stacks = self.peek(frames)
            self._stacks = {name: stacks[name] for name in fresh}
            for name, stack in self._stacks.items():
                stack[first] = fresh[name]
        return frames | self._stacks
