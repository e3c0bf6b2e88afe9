"""Environments whose task can be changed or named."""

import gymnasium as gym
import numpy as np


class Dial(gym.Env):
    """Each of its four steps pays `level`."""

    observation_space = gym.spaces.Box(-10, 10, (2,))
    action_space = gym.spaces.Box(-5, 5, (1,))
    level = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([0, self.level]), {}

    def step(self, action):
        self.steps += 1
        info = {"cost": 2, "ending": "a $\\x$\n{b}", "length": 7}
        return np.float32([self.steps, self.level]), self.level, False, self.steps == 4, info


def dials():
    return gym.vector.SyncVectorEnv([Dial] * 3)


class Chores(gym.Env):
    """One step, whose best action has the task's sign. The two tasks pay in very different units,
    and one of them is rare."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = 1 if self.np_random.random() < 0.8 else -1
        return np.float32([self.sign]), {"job": "dear" if self.sign > 0 else "cheap"}

    def step(self, action):
        miss = abs(action[0] - self.sign / 2)
        reward = -miss * (1e4 if self.sign > 0 else 1e-2)
        return np.float32([self.sign]), reward, True, False, {"is_success": miss < 0.15}


class Countless(Dial):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"job": int(self.np_random.integers(10**6))}
