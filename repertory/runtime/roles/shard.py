"""A shard, served over gRPC. Its process imports no torch."""

import numpy as np

from protos.transport import Access
from replay_server.server import ShardServer
from replay_server.shard import Shard


class ShardRole:
    def __init__(
        self,
        capacity: int,
        alpha: float | None,
        rng: np.random.Generator,
        access: Access,
        host: str,
    ) -> None:
        self._server = ShardServer(Shard(capacity, alpha, rng), access, host)

    def address(self) -> str:
        return self._server.address
