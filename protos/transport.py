"""Opens gRPC servers and channels, with TLS, a token check, size limits, keepalive and no proxy.

protos/greeter.proto says what any caller must do.
"""

import errno
import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import grpc

from repertory.protos import greeter_pb2, greeter_pb2_grpc, proofs
from repertory.protos.support.errors import InputError, warn_once
from repertory.protos.support.interpreter import keep_freed_memory

# As in pyproject.toml. A server refuses callers of any other.
VERSION = "0.2.0"
VERSION_METADATA = ("repertory-version", VERSION)
MAX_MESSAGE_BYTES = 256 * 2**20
# Of a request to the driver.
MAX_REQUEST_BYTES = 32 * 2**20
MAX_CONCURRENT_CALLS = 8192
SERVER_THREADS = 4
KEEPALIVE_EVERY_MS = 10_000
KEEPALIVE_TIMEOUT_MS = 10_000
# How a call ends that got no answer.
SILENCES = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED
# Orchestrators' probes cannot carry a token, and a caller greets before it shows one.
_OPEN_SERVICES = "/grpc.health.v1.Health/", "/repertory.v1.Greeter/"
_SHORT_TOKEN = 20


@dataclass(frozen=True)
class Access:
    """The credentials of a caller or server. With a certificate (PEM), traffic goes over TLS."""

    token: str = field(repr=False)
    certificate: bytes | None = None
    private_key: bytes | None = field(default=None, repr=False)
    # Whether TLS is required. None: beyond loopback.
    tls: bool | None = None
    # The run itself has started the server, so it needs no greeting.
    is_vouched_for: bool = False
    # A server also admits the token that has this digest.
    other_digest: bytes = field(default=b"", repr=False)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return ("authorization", f"Bearer {self.token}"), VERSION_METADATA

    def needs_tls(self, host: str) -> bool:
        return not is_loopback(host) if self.tls is None else self.tls

    def for_server(self, host: str) -> Self:
        """With a certificate made from the token, if a server on `host` needs one and has none."""
        if self.private_key or not self.needs_tls(host):
            return self
        if len(self.token) < _SHORT_TOKEN:
            warn_once(
                "The token is short, and whoever reaches this port can test guesses at it. "
                "`openssl rand -hex 32` makes a good REPERTORY_TOKEN"
            )
        certificate, key = proofs.make_certificate(self.token, proofs.new_salt())
        return replace(self, certificate=certificate, private_key=key)

    def with_stand_in_token(self) -> Self:
        """For servers that admit this token without being told it, and for their callers."""
        digest = _digest(dict(self.metadata)["authorization"])
        return replace(self, token=proofs.new_token(), other_digest=digest)


def _digest(authorization: object) -> bytes:
    return hashlib.sha256(str(authorization).encode()).digest()


class _Guard(grpc.ServerInterceptor):
    """Refuses calls that lack the token, and those of another version."""

    def __init__(self, access: Access) -> None:
        self._admitted = _digest(dict(access.metadata)["authorization"]), access.other_digest

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        metadata = dict(details.invocation_metadata)
        if (version := metadata.get(*VERSION_METADATA)) != VERSION:
            return _refusal(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"it runs Repertory {VERSION}, and the caller {version[:40]}. Install the same "
                "version on both",
            )
        given = _digest(metadata.get("authorization"))
        has_token = any(hmac.compare_digest(given, each) for each in self._admitted)
        if has_token or details.method.startswith(_OPEN_SERVICES):
            return continuation(details)
        return _refusal(grpc.StatusCode.UNAUTHENTICATED, "the run's token is missing or wrong")


def _refusal(code: grpc.StatusCode, cause: str) -> Any:
    """A streaming handler, since that answers before the request's body has been read."""
    return grpc.stream_unary_rpc_method_handler(lambda _, context: context.abort(code, cause))


class _Greeter(greeter_pb2_grpc.GreeterServicer):
    def __init__(self, access: Access) -> None:
        self._access, self._salt = access, proofs.new_salt()

    def Greet(self, request: greeter_pb2.GreetRequest, context: Any) -> greeter_pb2.GreetReply:
        if self._access.private_key:
            return greeter_pb2.GreetReply()
        proof = proofs.answer_challenge(self._access.token, self._salt, request.challenge)
        return greeter_pb2.GreetReply(salt=self._salt, proof=proof)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    """Whether every address of `host` is one."""
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, ValueError):
        return False
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)


