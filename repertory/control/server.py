"""The control service of protos/control.proto. It records commands, and the driver reads them."""

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import grpc

from repertory.control.limits import MAX_ACTORS, MAX_NOISE_SCALE
from repertory.protos import control_pb2 as pb
from repertory.protos import control_pb2_grpc
from repertory.protos.support.errors import InputError
from repertory.protos.transport import (
    MAX_REQUEST_BYTES,
    SERVER_THREADS,
    Access,
    open_server,
    split_address,
)

MAX_WAITERS = 16


@dataclass
class Commands:
    """What the user has asked of the run so far. `actors` is None until the first `scale`."""

    actors: int | Literal["auto"] | None = None
    noise_scale: float = 1.0
    stops: int = 0


class Service(Protocol):
    def add_to(self, server: grpc.Server) -> None: ...


class ControlServer(control_pb2_grpc.ControlServicer):
    """A gRPC server that listens from construction until `close`.

    `check_scale` raises InputError for a number of actors that the run cannot have. Like `summary`,
    it is called on the server's threads. `ports` are tried in order, and `gateway` shares the one
    that is free.
    """

    def __init__(
        self,
        commands: Commands,
        summary: Callable[[], dict[str, Any]],
        access: Access,
        host: str,
        ports: int | Sequence[int],
        check_scale: Callable[[int | Literal["auto"]], None],
        gateway: Service | None = None,
    ) -> None:
        self._commands = commands
        self._summary = summary
        self._check_scale = check_scale
        self._lock = threading.Lock()
        self._ended = threading.Event()
        # Each caller that waits holds a thread.
        self._waiters = threading.Semaphore(MAX_WAITERS)
        threads = SERVER_THREADS + MAX_WAITERS
        self._server, address = open_server(host, ports, access, MAX_REQUEST_BYTES, threads)
        self.port = split_address(address)[1]
        control_pb2_grpc.add_ControlServicer_to_server(self, self._server)
        if gateway:
            gateway.add_to(self._server)
        self._server.start()

    def Status(self, request: Any, context: grpc.ServicerContext) -> pb.StatusReply:
        return pb.StatusReply(ended=self._ended.is_set(), json=json.dumps(self._summary()))

    def Scale(self, request: pb.ScaleRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        if request.HasField("actors") == request.automatic or request.actors > MAX_ACTORS:
            context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, f"actors must be 0 to {MAX_ACTORS}, or automatic"
            )
        actors: int | Literal["auto"] = "auto" if request.automatic else request.actors
        try:
            self._check_scale(actors)
        except InputError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        self._commands.actors = actors
        return self.Status(request, context)

    def Noise(self, request: pb.NoiseRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        if not request.HasField("scale") or not 0 <= request.scale <= MAX_NOISE_SCALE:
            context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, f"scale must be 0 to {MAX_NOISE_SCALE:g}"
            )
        self._commands.noise_scale = request.scale
        return self.Status(request, context)

    def Stop(self, request: pb.StopRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        if request.wait and not self._waiters.acquire(blocking=False):
            context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"{MAX_WAITERS} callers already wait for it"
            )
        with self._lock:
            self._commands.stops += 1
        if request.wait:
            while not self._ended.wait(0.2) and context.is_active():
                pass
            self._waiters.release()
        return self.Status(request, context)

    def close(self) -> None:
        """Tells those who wait that the run has ended, so call it after the last save."""
        self._ended.set()
        self._server.stop(grace=0.5).wait(2)
