"""The largest rewards and observations in the replay buffer, which a sample would often miss."""

import numpy as np

from repertory.protos.data import Arrays, Rows
from repertory.protos.rows import OBSERVATION_ROLES
from repertory.protos.spec import VECTOR

KEPT = 64


class LargestRewards:
    """The largest rewards seen. `sizes` holds up to `KEPT` magnitudes above 0, the largest first.
    Each transition counts once."""

    def __init__(self) -> None:
        self.sizes = np.zeros(0)
        self._keys = np.zeros((0, 3), np.int64)

    @property
    def peak(self) -> float:
        return float(self.sizes[0]) if len(self.sizes) else 0.0

    def add(self, rewards: np.ndarray, keys: np.ndarray | None = None) -> None:
        """`keys` [N, 3] tell transitions apart. Without them, every transition is a new one."""
        sizes = np.abs(rewards).max(tuple(range(1, rewards.ndim)))
        is_large = sizes > (self.sizes[-1] if len(self.sizes) == KEPT else 0)
        if not is_large.any():
            return
        sizes = np.concatenate([self.sizes, sizes[is_large]])
        if keys is None:
            self.sizes = -np.sort(-sizes)[:KEPT]
            return
        keys, firsts = np.unique(np.concatenate([self._keys, keys[is_large]]), True, axis=0)
        order = np.argsort(-sizes[firsts])[:KEPT]
        self.sizes, self._keys = sizes[firsts][order], keys[order]


class ObservationPeaks:
    """The largest magnitude [D] of each element of the observation's vectors, by part."""

    def __init__(self) -> None:
        self._peaks: Arrays = {}

    def add(self, rows: Rows) -> None:
        for name, column in rows.items():
            role, _, part = name.partition(".")
            if role in OBSERVATION_ROLES and part.endswith(VECTOR):
                # NumPy is slow to reduce over many short rows.
                peaks = np.abs(column.reshape(-1, column.shape[-1]).T, order="C").max(1)
                self._peaks[part] = np.maximum(peaks, self._peaks.get(part, 0))

    def take(self) -> Arrays:
        """Those of the transitions added since the last call."""
        peaks, self._peaks = self._peaks, {}
        return peaks
