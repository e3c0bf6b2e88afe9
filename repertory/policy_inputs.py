"""Reads and checks the observations and masks that a user hands to a policy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from repertory.actors.envs import masks
from repertory.actors.envs.encoding import ObservationEncoder, from_tensor
from repertory.actors.envs.observer import item_of
from repertory.protos.data import Arrays
from repertory.protos.spec import MASK, EnvSpec
from repertory.protos.support.errors import InputError


class PolicyInputs:
    """Gives encoded frames, with a part `mask` wherever there is one to apply."""

    def __init__(self, spec: EnvSpec) -> None:
        self._spec = spec
        self._encoder = ObservationEncoder(spec)

    def read_one(self, obs: Any, mask: Any) -> Arrays:
        try:
            frames = self._encoder.encode_each([self._encoder.copy_leaves(obs)])
        except InputError as error:
            raise self._explain(error, obs) from None
        return self._completed(frames, [self._own_mask(obs)], [mask])

    def read_batch(self, obs: Any, mask: Any) -> Arrays:
        if isinstance(obs, list):
            if not obs:
                raise InputError("the batch of observations is empty")
            frames = self._encoder.encode_each([self._encoder.copy_leaves(each) for each in obs])
            own = [self._own_mask(each) for each in obs]
        else:
            try:
                leaves = self._encoder.copy_leaves(obs)
                if leaves[0].shape[:1] == (0,):
                    raise InputError("the batch of observations is empty")
                frames = self._encoder.encode(leaves)
            except InputError as error:
                if _is_from_reset(obs):
                    raise self._explain(error, obs) from None
                raise InputError(f"{error}. act_batch takes a first axis, or a list") from None
            count = len(leaves[0])
            own = [item_of(self._own_mask(obs), index, count) for index in range(count)]
        if isinstance(mask := from_tensor(mask), np.ndarray | list) and len(mask) != len(own):
            raise InputError(f"there are {len(own)} observations, and {len(mask)} masks")
        return self._completed(frames, own, [item_of(mask, i, len(own)) for i in range(len(own))])

    def _own_mask(self, obs: Any) -> Any:
        source = self._spec.mask
        return masks.fetch_mask(source, obs, {}, None) if source and source.place == "obs" else None

    def _completed(self, frames: Arrays, own: list[Any], given: list[Any]) -> Arrays:
        """Checks the frames, and adds the options that both kinds of mask allow."""
        source, actions = self._spec.mask, self._spec.actions
        if not all(np.isfinite(part).all() for part in frames.values()):
            raise InputError("the observation holds NaN or infinity")
        lacking = [one is None and other is None for one, other in zip(own, given, strict=True)]
        if source and any(lacking):
            raise InputError(
                "this policy was trained with an action mask, and needs it to keep to legal "
                f"actions. Pass mask={source.name}"
            )
        if all(lacking):
            return frames
        if not actions.choices:
            raise InputError("a mask was given, but every part of the action is continuous")
        legal = [
            masks.as_bits(np.array([masks.flatten_mask(m, actions, name) for m in each]), name)
            for name, each in ((source.name if source else "", own), ("`mask`", given))
        ]
        if not (actions.amounts or (legal[0] & legal[1]).any(axis=1).all()):
            raise InputError("the action mask allows nothing")
        return frames | {MASK: legal[0] & legal[1]}

    def _explain(self, error: InputError, obs: Any) -> InputError:
        if _is_from_reset(obs):
            return InputError(
                f"the policy got a tuple of {len(obs)} that ends in a dict, as reset and step "
                "return, and not the observation alone. Write `obs, info = env.reset()`, and "
                "pass obs"
            )
        if self._spec.is_multi_agent and isinstance(obs, Mapping):
            return InputError(f"{error}. With many agents, act takes one agent's observation")
        if "has shape" in str(error):
            return InputError(f"{error}. For several observations, use act_batch")
        return error


def _is_from_reset(obs: Any) -> bool:
    return isinstance(obs, tuple) and len(obs) in (2, 5) and isinstance(obs[-1], Mapping)
