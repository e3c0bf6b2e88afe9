"""A sum tree whose operations take whole batches."""

import numpy as np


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
        for _ in range(self._depth):
            # Sums are recomputed, since adding differences would let rounding errors pile up.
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
