"""The replay writer, through which an actor's transitions reach the shards."""

import secrets
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from repertory.protos.data import Rows, count_rows
from repertory.protos.replay_pb2 import ShardStats
from repertory.replay_server.client.links import Link, ShardUnavailableError

MAX_QUEUED_BATCHES = 4
RETRY_AFTER_S = 0.5
GIVE_UP_AFTER_S = 120.0


@dataclass
class _Insert:
    """An unconfirmed insert. It is `in_doubt` once a call failed that may have stored it."""

    link: Link
    sequence: int
    rows: Rows
    call: Future[ShardStats] | None
    first_sent_at: float
    in_doubt: bool = False


class ReplayWriter:
    """Sends batches of transitions to the shards in turn, without waiting for their replies.

    Each shard has at most one insert in flight, so it sees rising sequence numbers. New batches
    skip a shard that fails. A batch that such a shard may have stored is retried only there, since
    another shard could not recognise a duplicate. If the shard is replaced first, the batch is lost
    with it and counted in `lost_rows`.

    `links` maps a shard's index to its link. Its owner may change it between calls. `origin` goes
    with every insert: see replay_server/origin.py.
    """

    def __init__(self, links: Mapping[int, Link], first_shard: int = 0, origin: str = "") -> None:
        self._links = links
        self._origin = origin
        self._name = secrets.token_hex(8)
        self._sequence = 0
        self._last_shard = first_shard - 1
        self._queue: deque[Rows] = deque()
        self._inserts: dict[int, _Insert] = {}
        self._retry_at: dict[int, float] = {}
        self.lost_rows = 0

    @property
    def unstored_rows(self) -> int:
        """Transitions that are queued, or sent and not yet confirmed."""
        self._advance()
        sent = (insert.rows for insert in self._inserts.values())
        return sum(count_rows(rows) for rows in (*self._queue, *sent))

    def write(self, rows: Rows) -> None:
        self._queue.append(rows)
        self._advance()

    def has_room(self) -> bool:
        """Whether the queue can take another batch. It is bounded only if callers ask first."""
        self._advance()
        return len(self._queue) < MAX_QUEUED_BATCHES

    def all_sent(self) -> bool:
        self._advance()
        return not self._queue

    def all_stored(self) -> bool:
        return self.all_sent() and not self._inserts

    def _advance(self) -> None:
        now = time.monotonic()
        for shard, insert in list(self._inserts.items()):
            if self._settle(shard, insert, now):
                del self._inserts[shard]
        while self._queue and (free := self._next_free_shard(now)) is not None:
            self._sequence += 1
            link, rows = self._links[free], self._queue.popleft()
            call = link.insert(self._name, self._sequence, rows, origin=self._origin)
            self._inserts[free] = _Insert(link, self._sequence, rows, call, now)
            self._last_shard = free

    def _settle(self, shard: int, insert: _Insert, now: float) -> bool:
        """Retries the insert if that is due. Returns whether it is stored, requeued or lost."""
        if insert.call is not None:
            if not insert.call.done():
                return False
            try:
                insert.call.result()
                return True
            except ShardUnavailableError as error:
                self._retry_at[shard] = now + RETRY_AFTER_S
                if error.never_sent and not insert.in_doubt:
                    self._queue.appendleft(insert.rows)
                    return True
                insert.call, insert.in_doubt = None, True
        replaced = self._links.get(shard) is not insert.link
        if replaced or now - insert.first_sent_at > GIVE_UP_AFTER_S:
            self.lost_rows += count_rows(insert.rows)
            return True
        if now >= self._retry_at[shard]:
            insert.call = insert.link.insert(
                self._name, insert.sequence, insert.rows, origin=self._origin
            )
        return False

    def _next_free_shard(self, now: float) -> int | None:
        free = [
            shard
            for shard in self._links
            if shard not in self._inserts and now >= self._retry_at.get(shard, 0)
        ]
        return min(free, key=lambda shard: (shard <= self._last_shard, shard), default=None)
