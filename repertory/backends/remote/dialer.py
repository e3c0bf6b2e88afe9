"""The dialer: an outside actor's calls to its run, which it repeats until they are answered."""

import logging
import threading
import time
from typing import Any

import grpc

from repertory.backends.remote.wire import CALL_TIMEOUT_S
from repertory.control.client import START_WAIT_S, NoAnswerError, RunClient
from repertory.protos import gateway_pb2_grpc
from repertory.protos.greeting import Greeted, SilenceError, greet
from repertory.protos.support.errors import InputError
from repertory.protos.transport import SILENCES, Access, explain_failure

logger = logging.getLogger(__name__)

RECONNECT_WAIT_S = 3600.0
_RETRY_AFTER_S = 0.25


class RunEndedError(Exception):
    """The run is over."""


class UnknownCallerError(Exception):
    """The run has been resumed, or has forgotten this caller."""


class Dialer:
    """`patience_s` is how long the run may be silent. Unset: less before its first answer."""

    def __init__(self, client: RunClient, patience_s: float | None) -> None:
        self._client = client
        self._patience_s = patience_s
        self._target: tuple[str, Access] | None = None
        self._greeted: Greeted | None = None
        self._has_answered = False
        self._silent_since: float | None = None
        self.round_trip_s = 0.0
        self.cancelled = threading.Event()

    def call(self, method: str, request: Any) -> Any:
        while (reply := self.try_once(method, request)) is None:
            if self.cancelled.is_set():
                raise RunEndedError
        return reply

    def try_once(self, method: str, request: Any) -> Any:
        """The reply, or None after a pause if there is none. A refusal raises InputError."""
        began_at = time.monotonic()
        address, access = self._locate()
        try:
            reply = self._ask(address, access, method, request)
        except SilenceError as error:
            self.close()  # The run may come back elsewhere.
            self._bear(f"no run answers at {address}: {error}", began_at)
            return None
        if self._silent_since is not None:
            logger.info("The run answers")
        self._has_answered, self._silent_since = True, None
        self.round_trip_s = time.monotonic() - began_at
        return reply

    def close(self) -> None:
        if greeted := self._greeted:
            self._greeted = None
            greeted.channel.close()

    @property
    def is_silent(self) -> bool:
        """Whether the last call went unanswered."""
        return self._silent_since is not None

    @property
    def _limit_s(self) -> float:
        return self._patience_s or (RECONNECT_WAIT_S if self._has_answered else START_WAIT_S)

    def _locate(self) -> tuple[str, Access]:
        """Again after a silence, since a run that is resumed may have had to move."""
        if self._target and self._silent_since is None:
            return self._target
        if self._has_answered and self._client.has_ended():
            raise RunEndedError
        try:
            self._target = self._client.locate(0 if self._target else self._limit_s)
        except (InputError, NoAnswerError):
            if not self._target:
                raise
        return self._target

    def _ask(self, address: str, access: Access, method: str, request: Any) -> Any:
        timeout_s = min(CALL_TIMEOUT_S, self._limit_s)
        if self._greeted is None or self._greeted.is_broken:
            self.close()
            self._greeted = greet(address, access, timeout_s)
        rpc = getattr(gateway_pb2_grpc.GatewayStub(self._greeted.channel), method)
        try:
            return rpc(request, timeout=timeout_s, metadata=access.metadata)
        except grpc.RpcError as error:
            if error.code() in SILENCES:
                raise SilenceError(explain_failure(error, timeout_s)) from None
            if error.code() == grpc.StatusCode.NOT_FOUND:
                raise UnknownCallerError from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise InputError(f"{address} is a replay shard, and not a run") from None
            raise InputError(f"the run at {address} refused: {error.details()}") from None

    def _bear(self, problem: str, began_at: float) -> None:
        if self._silent_since is None:
            self._silent_since = began_at
            logger.warning("%s. Trying again for up to %g s", problem, self._limit_s)
        if time.monotonic() - self._silent_since >= self._limit_s:
            raise NoAnswerError(f"{problem}. Gave up after {self._limit_s:g} s (--timeout)")
        self.cancelled.wait(_RETRY_AFTER_S)
