"""The tail reader, which reads each shard's new transitions once, for the learner's copy."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from repertory.protos.data import ReplayCopy, Tail, count_rows
from repertory.protos.replay_pb2 import ShardStats
from repertory.replay_server.client.links import (
    Link,
    LocalLink,
    ShardUnavailableError,
)
from repertory.replay_server.shard import Page

# A call costs each side about as much as two small updates, and actors send no more often.
ASK_EVERY_S, ASK_EVERY_S_WHILE_COLD = 0.15, 0.02
PAGE_ROWS = 2**14
PRIORITIES_PER_CALL = 2**17
# Shards take turns at sending frames, or two could send the same one. A turn lasts at most this.
FRAMES_TURN_S = 0.5


class ShardChangedError(RuntimeError):
    """A shard came back with another capacity, exponent or version than the copy was built for."""


@dataclass
class _Peer:
    """How far one shard has been read, and the calls in flight to it."""

    link: Link
    stats: ShardStats | None = None  # from the last page that the copy took
    next_number: int = 0
    first_new_number: int = 0
    rows_read: int = 0
    asked_at: float = -math.inf
    page: Future[Page] | None = None
    fetch: Future[dict[int, bytes]] | None = None
    fetched_at: float = -math.inf
    unsent: deque[tuple[np.ndarray, np.ndarray, float]] = field(default_factory=deque)
    sending: Future[ShardStats] | None = None

    @property
    def is_behind(self) -> bool:
        return self.stats is not None and self.next_number < self.stats.inserted


class TailReader:
    """Keeps a copy of the replay buffer in step with the shards that answer. No method blocks.

    `links` maps a shard's index to its link, and its owner may change it between calls. Shard i
    is expected to hold `capacities[i]` transitions, and to draw them with the exponent `alpha`.
    """

    def __init__(
        self, links: Mapping[int, Link], capacities: Sequence[int], alpha: float, min_size: int
    ) -> None:
        self._links = links
        self._capacities = capacities
        self._alpha = alpha
        self.min_size = min_size
        self._peers: dict[int, _Peer] = {}

    @property
    def is_warm(self) -> bool:
        """Whether the shards hold `min_size` transitions, and as many have been read."""
        held = (min(p.rows_read, p.stats.size) for p in self._peers.values() if p.stats)
        return sum(held) >= self.min_size

    @property
    def is_behind(self) -> bool:
        """Whether a shard had more transitions than fitted in its last reply."""
        return any(peer.is_behind for peer in self._peers.values())

    @property
    def is_sending(self) -> bool:
        return any(peer.unsent or peer.sending for peer in self._peers.values())

    def poll(self, copy: ReplayCopy) -> None:
        """Hands over what has arrived, and asks for more. Local shards are read to their end."""
        for shard, peer in list(self._peers.items()):
            if self._links.get(shard) is not peer.link:
                del self._peers[shard]
                copy.drop(shard)
        for shard, link in self._links.items():
            if shard not in self._peers:
                self._peers[shard] = _Peer(link)
            peer = self._peers[shard]
            try:
                while self._read(shard, peer, copy) and peer.is_behind:
                    pass
                self._send(peer)
            except ShardUnavailableError:
                # Its transitions may come back from a save under other numbers, so none can stay.
                self._peers[shard] = _Peer(link, asked_at=time.monotonic())
                copy.drop(shard)

    def can_send(self, shard: int) -> bool:
        """Whether the shard has taken the priorities that it was last given."""
        peer = self._peers.get(shard)
        return peer is not None and peer.stats is not None and not (peer.unsent or peer.sending)

    def send(self, shard: int, numbers: np.ndarray, priorities: np.ndarray, highest: float) -> None:
        """Queues priorities [N] for these insert numbers [N], if `can_send`."""
        peer = self._peers[shard]
        for start in range(0, len(numbers), PRIORITIES_PER_CALL):
            part = slice(start, start + PRIORITIES_PER_CALL)
            peer.unsent.append((numbers[part], priorities[part], highest))
        self._send(peer)

    def _read(self, shard: int, peer: _Peer, copy: ReplayCopy) -> bool:
        """Returns whether the copy took a page."""
        if peer.page is None:
            # A local call costs little, and timing must not decide inline runs.
            is_due = peer.is_behind or isinstance(peer.link, LocalLink)
            pause_s = ASK_EVERY_S if self.is_warm else min(ASK_EVERY_S, ASK_EVERY_S_WHILE_COLD)
            if not is_due and time.monotonic() < peer.asked_at + pause_s:
                return False
            incarnation = peer.stats.incarnation if peer.stats else 0
            peer.page = peer.link.follow(incarnation, peer.next_number, PAGE_ROWS)
            peer.asked_at = time.monotonic()
        if not peer.page.done():
            return False
        page = peer.page.result()
        if peer.stats is None or page.stats.incarnation != peer.stats.incarnation:
            self._start_following(shard, peer, page)
            copy.drop(shard)
        if (frames := self._fetch_frames(peer, page, copy)) is None:
            return False
        stored = np.empty(0) if page.priorities is None else page.priorities
        stored = stored[: max(0, peer.first_new_number - page.first)]
        oldest = page.stats.inserted - page.stats.size
        copy.append(shard, Tail(oldest, page.first, page.rows, frames, stored))
        peer.page, peer.stats = None, page.stats
        peer.next_number = page.first + count_rows(page.rows)
        peer.rows_read += count_rows(page.rows)
        return True

    def _start_following(self, shard: int, peer: _Peer, page: Page) -> None:
        stats = page.stats
        if (stats.capacity, stats.alpha) != (self._capacities[shard], self._alpha):
            raise ShardChangedError(
                f"shard {shard} now holds {stats.capacity:,} transitions, with alpha "
                f"{stats.alpha:g}"
            )
        peer.stats, peer.next_number, peer.rows_read = stats, page.first, 0
        peer.first_new_number = stats.inserted
        peer.unsent.clear()

    def _fetch_frames(self, peer: _Peer, page: Page, copy: ReplayCopy) -> dict[int, bytes] | None:
        """The frames of this page that the copy lacks, or None until they are all here."""
        if peer.fetch is None:
            since = time.monotonic() - FRAMES_TURN_S
            if any(other.fetch and other.fetched_at > since for other in self._peers.values()):
                return None
            if not (wanted := copy.missing_frames(page.rows)):
                return {}
            peer.fetch, peer.fetched_at = peer.link.frames(wanted), time.monotonic()
        if not peer.fetch.done():
            return None
        frames, peer.fetch = peer.fetch.result(), None
        if copy.missing_frames(page.rows) <= frames.keys():
            return frames
        # The shard or the copy has let go of some meanwhile, so the page is asked for again.
        peer.page = None
        return None

    @staticmethod
    def _send(peer: _Peer) -> None:
        while peer.stats and (peer.sending.done() if peer.sending else peer.unsent):
            if peer.sending:
                peer.sending = None
            else:
                call = peer.link.update_priorities
                peer.sending = call(peer.stats.incarnation, *peer.unsent.popleft())
