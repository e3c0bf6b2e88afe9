"""Ranges of ports, and connections that fail."""

import os
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest

from benchmarks.runs import eventually
from repertory import Config
from repertory.protos import transport
from repertory.protos.support.errors import InputError
from repertory.replay_server.client.links import RemoteLink
from repertory.replay_server.client.writer import ReplayWriter
from repertory.replay_server.server import ShardServer
from repertory.replay_server.shard import Shard
from tests.replay.support import ACCESS, numbered


def free_ports(count):
    """Below those that the kernel hands out, so that no connection takes one meanwhile."""
    for first in range(10_000 + os.getpid() % 1000 * 16, 30_000, count):
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return range(first, first + count)
    raise AssertionError("no ports are free")


def port_of(server):
    return int(server.address.rpartition(":")[2])


def test_servers_that_race_for_a_range_get_one_port_each_until_it_is_full(serve):
    ports = free_ports(8)
    with socket.create_server(("127.0.0.1", ports[0])), ThreadPoolExecutor(6) as pool:
        assert port_of(serve(port=ports)) == ports[1]
        links = list(pool.map(lambda size: serve(size, port=ports), range(1, 7)))
        assert sorted(map(port_of, links)) == list(ports[2:])
        assert [link.stats().result().capacity for link in links] == list(range(1, 7))
        with pytest.raises(InputError, match=f"every port from {ports[0]} to {ports[-1]} .* use"):
            serve(port=ports)


def test_a_port_that_is_taken_just_after_it_was_found_free_is_passed_over(serve, monkeypatch):
    ports, create = free_ports(2), socket.create_server
    with create(("127.0.0.1", ports[0])):
        monkeypatch.setattr(socket, "create_server", lambda *_, **__: create(("127.0.0.1", 0)))
        link = serve(7, port=ports)
        assert (port_of(link), link.stats().result().capacity) == (ports[1], 7)


def test_an_address_of_no_interface_is_not_blamed_on_the_ports():
    with pytest.raises(InputError, match=r"192\.0\.2\.1: .*assign requested address"):
        ShardServer(Shard(1, None, np.random.default_rng(0)), ACCESS, "192.0.2.1", range(1, 60_000))


@pytest.mark.parametrize(
    ("typed", "ports"),
    [
        *(
            (each, range(20_000, 20_100))
            for each in ("20000-20099", "20000 - 20099", "20000,20099")
        ),
        ([20_000, 20_099], range(20_000, 20_100)),
        *((each, range(80, 81)) for each in (80, "80", [80])),
        (None, None),
    ],
)
def test_ports_are_a_range_one_port_or_a_pair(typed, ports):
    assert Config(env="A", cluster={"ports": typed}).cluster.port_range == ports


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("ports", each) for each in (0, "1-70000", "9-8", "1-2-3", "a", "", -5, 1.5, True, [])),
        *(("host", each) for each in ("node:80", "http://node", "a b", "[::1]:80", "a..b")),
    ],
)
def test_a_bad_host_or_range_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=f"cluster.{key}: "):
        Config(env="A", cluster={key: value})


def test_a_link_keeps_its_last_error_and_a_writer_counts_the_rows_that_wait(serve):
    link = serve(port=free_ports(1))
    link.server.close(0)
    writer = ReplayWriter({0: link})
    writer.write(numbered(0, 3))
    writer.write(numbered(3, 4))
    error = eventually(lambda: link.last_error)
    assert error.startswith(f"shard {link.address}: ") and error.count(link.address) == 1
    assert "Connection refused" in error
    assert writer.unstored_rows == 7
    returned = serve(port=port_of(link))
    eventually(lambda: writer.unstored_rows == 0)
    assert (link.last_error, returned.shard.stats().size) == (None, 7)


class Relay:
    """Passes TCP to a port. Its `open` connections can be forgotten, as a firewall forgets them."""

    def __init__(self, port):
        self.open, self._all = {}, [socket.create_server(("127.0.0.1", 0))]
        self.address = f"127.0.0.1:{self._all[0].getsockname()[1]}"
        self._port, self._closed = port, False
        self._thread = threading.Thread(target=self._pass_on)
        self._thread.start()

    def _pass_on(self):
        while not self._closed:
            for ready in select.select([self._all[0], *self.open], [], [], 0.02)[0]:
                if ready is self._all[0]:
                    near = ready.accept()[0]
                    far = socket.create_connection(("127.0.0.1", self._port))
                    self._all += near, far
                    self.open = self.open | {near: far, far: near}
                else:
                    with suppress(KeyError, OSError):
                        self.open[ready].sendall(ready.recv(65_536))

    def close(self):
        self._closed = True
        self._thread.join()
        for each in self._all:
            each.close()


def test_a_connection_that_dies_in_silence_is_replaced(serve, monkeypatch):
    monkeypatch.setattr(transport, "KEEPALIVE_EVERY_MS", 500)
    monkeypatch.setattr(transport, "KEEPALIVE_TIMEOUT_MS", 1000)
    with (
        closing(Relay(port_of(serve()))) as relay,
        closing(RemoteLink(relay.address, ACCESS, timeout_s=0.3)) as link,
    ):
        eventually(lambda: not link.stats().exception())
        time.sleep(0.2)  # Or a ping that gRPC sends on connecting would find the fault by chance.
        relay.open = {}
        assert link.stats().exception()
        assert link.last_error == f"shard {relay.address}: no answer in 0.3 s"
        eventually(lambda: not link.stats().exception(), 15)
