"""An environment whose transitions are as wide as Humanoid's, and cost what its user chooses."""

import time
from typing import Any

import gymnasium as gym
import numpy as np

OBSERVATIONS, ACTIONS = 348, 17
ROW_BYTES = 4 * (2 * OBSERVATIONS + ACTIONS + 2)
EPISODE_STEPS = 200


class Noise(gym.Env):
    """Random observations. A step keeps the core busy for `step_s`, as a simulator would."""

    observation_space = gym.spaces.Box(0, 1, (OBSERVATIONS,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (ACTIONS,), np.float32)

    def __init__(self, step_s: float = 0) -> None:
        self._step_s = step_s

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._steps = 0
        return self.np_random.random(OBSERVATIONS, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        until = time.perf_counter() + self._step_s
        while time.perf_counter() < until:
            pass
        self._steps += 1
        obs = self.np_random.random(OBSERVATIONS, np.float32)
        return obs, float(action[0]), False, self._steps >= EPISODE_STEPS, {}
