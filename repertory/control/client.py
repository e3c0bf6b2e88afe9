"""The client of a run's control service. It imports neither torch nor Ray."""

import json
import logging
import math
import re
import time
from pathlib import Path
from typing import Any

import grpc

from repertory.control.access import given_token, read_pem, required_token
from repertory.control.limits import ENDED_STATUSES, StillStartingError
from repertory.protos import control_pb2 as pb
from repertory.protos import control_pb2_grpc
from repertory.protos.greeting import Greeted, SilenceError, greet
from repertory.protos.support.errors import InputError, RunFailedError
from repertory.protos.transport import SILENCES, Access, explain_failure, split_address
from repertory.store.directory import RunDirectory

logger = logging.getLogger(__name__)

TIMEOUT_S = 5.0
START_WAIT_S, PAUSE_WAIT_S = 30.0, 2.0
_POLL_S = 0.05

Summary = dict[str, Any]


class NoAnswerError(RunFailedError):
    """The control service could not be reached, or did not answer in time."""


class RunClient:
    """Sends commands to `run`, which is a run directory or the HOST:PORT of a live run.

    `certificate` is for a run that has one of its own, and `no_tls` for one that has TLS off.
    """

    def __init__(self, run: str, certificate: Path | None = None, no_tls: bool = False) -> None:
        self._run, self._certificate, self._no_tls = run, certificate, no_tls
        path = Path(run).expanduser()
        is_address = re.fullmatch(r"[^/]+:\d+", run) and not path.exists()
        if is_address and split_address(run)[1] > 65_535:
            raise InputError(f"{run}: a port is at most 65535")
        self._directory = None if is_address else RunDirectory(path)

    @property
    def directory(self) -> RunDirectory | None:
        """None for a run that is known by its address."""
        return self._directory

    def status(self) -> Summary:
        try:
            return json.loads(self._call("Status", pb.StatusRequest(), start_wait_s=0).json)
        except (InputError, NoAnswerError) as error:  # It is starting, over, or not ours to call.
            if self._directory is None:
                raise
            summary = self._directory.read_summary()
            if summary["status"] in ("running", "paused"):
                logger.warning("warning: %s. Its last summary may be out of date", error)
            return summary

    def change(self, asked: dict[str, Any]) -> None:
        """Takes settings by section, and waits a while for a run that is starting."""
        request, deadline = pb.SetRequest(json=json.dumps(asked)), time.monotonic() + START_WAIT_S
        while True:
            try:
                self._call("Set", request)
                return
            except StillStartingError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(4 * _POLL_S)

    def pause(self, is_paused: bool) -> None:
        """Waits a moment for the status to show it."""
        self._call("Pause", pb.PauseRequest(paused=is_paused))
        deadline, other = time.monotonic() + PAUSE_WAIT_S, "running" if is_paused else "paused"
        while self.status()["status"] == other and time.monotonic() < deadline:
            time.sleep(_POLL_S)

    def stop(self) -> None:
        self._call("Stop", pb.StopRequest())

    def stop_and_wait(self, timeout_s: float) -> Summary:
        """Returns the last summary, once the run has ended and has saved everything."""
        deadline = time.monotonic() + timeout_s
        if self._directory is None:
            summary = self._stop_by_address(deadline)
        else:
            summary = self._stop_by_directory(self._directory, deadline)
        if summary is None:
            waiting_for = self.status().get("waiting_for")
            raise RunFailedError(
                f"the run is still stopping after {timeout_s:g} s"
                + (f" (waiting for: {waiting_for})" if waiting_for else "")
                + ". Raise --timeout to wait longer"
            )
        return summary

    def _stop_by_directory(self, directory: RunDirectory, deadline: float) -> Summary | None:
        try:
            self._call("Stop", pb.StopRequest(), start_wait_s=deadline - time.monotonic())
        except (InputError, NoAnswerError):
            if directory.read_summary()["status"] not in ENDED_STATUSES:
                raise
        # The summary names the ending before the mirror is complete. The lock lasts until then.
        while directory.is_live():
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_S)
        return directory.read_summary()

    def _stop_by_address(self, deadline: float) -> Summary | None:
        timeout_s = deadline - time.monotonic()
        self.status()  # So that a failure below means that the run was there, and went.
        try:
            reply = self._call("Stop", pb.StopRequest(wait=True), timeout_s=timeout_s)
        except NoAnswerError as error:
            if time.monotonic() >= deadline:
                return None
            raise RunFailedError(f"the run did not say how it ended: {error}") from None
        return json.loads(reply.json)

    def has_ended(self) -> bool:
        """Whether its directory, if that is known, says that it came to an end of its own."""
        status = self._directory.read_summary()["status"] if self._directory else None
        return status in ENDED_STATUSES and status != "lost"

    def locate(self, start_wait_s: float) -> tuple[str, Access]:
        directory, certificate = self._directory, self._certificate
        if directory is None:
            address, token = self._run, required_token("reaching a run by its address")
        else:
            address, token = self._await_address(directory, start_wait_s), _token_of(directory)
            if certificate is None and directory.certificate.exists():
                certificate = directory.certificate
        # A run with TLS never answers the challenge that clear text takes, so its own directory
        # can leave the choice to it.
        tls = False if self._no_tls or directory else None
        return address, Access(token, read_pem(certificate) if certificate else None, tls=tls)

    def certificate(self) -> bytes | None:
        """The one by which the server has proved itself. None if it speaks clear text."""
        greeted = _greet(*self.locate(math.inf))
        greeted.channel.close()
        return greeted.certificate

    def _await_address(self, directory: RunDirectory, wait_s: float) -> str:
        deadline = time.monotonic() + min(wait_s, START_WAIT_S)
        while (summary := directory.read_summary())["status"] not in ENDED_STATUSES:
            if address := summary.get("control_address"):
                return address
            if time.monotonic() >= deadline:
                raise NoAnswerError(
                    f"the run in {self._run} is still starting, and takes no commands yet"
                )
            time.sleep(_POLL_S)
        raise InputError(f"the run in {self._run} is not live: it is {summary['status']}")

    def _call(
        self,
        method: str,
        request: Any,
        timeout_s: float = TIMEOUT_S,
        start_wait_s: float = math.inf,
    ) -> pb.StatusReply:
        address, access = self.locate(start_wait_s)
        with _greet(address, access).channel as channel:
            rpc = getattr(control_pb2_grpc.ControlStub(channel), method)
            try:
                return rpc(request, timeout=timeout_s, metadata=access.metadata)
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.ABORTED:
                    raise StillStartingError(error.details()) from None
                if error.code() in SILENCES:
                    cause = explain_failure(error, timeout_s)
                    raise NoAnswerError(f"no run answers at {address}: {cause}") from None
                raise InputError(f"the run at {address} refused: {error.details()}") from None


def _greet(address: str, access: Access) -> Greeted:
    try:
        return greet(address, access, TIMEOUT_S)
    except SilenceError as error:
        raise NoAnswerError(f"no run answers at {address}: {error}") from None


def _token_of(directory: RunDirectory) -> str:
    """The run's own comes first, since an exported token may be meant for another run."""
    try:
        return read_pem(directory.token).decode().strip()
    except InputError:  # Only the run's owner can read it.
        if token := given_token():
            return token
        raise
