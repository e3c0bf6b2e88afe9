"""Samplers, which choose the slots that a shard returns: uniformly, by age or by priority."""

import numpy as np

from repertory.protos.data import MAX_PRIORITY, MIN_PRIORITY, Recency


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
    """How many transitions are newer than each one drawn, and its probability in one draw."""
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


class SumTree:
    """A binary tree of sums, for drawing slots in proportion to their values.

    Node 1 is the root, and node i has children 2i and 2i + 1.
    """

    def __init__(self, capacity: int) -> None:
        self._depth = max(capacity - 1, 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._nodes = np.zeros(2 * self._first_leaf)

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    def get(self, slots: np.ndarray) -> np.ndarray:
        return self._nodes[slots + self._first_leaf]

    def set(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Where a slot is repeated, its last value stays."""
        nodes = slots + self._first_leaf
        self._nodes[nodes] = values
        first, last = (nodes.min(), nodes.max()) if len(nodes) else (0, 0)
        # Sums are recomputed, since adding differences would let rounding errors pile up.
        for _ in range(self._depth):
            first, last = first >> 1, last >> 1
            if last - first < 4 * len(nodes):  # So close together, it is quicker to do them all.
                children = self._nodes[2 * first : 2 * last + 2]
                np.add(children[::2], children[1::2], out=self._nodes[first : last + 1])
                continue
            left = nodes & ~1
            nodes = nodes >> 1
            self._nodes[nodes] = self._nodes.take(left) + self._nodes.take(left + 1)

    def find(self, masses: np.ndarray) -> np.ndarray:
        """The slot in which the running sum passes each mass. It is never a slot of value 0."""
        nodes = np.ones(len(masses), np.int64)
        for _ in range(self._depth):
            nodes <<= 1
            left = self._nodes.take(nodes)
            go_right = (masses >= left) & (self._nodes.take(nodes + 1) > 0)
            masses = masses - left * go_right
            nodes += go_right
        return nodes - self._first_leaf
