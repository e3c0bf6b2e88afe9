"""A copy of the whole replay buffer on the learner's device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from repertory.learner.sources.extremes import LargestRewards, ObservationPeaks
from repertory.learner.sources.frames import FramePool
from repertory.learner.sources.samplers import PrioritizedSampler, UniformSampler
from repertory.learner.sources.source import Columns
from repertory.learner.sources.table import Table
from repertory.protos.data import Recency, Rows, Tail, count_rows
from repertory.protos.rows import Column, Schema
from repertory.protos.support.errors import DivergedError, InputError

# Room for frames beyond those expected: the first of each episode, and of each env's oldest stack.
SPARE_FRAMES = 1.08
# A mass, its share of the sums above it, and the mass that the shard knows.
_PRIORITY_BYTES = 9


class OutgrownError(MemoryError):
    """Transitions bring more frames than the copy has room for."""

    def __init__(self, images_per_row: float) -> None:
        super().__init__(f"each transition brings {images_per_row:.1f} new images")
        self.images_per_row = images_per_row


class CopyPlan(NamedTuple):
    """What a copy must hold."""

    schema: Schema
    capacities: Sequence[int]  # of each shard
    alpha: float  # the exponent on priorities, or 0 to draw uniformly
    # How many transitions show a frame in one column.
    frame_sharing: int = 1
    # New images that a transition brings, on average. Short episodes bring more than one.
    images_per_row: float = 1.0
    recency: Recency | None = None  # of draws without priorities

    @property
    def image_parts(self) -> list[list[Column]]:
        """The columns that share frames."""
        parts = dict.fromkeys(column.part for column in self.schema.images)
        return [[column for column in self.schema.images if column.part == part] for part in parts]

    def frames(self, image: Column) -> int:
        """How many frames of this part to make room for."""
        images = sum(self.capacities) * self.images_per_row * SPARE_FRAMES
        return math.ceil(images * image.shape[0] / self.frame_sharing)

    @property
    def size_bytes(self) -> int:
        rows = sum(self.capacities)
        row_bytes = self.schema.with_digests().row_bytes + _PRIORITY_BYTES * bool(self.alpha)
        pools = (FramePool.size_bytes(c, rows, self.frames(c[0])) for c in self.image_parts)
        return rows * row_bytes + sum(pools)


@dataclass
class _Ring:
    """One shard's slots. It holds the transitions with insert numbers from `first` up to `stop`."""

    offset: int
    capacity: int
    first: int = 0
    stop: int = 0

    def __len__(self) -> int:
        return self.stop - self.first

    def newest(self, count: int) -> list[slice]:
        return self.spans(self.stop - count, self.stop)

    def slots(self, numbers: np.ndarray) -> np.ndarray:
        return self.offset + numbers % self.capacity

    def spans(self, first: int, stop: int) -> list[slice]:
        """The slots of these transitions, in order: no run, one, or two where they wrap."""
        if first >= stop:
            return []
        start = self.offset + first % self.capacity
        end, limit = start + stop - first, self.offset + self.capacity
        if end <= limit:
            return [slice(start, end)]
        return [slice(start, limit), slice(self.offset, end - self.capacity)]


