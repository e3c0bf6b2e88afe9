"""Ordinary tasks on which tuned defaults tend to fail, and disguises for any task."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Saver(gym.Env):
    """Each day a coin is spent for 1, or saved for `interest` on the last."""

    observation_space = spaces.Box(0, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, days=50, interest=2):
        self.days, self.interest = days, interest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = self.saved = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.day, self.saved = self.day + 1, self.saved + int(action)
        is_over = self.day == self.days
        reward = 1.0 - int(action) + self.interest * self.saved * is_over
        return np.float32([self.day, self.saved]) / self.days, reward, is_over, False, {}


class Gates(gym.Env):
    """Narrow gates in a row. A miss ends the episode, and only the last gate pays."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)
    PLACES = (0.5, -0.4, 0.1, -0.6, 0.7, -0.1, 0.4, -0.7, 0.2, -0.3)

    def __init__(self, gates=5, width=0.4):
        self.gates, self.width = gates, width
        self.observation_space = spaces.Box(0, 1, (gates,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.gate = 0
        return np.eye(self.gates, dtype=np.float32)[0], {}

    def step(self, action):
        has_passed = bool(abs(action[0] - self.PLACES[self.gate]) < self.width / 2)
        self.gate += 1
        has_won = has_passed and self.gate == self.gates
        obs = np.eye(self.gates, dtype=np.float32)[min(self.gate, self.gates - 1)]
        return obs, float(has_won), has_won or not has_passed, False, {}


class Disguised(gym.Env):
    """The task `name` in other units, or with more inputs, and with no declared length."""

    def __init__(self, name, pay=1, base=0, obs_unit=1, action_unit=1, still=0, noisy=0):
        self.env, self.pay, self.base = gym.make(name), pay, base
        self.obs_unit, self.action_unit, self.still, self.noisy = (
            obs_unit,
            action_unit,
            still,
            noisy,
        )
        size = self.env.observation_space.shape[0] + still + noisy
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = own = self.env.action_space
        if isinstance(own, spaces.Discrete):  # It has no unit.
            self.action_unit = 1
        elif action_unit != 1:
            self.action_space = spaces.Box(own.low * action_unit, own.high * action_unit)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if seed is None else seed + 1)
        obs, info = self.env.reset(seed=seed)
        return self.show(obs), info

    def step(self, action):
        action = action if self.action_unit == 1 else action / self.action_unit
        obs, reward, *rest = self.env.step(action)
        return self.show(obs), reward * self.pay + self.base, *rest

    def show(self, obs):
        more = np.full(self.still, 7.0), self.np_random.standard_normal(self.noisy)
        return np.concatenate([obs * self.obs_unit, *more], dtype=np.float32)


class Chase(gym.Env):
    """A point is steered to the origin, and pays for its distance."""

    observation_space, action_space = spaces.Box(-3, 3, (2,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.place, {}

    def step(self, action):
        self.place = np.clip(self.place + 0.1 * action, -3, 3)
        return self.place, -float(np.linalg.norm(self.place)), False, False, {}


class Thermostat(gym.Env):
    """A room is cooled, left alone or heated, and pays for being off its set point."""

    observation_space, action_space = spaces.Box(-5, 5, (1,)), spaces.Discrete(3)

    def __init__(self, step_s=0):
        self.step_s = step_s

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.error = self.np_random.uniform(-2, 2)
        return np.float32([self.error]), {}

    def step(self, action):
        if self.step_s:
            time.sleep(self.step_s)
        self.error = min(
            max(self.error + 0.3 * (action - 1) + self.np_random.normal(0, 0.05), -5), 5
        )
        return np.float32([self.error]), -abs(self.error), False, False, {}


for task in Chase, Thermostat:
    gym.register(f"{task.__name__}-v0", task, max_episode_steps=50)
