"""Builds a `Run` from real parts: the system's clock, the servers, and the sinks."""

import logging
import socket
from contextlib import ExitStack, closing
from dataclasses import replace

import psutil

from repertory.backends.clock import SystemClock
from repertory.backends.remote.gateway import Gateway
from repertory.backends.remote.roster import Roster
from repertory.config.plan import Setup
from repertory.config.values import Request
from repertory.control.access import given_token, required_token, server_access
from repertory.control.server import ControlServer
from repertory.driver.checkpointer import Checkpointer
from repertory.driver.restore import restore
from repertory.driver.run import Callback, Run
from repertory.driver.scaling import ScaleLimits
from repertory.driver.signals import SignalWatch
from repertory.driver.steering import Steering
from repertory.monitor.files import JournalSink, SummarySink
from repertory.monitor.monitor import Monitor, Sink
from repertory.monitor.prometheus import PrometheusSink
from repertory.monitor.status import Endpoints
from repertory.monitor.trackers.sink import TrackerSink
from repertory.protos.transport import Access, join_address, reachable_address
from repertory.store.directory import RunDirectory
from repertory.store.mirror import Mirror

logger = logging.getLogger(__name__)

LOOPBACK, EVERY_INTERFACE = "127.0.0.1", "0.0.0.0"


class Assembly:
    """Holds the `run`, whose servers listen until `stack` closes."""

    def __init__(
        self,
        request: Request,
        setup: Setup,
        directory: RunDirectory,
        mirror: Mirror | None,
        on_cluster: bool,
        signals: SignalWatch,
        terminal: Sink | None,
        on_evaluation: Callback | None,
        stack: ExitStack,
    ) -> None:
        limits = ScaleLimits(setup, is_local=not on_cluster)
        if not (setup.run.inline or setup.is_remote):
            limits.check(setup.actors.first_count)
        restored = restore(setup, directory)
        token = required_token("replay.addresses") if setup.replay.addresses else given_token()
        # Outside actors find a resumed run where it was.
        earlier_token, earlier_port = directory.last_access() if setup.run.resume else (None, None)
        token = token or earlier_token
        cluster = setup.cluster
        tls = None if cluster.tls == "auto" else cluster.tls
        access = server_access(token, cluster.tls_certificate, cluster.tls_key, tls)

        metrics_host = setup.metrics.host or LOOPBACK
        prometheus = PrometheusSink(directory.path.name, metrics_host, setup.metrics.port)
        stack.enter_context(closing(prometheus))
        self._metrics_address = join_address(metrics_host, prometheus.port)
        trackers = [
            stack.enter_context(closing(TrackerSink(name, directory)))
            for name in dict.fromkeys(setup.metrics.trackers)
        ]
        journal = stack.enter_context(closing(JournalSink(directory)))
        # Those that can fail come last.
        sinks = [prometheus, *([terminal] if terminal else []), SummarySink(directory), journal]
        self._monitor = monitor = Monitor(setup.algorithm_name, [*sinks, *trackers])

        steering = Steering(request, limits)
        host = cluster.host or (EVERY_INTERFACE if on_cluster else LOOPBACK)
        clock = SystemClock()
        roster, ports = Roster(setup, clock), _control_ports(setup, earlier_port)
        control = ControlServer(
            steering,
            lambda: monitor.latest.summary(),
            access,
            host,
            ports,
            Gateway(roster),
        )
        stack.enter_context(closing(control))
        stack.enter_context(closing(roster))
        if earlier_port not in (None, control.port) and setup.is_remote:
            logger.warning("Port %d is taken, so outside actors need a new address", earlier_port)
        self._control_address = join_address(host, control.port)
        directory.write_credentials(access.token, access.certificate)

        checkpointer = Checkpointer(setup, directory, mirror, clock)
        parts = steering, signals, checkpointer, monitor
        replay_access = _replay_access(access, bool(setup.replay.addresses), on_cluster)
        self.run = Run(
            request, setup, restored, replay_access, *parts, clock, on_evaluation, roster
        )
        signals.last_resort = self.run.abandon
        self.advertise(LOOPBACK if on_cluster else _own_address())

    def advertise(self, own_address: str) -> None:
        """`own_address` stands for this machine where a server listens on all its interfaces."""
        metrics = reachable_address(self._metrics_address, own_address)
        control = reachable_address(self._control_address, own_address)
        self.metrics_url, self.control_address = f"http://{metrics}/metrics", control
        self._monitor.advertise(Endpoints(self.metrics_url, control))
        self.run.show(waiting_for=None if self.run.setup.run.inline else "Ray to start")


def _replay_access(access: Access, is_standalone: bool, on_cluster: bool) -> Access:
    """What shards and their callers are given. It reaches them through Ray."""
    if is_standalone:
        return replace(access, private_key=None)
    access = access.for_server(EVERY_INTERFACE if on_cluster else LOOPBACK)
    access = replace(access, is_vouched_for=True)
    # Ray may speak clear text, and the run's own token also steers it and outlasts it.
    return access.with_stand_in_token() if on_cluster and access.certificate else access


def _control_ports(setup: Setup, earlier: int | None) -> list[int]:
    allowed = setup.cluster.port_range
    ports = list(allowed or [0])
    return [earlier, *ports] if earlier and (not allowed or earlier in allowed) else ports


def _own_address() -> str:
    """The first IPv4 address of this machine that others could use, if it has one."""
    interfaces, are_up = psutil.net_if_addrs(), psutil.net_if_stats()
    addresses = (
        entry.address
        for name, entries in interfaces.items()
        for entry in entries
        if entry.family == socket.AF_INET and name in are_up and are_up[name].isup
    )
    return next((each for each in addresses if not each.startswith("127.")), LOOPBACK)
