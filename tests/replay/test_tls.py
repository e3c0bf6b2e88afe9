"""TLS, and the greeting in which a server proves itself before it is sent the token."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest
from cryptography import x509

from benchmarks.runs import eventually
from repertory.control.access import server_access
from repertory.protos import greeter_pb2, greeting, proofs, transport
from repertory.protos.support.errors import InputError
from repertory.protos.transport import Access
from repertory.replay_server.client.links import RemoteLink, ShardRefusedError
from repertory.replay_server.server import ShardServer
from repertory.replay_server.shard import Shard
from tests.replay.support import ACCESS

SECURE = replace(ACCESS, tls=True)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def shard(stack):
    def start(access, port=0):
        server = ShardServer(Shard(7, None, np.random.default_rng(0)), access, "127.0.0.1", port)
        stack.callback(server.close, 0)
        return server

    return start


@pytest.fixture
def link(stack):
    def connect(address, access=ACCESS):
        stack.callback((link := RemoteLink(address, access)).close)
        return link

    return connect


@pytest.fixture
def stranger(stack):
    """A gRPC server that answers every call with `reply`, or else as fc04362 does a call without
    the token. Returns its address, and a list of the metadata that it is sent."""

    def start(keys=None, reply=None):
        def answer(request, context):
            seen.append(dict(context.invocation_metadata()))
            if reply is None:
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
            return reply

        class Everything(grpc.GenericRpcHandler):
            def service(self, details):
                return grpc.unary_unary_rpc_method_handler(answer)

        seen, server = [], grpc.server(ThreadPoolExecutor(1), [Everything()])
        if keys:
            credentials = grpc.ssl_server_credentials([(keys.private_key, keys.certificate)])
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        stack.callback(server.stop, 0)
        return f"127.0.0.1:{port}", seen

    return start


@pytest.mark.parametrize(
    ("host", "tls", "has_tls"),
    [
        *((host, None, False) for host in ("127.0.0.1", "127.8.0.1", "::1", "localhost")),
        *((host, None, True) for host in ("0.0.0.0", "::", "192.0.2.1")),
        ("127.0.0.1", True, True),
        ("0.0.0.0", False, False),
    ],
)
def test_a_server_has_tls_beyond_loopback_unless_it_is_told_otherwise(host, tls, has_tls):
    assert bool(replace(ACCESS, tls=tls).for_server(host).certificate) == has_tls


def test_a_link_follows_a_shard_that_returns_with_another_certificate_or_none(shard, link):
    server = shard(SECURE)
    caller, port = link(server.address), transport.split_address(server.address)[1]
    for access in SECURE, ACCESS, SECURE:
        assert eventually(lambda: not caller.stats().exception())
        server.close(0)
        server = shard(access, port)
    server.close(0)
    shard(Access(proofs.new_token()), port)
    assert eventually(lambda: "did not prove" in str(caller.stats().exception()), 10)


@pytest.mark.parametrize("has_tls", [True, False])
def test_a_server_that_lacks_the_token_is_never_sent_it(stranger, link, has_tls):
    keys = proofs.make_certificate(proofs.new_token(), proofs.new_salt()) if has_tls else None
    address, seen = stranger(keys, greeter_pb2.GreetReply(proof=bytes(32)).SerializeToString())
    with pytest.raises(ShardRefusedError, match=f"{address} did not prove that it knows the token"):
        link(address).stats().result()
    assert ACCESS.token not in str(seen)
    careless = Access(ACCESS.token, keys and keys.certificate, is_vouched_for=True)
    link(address, careless).stats().exception()
    assert ACCESS.token in str(seen)


def test_a_tls_server_gives_no_proof_that_would_serve_in_clear_text(shard):
    with greeting.greet(shard(SECURE).address, ACCESS, 5).channel as channel:
        request = greeter_pb2.GreetRequest(challenge=bytes(32))
        assert not greeting.GreeterStub(channel).Greet(request, timeout=5).proof


def test_a_caller_that_requires_tls_refuses_clear_text(shard, link):
    with pytest.raises(ShardRefusedError, match=r"speaks clear text.*cluster\.tls=false"):
        link(shard(ACCESS).address, SECURE).stats().result()


def test_a_short_token_works_with_a_warning_and_has_a_new_key_each_time(shard, link, caplog):
    access = Access("a-long-secret", tls=True)
    first, second = (access.for_server("0.0.0.0") for _ in range(2))
    assert link(shard(first).address, access).stats().result().capacity == 7
    assert first.private_key != second.private_key and "The token is short" in caplog.text


def test_no_clock_is_too_wrong_for_the_certificate():
    certificate = x509.load_pem_x509_certificate(SECURE.for_server("::").certificate)
    years = certificate.not_valid_before_utc.year, certificate.not_valid_after_utc.year
    assert years[0] < 1970 and years[1] == 9999


def test_a_certificate_of_the_users_own_is_the_only_one_trusted(shard, link, tls_files):
    own = shard(server_access(ACCESS.token, *tls_files)).address
    trusting = replace(ACCESS, certificate=Path(tls_files[0]).read_bytes())
    assert link(own, trusting).stats().result().capacity == 7
    for address, access, words in [
        (own, ACCESS, "give that as --tls-certificate"),
        (shard(SECURE).address, trusting, "does not have the certificate that was given"),
        (shard(ACCESS).address, trusting, "speaks clear text, but a certificate was given"),
    ]:
        with pytest.raises(ShardRefusedError, match=words):
            link(address, access).stats().result()
    with pytest.raises(InputError, match="not a PEM certificate and its key"):
        server_access("secret", *reversed(tls_files))
    with pytest.raises(InputError, match="TLS is turned off"):
        server_access("secret", *tls_files, tls=False)


def test_a_shard_with_a_stand_in_token_admits_the_runs_too(shard, link):
    secure = replace(SECURE.for_server("::"), is_vouched_for=True)
    address = shard(stand_in := secure.with_stand_in_token()).address
    assert ACCESS.token not in str(vars(stand_in))
    for access in stand_in, secure, ACCESS:
        assert link(address, access).stats().result().capacity == 7


def test_a_peer_of_another_version_is_refused_by_name(shard, stranger, link, monkeypatch):
    with pytest.raises(ShardRefusedError, match="runs an older version of Repertory"):
        link(stranger()[0]).stats().result()
    monkeypatch.setattr(greeting, "VERSION_METADATA", ("repertory-version", "9.1"))
    with pytest.raises(ShardRefusedError, match=rf"{transport.VERSION}, and the caller 9\.1"):
        link(shard(ACCESS).address).stats().result()


def test_loopback_does_not_pay_for_importing_cryptography():
    script = """
import sys
from repertory.protos import greeting, proofs, transport
access = transport.Access(proofs.new_token())
server, address = transport.open_server("127.0.0.1", 0, access)
server.start()
greeting.greet(address, access, 5)
assert "cryptography" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
