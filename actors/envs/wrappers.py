"""Looks through an environment's wrappers for those that bear on a run."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorRewardWrapper, VectorWrapper

from repertory.actors.envs.batched.shapes import ForeignBatch
from repertory.protos.support.errors import warn_once


def layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the environment. Of a `SyncVectorEnv`, its first copy's too."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper | ForeignBatch):
        yield from layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        yield from layers(env.envs[0])
    elif isinstance(inner := getattr(env, "_env", None), gym.Env) and isinstance(env, VectorEnv):
        yield from layers(inner)  # ManiSkill's.


def extend_time_limits(env: gym.Env, steps: int) -> None:
    """A factory's own `gym.make` brings the registered limit, which would otherwise come first."""
    for layer in layers(env):
        if isinstance(layer, gym.wrappers.TimeLimit):
            layer._max_episode_steps = max(layer._max_episode_steps, steps)


def declared_step_limit(env: Any) -> int | None:
    """In the simulator's steps. Gymnasium, dm_control and PettingZoo each have a name for it."""
    names = "_max_episode_steps", "max_episode_steps", "step_limit", "max_cycles"
    holders = [*layers(env), getattr(env, "unwrapped", env)]
    limits = [getattr(holder, "__dict__", {}).get(name) for holder in holders for name in names]
    known = [each for each in limits if isinstance(each, Real) and 1 <= float(each) < math.inf]
    return math.ceil(min(map(float, known))) if known else None


def warn_of_wrappers(env: Any) -> None:
    for layer in layers(env):
        name = type(layer).__name__
        # Gymnasium and Stable-Baselines3 both name running statistics so, as do their imitators.
        statistics = " ".join(key for key in vars(layer) if key.endswith("_rms"))
        scales_rewards = "ret" in statistics or "rew" in statistics
        if statistics:
            own = "algo.scale_rewards" if scales_rewards else "algo.normalize_obs"
            warn_once(
                f"{name} keeps statistics in each copy of the environment, and they are not saved "
                f"with the policy. Leave it out: {own} does the same job, and is saved"
            )
        if scales_rewards or isinstance(layer, gym.RewardWrapper | VectorRewardWrapper):
            warn_once(
                f"Returns, --stop-return and the best policy use the wrapped rewards of {name}, "
                "not the task's own"
            )
