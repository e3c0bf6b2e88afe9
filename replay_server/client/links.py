"""Links: clients of one shard, in this process or over gRPC. Calls return futures at once."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import grpc
import numpy as np

from repertory.protos import replay_pb2 as pb
from repertory.protos import replay_pb2_grpc
from repertory.protos.codec import MalformedError, read_array, read_rows, write_array, write_insert
from repertory.protos.data import Recency, Rows
from repertory.protos.greeting import Greeted, SilenceError, greet
from repertory.protos.support.errors import InputError
from repertory.protos.transport import Access, explain_failure, open_channel
from repertory.replay_server.shard import Chunk, Page, Shard, ShardSample

T = TypeVar("T")

CALL_TIMEOUT_S = 5.0
_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.UNIMPLEMENTED,
}


class ShardUnavailableError(ConnectionError):
    """The shard did not answer. Unless `never_sent`, it may have carried the call out."""

    def __init__(self, message: str, never_sent: bool = False) -> None:
        super().__init__(message)
        self.never_sent = never_sent


class ShardRefusedError(InputError):
    """The shard rejected the call, so a retry would fail too."""


class LocalLink:
    """A link to a shard in this process. Its futures are finished when they are returned."""

    last_error: str | None = None

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    def insert(
        self,
        writer: str,
        sequence: int,
        rows: Rows,
        priorities: np.ndarray | None = None,
        origin: str = "",
    ) -> Future[pb.ShardStats]:
        return self._call(self._shard.insert, writer, sequence, rows, priorities, origin)

    def sample(self, count: int, recency: Recency | None = None) -> Future[ShardSample]:
        return self._call(self._shard.sample, count, recency)

    def update_priorities(
        self, incarnation: int, numbers: np.ndarray, priorities: np.ndarray, max_priority: float
    ) -> Future[pb.ShardStats]:
        arguments = incarnation, numbers, priorities, max_priority
        return self._call(self._shard.update_priorities, *arguments)

    def export(self, start: int, max_rows: int) -> Future[Chunk]:
        return self._call(self._shard.export, start, max_rows)

    def priorities(self, start: int, max_rows: int) -> Future[Chunk]:
        return self._call(self._shard.priorities, start, max_rows)

    def follow(self, incarnation: int, start: int, max_rows: int) -> Future[Page]:
        return self._call(self._shard.follow, incarnation, start, max_rows)

    def frames(self, digests: Iterable[int]) -> Future[dict[int, bytes]]:
        return self._call(self._shard.frames, digests)

    def stats(self) -> Future[pb.ShardStats]:
        return self._call(self._shard.stats)

    @staticmethod
    def _call(method: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(method(*arguments))
        except MalformedError as error:
            future.set_exception(ShardRefusedError(str(error)))
        return future


class _Line:
    """The way to a shard. One that nobody vouches for is greeted at each new connection."""

    def __init__(self, address: str, access: Access, timeout_s: float) -> None:
        self._greet = partial(greet, address, access, timeout_s)
        self._is_vouched_for, self._is_closed = access.is_vouched_for, False
        self._lock = threading.Lock()
        self._greeted: Greeted | None = None
        self._stub: Future[replay_pb2_grpc.ReplayStub] = Future()
        if access.is_vouched_for:
            self._use(Greeted(open_channel(address, access), access.certificate), self._stub)
        else:
            self._stub.set_exception(SilenceError("the link is closed"))

    def stub(self) -> Future[replay_pb2_grpc.ReplayStub]:
        with self._lock:
            is_settled = self._is_vouched_for or self._is_closed or not self._stub.done()
            if not is_settled and (self._greeted is None or self._greeted.is_broken):
                self._stub = Future()
                threading.Thread(target=self._connect, args=[self._stub], daemon=True).start()
            return self._stub

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._hang_up()

    def _connect(self, stub: Future[replay_pb2_grpc.ReplayStub]) -> None:
        self._hang_up()
        try:
            self._use(self._greet(), stub)
        except Exception as error:
            stub.set_exception(error)
        if self._is_closed:
            self._hang_up()

    def _use(self, greeted: Greeted, stub: Future[replay_pb2_grpc.ReplayStub]) -> None:
        self._greeted = greeted
        stub.set_result(replay_pb2_grpc.ReplayStub(greeted.channel))

    def _hang_up(self) -> None:
        if greeted := self._greeted:
            self._greeted = None
            greeted.channel.close()


class RemoteLink:
    """A link to a shard over gRPC. Every future ends within `timeout_s`.

    `on_latency` is called with the method and duration of each call that succeeds. `last_error`
    says why the latest call found the shard unavailable, and is None if the shard answered it.
    """

    def __init__(
        self,
        address: str,
        access: Access,
        on_latency: Callable[[str, float], None] | None = None,
        timeout_s: float = CALL_TIMEOUT_S,
    ) -> None:
        self.address = address
        self.last_error: str | None = None
        self._line = _Line(address, access, timeout_s)
        self._metadata = access.metadata
        self._on_latency = on_latency
        self._timeout_s = timeout_s

    def insert(
        self,
        writer: str,
        sequence: int,
        rows: Rows,
        priorities: np.ndarray | None = None,
        origin: str = "",
    ) -> Future[pb.ShardStats]:
        request = pb.InsertRequest(writer=writer, sequence=sequence, origin=origin)
        write_insert(request, rows)
        if priorities is not None:
            write_array(request.priorities, priorities)
        return self._call("Insert", request)

    def sample(self, count: int, recency: Recency | None = None) -> Future[ShardSample]:
        request = pb.SampleRequest(rows=count)
        if recency:
            request.recent_rows, request.recent_share = recency
        return self._call("Sample", request, _read_draw)

    def update_priorities(
        self, incarnation: int, numbers: np.ndarray, priorities: np.ndarray, max_priority: float
    ) -> Future[pb.ShardStats]:
        request = pb.UpdatePrioritiesRequest(incarnation=incarnation, max_priority=max_priority)
        write_array(request.numbers, numbers)
        write_array(request.priorities, priorities)
        return self._call("UpdatePriorities", request)

    def export(self, start: int, max_rows: int) -> Future[Chunk]:
        return self._call("Export", pb.ExportRequest(start=start, max_rows=max_rows), _read_chunk)

    def priorities(self, start: int, max_rows: int) -> Future[Chunk]:
        request = pb.ExportRequest(start=start, max_rows=max_rows)
        return self._call("Priorities", request, _read_chunk)

    def follow(self, incarnation: int, start: int, max_rows: int) -> Future[Page]:
        request = pb.FollowRequest(incarnation=incarnation, start=start, max_rows=max_rows)
        return self._call("Follow", request, _read_page)

    def frames(self, digests: Iterable[int]) -> Future[dict[int, bytes]]:
        request = pb.FramesRequest(digests=digests)
        return self._call("Frames", request, lambda reply: dict(reply.frames))

    def stats(self) -> Future[pb.ShardStats]:
        return self._call("Stats", pb.StatsRequest())

    def close(self) -> None:
        self._line.close()

    def _call(
        self, method: str, request: Any, decode: Callable[[Any], Any] = lambda reply: reply
    ) -> Future[Any]:
        future: Future[Any] = Future()
        started = time.perf_counter()

        def fail(error: Exception) -> None:
            self.last_error = str(error) if isinstance(error, ShardUnavailableError) else None
            future.set_exception(error)

        def finish(call: Any) -> None:
            try:
                reply = decode(call.result())
            except grpc.RpcError as error:
                fail(self._translate(error))
            except (grpc.FutureCancelledError, MalformedError) as error:
                fail(ShardUnavailableError(f"shard {self.address}: {error!r}"))
            else:
                self.last_error = None
                future.set_result(reply)
                if self._on_latency:
                    self._on_latency(method, time.perf_counter() - started)

        def send(stub: Future[replay_pb2_grpc.ReplayStub]) -> None:
            left_s = started + self._timeout_s - time.perf_counter()
            try:
                rpc = getattr(stub.result(), method)
                call = rpc.future(request, timeout=left_s, metadata=self._metadata)
            except InputError as error:
                fail(ShardRefusedError(f"shard {error}"))
            except (SilenceError, ValueError) as error:  # ValueError: the channel has been closed.
                fail(ShardUnavailableError(f"shard {self.address}: {error}", never_sent=True))
            else:
                call.add_done_callback(finish)

        self._line.stub().add_done_callback(send)
        return future

    def _translate(self, error: grpc.RpcError) -> Exception:
        details = error.details() or error.code().name
        message = f"shard {self.address}: {details}"
        if error.code() in _REFUSALS or "larger than max" in details:
            return ShardRefusedError(message)
        message = f"shard {self.address}: {explain_failure(error, self._timeout_s)}"
        return ShardUnavailableError(message, never_sent="failed to connect" in details)


Link = LocalLink | RemoteLink


def answer(future: Future[T]) -> T | None:
    """A finished call's result, or None if the shard was unavailable. A refusal is raised."""
    try:
        return future.result(timeout=0)
    except ShardUnavailableError:
        return None


def _read_stats(reply: pb.SampleReply | pb.FollowReply) -> pb.ShardStats:
    # A copy, because a part of a message keeps the whole of it in memory.
    stats = pb.ShardStats()
    stats.CopyFrom(reply.stats)
    return stats


def _read_priorities(reply: pb.ExportReply | pb.FollowReply) -> np.ndarray | None:
    return read_array(reply.priorities) if reply.HasField("priorities") else None


def _read_draw(reply: pb.SampleReply) -> ShardSample:
    numbers, probabilities = read_array(reply.numbers), read_array(reply.probabilities)
    return ShardSample(read_rows(reply.columns), numbers, probabilities, _read_stats(reply))


def _read_chunk(reply: pb.ExportReply) -> Chunk:
    return Chunk(read_rows(reply.columns), _read_priorities(reply), reply.next_start)


def _read_page(reply: pb.FollowReply) -> Page:
    return Page(read_rows(reply.columns), _read_priorities(reply), reply.first, _read_stats(reply))
