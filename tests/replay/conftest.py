import numpy as np
import pytest

from repertory.replay_server.client.links import LocalLink, RemoteLink
from repertory.replay_server.server import ShardServer
from repertory.replay_server.shard import Shard
from tests.replay.support import ACCESS


@pytest.fixture
def serve():
    """Starts a real gRPC shard. Returns a link, with the shard and its server attached."""
    links = []

    def start(capacity=1000, alpha=None, port=0, shard=None, timeout_s=5):
        shard = shard or Shard(capacity, alpha, np.random.default_rng(len(links)))
        server = ShardServer(shard, ACCESS, "127.0.0.1", port)
        link = RemoteLink(server.address, ACCESS, timeout_s=timeout_s)
        link.shard, link.server = shard, server
        links.append(link)
        return link

    yield start
    for link in links:
        link.close()
        link.server.close(0)


@pytest.fixture(params=["memory", "grpc", "sharded"])
def make_replay(request, serve):
    """Links to a replay of each kind, with `capacity` rows in all."""

    def make(capacity, alpha=None):
        if request.param == "memory":
            return {0: LocalLink(Shard(capacity, alpha, np.random.default_rng(0)))}
        count = 2 if request.param == "sharded" else 1
        return {index: serve(capacity // count, alpha) for index in range(count)}

    return make
