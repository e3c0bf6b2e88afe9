"""The outbox: an outside actor's batches, until the run has confirmed them."""

import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from repertory.backends.remote import wire
from repertory.protos import gateway_pb2 as pb
from repertory.protos.data import Rows, count_bytes, count_rows
from repertory.roles.messages import RolloutReport

MAX_BYTES = 64 * 2**20
BYTES_PER_REQUEST = 2 * 2**20
# What a batch takes in memory beyond its transitions, so that many small ones are bounded too.
_OVERHEAD_BYTES = 2048


class _Entry(NamedTuple):
    batch: pb.Batch
    rows: int
    size_bytes: int
    made_at: float


class Outbox:
    """Its owner waits while it `is_full`, or else lets it drop some. Not thread-safe."""

    def __init__(self) -> None:
        self.env_steps = self.rows = self.lost_rows = 0
        self._entries: deque[_Entry] = deque()
        self.size_bytes = self._sequence = 0
        # The run may have taken the batches up to this one.
        self._sent_through = 0

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._entries[0].made_at if self._entries else 0.0

    @property
    def is_full(self) -> bool:
        return self.size_bytes > MAX_BYTES

    def put(self, parts: list[Rows], report: RolloutReport, may_drop: bool = False) -> None:
        """The transitions of one turn. The report goes with the last of them.

        With `may_drop`, a full outbox makes room by dropping its oldest, which `lost_rows` counts.
        """
        limit_bytes = max(MAX_BYTES, self.size_bytes)
        *earlier, last = [piece for rows in parts for piece in _split(rows)] or [{}]
        for rows in earlier:
            self._append(rows, RolloutReport(policy_updates=report.policy_updates))
        if last or report.env_steps or report.faults:
            self._append(last, report)
        if may_drop:
            # Those that were sent stay, since only the run can say whether it has them.
            sent = sum(entry.batch.sequence <= self._sent_through for entry in self._entries)
            while self.size_bytes > limit_bytes and len(self._entries) > sent + 1:
                self.lost_rows += self._pop(sent).rows

    def to_send(self, allowance: int) -> list[pb.Batch]:
        """The oldest batches that begin within `allowance` env steps, and fill one request."""
        batches: list[pb.Batch] = []
        room_bytes = BYTES_PER_REQUEST
        for entry in self._entries:
            room_bytes -= entry.size_bytes
            if (allowance <= 0 and entry.batch.env_steps) or (batches and room_bytes < 0):
                break
            batches.append(entry.batch)
            allowance -= entry.batch.env_steps
            self._sent_through = max(self._sent_through, entry.batch.sequence)
        return batches

    def confirm(self, sequence: int) -> None:
        while self._entries and self._entries[0].batch.sequence <= sequence:
            self._pop()

    def drop_those_in_doubt(self) -> None:
        """For a run that no longer knows what it took, and so could not recognise a repeat."""
        before = self.rows
        self.confirm(self._sent_through)
        self.lost_rows += before - self.rows

    def _append(self, rows: Rows, report: RolloutReport) -> None:
        batch = wire.write_batch(rows, report)
        batch.sequence = self._sequence = self._sequence + 1
        size_bytes = count_bytes(rows) + _OVERHEAD_BYTES
        self._entries.append(_Entry(batch, count_rows(rows), size_bytes, time.monotonic()))
        self.env_steps += report.env_steps
        self.rows += count_rows(rows)
        self.size_bytes += size_bytes

    def _pop(self, index: int = 0) -> _Entry:
        entry = self._entries[index]
        del self._entries[index]
        self.env_steps -= entry.batch.env_steps
        self.rows -= entry.rows
        self.size_bytes -= entry.size_bytes
        return entry


def _split(rows: Rows) -> Iterator[Rows]:
    """Into pieces that fill one request, so that a slow network still answers each in time."""
    count = count_rows(rows)
    fitting = max(1, BYTES_PER_REQUEST * count // max(1, count_bytes(rows)))
    for start in range(0, count, fitting):
        yield {name: column[start : start + fitting] for name, column in rows.items()}
