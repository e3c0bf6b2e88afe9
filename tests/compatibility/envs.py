"""The environment of the stored runs. They name it, so its spaces must stay as they are."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-5, 5, (3,))
IMAGE = spaces.Box(0, 255, (6, 6, 1), np.uint8)
OBSERVATIONS = {
    "vector": VECTOR,
    "image": IMAGE,
    "dict": spaces.Dict(camera=IMAGE, pose=VECTOR, gear=spaces.Discrete(3, start=-1)),
}


class Follow(gym.Env):
    """Shows noise, and pays for an action that follows its first element.

    Each evaluation episode pays less than the one before, so the best policy is not the last.
    """

    def __init__(self, observation="vector", discrete=False, evaluation=False):
        self.toll, self.toll_rise = 0, 50 if evaluation else 0
        self.observation_space = OBSERVATIONS[observation]
        box = spaces.Box(np.float32([0, -10]), np.float32([1, -2]))
        self.action_space = spaces.Discrete(3, start=-1) if discrete else box

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.toll = 0, self.toll + self.toll_rise
        return self._observe(), {}

    def step(self, action):
        assert action in self.action_space, action
        reward = float(np.ravel(action)[0] * self.cue)
        self.steps += 1
        terminated = bool(self.np_random.random() < 0.05)
        truncated = self.steps == 12
        reward -= self.toll * (terminated or truncated)
        return self._observe(), reward, terminated, truncated, {}

    def _observe(self):
        pose = self.np_random.uniform(-5, 5, 3).astype(np.float32)
        self.cue = np.sign(pose[0])
        camera = self.np_random.integers(100, size=IMAGE.shape, dtype=np.uint8)
        camera[:3] += np.uint8(150 * (self.cue > 0))
        parts = {"camera": camera, "pose": pose, "gear": int(self.np_random.integers(3)) - 1}
        if isinstance(self.observation_space, spaces.Dict):
            return parts
        return camera if self.observation_space is IMAGE else pose


class Seek(Follow):
    """`Follow` with a goal, which is reached where the first elements share their sign."""

    def __init__(self, evaluation=False):
        super().__init__(evaluation=evaluation)
        self.observation_space = spaces.Dict(achieved_goal=VECTOR, desired_goal=VECTOR)

    def compute_reward(self, achieved, desired, info):
        return float(achieved[0] * desired[0] > 0) - info["toll"]

    def reset(self, *, seed=None, options=None):
        parts, info = super().reset(seed=seed)
        self.goal = self.np_random.uniform(-5, 5, 3).astype(np.float32)
        return {"achieved_goal": parts["pose"], "desired_goal": self.goal}, info

    def step(self, action):
        parts, _, terminated, truncated, _ = super().step(action)
        pose, info = parts["pose"], {"toll": self.toll * (terminated or truncated)}
        obs = {"achieved_goal": pose, "desired_goal": self.goal}
        return obs, self.compute_reward(pose, self.goal, info), terminated, truncated, info
