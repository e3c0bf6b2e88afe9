"""One shard of the replay buffer: a ring of transitions and a way to sample from it."""

import secrets
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from repertory.protos.codec import MalformedError
from repertory.protos.data import FIRST_PRIORITY, Recency, Rows, count_rows
from repertory.protos.replay_pb2 import ShardStats
from repertory.protos.rows import are_sequences, are_transitions
from repertory.protos.transport import MAX_MESSAGE_BYTES
from repertory.replay_server.origin import after_insert
from repertory.replay_server.samplers import PrioritizedSampler, UniformSampler, draw_ages
from repertory.replay_server.storage import Storage

MAX_WRITERS = 65_536
MAX_WRITER_NAME = 64
MIN_ROW_BYTES = 20
EXPORT_BYTES = 16 * 2**20
PAGES_WITH_FRAMES = 8
_ROWS_PER_TIMESTAMP = 64
_KEY_BYTES = 16


class ShardSample(NamedTuple):
    """Sampled transitions, with the insert number [N] and the probability [N] of each."""

    rows: Rows
    numbers: np.ndarray
    probabilities: np.ndarray
    stats: ShardStats


class Chunk(NamedTuple):
    """Consecutive transitions to be saved, and the insert number at which the next chunk starts."""

    rows: Rows
    priorities: np.ndarray | None
    next_start: int


class Page(NamedTuple):
    """Consecutive transitions from insert number `first` on, with digests in place of frames."""

    rows: Rows
    priorities: np.ndarray | None
    first: int
    stats: ShardStats


