"""Opens gRPC servers and channels, with a token check, size limits, keepalive and no proxy."""

import errno
import hmac
import re
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import grpc

from repertory.protos.support.errors import InputError
from repertory.protos.support.heap import keep_freed_memory

MAX_MESSAGE_BYTES = 256 * 2**20
MAX_CONCURRENT_CALLS = 8192
SERVER_THREADS = 4
TLS_SERVER_NAME = "repertory"
KEEPALIVE_EVERY_MS = 10_000
KEEPALIVE_TIMEOUT_MS = 10_000
_HEALTH_SERVICE = "/grpc.health.v1.Health/"


@dataclass(frozen=True)
class Access:
    """The credentials of a caller or server. With a certificate (PEM), traffic goes over TLS."""

    token: str = field(repr=False)
    certificate: bytes | None = None
    private_key: bytes | None = field(default=None, repr=False)

    @property
    def metadata(self) -> tuple[tuple[str, str]]:
        return (("authorization", f"Bearer {self.token}"),)


class _TokenGuard(grpc.ServerInterceptor):
    """Refuses every call that lacks the token, except health checks."""

    def __init__(self, access: Access) -> None:
        self._expected = access.metadata[0][1].encode()
        # A streaming handler answers before the request's body has been read.
        self._refusal: Any = grpc.stream_unary_rpc_method_handler(
            lambda _, context: context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "the run's token is missing or wrong"
            )
        )

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        given = str(dict(details.invocation_metadata).get("authorization", "")).encode()
        # Orchestrators' probes cannot carry a token, and health reveals nothing.
        if hmac.compare_digest(given, self._expected) or details.method.startswith(_HEALTH_SERVICE):
            return continuation(details)
        return self._refusal


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_wildcard(host: str) -> bool:
    """Whether listening there means listening on every interface."""
    return host in ("0.0.0.0", "::")


def reachable_address(address: str, own_host: str) -> str:
    """The HOST:PORT to call, for a server that listens at `address` on the machine `own_host`."""
    host, _, port = address.rpartition(":")
    return join_address(own_host, int(port)) if is_wildcard(host.strip("[]")) else address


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
    server = grpc.server(
        ThreadPoolExecutor(max_workers=threads),
        interceptors=[_TokenGuard(access)],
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
    # Workers land on addresses that nobody knows in advance, so all share one name.
    options.append(("grpc.ssl_target_name_override", TLS_SERVER_NAME))
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(access.certificate), options)


def explain_failure(error: grpc.RpcError, timeout_s: float) -> str:
    """A few words on why a call got no answer, without gRPC's nested prefixes."""
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"no answer in {timeout_s:g} s"
    details = error.details() or error.code().name
    return re.sub(r"^failed to connect to all addresses.*?ipv[46]:\S+ ", "", details)[:200]
