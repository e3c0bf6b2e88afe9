"""What our adapters of batched simulators have in common, and the staggering of first episodes."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

# Keys of `info`, for a simulator whose reward and ends are not what the learner should go by.
LEARNED_REWARD, LEARNED_DISCOUNT = "repertory_reward", "repertory_discount"


class Batch(VectorEnv):
    """One with a `max_episode_steps` of its own keeping truncates a copy's episode when its
    `episode_length_buf` reaches that."""

    episode_length_buf: np.ndarray

    def __init__(
        self,
        num_envs: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        mode: AutoresetMode,
        max_episode_steps: int | None,
    ) -> None:
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.metadata = {"autoreset_mode": mode}

    # Only for wrappers, and so on demand: a Box holds four arrays of the batch's size.
    def __getattr__(self, name: str) -> Any:
        if name not in ("observation_space", "action_space"):
            raise AttributeError(name)
        setattr(self, name, space := batch_space(getattr(self, f"single_{name}"), self.num_envs))
        return space


def stagger(env: VectorEnv, limit: int, rng: np.random.Generator) -> bool:
    """Gives each copy's episode a random age, if the simulator lets its clock be set.

    Otherwise the copies would all be at the same point of their episodes, and so would a long run
    of the newest transitions.
    """
    core: Any = env.unwrapped
    # Isaac Lab's and mjlab's name for the clock, and then ManiSkill's.
    clock = getattr(core, "episode_length_buf", getattr(core, "elapsed_steps", None))
    if getattr(clock, "shape", None) != (env.num_envs,) or clock is None:
        return False
    ages = rng.integers(limit, size=env.num_envs)
    if hasattr(clock, "new_tensor"):
        clock.copy_(clock.new_tensor(ages))
    elif isinstance(core, Batch):
        clock[:] = ages
    else:
        return False
    return True