def is_wildcard(host: str) -> bool:
    """Whether listening there means listening on every interface."""
    return host in ("0.0.0.0", "::")


def reachable_address(address: str, own_host: str) -> str:
    """The HOST:PORT to call, for a server that listens at `address` on the machine `own_host`."""
    host, port = split_address(address)
    return join_address(own_host, port) if is_wildcard(host) else address


def open_server(
    host: str,
    port: int | Sequence[int],
    access: Access,
    max_message_bytes: int = MAX_MESSAGE_BYTES,
    threads: int = SERVER_THREADS,
) -> tuple[grpc.Server, str]:
    """Returns a bound server that has not started, and its address.

    It takes the first free one of several ports, or any free port for 0.
    """
    keep_freed_memory()
    access = access.for_server(host)
    server = grpc.server(
        ThreadPoolExecutor(max_workers=threads),
        interceptors=[_Guard(access)],
        maximum_concurrent_rpcs=MAX_CONCURRENT_CALLS,
        options=[
            ("grpc.max_receive_message_length", max_message_bytes),
            # Otherwise two servers share a port in silence, each getting half the calls.
            ("grpc.so_reuseport", 0),
            # Frees the connections of callers that vanished. There may be thousands, so it is rare.
            ("grpc.keepalive_time_ms", 6 * KEEPALIVE_EVERY_MS),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_EVERY_MS // 2),
        ],
    )
    greeter_pb2_grpc.add_GreeterServicer_to_server(_Greeter(access), server)
    ports = [port] if isinstance(port, int) else port
    # Twice, because two processes that try a port in the same instant can both be refused it.
    for candidate in chain(ports, ports):
        if bound := _bind(server, host, candidate, access):
            return server, join_address(host, bound)
    if len(ports) == 1:
        raise InputError(f"cannot listen on port {ports[0]} of {host}: it is already in use")
    raise InputError(
        f"cannot listen on {host}: every port from {min(ports)} to {max(ports)} is already in use. "
        "Widen cluster.ports"
    )


def _bind(server: grpc.Server, host: str, port: int, access: Access) -> int | None:
    """Returns the port that the server now holds, or None if another process has it."""
    try:
        # gRPC gives no cause when it cannot bind, so the operating system is asked first.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            # For a name with two addresses, gRPC would settle for whichever is free.
            address = join_address(probe.getsockname()[0], port)
    except (OSError, TypeError) as error:  # TypeError: a name that cannot be a host's.
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            return None
        raise InputError(f"cannot listen on port {port} of {host}: {error}") from None
    try:
        if access.certificate and access.private_key:
            credentials = grpc.ssl_server_credentials([(access.private_key, access.certificate)])
            return server.add_secure_port(address, credentials)
        return server.add_insecure_port(address)
    except RuntimeError:  # It was taken since the probe.
        return None


def open_channel(address: str, access: Access) -> grpc.Channel:
    """To a server that is vouched for. For any other, see protos/greeting.py."""
    keep_freed_memory()
    options: list[tuple[str, Any]] = [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.enable_http_proxy", 0),
        # The default backs off to two minutes, long after a shard has returned.
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 2000),
        ("grpc.use_local_subchannel_pool", 1),
        # A peer that vanishes closes nothing, and TCP alone takes many minutes to notice. Pings go
        # only during calls, since servers without keepalive settings hang up on idle pingers.
        ("grpc.keepalive_time_ms", KEEPALIVE_EVERY_MS),
        ("grpc.keepalive_timeout_ms", KEEPALIVE_TIMEOUT_MS),
        ("grpc.http2.ping_timeout_ms", KEEPALIVE_TIMEOUT_MS),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    if access.certificate is None:
        return grpc.insecure_channel(address, options)
    options.append(("grpc.ssl_target_name_override", proofs.SERVER_NAME))
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(access.certificate), options)


def explain_failure(error: grpc.RpcError, timeout_s: float) -> str:
    """A few words on why a call got no answer, without gRPC's nested prefixes."""
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"no answer in {timeout_s:g} s"
    details = error.details() or error.code().name
    return re.sub(r"^failed to connect to all addresses.*?ipv[46]:\S+ ", "", details)[:200]
