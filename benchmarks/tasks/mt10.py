"""Meta-World's MT10 on EnvPool's v3 tasks, with their default rewards, which are version 2.

As in its benchmark, the goal is observed, a one-hot names the task, and an episode succeeds if any
of its steps does.
"""

from typing import Any

import envpool
import gymnasium as gym
import numpy as np

TASKS = ("Reach", "Push", "PickPlace", "DoorOpen", "DrawerOpen", "DrawerClose")
TASKS += ("ButtonPressTopdown", "PegInsertSide", "WindowOpen", "WindowClose")


class MT10(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (39 + len(TASKS),))
    action_space = gym.spaces.Box(-1, 1, (4,))

    def __init__(self, env_index: int, seed: int) -> None:
        self._task = TASKS[env_index % len(TASKS)]
        self._one_hot = np.float32([each == self._task for each in TASKS])
        options = {"num_threads": 1, "partially_observable": False, "seed": seed % 2**31}
        self._pool = envpool.make_gymnasium(f"MetaWorld/{self._task}-v3", **options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._has_succeeded = False
        return self._observe(self._pool.reset()[0]), {"task": self._task}

    def step(self, action: np.ndarray) -> Any:
        obs, reward, terminated, truncated, info = self._pool.step(action[None])
        self._has_succeeded |= bool(info["success"][0])
        reported = {"is_success": self._has_succeeded}
        return self._observe(obs), reward[0], terminated[0], truncated[0], reported

    def _observe(self, obs: np.ndarray) -> np.ndarray:
        return np.concatenate([obs[0], self._one_hot], dtype=np.float32)
