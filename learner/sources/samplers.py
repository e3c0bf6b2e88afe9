"""Ways to choose slots on the learner's device, in operations that can be recorded."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from repertory.learner.sources.source import upload
from repertory.protos.data import FIRST_PRIORITY, MAX_PRIORITY, MIN_PRIORITY

# A wide tree is a shallow one, and each level costs a few kernels.
FAN_OUT = 16


class UniformSampler:
    """Draws evenly from up to `spans` runs of slots."""

    def __init__(self, spans: int, device: torch.device) -> None:
        # For each run: the transitions before it, and the slots skipped since the last run.
        self._runs = torch.zeros(2, spans, dtype=torch.int64, device=device)
        self._rows = torch.zeros((), dtype=torch.float64, device=device)

    def cover(self, spans: list[slice]) -> None:
        runs, rows, end = np.zeros(self._runs.shape, np.int64), 0, 0
        for index, span in enumerate(spans):
            runs[:, index] = rows, span.start - end
            rows, end = rows + span.stop - span.start, span.stop
        self._runs.copy_(upload(runs, self._runs.device))
        self._rows.fill_(rows)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Slots [count]."""
        # In float64, since float32's 24 bits would favour some slots of a large replay buffer.
        ranks = (self._rows.new_empty(count).uniform_(generator=generator) * self._rows).long()
        rows_before, skipped = self._runs
        return ranks + ((ranks[:, None] >= rows_before) * skipped).sum(1)


class PrioritizedSampler:
    """A sum tree over masses, each a priority^alpha. An empty slot's mass is 0.

    Each level is [nodes, FAN_OUT], and its rows' sums are the level above. Sums are recomputed
    from the children, since adding differences would let rounding errors pile up.
    """

    def __init__(self, capacity: int, alpha: float, device: torch.device) -> None:
        self._alpha = alpha
        self._levels: list[Tensor] = []
        while capacity > 1 or not self._levels:
            capacity = -(-capacity // FAN_OUT)
            self._levels.append(torch.zeros(capacity, FAN_OUT, device=device))
        self.masses = self._levels[0].view(-1)
        self.highest_mass = torch.zeros((), device=device)
        self._children = torch.arange(FAN_OUT, device=device)
        self._path: list[Tensor] = []

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Slots [count]."""
        # A fresh number at each level, so that float32 is enough for a buffer of any size.
        uniforms = self.masses.new_empty(len(self._levels), count, 1).uniform_(generator=generator)
        self._path = [self._children.new_zeros(count)]
        for level, uniform in zip(self._levels[::-1], uniforms, strict=True):
            masses = level.index_select(0, self._path[0])
            ends = masses.cumsum(1)
            # The last child with mass that starts by the mark. No rounding can pick an empty one.
            reached = (ends - masses <= uniform * ends[:, -1:]) & (masses > 0)
            self._path.insert(0, self._path[0] * FAN_OUT + (reached * self._children).amax(1))
        return self._path[0]

    def report(self, priorities: Tensor) -> None:
        """Sets the priorities [count] of the slots last drawn."""
        slots, *ancestors = self._path
        masses = priorities.clamp(MIN_PRIORITY, MAX_PRIORITY) ** self._alpha
        self.highest_mass.copy_(torch.maximum(self.highest_mass, masses.amax()))
        # A slot drawn twice gets the mean. On a GPU, a plain scatter would keep either value.
        self.masses.scatter_(0, slots, 0).scatter_add_(0, slots, torch.ones_like(masses))
        shares = masses / self.masses.index_select(0, slots)
        self.masses.scatter_(0, slots, 0).scatter_add_(0, slots, shares)
        for (lower, upper), nodes in zip(pairwise(self._levels), ancestors, strict=False):
            upper.view(-1).scatter_(0, nodes, lower.index_select(0, nodes).sum(1))

    def clear(self, slots: slice) -> None:
        self.masses[slots].zero_()
        self._add_up(slots)

    def fill(self, slots: slice, stored: np.ndarray) -> np.ndarray:
        """The first slots get the `stored` priorities, and the rest the highest so far. Returns
        the masses of the first."""
        masses = (stored.clip(MIN_PRIORITY, MAX_PRIORITY) ** self._alpha).astype(np.float32)
        self.highest_mass.clamp_(min=float(masses[stored != FIRST_PRIORITY].max(initial=0)))
        unreported = (self.highest_mass == 0) * FIRST_PRIORITY**self._alpha
        self.masses[slots] = self.highest_mass + unreported
        self.masses[slots][: len(masses)] = upload(masses, self.masses.device)
        self._add_up(slots)
        return masses

    def _add_up(self, nodes: slice) -> None:
        for lower, upper in pairwise(self._levels):
            nodes = slice(nodes.start // FAN_OUT, -(-nodes.stop // FAN_OUT))
            upper.view(-1)[nodes] = lower[nodes].sum(1)
