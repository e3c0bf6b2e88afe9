"""The control service of protos/control.proto. It passes commands on, and the driver reads them."""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import grpc

from repertory.control.limits import StillStartingError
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
MAX_CHANGE_BYTES = 2**16
# For a change to reach the disk. A driver that is busy takes it all the same.
SAVE_WAIT_S = 2.0


class Steered(Protocol):
    """What takes the commands. It is called on the server's threads."""

    def change(self, asked: dict[str, Any], wait_s: float = 0) -> None: ...

    def pause(self, is_paused: bool) -> None: ...

    def stop(self) -> None: ...


class Service(Protocol):
    def add_to(self, server: grpc.Server) -> None: ...


class ControlServer(control_pb2_grpc.ControlServicer):
    """A gRPC server that listens from construction until `close`. `ports` are tried in order, and
    `gateway` shares the one that is free."""

    def __init__(
        self,
        steering: Steered,
        summary: Callable[[], dict[str, Any]],
        access: Access,
        host: str,
        ports: int | Sequence[int],
        gateway: Service | None = None,
    ) -> None:
        self._steering = steering
        self._summary = summary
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

    def Set(self, request: pb.SetRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        try:
            self._steering.change(_read_change(request.json), SAVE_WAIT_S)
        except StillStartingError as error:
            context.abort(grpc.StatusCode.ABORTED, str(error))
        except InputError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:2000])
        return self.Status(request, context)

    def Pause(self, request: pb.PauseRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        self._steering.pause(request.paused)
        return self.Status(request, context)

    def Stop(self, request: pb.StopRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        if request.wait and not self._waiters.acquire(blocking=False):
            context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"{MAX_WAITERS} callers already wait for it"
            )
        self._steering.stop()
        if request.wait:
            while not self._ended.wait(0.2) and context.is_active():
                pass
            self._waiters.release()
        return self.Status(request, context)

    def close(self) -> None:
        """Tells those who wait that the run has ended, so call it after the last save."""
        self._ended.set()
        self._server.stop(grace=0.5).wait(2)


def _read_change(text: str) -> dict[str, Any]:
    if len(text) > MAX_CHANGE_BYTES:
        raise InputError(f"a change takes at most {MAX_CHANGE_BYTES:,} bytes")
    with suppress(ValueError, RecursionError):
        if isinstance(asked := json.loads(text), dict):
            return asked
    raise InputError("a change is a JSON object, with a key for each section")
