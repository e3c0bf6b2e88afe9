"""Serves one shard over gRPC."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from repertory.protos import replay_pb2 as pb
from repertory.protos import replay_pb2_grpc
from repertory.protos.codec import MalformedError, read_array, read_rows, write_array, write_rows
from repertory.protos.data import Recency
from repertory.protos.transport import Access, open_server
from repertory.replay_server.shard import Chunk, Shard


def _rpc(method: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    @wraps(method)
    def handle(self: Any, request: Any, context: grpc.ServicerContext) -> Any:
        try:
            return method(self, request)
        except MalformedError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:2000])
        except MemoryError:
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION, "these transitions do not fit in memory"
            )

    return handle


def _export_reply(chunk: Chunk) -> pb.ExportReply:
    reply = pb.ExportReply(next_start=chunk.next_start)
    write_rows(reply.columns, chunk.rows)
    if chunk.priorities is not None:
        write_array(reply.priorities, chunk.priorities)
    return reply


class _Servicer(replay_pb2_grpc.ReplayServicer):
    """Translates each call of protos/replay.proto to and from a shard's method."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    @_rpc
    def Insert(self, request: pb.InsertRequest) -> pb.ShardStats:
        priorities = read_array(request.priorities) if request.HasField("priorities") else None
        rows = read_rows(request.columns, request.frames)
        return self._shard.insert(
            request.writer, request.sequence, rows, priorities, request.origin
        )

    @_rpc
    def Sample(self, request: pb.SampleRequest) -> pb.SampleReply:
        recency = Recency(request.recent_rows, request.recent_share)
        draw = self._shard.sample(request.rows, recency if recency.rows else None)
        reply = pb.SampleReply(stats=draw.stats)
        write_rows(reply.columns, draw.rows)
        write_array(reply.numbers, draw.numbers)
        write_array(reply.probabilities, draw.probabilities)
        return reply

    @_rpc
    def UpdatePriorities(self, request: pb.UpdatePrioritiesRequest) -> pb.ShardStats:
        numbers, priorities = read_array(request.numbers), read_array(request.priorities)
        return self._shard.update_priorities(
            request.incarnation, numbers, priorities, request.max_priority
        )

    @_rpc
    def Export(self, request: pb.ExportRequest) -> pb.ExportReply:
        return _export_reply(self._shard.export(request.start, request.max_rows))

    @_rpc
    def Priorities(self, request: pb.ExportRequest) -> pb.ExportReply:
        return _export_reply(self._shard.priorities(request.start, request.max_rows))

    @_rpc
    def Follow(self, request: pb.FollowRequest) -> pb.FollowReply:
        page = self._shard.follow(request.incarnation, request.start, request.max_rows)
        reply = pb.FollowReply(first=page.first, stats=page.stats)
        write_rows(reply.columns, page.rows)
        if page.priorities is not None:
            write_array(reply.priorities, page.priorities)
        return reply

    @_rpc
    def Frames(self, request: pb.FramesRequest) -> pb.FramesReply:
        return pb.FramesReply(frames=self._shard.frames(request.digests))

    @_rpc
    def Stats(self, request: pb.StatsRequest) -> pb.ShardStats:
        return self._shard.stats()


class ShardServer:
    """A gRPC server for a shard, with the standard health service. It listens until `close`."""

    def __init__(self, shard: Shard, access: Access, host: str, port: int | range = 0) -> None:
        self._server, self.address = open_server(host, port, access)
        replay_pb2_grpc.add_ReplayServicer_to_server(_Servicer(shard), self._server)
        self._health = health.HealthServicer()
        service = pb.DESCRIPTOR.services_by_name["Replay"].full_name
        self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._server.start()

    def close(self, grace_s: float = 1.0) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(grace_s).wait(grace_s + 1)
