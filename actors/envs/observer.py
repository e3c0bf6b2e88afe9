"""Reads what environments return: observations with their action masks, checked against spaces."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from repertory.actors.envs import masks
from repertory.actors.envs.encoding import ObservationEncoder, from_tensor, reach
from repertory.actors.settings import EnvSettings
from repertory.protos.actions import Path, dotted, subscripts
from repertory.protos.data import Arrays
from repertory.protos.spec import MASK, EnvSpec, MaskSource
from repertory.protos.support.errors import InputError, warn_once

# So many observations are compared with their space's keys and bounds, and no more.
CHECKED_OBSERVATIONS = 32

# One observation: a copy of each leaf, and then the flat action mask if there is one.
Observed = list[np.ndarray]


class Observer:
    """Encodes what environments return as observations. With `is_looking`, the first observation
    settles `spec.mask`."""

    def __init__(
        self, spec: EnvSpec, space: spaces.Space, settings: EnvSettings, is_looking: bool
    ) -> None:
        self.spec = spec
        self._space = space
        self._settings = settings
        self._encoder = ObservationEncoder(spec)
        self._is_looking = is_looking
        self._checks_left = CHECKED_OBSERVATIONS
        self._could_be_masked = settings.action_masks and bool(spec.actions.choices)
        # Whether one array of floats is all that there is left to read. It is the usual case.
        self._is_plain = False

    def read(self, obs: Any, info: Mapping[str, Any], env: Any, is_final: bool = False) -> Observed:
        """An episode's final observation needs no mask."""
        if self._is_plain and type(obs) is np.ndarray and obs.dtype.kind == "f":
            return [obs.astype(np.float32)]
        observed = self._encoder.copy_leaves(obs)
        if self._checks_left:
            self._check(obs, info, env, observed)
        if source := self.spec.mask:
            mask = masks.fetch_mask(source, obs, info, env)
            observed.append(self._flatten(source, mask, is_final))
        elif self._could_be_masked:
            _require_no_mask(info)
        return observed

    def encode(self, each: Sequence[Observed]) -> Arrays:
        frames = self._encoder.encode_each(each)
        if source := self.spec.mask:
            frames[MASK] = masks.as_bits(np.array([own[-1] for own in each]), source.name)
        return frames

    def read_batch(
        self, obs: Any, info: Mapping[str, Any], env: Any, is_final: np.ndarray
    ) -> Arrays:
        """Reads and encodes a `VectorEnv`'s. `is_final` is [N]."""
        leaves, count = self._encoder.copy_leaves(obs), len(is_final)
        for leaf, values in zip(self.spec.leaves, leaves, strict=True):
            if values.shape[:1] != (count,):
                raise InputError(
                    f"{leaf.name} has shape {values.shape}, not a first axis of num_envs ({count})"
                )
        frames = self._encoder.encode(leaves)
        if self._checks_left:
            self._check(obs, info, env, leaves)
        if source := self.spec.mask:
            batch = from_tensor(masks.fetch_mask(source, obs, info, env))
            frames[MASK] = masks.as_bits(self._flatten_batch(batch, info, is_final), source.name)
        elif self._could_be_masked:
            _require_no_mask(info)
        return frames

    def _flatten_batch(self, batch: Any, info: Mapping[str, Any], is_final: np.ndarray) -> Any:
        source, count = self.spec.mask, len(is_final)
        assert source
        everyone = np.full(count, batch is not None)
        present = info.get(f"_{source.path[0]}", everyone) if source.place == "info" else everyone
        is_plain = isinstance(batch, np.ndarray) and batch.dtype != object and present.all()
        if is_plain and batch.size == count * sum(self.spec.actions.choices):
            return batch.reshape(count, -1)
        each = (item_of(batch, i, count) if present[i] else None for i in range(count))
        pairs = zip(each, is_final, strict=True)
        return np.array([self._flatten(source, mask, final) for mask, final in pairs])

    def _flatten(self, source: MaskSource, mask: Any, is_final: bool) -> np.ndarray:
        if mask is None and not is_final:
            raise InputError(
                f"the action mask {source.name} is missing. Once an environment has one, it must "
                "give it at every reset, and at every step but an episode's last"
            )
        return masks.flatten_mask(mask, self.spec.actions, source.name)

    def _check(self, obs: Any, info: Mapping[str, Any], env: Any, leaves: Observed) -> None:
        if self._checks_left == CHECKED_OBSERVATIONS and not self.spec.mask:
            self._notice_mask(masks.find_mask(obs, info, env))
        self._checks_left -= 1
        first, *others = self.spec.leaves
        is_one_array = not (others or first.path or first.sizes) and first.dtype == "float32"
        self._is_plain = is_one_array and not (self._checks_left or self._could_be_masked)
        _check_keys(self._space, obs, (), self._settings)
        for leaf, values in zip(self.spec.leaves, leaves, strict=True):
            space = reach(self._space, leaf.path, "obs")
            if isinstance(space, spaces.Box) and _is_outside(values, space):
                warn_once(f"{leaf.name} leaves the bounds of its space, {leaf.bounds}")

    def _notice_mask(self, source: MaskSource | None) -> None:
        if source is None or not self._settings.action_masks:
            return
        opening = f"The action mask {source.name} is not applied"
        if not self._could_be_masked:
            warn_once(f"{opening}, since every part of the action is learned as continuous")
        elif self._is_looking:
            self.spec = self.spec.model_copy(update={"mask": source})
        else:
            raise InputError(
                f"this copy of the environment has an action mask, {source.name}, and the one "
                "that the run began with had none"
            )


def item_of(batch: Any, index: int, count: int) -> Any:
    """One environment's share of what a `VectorEnv` of `count` returns, its `info` included."""
    batch = from_tensor(batch)
    if isinstance(batch, Mapping):
        return {
            key: item_of(value, index, count)
            for key, value in batch.items()
            if not str(key).startswith("_") and (f"_{key}" not in batch or batch[f"_{key}"][index])
        }
    if isinstance(batch, tuple):
        return tuple(item_of(value, index, count) for value in batch)
    is_batched = isinstance(batch, list) or (isinstance(batch, np.ndarray) and batch.ndim)
    return batch[index] if is_batched and len(batch) == count else batch


def _require_no_mask(info: Mapping[str, Any]) -> None:
    for key in masks.KEYS:
        if key in info and info[key] is not None:
            raise InputError(
                f"info[{key!r}] comes from step, but not from reset, so an episode's first action "
                "could be illegal. Return it from reset too, or set env.action_masks=false"
            )


def _check_keys(space: Any, obs: Any, path: Path, settings: EnvSettings) -> None:
    if not isinstance(space, spaces.Dict) or not isinstance(obs, Mapping):
        return
    for key, value in obs.items():
        if key not in space.spaces and key not in masks.KEYS:
            name = subscripts("obs", (*path, key))
            warn_once(f"{name} is not in the observation space, so nothing sees it")
        elif dotted(*path, key) not in settings.ignore:
            _check_keys(space.spaces.get(key), value, (*path, key), settings)


def _is_outside(values: np.ndarray, box: spaces.Box) -> bool:
    if not values.size or values.size % box.low.size:
        return False  # The encoder names a wrong shape.
    table = values.reshape(-1, box.low.size).astype(np.float64)
    slack = 1e-3 * np.maximum(1, abs(np.nan_to_num(table)))
    return bool(((table + slack < box.low.ravel()) | (table - slack > box.high.ravel())).any())
