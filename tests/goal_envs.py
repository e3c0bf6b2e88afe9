"""Goal environments, and the wrappers that users put around them."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from examples.bit_flipping import BitFlipping

_episodes = itertools.count()


class Track(gym.Env):
    """Achieves (episode, step) at each step, so that a relabelled goal tells where it came from.

    It reuses its arrays and its `info`, as fast simulators do.
    """

    def __init__(self, longest=6, crash_at=None, nan_at=None):
        pair = spaces.Box(-1, np.inf, (2,), np.float64)
        self.observation_space = spaces.Dict(
            observation=pair, achieved_goal=pair, desired_goal=pair
        )
        self.action_space = spaces.Box(-1, 1, (1,))
        self.longest, self.crash_at, self.nan_at = longest, crash_at, nan_at
        self.place, self.goal, self.info = np.zeros(2), -np.ones(2), {}

    def compute_reward(self, achieved, desired, info):
        return float(np.array_equal(achieved, desired)) - info["toll"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:] = next(_episodes), 0
        self.length = self.np_random.integers(1, self.longest + 1)
        return self.observe(), {}

    def step(self, action):
        self.place[1] += 1
        step = self.place[1]
        self.info["toll"] = step / 8
        has_crashed = step == self.crash_at
        reward = Track.compute_reward(self, self.place, self.goal, self.info) - 5 * has_crashed
        reward = np.nan if step == self.nan_at else reward
        return self.observe(), reward, has_crashed, step >= self.length, self.info

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}


class EndingTrack(Track):
    def compute_terminated(self, achieved, desired, info):
        return np.array_equal(achieved, desired)


class AbstractTrack(Track):
    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


class BatchTrack(Track):
    """As Stable-Baselines3 asks for it."""

    def compute_reward(self, achieved, desired, infos):
        return (achieved == desired).all(axis=1) - np.array([info["toll"] for info in infos])


class SilentTrack(Track):
    compute_reward = None


class DeafTrack(Track):
    def compute_reward(self, achieved, desired, info):
        return -float(np.linalg.norm(achieved - self.goal))


class FussyTrack(Track):
    def compute_reward(self, achieved, desired, info):
        return float(np.array_equal(achieved, desired) and info["toll"] > 9)


class QuietBits(BitFlipping):
    """Has no `compute_terminated`, like Panda's tasks. With `ends`, a success terminates."""

    compute_terminated = None

    def __init__(self, ends):
        super().__init__(bits=3)
        self.ends = ends

    def compute_reward(self, achieved, desired, info):
        return -float(np.any(achieved != desired))

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated and self.ends, truncated, info


def tracks(mode, **kwargs):
    return SyncVectorEnv([lambda: EndingTrack(**kwargs)] * 3, autoreset_mode=mode)


class Lamps(gym.Env):
    """Its goals are a picture and a number."""

    def __init__(self):
        goal = spaces.Dict(
            lamp=spaces.Discrete(5, start=1), view=spaces.Box(0, 255, (6, 6, 1), np.uint8)
        )
        self.observation_space = spaces.Dict(achieved_goal=goal, desired_goal=goal)
        self.action_space = spaces.Discrete(4, start=1)

    def compute_reward(self, achieved, desired, info):
        return float(achieved["lamp"] == desired["lamp"])

    def reset(self, *, seed=None, options=None):
        return self.observe(1), {}

    def step(self, action):
        return self.observe(action), 0.0, False, action == 4, {}

    def observe(self, lamp):
        achieved, desired = ({"lamp": n, "view": np.full((6, 6, 1), n, "uint8")} for n in (lamp, 5))
        return {"achieved_goal": achieved, "desired_goal": desired}


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class DoubledThroughout(Doubled):
    def compute_reward(self, achieved, desired, info):
        return 2 * self.env.compute_reward(achieved, desired, info)


class Rescaled(gym.ObservationWrapper):
    def __init__(self, env, key):
        super().__init__(env)
        self.key = key

    def observation(self, obs):
        return obs | {self.key: obs[self.key] / 2}
