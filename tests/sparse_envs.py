"""Environments for overridden actions, demonstrations and memory."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from examples.recall import Cue


class Filtered(gym.Env):
    """Holds a speed to 6, and says so only when it does."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(0, 10, (1,))

    def __init__(self, only_on_odd=False):
        self.only_on_odd = only_on_odd

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.steps += 1
        is_held = action[0] > 6 and (self.steps % 2 or not self.only_on_odd)
        info = {"executed_action": np.float32([6])} if is_held else {}
        return np.zeros(1, "f"), 6.0 if is_held else action[0], False, self.steps == 4, info


def filtered_batch(mode):
    return SyncVectorEnv([Filtered] * 3, autoreset_mode=mode)


class FilteredTeam:
    possible_agents = agents = ("a", "b")

    def __init__(self):
        self.cars = {agent: Filtered() for agent in self.agents}

    def observation_space(self, agent):
        return Filtered.observation_space

    def action_space(self, agent):
        return Filtered.action_space

    def reset(self, seed=None, options=None):
        return {agent: car.reset()[0] for agent, car in self.cars.items()}, {}

    def step(self, actions):
        each = {agent: self.cars[agent].step(action) for agent, action in actions.items()}
        return tuple({agent: own[part] for agent, own in each.items()} for part in range(5))

    def close(self):
        pass


class Lock(gym.Env):
    """Opens for one sequence of keys, and jams at any other. The last key is never legal."""

    def __init__(self, length=10, masked=None):
        self.length, self.masked = length, masked
        self.observation_space = spaces.Discrete(length + 1)
        self.action_space = spaces.Discrete(5, start=1)
        if masked == "method":
            self.action_masks = lambda: np.array([1, 1, 1, 1, 0], bool)

    @staticmethod
    def key(place):
        return int(place) * 3 % 4 + 1

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.place, self.info()

    def step(self, action):
        is_right = action == self.key(self.place)
        self.place += int(is_right)
        is_open = self.place == self.length
        return self.place, float(is_open), is_open or not is_right, False, self.info()

    def info(self):
        mask = {"action_mask": np.int8([1, 1, 1, 1, 0])} if self.masked == "info" else {}
        return {"is_success": self.place == self.length} | mask


class PictureCue(Cue):
    """The cue as a picture, beside the rest."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        view = spaces.Box(0, 255, (6, 6, 2), np.uint8)
        self.observation_space = spaces.Dict(view=view, rest=spaces.Box(-1, 1, (2,)))

    def _observe(self, cue):
        return {
            "view": np.full((6, 6, 2), 100 * (cue + 1), "uint8"),
            "rest": super()._observe(cue)[1:],
        }