class DeviceCopy:
    """The learner's copy of the replay buffer. Each shard has a ring of its own size in one table,
    so transitions leave both in the same order.

    Room for frames grows with the need, if `can_hold(plan, extra_bytes)` allows the larger plan,
    and the old frames beside it while they are moved.
    """

    def __init__(
        self,
        plan: CopyPlan,
        device: torch.device,
        can_hold: Callable[[CopyPlan, int], bool] = lambda plan, extra_bytes: True,
    ) -> None:
        self.plan = plan
        self.device = device
        self.growths = 0
        self.largest_rewards = LargestRewards()
        self.observation_peaks = ObservationPeaks()
        self._can_hold = can_hold
        *offsets, capacity = accumulate(plan.capacities, initial=0)
        self._rings = list(map(_Ring, offsets, plan.capacities))
        self._schema = plan.schema.with_digests()
        self._table = Table(self._schema, max(1, capacity), device)
        self._pools = [
            FramePool(columns, capacity, max(1, plan.frames(columns[0])), device)
            for columns in plan.image_parts
        ]
        self.tree = PrioritizedSampler(capacity, plan.alpha, device) if plan.alpha else None
        self._uniform = UniformSampler(2 * len(self._rings), device)
        self._recent = UniformSampler(2 * len(self._rings), device)
        self._masses_on_shards = np.zeros(capacity if self.tree else 0, np.float32)

    def __len__(self) -> int:
        return sum(map(len, self._rings))

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Slots [count]."""
        slots, recency = (self.tree or self._uniform).draw(count, generator), self.plan.recency
        if self.tree or not recency:
            return slots
        is_recent = (
            torch.empty(count, device=self.device).uniform_(generator=generator) < recency.share
        )
        return torch.where(is_recent, self._recent.draw(count, generator), slots)

    def gather(self, slots: Tensor, image_rows: int | None = None) -> Columns:
        """[N] → each column [N, ...]. Columns of images may be cut to the first `image_rows`."""
        rows = self._table.gather(slots)
        for pool in self._pools:
            for column in pool.columns:
                rows[column.name] = pool.gather(rows[column.name][:image_rows])
        return rows

    def missing_frames(self, rows: Rows) -> set[int]:
        if rows and not (schema := Schema.of(rows)).matches(self._schema):
            raise InputError(
                f"the replay buffer holds transitions of {schema}, and this run's are "
                f"{self._schema}"
            )
        return {digest for pool in self._pools for digest in pool.missing(_digests(pool, rows))}

    def append(self, shard: int, tail: Tail) -> None:
        ring, count = self._rings[shard], count_rows(tail.rows)
        if (ring.first, ring.stop) == (tail.oldest, tail.first + count):
            return
        self._evict(ring, tail.oldest, tail.rows)
        ring.first, ring.stop = tail.oldest, tail.first + count
        if count:
            self.largest_rewards.add(tail.rows["reward"])
            self.observation_peaks.add(tail.rows)
            for pool in self._pools:
                missing = pool.missing(_digests(pool, tail.rows))
                self._make_room(pool, len(pool) + len(missing))
                pool.add({digest: tail.frames[digest] for digest in missing})
        done = 0
        for slots in ring.spans(tail.first, ring.stop):
            part = slice(done, done := done + slots.stop - slots.start)
            rows = {name: column[part] for name, column in tail.rows.items()}
            self._write(slots, rows, tail.priorities[part])
        self._cover()

    def drop(self, shard: int) -> None:
        ring = self._rings[shard]
        self._evict(ring, ring.stop, {})
        ring.first = ring.stop = 0
        self._cover()

    def take_priorities(self, shard: int) -> tuple[np.ndarray, np.ndarray, float]:
        """The insert numbers [N] and priorities [N] that the shard has not been given, and the
        highest priority so far. Waits for the device."""
        assert self.tree
        ring, changed = self._rings[shard], []
        for slots in ring.spans(ring.first, ring.stop):
            masses = self.tree.masses[slots].cpu().numpy()
            changed.append(masses != self._masses_on_shards[slots])
            self._masses_on_shards[slots] = masses
        numbers = ring.first + np.flatnonzero(np.concatenate(changed or [np.empty(0)]))
        masses = np.append(
            self._masses_on_shards[ring.slots(numbers)], float(self.tree.highest_mass)
        )
        if not np.isfinite(masses).all():
            raise DivergedError("the critic's loss")
        priorities = masses.astype(np.float64) ** (1 / self.plan.alpha)
        return numbers, priorities[:-1], float(priorities[-1])

    def _evict(self, ring: _Ring, before: int, coming: Rows) -> None:
        stop = min(before, ring.stop)
        if stop <= ring.first:
            return
        for pool in self._pools:
            pool.release(ring.slots(np.arange(ring.first, stop)), spared=_digests(pool, coming))
        if self.tree:
            for slots in ring.spans(ring.first, stop):
                self.tree.clear(slots)

    def _make_room(self, pool: FramePool, frames: int) -> None:
        if frames <= pool.room:
            return
        image, rows = pool.columns[0], sum(self.plan.capacities)
        images_per_row = frames / len(self) * self.plan.frame_sharing / image.shape[0]
        plan = self.plan._replace(images_per_row=max(images_per_row, self.plan.images_per_row))
        if not self._can_hold(plan, pool.size_bytes(pool.columns, rows, pool.room)):
            raise OutgrownError(plan.images_per_row)
        pool.grow(plan.frames(image))
        self.plan = plan
        self.growths += 1

    def _write(self, slots: slice, rows: Rows, stored_priorities: np.ndarray) -> None:
        for pool in self._pools:
            places = np.hsplit(pool.show(slots, _digests(pool, rows)), len(pool.columns))
            rows |= {column.name: own for column, own in zip(pool.columns, places, strict=True)}
        self._table.write(slots, rows)
        if self.tree:
            # A new transition's priority here is not the shard's guess, so it too must go back.
            self._masses_on_shards[slots] = 0
            stored = self.tree.fill(slots, stored_priorities)
            self._masses_on_shards[slots][: len(stored)] = stored

    def _cover(self) -> None:
        if self.tree:
            return
        self._uniform.cover([span for ring in self._rings for span in ring.newest(len(ring))])
        if recency := self.plan.recency:
            total = len(self)
            parts = (ring.newest(recency.of_shard(len(ring), total).rows) for ring in self._rings)
            self._recent.cover([span for part in parts for span in part])


def _digests(pool: FramePool, rows: Rows) -> np.ndarray:
    """[N, K]: of the frames that these transitions show in all the pool's columns."""
    if not rows:
        return np.empty((0, 0), np.int64)
    return np.hstack([rows[column.name] for column in pool.columns])
