"""Learns to run a tank from its operators' logs, and then goes live. From the repository's root:

python -m examples.tank_logs
"""

import gymnasium as gym
import numpy as np

import repertory


class Tank(gym.Env):
    """Keep the level at 1, by the outlet's valve."""

    observation_space = gym.spaces.Box(0, 3, (2,))
    action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.inflow, self.time = *self.np_random.uniform([0, 0.2], [2, 0.8]), 0
        return np.float32([self.level, self.inflow]), {}

    def step(self, action):
        self.level = np.clip(self.level + 0.2 * (self.inflow - action[0]), 0, 3)
        self.time += 1
        obs = np.float32([self.level, self.inflow])
        return obs, -abs(self.level - 1), False, self.time == 50, {}


def read_logs(shifts=200):
    """Stands for `pandas.read_csv`. Each shift's operator has a habit of their own."""
    tank, rng, rows = Tank(), np.random.default_rng(0), []
    for shift in range(shifts):
        (level, inflow), habit = tank.reset(seed=shift)[0], rng.normal(0.5, 0.15)
        for _ in range(50):
            valve = np.clip(habit + 0.3 * (level - 1) + rng.normal(0, 0.1), 0, 1)
            following, reward, *_ = tank.step([valve])
            rows.append((shift, level, inflow, valve, reward))
            level = following[0]
    names = "episode", "level", "inflow", "valve", "reward"
    return dict(zip(names, np.transpose(rows), strict=True))


if __name__ == "__main__":
    columns = {"observation": ["level", "inflow"], "action": "valve"}
    repertory.create_dataset("tank-logs-v0", read_logs(), env=Tank, truncate=True, **columns)
    offline = {"datasets": "tank-logs-v0", "updates": 5000}
    result = repertory.train(env=Tank, offline=offline, run={"env_steps": 10_000, "inline": True})
    scores = result.curves.evaluations
    print(f"offline {scores.returns[scores.env_steps == 0][-1]:.1f}, live {result.eval_return:.1f}")
