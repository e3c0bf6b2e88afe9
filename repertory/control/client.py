"""Reaches a run by its directory or address. It imports neither torch nor Ray."""

import json
import re
from pathlib import Path
from typing import Any, Literal

import grpc

from protos import control_pb2 as pb
from protos import control_pb2_grpc
from protos.errors import InputError
from protos.transport import Access, open_channel
from repertory.control.access import given_token, read_pem, required_token
from repertory.errors import RunFailedError
from repertory.store.directory import RunDirectory

TIMEOUT_S = 5.0
_LIVE = ("starting", "running")


class RunClient:
    """`run` is a run directory, or the HOST:PORT of a live run."""

    def __init__(self, run: str, certificate: Path | None = None) -> None:
        self._summary: dict[str, Any] | None = None
        self._run, self._certificate = run, certificate
        self._directory = RunDirectory(Path(run).expanduser())
        if self._directory.path.exists() or not re.fullmatch(r"[^/]+:\d+", run):
            self._summary = self._directory.read_summary()

    def status(self) -> dict[str, Any]:
        try:
            return self._call("Status", pb.StatusRequest())
        except (InputError, RunFailedError):  # It has ended, or is not ours to call.
            if self._summary is None:
                raise
            return self._directory.read_summary()

    def scale(self, actors: int | Literal["auto"]) -> None:
        request = (
            pb.ScaleRequest(automatic=True) if actors == "auto" else pb.ScaleRequest(actors=actors)
        )
        self._call("Scale", request)

    def noise(self, scale: float) -> None:
        self._call("Noise", pb.NoiseRequest(scale=scale))

    def stop(self) -> None:
        self._call("Stop", pb.StopRequest())

    def _locate(self) -> tuple[str, Access]:
        certificate = self._certificate
        if self._summary is None:
            address, token = self._run, required_token("reaching a run by its address")
        elif self._summary["status"] not in _LIVE:
            raise InputError(f"the run in {self._run} is not live: it is {self._summary['status']}")
        elif self._summary["control_address"] is None:
            raise InputError(f"the run in {self._run} is starting, and takes no commands yet")
        else:
            address = self._summary["control_address"]
            token = given_token() or read_pem(self._directory.token).decode().strip()
            if certificate is None and self._directory.certificate.exists():
                certificate = self._directory.certificate
        return address, Access(token, read_pem(certificate) if certificate else None)

    def _call(self, method: str, request: Any) -> dict[str, Any]:
        address, access = self._locate()
        with open_channel(address, access) as channel:
            rpc = getattr(control_pb2_grpc.ControlStub(channel), method)
            try:
                return json.loads(rpc(request, timeout=TIMEOUT_S, metadata=access.metadata).json)
            except grpc.RpcError as error:
                if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                    raise RunFailedError(
                        f"no run answers at {address}: {error.details()}"
                    ) from None
                raise InputError(f"the run at {address} refused: {error.details()}") from None
