"""The replay reader, which samples the shards for a learner with no copy of the replay buffer."""

import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from repertory.protos.data import Recency, Sample, concatenate
from repertory.protos.replay_pb2 import ShardStats
from repertory.replay_server.client.links import Link, LocalLink, answer
from repertory.replay_server.shard import ShardSample

LATE_AFTER_S = 0.5
PROBE_EVERY_S = 0.02
MAX_PRIORITY_CALLS = 8


@dataclass
class _Peer:
    """What the reader knows of one shard, and its calls in flight there."""

    link: Link
    # None while the shard is not known to answer. It is then probed, and not drawn from.
    stats: ShardStats | None = None
    probe: Future[ShardStats] | None = None
    probed_at: float = 0.0
    priority_calls: list[Future[ShardStats]] = field(default_factory=list)


class _Part(NamedTuple):
    """One shard's part of a request. `share` is that shard's fraction of the sampling mass."""

    shard: int
    peer: _Peer
    share: float
    call: Future[ShardSample]


@dataclass
class _Request:
    """The calls, one to each shard, that together make one sample."""

    parts: list[_Part]
    first_answer_at: float | None = None


class ReplayReader:
    """Samples all shards as if they were one buffer, and prefetches.

    It keeps `prefetch` requests of `rows` transitions in flight, once the shards hold `min_size`.
    `links` maps a shard's index to its link. Its owner may change it between calls.
    """

    def __init__(
        self,
        links: Mapping[int, Link],
        rows: int,
        min_size: int,
        rng: np.random.Generator,
        prefetch: int = 2,
        recency: Recency | None = None,
    ) -> None:
        self._links = links
        self._rows = rows
        self.min_size = min_size
        self._rng = rng
        self._prefetch = prefetch
        self._recency = recency
        self._peers: dict[int, _Peer] = {}
        self._requests: deque[_Request] = deque()
        self._max_priority = 0.0

    def poll(self) -> Sample | None:
        """The next sample if it has arrived. It is short by the share of any late shard."""
        self._request_more()
        if not self._requests or not self._is_complete(self._requests[0]):
            return None
        sample = self._assemble(self._requests.popleft())
        self._request_more()
        return sample

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Does not wait. A shard that has fallen behind keeps its old priorities."""
        priorities = priorities.astype(np.float64)
        self._max_priority = float(priorities.max(initial=self._max_priority))
        for shard, peer in self._peers.items():
            peer.priority_calls = [call for call in peer.priority_calls if not call.done()]
            if peer.stats is None or len(peer.priority_calls) >= MAX_PRIORITY_CALLS:
                continue
            incarnation = peer.stats.incarnation
            own = (keys[:, 0] == shard) & (keys[:, 1] == incarnation)
            call = peer.link.update_priorities(
                incarnation, keys[own, 2], priorities[own], self._max_priority
            )
            peer.priority_calls.append(call)

    def _request_more(self) -> None:
        self._peers = {
            shard: peer if (peer := self._peers.get(shard)) and peer.link is link else _Peer(link)
            for shard, link in self._links.items()
        }
        warm = self._size() >= self.min_size
        for peer in self._peers.values():
            if not warm or peer.stats is None:
                self._probe(peer)
        if self._size() < self.min_size:
            return
        masses = {shard: peer.stats.mass for shard, peer in self._peers.items() if peer.stats}
        shares = np.array(list(masses.values())) / sum(masses.values())
        while len(self._requests) < self._prefetch:
            # A shard whose count is 0 is asked too: its reply says when it has grown.
            counts = self._rng.multinomial(self._rows, shares)
            self._requests.append(_Request(list(map(self._ask, masses, shares, counts.tolist()))))

    def _ask(self, shard: int, share: float, count: int) -> _Part:
        peer = self._peers[shard]
        assert peer.stats
        recency = self._recency.of_shard(peer.stats.size, self._size()) if self._recency else None
        return _Part(shard, peer, share, peer.link.sample(count, recency))

    def _size(self) -> int:
        return sum(peer.stats.size for peer in self._peers.values() if peer.stats)

    @staticmethod
    def _probe(peer: _Peer) -> None:
        if peer.probe is None and time.monotonic() >= peer.probed_at + PROBE_EVERY_S:
            peer.probe = peer.link.stats()
            # A local probe costs nothing, and timing must not decide inline runs.
            peer.probed_at = 0.0 if isinstance(peer.link, LocalLink) else time.monotonic()
        if peer.probe is not None and peer.probe.done():
            peer.stats, peer.probe = answer(peer.probe), None

    @staticmethod
    def _is_complete(request: _Request) -> bool:
        """A shard is late once it trails the first to answer by `LATE_AFTER_S`."""
        if all(part.call.done() or part.peer.stats is None for part in request.parts):
            return True
        if request.first_answer_at is None:
            if any(part.call.done() and part.share > 0 for part in request.parts):
                request.first_answer_at = time.monotonic()
            return False
        return time.monotonic() - request.first_answer_at > LATE_AFTER_S

    @staticmethod
    def _assemble(request: _Request) -> Sample | None:
        rows, keys, probabilities, answered_share = [], [], [], 0.0
        for part in request.parts:
            draw = answer(part.call) if part.call.done() else None
            part.peer.stats = draw.stats if draw else None
            if draw is None:
                continue
            answered_share += part.share
            if draw.rows:
                owner = np.full((len(draw.numbers), 2), (part.shard, draw.stats.incarnation))
                rows.append(draw.rows)
                keys.append(np.column_stack([owner, draw.numbers]))
                probabilities.append(part.share * draw.probabilities)
        if not rows:
            return None
        chances = np.concatenate(probabilities) / answered_share
        return Sample(concatenate(rows), np.concatenate(keys), chances)
