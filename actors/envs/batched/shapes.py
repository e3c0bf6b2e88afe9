"""Recognises batched simulators that are no `VectorEnv`, or do not say when they reset.

Isaac Lab's and mjlab's environments have `is_vector_env`, and reset within the step. ManiSkill's
have only `num_envs` and the spaces of one copy, and leave resets to their caller.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from repertory.actors.envs.batched.base import Batch
from repertory.actors.envs.encoding import each_leaf, from_tensor


def is_batch(env: Any) -> bool:
    if isinstance(env, VectorEnv) or _attribute(env, "is_vector_env"):
        return True
    single = _attribute(env, "single_observation_space")
    # A wrapper may have made one ordinary environment of a batch of one.
    return bool(_attribute(env, "num_envs")) and single not in (
        None,
        _attribute(env, "observation_space"),
    )


def as_vector_env(env: Any) -> VectorEnv:
    if type(env).__name__ == "GymnaxToVectorGymWrapper":  # It may call a time-out a termination.
        from repertory.actors.envs.batched.functional import from_gymnax

        return from_gymnax(env._env, env.env_params, env.num_envs)
    return env if isinstance(env, VectorEnv) else ForeignBatch(env)


class ForeignBatch(Batch):
    """A simulator in the shape of Isaac Lab, mjlab or ManiSkill."""

    def __init__(self, env: Any) -> None:
        self.env = env
        config = _attribute(env, "cfg")
        if hasattr(config, "compute_final_obs"):  # Isaac Lab keeps them only if it is asked to.
            config.compute_final_obs = True
        self._is_maniskill = not _attribute(env, "is_vector_env")
        self._resets_itself = not self._is_maniskill and getattr(config, "auto_reset", True)
        metadata = getattr(env, "metadata", {})
        declared = metadata.get("autoreset_mode") if self._resets_itself else None
        super().__init__(
            int(_attribute(env, "num_envs")),
            _as_gymnasiums(_attribute(env, "single_observation_space")),
            _as_gymnasiums(_attribute(env, "single_action_space")),
            declared or AutoresetMode.SAME_STEP,
            _attribute(env, "max_episode_length"),
        )
        self.metadata = metadata | self.metadata
        self.render_mode = getattr(env, "render_mode", None)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, **{"options": options} if options else {})

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = result = self.env.step(actions)
        if self._resets_itself or not (done := terminated | truncated).any():
            return result
        final, *outcome, final_info = each_leaf(_copied, (obs, reward, terminated, truncated, info))
        copies = done.nonzero()[:, 0] if hasattr(done, "detach") else done.nonzero()[0]
        which = {"options": {"env_idx": copies}} if self._is_maniskill else {"env_ids": copies}
        obs, info = self.env.reset(**which)
        return obs, *outcome, {**info, "final_obs": final, "final_info": final_info}

    def render(self) -> Any:
        picture = from_tensor(self.env.render())
        return tuple(picture) if np.ndim(picture) == 4 else picture

    def close_extras(self, **kwargs: Any) -> None:
        if close := getattr(self.env, "close", None):
            close()


def _attribute(env: Any, name: str) -> Any:
    """Of the outermost layer that has it, or None."""
    while isinstance(env, gym.Wrapper) and not hasattr(env, name):
        env = env.env
    return getattr(env, name, None)


def _as_gymnasiums(space: Any) -> Any:
    """mjlab has a Box and a Dict of its own."""
    if isinstance(space, spaces.Space) or type(space).__module__.partition(".")[0] == "gym":
        return space
    if isinstance(children := getattr(space, "spaces", None), Mapping):
        return spaces.Dict({key: _as_gymnasiums(child) for key, child in children.items()})
    if not hasattr(space, "low"):
        return space
    low, high = (np.full(space.shape, end, space.dtype) for end in (space.low, space.high))
    return spaces.Box(low, high, dtype=low.dtype.type)


def _copied(value: Any) -> Any:
    if hasattr(value, "detach"):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value
