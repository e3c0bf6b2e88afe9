"""A curriculum: a goal that random play never finds starts out large, and shrinks as it is learned.

python curriculum.py [RUN_DIR]
"""

import sys

import gymnasium as gym
import numpy as np

import repertory


class Needle(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (8,))
    radius = 0.15

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 8)
        return np.float32(self.place), {}

    def step(self, action):
        self.place = np.clip(self.place + 0.15 * action, -1, 1)
        found = bool(np.linalg.norm(self.place - 0.3) < self.radius)
        return np.float32(self.place), float(found), found, False, {"is_success": found}


def advance(report):
    status = report.run.status()
    if (status["episode_success_rate"] or 0) > 0.7:
        report.run.set(
            env={"attributes": {"radius": max(0.15, 0.85 * status["attributes"]["radius"])}}
        )


if __name__ == "__main__":
    env = {"id": Needle, "max_episode_steps": 40, "attributes": {"radius": 1.4}}
    final_task = {"attributes": {"radius": 0.15}, "episodes": 20}
    run = {"dir": (*sys.argv, "runs/needle")[1], "resume": True, "stop_success": 0.95}
    repertory.train(env=env, eval=final_task, run=run, on_evaluation=advance)
