"""A curriculum: a goal that random play never finds starts out large, and shrinks with success."""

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
        radius = max(Needle.radius, 0.85 * status["attributes"]["radius"])
        report.run.set(env={"attributes": {"radius": radius}})


if __name__ == "__main__":
    repertory.train(
        env={"id": Needle, "max_episode_steps": 40, "attributes": {"radius": 1.4}},
        eval={"attributes": {"radius": Needle.radius}, "episodes": 20},
        run={"dir": "runs/needle", "resume": True, "stop_success": 0.95, "time_limit_s": 300},
        on_evaluation=advance,
    )
