"""The shard's role: one replay shard, served over gRPC. Its process imports no torch."""

from repertory.protos.transport import reachable_address
from repertory.replay_server.server import ShardServer
from repertory.roles.parts import ShardPlan


class ShardRole:
    """Its server answers on threads of its own, so it takes no turns."""

    def __init__(self, plan: ShardPlan, index: int, life: int, host: str) -> None:
        ports = plan.ports or 0
        self._server = ShardServer(plan.new_shard(index, life), plan.access, host, ports)

    def address(self, node_ip: str) -> str:
        return reachable_address(self._server.address, node_ip)
