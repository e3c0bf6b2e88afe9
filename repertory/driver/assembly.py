"""Builds a `Run` from real parts: the system's clock, the servers, and the sinks."""

import socket
from contextlib import ExitStack, closing

import psutil

from protos.transport import join_address, reachable_address
from repertory.backends.clock import SystemClock
from repertory.config.schema import Config
from repertory.control.access import given_token, required_token, server_access
from repertory.control.server import Commands, ControlServer
from repertory.driver.checkpointer import Checkpointer
from repertory.driver.restore import restore
from repertory.driver.run import Callback, Run
from repertory.driver.scale_limits import ScaleLimits
from repertory.driver.signals import SignalWatch
from repertory.monitor.files import JournalSink, SummarySink
from repertory.monitor.monitor import Monitor, Sink
from repertory.monitor.prometheus import PrometheusSink
from repertory.monitor.status import Endpoints
from repertory.store.directory import RunDirectory
from repertory.store.mirror import Mirror

LOOPBACK, EVERY_INTERFACE = "127.0.0.1", "0.0.0.0"


class Assembly:
    """Holds the `run`, whose servers listen until `stack` closes."""

    def __init__(
        self,
        config: Config,
        directory: RunDirectory,
        mirror: Mirror | None,
        on_cluster: bool,
        signals: SignalWatch,
        terminal: Sink | None,
        on_evaluation: Callback | None,
        stack: ExitStack,
    ) -> None:
        limits = ScaleLimits(config, is_local=not on_cluster)
        if not config.run.inline:
            limits.check(config.actors.first_count)
        restored = restore(config, directory)
        config = restored.adapt(config)
        token = required_token("replay.addresses") if config.replay.addresses else given_token()
        access = server_access(token, config.cluster.tls_certificate, config.cluster.tls_key)
        default_host = EVERY_INTERFACE if on_cluster else LOOPBACK

        metrics_host = config.metrics.host or default_host
        prometheus = PrometheusSink(directory.path.name, metrics_host, config.metrics.port)
        stack.enter_context(closing(prometheus))
        self._metrics_address = join_address(metrics_host, prometheus.port)
        journal = stack.enter_context(closing(JournalSink(directory)))
        # Those that can fail come last.
        sinks = [prometheus, *([terminal] if terminal else []), SummarySink(directory), journal]
        self._monitor = monitor = Monitor(config.algo.name, sinks)

        commands, host = Commands(), config.cluster.host or default_host
        ports = config.cluster.port_range or 0
        control = ControlServer(
            commands, lambda: monitor.latest.summary(), access, host, ports, limits.check
        )
        stack.enter_context(closing(control))
        self._control_address = join_address(host, control.port)
        directory.write_credentials(access.token, access.certificate)

        clock = SystemClock()
        checkpointer = Checkpointer(config, directory, mirror, clock)
        parts = commands, signals, limits, checkpointer, monitor
        self.run = Run(config, restored, access, *parts, clock, on_evaluation)
        signals.last_resort = self.run.abandon
        self.advertise(LOOPBACK if on_cluster else _own_address())

    def advertise(self, own_address: str) -> None:
        """`own_address` stands for this machine where a server listens on all its interfaces."""
        metrics = reachable_address(self._metrics_address, own_address)
        control = reachable_address(self._control_address, own_address)
        self.metrics_url = f"http://{metrics}/metrics"
        self._monitor.advertise(Endpoints(self.metrics_url, control))
        self.run.show(waiting_for=None if self.run.config.run.inline else "Ray to start")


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
