"""A process's links to the shards, kept in step with the driver's list."""

from collections import deque

from repertory.protos.transport import Access
from repertory.replay_server.client.links import Link, RemoteLink
from repertory.roles.messages import Addresses

# How long a role sleeps when the replay buffer is not ready for it.
POLL_S = 0.001
_MAX_LATENCIES = 256


class Connections:
    """A role's connections to the shards. `links` is changed in place, so that a writer or reader
    can hold on to it."""

    def __init__(self, access: Access, links: dict[int, Link] | None = None) -> None:
        self.links = {} if links is None else links
        self._access = access
        self._latencies: deque[tuple[str, float]] = deque(maxlen=_MAX_LATENCIES)

    def follow(self, addresses: Addresses) -> None:
        if addresses is None:
            return
        for shard, link in list(self.links.items()):
            if isinstance(link, RemoteLink) and addresses.get(shard) != link.address:
                del self.links[shard]
                link.close()
        for shard, address in addresses.items():
            if shard not in self.links:
                self.links[shard] = RemoteLink(address, self._access, self._note_latency)

    def unreachable(self) -> dict[str, str]:
        """The last error of each shard that does not answer, by address."""
        remote = (link for link in self.links.values() if isinstance(link, RemoteLink))
        return {link.address: error for link in remote if (error := link.last_error)}

    def take_latencies(self) -> list[tuple[str, float]]:
        return [self._latencies.popleft() for _ in range(len(self._latencies))]

    def _note_latency(self, method: str, seconds: float) -> None:
        self._latencies.append((method, seconds))
