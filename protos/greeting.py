"""The greeting: before a caller sends the token to an address, the server there proves itself."""

import hmac
import re
import secrets
import ssl
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import grpc

from repertory.protos import greeter_pb2 as pb
from repertory.protos.greeter_pb2_grpc import GreeterStub
from repertory.protos.proofs import SERVER_NAME, answer_challenge, is_made_from
from repertory.protos.support.errors import InputError
from repertory.protos.transport import (
    SILENCES,
    VERSION,
    VERSION_METADATA,
    Access,
    explain_failure,
    open_channel,
    split_address,
)

_WRONG_TOKEN = "the token is wrong, or the server there is not the one that you mean"
_UNTRUSTED = re.compile(r"verif|peer name", re.IGNORECASE)


class SilenceError(ConnectionError):
    """A call got no answer."""


class Greeted(NamedTuple):
    """A channel to a server that has proved itself, and the certificate by which it did."""

    channel: grpc.Channel
    certificate: bytes | None

    @property
    def is_broken(self) -> bool:
        """Ask before each call, since gRPC would connect again to whatever has the port by now."""
        # The public way to ask, `subscribe`, takes a thread and answers late.
        state = self.channel._channel.check_connectivity_state(False)  # type: ignore[attr-defined]
        return bool(state != grpc.ChannelConnectivity.READY.value[0])


def greet(address: str, access: Access, timeout_s: float) -> Greeted:
    """Raises InputError if what answers at `address` is not a server that `access` is for.

    Only the server can tell whether it speaks TLS, since a loopback address may lead to one that
    listens on every interface, or into a tunnel.
    """
    deadline = time.monotonic() + timeout_s
    presented = _certificate_at(address, timeout_s)
    if presented and not access.certificate and not is_made_from(access.token, presented):
        raise InputError(
            f"{address} did not prove that it knows the token: {_WRONG_TOKEN}. If it has a "
            "certificate of its own, give that as --tls-certificate or cluster.tls_certificate"
        )
    trusted = presented and (access.certificate or presented)
    request = pb.GreetRequest(challenge=secrets.token_bytes(32))
    with ExitStack() as stack:
        channel = stack.enter_context(open_channel(address, replace(access, certificate=trusted)))
        try:
            reply = GreeterStub(channel).Greet(
                request, timeout=deadline - time.monotonic(), metadata=[VERSION_METADATA]
            )
        except grpc.RpcError as error:
            raise _explain(address, access, error, timeout_s) from None
        if not trusted:
            _check_clear_text(address, access, request, reply)
        stack.pop_all()
    return Greeted(channel, trusted)


def _certificate_at(address: str, timeout_s: float) -> bytes | None:
    """The one that the server presents, not yet checked. None if it makes no TLS handshake."""
    try:
        return ssl.get_server_certificate(split_address(address), timeout=timeout_s).encode()
    except (ssl.SSLError, ConnectionResetError, BrokenPipeError):
        return None
    except TimeoutError:
        raise SilenceError(f"no answer in {timeout_s:g} s") from None
    except OSError as error:
        raise SilenceError(error.strerror) from None
    except (ValueError, OverflowError) as error:
        raise InputError(f"{address} is not a HOST:PORT: {error}") from None


def _check_clear_text(
    address: str, access: Access, request: pb.GreetRequest, reply: pb.GreetReply
) -> None:
    if access.certificate:
        raise InputError(
            f"{address} speaks clear text, but a certificate was given for it, as "
            "--tls-certificate or cluster.tls_certificate"
        )
    if access.needs_tls(split_address(address)[0]):
        raise InputError(
            f"{address} speaks clear text, so the token was not sent. If its TLS is meant to be "
            "off, give --no-tls to a command, or cluster.tls=false to a run"
        )
    proof = answer_challenge(access.token, reply.salt, request.challenge)
    if not hmac.compare_digest(reply.proof, proof):
        raise InputError(f"{address} did not prove that it knows the token: {_WRONG_TOKEN}")


def _explain(address: str, access: Access, error: grpc.RpcError, timeout_s: float) -> Exception:
    code, cause = error.code(), explain_failure(error, timeout_s)
    if code in SILENCES and access.certificate and _UNTRUSTED.search(error.details() or ""):
        return InputError(
            f"{address} does not have the certificate that was given, or that is not valid for "
            f"the name {SERVER_NAME!r}: {cause}"
        )
    if code in SILENCES:
        return SilenceError(cause)
    if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED):
        return InputError(
            f"{address} runs an older version of Repertory, or another program. Install "
            f"Repertory {VERSION} on both sides"
        )
    return InputError(f"{address} refused: {cause}")
