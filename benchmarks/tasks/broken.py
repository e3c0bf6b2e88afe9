"""Wrappers that break a task as users' mistakes do, and one that reports when it is steered."""

import os
import time
from pathlib import Path
from typing import Any

import gymnasium as gym


class Frozen(gym.Wrapper):
    """It forgets to update its observation."""

    def reset(self, **options: Any) -> Any:
        obs, info = super().reset(**options)
        self._obs = obs.copy()
        return self._obs, info

    def step(self, action: Any) -> Any:
        return self._obs, *super().step(action)[1:]


class Paid(gym.RewardWrapper):
    def __init__(self, env: gym.Env, factor: float = 1, constant: float = 0) -> None:
        super().__init__(env)
        self._factor, self._constant = factor, constant

    def reward(self, reward: Any) -> float:
        return self._factor * float(reward) + self._constant


class Scrambled(gym.ActionWrapper):
    """The policy's action never reaches the simulator."""

    def action(self, action: Any) -> Any:
        return self.action_space.sample()


class Slow(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.004)
        return super().step(action)


class Witness(Slow):
    """Notes when `mark`, a folder, is set."""

    @property
    def mark(self) -> str:
        return ""

    @mark.setter
    def mark(self, folder: str) -> None:
        (Path(folder) / str(os.getpid())).write_text(str(time.time()))
