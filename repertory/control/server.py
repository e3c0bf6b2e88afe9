"""Serves protos/control.proto. The run's loop picks the commands up."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc

from protos import control_pb2 as pb
from protos import control_pb2_grpc
from protos.transport import Access, open_server
from repertory.control.limits import MAX_ACTORS, MAX_NOISE_SCALE

_MAX_MESSAGE_BYTES = 4096


@dataclass
class Commands:
    """What the user has asked of the run so far."""

    actors: int | None = None
    noise_scale: float = 1.0
    stop: bool = False


class ControlServer(control_pb2_grpc.ControlServicer):
    def __init__(
        self,
        commands: Commands,
        summary: Callable[[], dict[str, Any]],
        access: Access,
        host: str,
        can_scale: bool,
    ) -> None:
        self._commands = commands
        self._summary = summary
        self._can_scale = can_scale
        self._server, address = open_server(host, 0, access, _MAX_MESSAGE_BYTES)
        self.port = int(address.rpartition(":")[2])
        control_pb2_grpc.add_ControlServicer_to_server(self, self._server)
        self._server.start()

    def Status(self, request: Any, context: grpc.ServicerContext) -> pb.StatusReply:
        return pb.StatusReply(json=json.dumps(self._summary()))

    def Scale(self, request: pb.ScaleRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        if not self._can_scale:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "an inline run cannot be scaled")
        if not request.HasField("actors") or request.actors > MAX_ACTORS:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"actors must be 0 to {MAX_ACTORS}")
        self._commands.actors = request.actors
        return self.Status(request, context)

    def Noise(self, request: pb.NoiseRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        if not request.HasField("scale") or not 0 <= request.scale <= MAX_NOISE_SCALE:
            context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, f"scale must be 0 to {MAX_NOISE_SCALE:g}"
            )
        self._commands.noise_scale = request.scale
        return self.Status(request, context)

    def Stop(self, request: pb.StopRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        self._commands.stop = True
        return self.Status(request, context)

    def close(self) -> None:
        self._server.stop(grace=0.5).wait(2)