class Shard:
    """A thread-safe ring buffer of transitions. protos/replay.proto specifies each method.

    Transitions are numbered as they are inserted, and number n lives in slot n % capacity.
    """

    def __init__(self, capacity: int, alpha: float | None, rng: np.random.Generator) -> None:
        """`alpha` is the exponent on priorities, or None to draw uniformly."""
        self._capacity = capacity
        self._sampler = UniformSampler() if alpha is None else PrioritizedSampler(capacity, alpha)
        self._alpha = alpha
        self._rng = rng
        self._incarnation = secrets.randbits(63)
        self._storage: Storage | None = None
        self._written_at = np.zeros(capacity // _ROWS_PER_TIMESTAMP + 1)
        self._origin = ""
        self._inserted = 0
        self._stale_priorities = 0
        self._max_priority = 0.0
        self._last_sequence: OrderedDict[str, int] = OrderedDict()
        self._page_frames: deque[dict[int, bytes]] = deque(maxlen=PAGES_WITH_FRAMES)
        self._lock = threading.RLock()

    @property
    def _size(self) -> int:
        return min(self._inserted, self._capacity)

    def insert(
        self,
        writer: str,
        sequence: int,
        rows: Rows,
        priorities: np.ndarray | None = None,
        origin: str = "",
    ) -> ShardStats:
        if not 1 <= len(writer) <= MAX_WRITER_NAME:
            raise MalformedError(f"a writer's name has 1 to {MAX_WRITER_NAME} characters")
        _check_transitions(rows)
        if priorities is not None:
            _check_priorities(priorities, count_rows(rows))
        with self._lock:
            origin = after_insert(self._origin, origin)
            if self._storage is None:
                self._storage = Storage(self._capacity, rows)
            self._storage.check(rows)
            if sequence > self._last_sequence.get(writer, -1):
                self._append(self._storage, rows, priorities)
                self._origin = origin
                self._last_sequence[writer] = sequence
                self._last_sequence.move_to_end(writer)
                if len(self._last_sequence) > MAX_WRITERS:
                    self._last_sequence.popitem(last=False)
            return self.stats()

    def _append(self, storage: Storage, rows: Rows, priorities: np.ndarray | None) -> None:
        count = count_rows(rows)
        if priorities is None:
            priorities = np.full(count, self._max_priority or FIRST_PRIORITY)
        else:
            self._max_priority = max(self._max_priority, float(priorities.max()))
        done = 0
        while done < count:
            first = self._inserted % self._capacity
            length = min(count - done, self._capacity - first)
            part = slice(done, done + length)
            storage.write(first, {name: column[part] for name, column in rows.items()})
            self._sampler.set(np.arange(first, first + length), priorities[part])
            # A timestamp belongs to the first slot of its group.
            groups = (-(-slot // _ROWS_PER_TIMESTAMP) for slot in (first, first + length))
            self._written_at[slice(*groups)] = time.monotonic()
            self._inserted += length
            done += length

    def sample(self, count: int, recency: Recency | None = None) -> ShardSample:
        if recency and not 0 <= recency.share <= 1:
            raise MalformedError(f"recent_share is from 0 to 1, not {recency.share}")
        with self._lock:
            if self._storage is None or count == 0:
                return ShardSample({}, np.empty(0, np.int64), np.empty(0), self.stats())
            limit = (MAX_MESSAGE_BYTES - 2**16) // (self._storage.row_bytes + _KEY_BYTES)
            if count > limit:
                raise MalformedError(
                    f"one reply holds at most {limit} of these transitions, not {count}"
                )
            newest = self._inserted - 1
            if recency and recency.rows and self._alpha is None:
                ages, probabilities = draw_ages(count, self._size, recency, self._rng)
                slots = (newest - ages) % self._capacity
            else:
                slots, probabilities = self._sampler.draw(count, self._size, self._rng)
            numbers = newest - (newest - slots) % self._capacity
            return ShardSample(self._storage.read(slots), numbers, probabilities, self.stats())

    def update_priorities(
        self, incarnation: int, numbers: np.ndarray, priorities: np.ndarray, max_priority: float
    ) -> ShardStats:
        if numbers.dtype != np.int64 or numbers.ndim != 1:
            raise MalformedError("insert numbers must be a vector of int64")
        _check_priorities(priorities, len(numbers))
        _check_priorities(np.array([max_priority], np.float64), 1)
        with self._lock:
            live = (numbers >= self._inserted - self._size) & (numbers < self._inserted)
            live &= incarnation == self._incarnation
            self._stale_priorities += len(numbers) - int(live.sum())
            self._sampler.set(numbers[live] % self._capacity, priorities[live])
            self._max_priority = float(
                priorities.max(initial=max(self._max_priority, max_priority))
            )
            return self.stats()

    def export(self, start: int, max_rows: int) -> Chunk:
        with self._lock:
            start, slots = self._span(start, max_rows)
            if self._storage is None or not len(slots):
                return Chunk({}, None, start)
            return Chunk(self._storage.read(slots), self._sampler.get(slots), start + len(slots))

    def priorities(self, start: int, max_rows: int) -> Chunk:
        with self._lock:
            start = max(start, self._inserted - self._size)
            stop = max(start, min(start + min(max_rows, EXPORT_BYTES // 8), self._inserted))
            return Chunk({}, self._sampler.get(np.arange(start, stop) % self._capacity), stop)

    def follow(self, incarnation: int, start: int, max_rows: int) -> Page:
        with self._lock:
            start, slots = self._span(start if incarnation == self._incarnation else 0, max_rows)
            if self._storage is None or not len(slots):
                return Page({}, None, start, self.stats())
            rows, frames = self._storage.read_digests(slots)
            self._page_frames.appendleft(frames)
            return Page(rows, self._sampler.get(slots), start, self.stats())

    def frames(self, digests: Iterable[int]) -> dict[int, bytes]:
        wanted = set(digests)
        with self._lock:
            return {key: page[key] for page in self._page_frames for key in page.keys() & wanted}

    def _span(self, start: int, max_rows: int) -> tuple[int, np.ndarray]:
        """The first insert number held from `start` on, and the slots that fit in one reply."""
        start = max(start, self._inserted - self._size)
        if self._storage is None or start >= self._inserted:
            return start, np.empty(0, np.int64)
        fitting = max(1, EXPORT_BYTES // self._storage.row_bytes)
        stop = min(start + min(max_rows, fitting), self._inserted)
        return start, np.arange(start, stop) % self._capacity

    def stats(self) -> ShardStats:
        with self._lock:
            size = self._size
            oldest = (self._inserted - size) % self._capacity
            group = -(-oldest // _ROWS_PER_TIMESTAMP)
            written_at = self._written_at[group * (group * _ROWS_PER_TIMESTAMP < self._capacity)]
            return ShardStats(
                incarnation=self._incarnation,
                size=size,
                capacity=self._capacity,
                inserted=self._inserted,
                mass=self._sampler.mass(size),
                prioritized=self._alpha is not None,
                alpha=self._alpha,
                size_bytes=self._storage.size_bytes(size) if self._storage else 0,
                age_s=time.monotonic() - written_at if size else 0.0,
                stale_priorities=self._stale_priorities,
                origin=self._origin,
            )


def _check_transitions(rows: Rows) -> None:
    if not (are_transitions(rows) or are_sequences(rows)):
        raise MalformedError(
            "transitions have action, reward, discount, obs.PART and next_obs.PART"
        )
    if count_rows(rows) == 0:
        raise MalformedError("an insert needs at least one transition")
    for name, column in rows.items():
        if column.dtype.kind == "f" and not np.isfinite(column).all():
            raise MalformedError(f"column {name[:40]!r} holds a value that is not finite")


def _check_priorities(priorities: np.ndarray, count: int) -> None:
    if priorities.shape != (count,) or priorities.dtype != np.float64:
        raise MalformedError(f"priorities must be {count} values of float64")
    if not (np.isfinite(priorities) & (priorities >= 0)).all():
        raise MalformedError("priorities must be finite and not negative")
