"""The gateway service of protos/gateway.proto. A caller that is refused harms no other."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from repertory.backends.remote import wire
from repertory.backends.remote.roster import Roster
from repertory.protos import gateway_pb2 as pb
from repertory.protos import gateway_pb2_grpc
from repertory.protos.codec import MalformedError
from repertory.protos.support.errors import InputError, warn_once

_MAX_ID = 64


class Gateway(gateway_pb2_grpc.GatewayServicer):
    """Translates each call to and from the roster."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    def add_to(self, server: grpc.Server) -> None:
        gateway_pb2_grpc.add_GatewayServicer_to_server(self, server)

    def Describe(
        self, request: pb.DescribeRequest, context: grpc.ServicerContext
    ) -> pb.DescribeReply:
        with self._refusing("an outside actor", context):
            self._require_a_way_in(request.protocol)
            return pb.DescribeReply(env=self._roster.setup.env.model_dump_json())

    def Join(self, request: pb.JoinRequest, context: grpc.ServicerContext) -> pb.JoinReply:
        with self._refusing(f"an outside actor on {wire.plain(request.host)}", context):
            self._require_a_way_in(request.protocol)
            if not 1 <= len(request.id) <= _MAX_ID:
                raise MalformedError(f"an id has 1 to {_MAX_ID} characters")
            return self._roster.join(request, wire.read_task(request.task))

    def Exchange(
        self, request: pb.ExchangeRequest, context: grpc.ServicerContext
    ) -> pb.ExchangeReply:
        if (member := self._roster.find(request.id)) is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "the run does not know this caller")
        with self._refusing(str(member), context):
            return self._roster.exchange(member, request)

    def _require_a_way_in(self, protocol: int) -> None:
        if protocol != wire.PROTOCOL:
            raise InputError(
                f"it speaks protocol version {protocol}, and the run version {wire.PROTOCOL}. "
                "Install the same Repertory on both"
            )
        if self._roster.setup.run.inline:
            raise InputError("an inline run keeps a fixed order, and takes no outside actors")

    @contextmanager
    def _refusing(self, caller: str, context: grpc.ServicerContext) -> Iterator[None]:
        try:
            yield
        except (InputError, MalformedError) as error:
            self._roster.refusals += 1
            cause, codes = str(error)[:2000], grpc.StatusCode
            warn_once(f"Refused {caller}: {wire.plain(cause, 2000)}")
            is_malformed = isinstance(error, MalformedError)
            context.abort(
                codes.INVALID_ARGUMENT if is_malformed else codes.FAILED_PRECONDITION, cause
            )
