"""A discrete action and a continuous one: which club to take, and how hard to swing it.

repertory train --env golf:Golf --time-limit 60
python golf.py    # prints the best possible return
"""

from typing import Any

import gymnasium as gym
import numpy as np

# The metres that each club carries at a full swing, and the metres at which it is surest.
REACH = np.array([220.0, 320.0, 480.0])
SUITS = np.array([60.0, 120.0, 180.0])
SHOTS, NEAREST, FARTHEST = 5, 40.0, 200.0


def best_score(distance: Any) -> np.ndarray:
    """Of each club, with a perfect swing."""
    return 1 - abs(np.expand_dims(distance, -1) - SUITS) / 200


class Golf(gym.Env):
    """The same distance needs another swing with each club."""

    observation_space = gym.spaces.Box(NEAREST, FARTHEST, (1,))
    action_space = gym.spaces.Dict(club=gym.spaces.Discrete(3), swing=gym.spaces.Box(0, 1, ()))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.shots = 0
        return self._next_hole(), {}

    def step(self, action: dict[str, Any]) -> tuple[Any, float, bool, bool, dict]:
        club = action["club"]
        miss = abs(REACH[club] * action["swing"] - self.distance)
        reward = best_score(self.distance)[club] * np.exp(-((miss / 40) ** 2))
        self.shots += 1
        return self._next_hole(), reward, self.shots == SHOTS, False, {"is_success": miss < 10}

    def _next_hole(self) -> np.ndarray:
        self.distance = self.np_random.uniform(NEAREST, FARTHEST)
        return np.float32([self.distance])


def best_return() -> float:
    return SHOTS * float(best_score(np.linspace(NEAREST, FARTHEST, 10_001)).max(1).mean())


if __name__ == "__main__":
    print(f"{best_return():.3f}")
