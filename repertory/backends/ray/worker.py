"""The class of the Ray actors that host roles."""

import os
import signal
from collections.abc import Mapping

import ray

from repertory.backends.ray import compat
from repertory.protos.support import definitions
from repertory.roles.messages import Identity
from repertory.roles.worker import Worker

EXIT_WAIT_S = 2


class RayWorker(Worker):
    """The Ray actor that hosts a worker. `name` is unique in the cluster, and names its
    heartbeats."""

    def __init__(
        self,
        role: str,
        import_paths: list[str],
        name: str,
        packed: Mapping[str, bytes],
        variables: Mapping[str, str],
    ) -> None:
        os.environ.update(variables)
        super().__init__(role, import_paths)
        definitions.receive(packed)
        self._name = name

    def hello(self) -> Identity:
        node = ray.get_runtime_context().get_node_id()
        return super().hello()._replace(ip=ray.util.get_node_ip_address(), node=node)

    def send_heartbeat(self) -> None:
        compat.post_heartbeat(self._name)

    def __ray_shutdown__(self) -> None:
        """Ray's orderly exit of a dropped actor can overtake `ray.kill`. It then waits for every
        thread of the process, and nothing ends that wait but this alarm."""
        signal.alarm(EXIT_WAIT_S)
