"""The backend interface: all that the driver needs of whatever runs its worker processes."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from repertory.backends.clock import Clock
from repertory.protos.transport import Access
from repertory.replay_server.client.links import RemoteLink
from repertory.roles.messages import Answer

T = TypeVar("T")

# Names one worker process to its backend.
Handle = Hashable


class Resources(NamedTuple):
    """The resources that a worker reserves, or that a node has."""

    cpus: float = 0
    gpus: float = 0
    memory_bytes: float = 0

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU, {self.gpus:g} GPU, {self.memory_bytes / 1e9:.1f} GB"

    def plus(self, other: "Resources", times: float = 1) -> "Resources":
        return Resources(*(own + times * more for own, more in zip(self, other, strict=True)))

    def covers(self, needs: "Resources") -> bool:
        return all(own + 1e-9 >= needed for own, needed in zip(self, needs, strict=True))


@dataclass(frozen=True)
class Request:
    """What a new worker asks of its node."""

    resources: Resources = field(default_factory=Resources)
    labels: Mapping[str, str] = field(default_factory=dict)
    # Any other node that fits will do if this one is full or gone.
    preferred_node: str | None = None


class Node(NamedTuple):
    """One machine of a cluster."""

    resources: Resources
    labels: Mapping[str, str]


class Cluster(NamedTuple):
    """The live nodes by id, the one that the driver is on, and what nobody has reserved."""

    nodes: Mapping[str, Node]
    driver_node: str
    available: Resources


class Death(NamedTuple):
    """A worker's process has ended."""

    cause: str
    is_preemption: bool = False


class Heartbeat:
    """A worker in a long call has got one step further."""


Event = tuple[Handle, Answer | Death | Heartbeat]


class Backend(Protocol):
    """Starts worker processes and carries calls to them. Only `wait` blocks.

    handle = backend.spawn("actor", Request())
    backend.call(handle, "hello", ())
    for handle, event in backend.wait(0.05): ...
    backend.kill(handle)
    """

    @property
    def clock(self) -> Clock: ...

    @property
    def is_local(self) -> bool:
        """Whether all workers share the driver's machine. They then reserve nothing."""

    def spawn(self, role: str, request: Request) -> Handle:
        """Starts a `Worker` as soon as a node has room for it. Calls queue up until then."""

    def call(self, handle: Handle, method: str, args: tuple[Any, ...]) -> None:
        """Sends `Worker.call(method, *args)`. A worker answers its calls in order."""

    def wait(self, timeout_s: float) -> list[Event]:
        """What has happened since the last call, as soon as anything has."""

    def wake(self) -> None:
        """Makes `wait` return now. Any thread may call it."""

    def kill(self, handle: Handle) -> None:
        """Ends a worker. Events that were on their way may still arrive."""

    def put(self, value: T) -> T:
        """A stand-in for `value` as an argument, which is sent to each node only once."""

    def link(self, address: str, access: Access) -> RemoteLink:
        """The driver's own connection to a shard."""

    def cluster(self) -> Cluster:
        """A recent view. After a `Death`, it is one from after that death, if there can be."""
