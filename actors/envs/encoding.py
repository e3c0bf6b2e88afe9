"""The environment's edge: raw observations in, raw actions out. Training and saved policies
share it, so they cannot disagree."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from protos.data import Arrays
from protos.spec import VECTOR, BoxActions, DiscreteActions, EnvSpec, Leaf
from protos.support.errors import InputError


class ObservationEncoder:
    def __init__(self, spec: EnvSpec) -> None:
        self._leaves = spec.leaves
        self._dtypes = [np.dtype("int64" if leaf.sizes else leaf.dtype) for leaf in spec.leaves]
        self._is_one_array = not spec.leaves[0].path

    def copy_leaves(self, obs: Any) -> list[np.ndarray]:
        """Copies, because environments may write their next observation into the same array."""
        if self._is_one_array:
            return [np.array(obs, self._dtypes[0])]
        copies = []
        for leaf, dtype in zip(self._leaves, self._dtypes, strict=True):
            value = obs
            try:
                for key in leaf.path:
                    value = value[key]
            except (KeyError, IndexError, TypeError):
                raise InputError(f"the observation has no {_name(leaf)}") from None
            copies.append(np.array(value, dtype))
        return copies

    def encode_each(self, copies: Sequence[list[np.ndarray]]) -> Arrays:
        """Encodes the leaves of N single observations."""
        return self.encode([np.array(values) for values in zip(*copies, strict=True)])

    def encode(self, batches: list[np.ndarray]) -> Arrays:
        """Encodes leaves whose first axis runs over N environments."""
        vector, images = [], []
        for leaf, values in zip(self._leaves, batches, strict=True):
            count = len(values)
            if values.shape[1:] != leaf.shape:
                values = _squeeze_to_fit(leaf, values)
            if leaf.kind == "image":
                planes = np.moveaxis(values, -1, -3) if leaf.channels_last else values
                images.append(np.ascontiguousarray(planes).reshape(count, *leaf.planes))
            else:
                flat = values.reshape(count, -1)
                vector.append(_one_hot(leaf, flat) if leaf.sizes else flat)
        parts = {VECTOR: np.concatenate(vector, axis=1)} if vector else {}
        return parts | {f"image{index}": image for index, image in enumerate(images)}


def _name(leaf: Leaf) -> str:
    return "obs" + "".join(f"[{key!r}]" for key in leaf.path)


def _squeeze_to_fit(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    shape = values.shape[1:]
    if [length for length in shape if length != 1] != [n for n in leaf.shape if n != 1]:
        raise InputError(f"{_name(leaf)} has shape {shape}, but its space declares {leaf.shape}")
    return values.reshape(len(values), *leaf.shape)


def _one_hot(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    indices = values - leaf.starts
    outside = (indices < 0) | (indices >= leaf.sizes)
    if outside.any():
        raise InputError(f"{_name(leaf)} holds {values[outside][0]}, which is outside its space")
    encoded = np.zeros((len(values), leaf.width), np.float32)
    np.put_along_axis(encoded, indices + np.cumsum((0, *leaf.sizes[:-1])), 1, axis=1)
    return encoded


class ActionDecoder:
    """Maps [N, A] in [-1, 1] to the Box's bounds, shape and dtype, or offsets [N] indices."""

    def __init__(self, actions: BoxActions | DiscreteActions) -> None:
        self._actions = actions
        if isinstance(actions, BoxActions):
            self._low, self._high = np.array(actions.low), np.array(actions.high)
            self._middle = (self._high + self._low) / 2
            self._radius = (self._high - self._low) / 2

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        if isinstance(self._actions, DiscreteActions):
            return actions + self._actions.start
        scaled = np.minimum(
            np.maximum(self._middle + self._radius * actions, self._low), self._high
        )
        return scaled.astype(self._actions.dtype).reshape(len(actions), *self._actions.shape)


class FrameStack:
    """Joins each environment's latest frames. An episode's first stands in for earlier ones."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._stacks: Arrays = {}

    def peek(self, frames: Arrays) -> Arrays:
        """The stacks with these frames added, without keeping them."""
        if self._depth == 1:
            return frames
        return {
            name: np.concatenate([self._stacks[name][:, frame.shape[1] :], frame], axis=1)
            for name, frame in frames.items()
        }

    def push(self, frames: Arrays, first: np.ndarray) -> Arrays:
        """`first` [N] marks the frames that begin an episode."""
        if self._depth == 1:
            return frames
        fresh = {name: np.concatenate([f[first]] * self._depth, 1) for name, f in frames.items()}
        if first.all():
            self._stacks = fresh
        else:
            self._stacks = self.peek(frames)
            for name, stack in self._stacks.items():
                stack[first] = fresh[name]
        return self._stacks
