"""The discounted returns that really followed an actor's steps, to compare Q with."""

import numpy as np

from repertory.actors.envs.environments import Step


class RealizedValue:
    """Sums the discounted return from every step, without keeping any.

    A reward is in the return of each earlier step of its episode, so it counts 1 + γ + γ² + ...
    times. Past a truncation, the last reward is taken to go on.
    """

    def __init__(self, streams: int) -> None:
        self.gamma = 0.99
        self._weights, self._sums, self._steps = np.zeros((3, streams))
        self._total, self._count = 0.0, 0.0

    def add(self, step: Step) -> None:
        rewards = np.where(step.valid, step.reward, 0)
        self._weights += step.valid
        self._sums += rewards * self._weights
        self._steps += step.valid
        self._weights *= self.gamma * step.continuation
        if np.count_nonzero(last := step.last):
            tails = rewards * self._weights / (1 - self.gamma) if self.gamma < 1 else 0
            is_counted = last & ~step.dropped
            self._total += float((self._sums + tails)[is_counted].sum())
            self._count += float(self._steps[is_counted].sum())
            self._weights[last] = self._sums[last] = self._steps[last] = 0

    def take(self) -> tuple[float, float]:
        """Over the episodes that have ended since the last call: the sum, and their steps."""
        taken, self._total, self._count = (self._total, self._count), 0.0, 0.0
        return taken
