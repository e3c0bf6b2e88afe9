"""Samplers, which choose the slots that a shard returns: uniformly, by age or by priority."""

import numpy as np

from repertory.protos.data import MAX_PRIORITY, MIN_PRIORITY, Recency
from repertory.replay_server.sum_tree import SumTree


class UniformSampler:
    """Draws every filled slot with the same chance."""

    def mass(self, size: int) -> float:
        return float(size)

    def draw(self, count: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Returns slots, and the chance of each in one draw."""
        return rng.integers(size, size=count), np.full(count, 1 / size)

    def set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Priorities make no difference here."""

    def get(self, slots: np.ndarray) -> np.ndarray | None:
        return None


def draw_ages(
    count: int, size: int, recency: Recency, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """How many rows are newer than each one drawn, and the chance of each in one draw."""
    recent, share = min(recency.rows, size), recency.share
    ages = rng.integers(np.where(rng.random(count) < share, recent, size))
    return ages, (1 - share) / size + (ages < recent) * share / recent


class PrioritizedSampler:
    """Draws slots in proportion to priority^alpha."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self._tree = SumTree(capacity)
        self._alpha = alpha

    def mass(self, size: int) -> float:
        return self._tree.total

    def draw(self, count: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        total = self._tree.total
        # Sorted masses walk the tree in memory order. The shuffle makes the draws exchangeable.
        slots = self._tree.find(np.sort(rng.random(count)) * total)
        rng.shuffle(slots)
        return slots, self._tree.get(slots) / total

    def set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self._tree.set(slots, priorities.clip(MIN_PRIORITY, MAX_PRIORITY) ** self._alpha)

    def get(self, slots: np.ndarray) -> np.ndarray | None:
        return self._tree.get(slots) ** (1 / self._alpha) if self._alpha else None
