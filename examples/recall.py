"""Tasks that need memory: a cue to recall, and a pendulum whose speed is hidden.

repertory train --env examples.recall:Cue --set algo.memory=gru --stop-success 0.99
repertory train --env examples.recall:pendulum --set algo.memory=gru --stop-return -200
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    """Shows −1 or 1, then only noise for some steps, and then asks which it was.

    The answer is action 0 or 1, or with `continuous`, an action's sign.
    """

    observation_space = spaces.Box(-1, 1, (3,))

    def __init__(self, continuous: bool = False, shortest: int = 20, longest: int = 30) -> None:
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.delays = shortest, longest + 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue, self.wait = self.np_random.choice([-1, 1]), self.np_random.integers(*self.delays)
        return self._observe(self.cue), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.wait -= 1
        if self.wait >= 0:
            return self._observe(0), 0.0, False, False, {}
        is_right = bool(np.all(action > 0)) == (self.cue > 0)
        return self._observe(0), 1.0 if is_right else -1.0, True, False, {"is_success": is_right}

    def _observe(self, cue: int) -> np.ndarray:
        return np.array([cue, self.wait == 0, self.np_random.uniform(-1, 1)], np.float32)


def pendulum() -> gym.Env:
    angle = spaces.Box(-1, 1, (2,))
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: obs[:2], angle)
