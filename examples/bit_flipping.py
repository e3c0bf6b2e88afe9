"""The bit-flipping task of the hindsight paper: random play all but never finds its reward.

repertory train --env examples.bit_flipping:BitFlipping --stop-success 0.95
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlipping(gym.Env):
    """An action flips one bit. Each step costs 1, until all bits match the goal."""

    def __init__(self, bits: int = 15) -> None:
        word = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=word, desired_goal=word)
        self.action_space = spaces.Discrete(bits)
        self.max_episode_steps = bits

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> float:
        return 0.0 if self.compute_terminated(achieved, desired, info) else -1.0

    def compute_terminated(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> bool:
        return np.array_equal(achieved, desired)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.max_episode_steps))
        self.steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.bits[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.bits, self.goal, {})
        is_done, is_late = reward == 0, self.steps >= self.max_episode_steps
        return self._observe(), reward, is_done, is_late, {"is_success": is_done}

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}
