"""The gRPC edge: access, limits and malformed messages."""

import socket
import subprocess
import sys

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2, health_pb2_grpc

from repertory.protos import replay_pb2 as pb
from repertory.protos.codec import MalformedError, read_rows, write_rows
from repertory.protos.data import Recency
from repertory.protos.support.errors import InputError
from repertory.protos.transport import MAX_MESSAGE_BYTES, Access, open_channel
from repertory.replay_server.client.links import (
    ShardRefusedError,
)
from tests.fuzzing import mutations
from tests.replay.support import ACCESS, numbered


def raw_call(channel, method, data, metadata=ACCESS.metadata):
    try:
        channel.unary_unary(f"/repertory.v1.Replay/{method}")(data, metadata=metadata, timeout=20)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def an_insert(sequence=1):
    request = pb.InsertRequest(writer="a", sequence=sequence)
    write_rows(request.columns, numbered(0, 2))
    return request


@pytest.mark.parametrize("method", pb.DESCRIPTOR.services_by_name["Replay"].methods_by_name)
@pytest.mark.parametrize("metadata", [(), Access("wrong").metadata, Access("").metadata])
def test_every_call_needs_the_token(serve, method, metadata):
    link = serve()
    with open_channel(link.address, ACCESS) as channel:
        code = raw_call(channel, method, an_insert().SerializeToString(), metadata)
    assert (code, link.shard.stats().size) == (grpc.StatusCode.UNAUTHENTICATED, 0)


def test_the_health_service_needs_none(serve):
    with open_channel(serve().address, ACCESS) as channel:
        request = health_pb2.HealthCheckRequest(service="repertory.v1.Replay")
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=5)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_oversized_requests_and_replies_are_refused(serve):
    link = serve()
    link.insert("a", 1, numbered(0, 2)).result()
    with open_channel(link.address, ACCESS) as channel:
        assert (
            raw_call(channel, "Insert", bytes(MAX_MESSAGE_BYTES + 1))
            == grpc.StatusCode.RESOURCE_EXHAUSTED
        )
    with pytest.raises(ShardRefusedError, match="at most"):
        link.sample(2**32 - 1).result()
    assert link.stats().result().size == 2


@pytest.mark.parametrize("share", [-0.1, 1.5, float("nan")])
def test_a_share_of_recent_rows_that_is_no_chance_is_refused(serve, share):
    link = serve()
    link.insert("a", 1, numbered(0, 2)).result()
    with pytest.raises(ShardRefusedError, match="recent_share is from 0 to 1"):
        link.sample(1, Recency(1, share)).result()


def test_more_recent_rows_than_any_shard_holds_are_all_of_them(serve):
    link = serve()
    link.insert("a", 1, numbered(0, 2)).result()
    assert set(link.sample(100, Recency(2**64 - 1, 1.0)).result().numbers) == {0, 1}


def test_damaged_messages_get_clean_errors_and_change_nothing(serve):
    link = serve(alpha=1)
    incarnation = link.insert("first", 1, numbered(0, 2)).result().incarnation
    update = pb.UpdatePrioritiesRequest(
        incarnation=incarnation,
        numbers=pb.Array(dtype="int64", shape=[2], data=np.arange(2).tobytes()),
        priorities=pb.Array(dtype="float64", shape=[2], data=np.ones(2).tobytes()),
    )
    requests = {
        "Insert": an_insert(),
        "UpdatePriorities": update,
        "Export": pb.ExportRequest(max_rows=2),
    }
    codes = set()
    with open_channel(link.address, ACCESS) as channel:
        for method, request in requests.items():
            for data in mutations(request.SerializeToString(), 300):
                before = link.shard.stats()
                codes.add(code := raw_call(channel, method, data))
                after = link.shard.stats()
                assert code == grpc.StatusCode.OK or (after.size, after.mass) == (
                    before.size,
                    before.mass,
                )
    # INTERNAL is how gRPC itself reports bytes that are not a message at all.
    assert codes == {grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.INTERNAL}
    assert np.isfinite(link.sample(10).result().probabilities).all()


def test_the_codec_raises_only_its_own_error():
    refused = 0
    for data in mutations(an_insert().SerializeToString(), 5000):
        try:
            read_rows(pb.InsertRequest.FromString(data).columns)
        except MalformedError:
            refused += 1
        except DecodeError:
            pass
    assert refused > 200


def test_a_second_shard_on_a_port_fails_and_names_it(serve):
    port = int(serve().address.rpartition(":")[2])
    with pytest.raises(InputError, match=f"port {port} .* in use"):
        serve(port=port)


def test_a_process_that_serves_calls_can_fork_helpers_as_ray_does():
    """A new process, since forking this one, with all that it has loaded, is slow."""
    script = """
import subprocess, numpy
from repertory.protos.transport import Access
from repertory.replay_server.client.links import RemoteLink
from repertory.replay_server.server import ShardServer
from repertory.replay_server.shard import Shard
server = ShardServer(Shard(7, None, numpy.random.default_rng(0)), Access("secret"), "127.0.0.1")
link = RemoteLink(server.address, Access("secret"))
for _ in range(100):
    calls = [link.stats() for _ in range(10)]
    assert subprocess.run("true", preexec_fn=int, timeout=10).returncode == 0
    assert all(call.result().capacity for call in calls)
server.close(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_channels_ignore_proxy_settings(serve):
    script = (
        "import sys; from repertory.replay_server.client.links import RemoteLink;"
        "from repertory.protos.transport import Access;"
        "print(RemoteLink(sys.argv[1], Access(sys.argv[2])).stats().result().capacity)"
    )
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], url)
        output = subprocess.check_output(
            [sys.executable, "-c", script, serve(7).address, ACCESS.token], env=env, timeout=30
        )
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert output == b"7\n"
