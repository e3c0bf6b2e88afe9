"""Early resets, which keep a young run's transitions near the task's initial states."""

import numpy as np

from repertory.actors.envs.environments import Environments, Step

# A restarted episode's mean length, about a young run's horizon, and the share that is left alone.
RESTART_STEPS, WHOLE_SHARE = 60, 1 / 8


class Restarts:
    """Cuts most copies' episodes short, at random.

    A poor policy spends most of a long episode where it has got stuck, and would learn to make the
    best of that. A few copies play on, since a reward may come late, and so does any whose reward
    stands still: it has yet to find one. A task that ends its own failures needs no restarts.
    """

    def __init__(self, envs: Environments, rng: np.random.Generator) -> None:
        self._envs, self._rng = envs, rng
        self._may_restart = np.arange(envs.copies) >= WHOLE_SHARE * envs.copies
        self._rewards = np.zeros(envs.copies)
        self._has_moved = np.zeros(envs.copies, bool)
        self._is_useful = envs.restarts_singly

    def step(self, actions: np.ndarray) -> Step:
        """Steps the environments, and restarts those that are drawn."""
        envs, shortest = self._envs, RESTART_STEPS / 2
        if not self._is_useful:
            return envs.step(actions)
        is_drawn = (self._rng.random(envs.copies) < 1 / shortest) & (envs.lengths >= shortest)
        step = envs.step(actions, is_drawn & self._may_restart & self._has_moved)
        self._has_moved, self._rewards = step.reward != self._rewards, step.reward.copy()
        self._is_useful = not (step.valid & (step.continuation == 0)).any()
        return step
