"""The processes that precede an embedded Ray: the reaper and the fork server.

They need no config, so the command starts them before it has imported anything slow.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from repertory.backends.ray.fork_server import ForkServer
from repertory.backends.ray.reaper import Reaper
from repertory.protos.support.signals import ENDING_SIGNALS

# A sweep tells its runs by this where its embedded Ray is, which they then treat as their own.
SHARED_RAY_VARIABLE = "REPERTORY_SHARED_RAY"
# Ray reads some of these as it is imported, so the fork server needs them too.
RAY_ENVIRONMENT = {
    # Despite its name, this keeps Ray on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, every worker would otherwise build the venv again.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # The raylet's first try at its own object store fails, and it would then sleep for a second.
    "RAY_raylet_client_connect_timeout_milliseconds": "50",
    "RAY_raylet_client_num_connect_attempts": "200",
    # Nothing reads Ray's own records here, and they cost time and ever more memory.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # At Ray's default of 15, anything else on the machine starves the learner.
    "RAY_worker_niceness": "0",
    # Ray manages no GPU here, and must hide none: the learner looks for one itself.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "OMP_NUM_THREADS": "1",
}


def joins_a_cluster(address: str | None) -> bool:
    """Whether a run with this `cluster.address` uses a Ray that is there already."""
    ray = sys.modules.get("ray")
    address = address or os.environ.get("RAY_ADDRESS")
    return bool(ray and ray.is_initialized()) or address not in (None, "", "local")


@contextmanager
def shielded() -> Iterator[None]:
    """Processes that start in this block, and theirs, are deaf to the ending signals.

    systemd, Slurm and a closed terminal signal every process at once. The driver needs Ray alive in
    order to save the run, and ends it afterwards.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Launch:
    """The reaper and the fork server. Closing ends every process that has their `environment`."""

    def __init__(self) -> None:
        with shielded():
            self._reaper = Reaper()
            self.environment = RAY_ENVIRONMENT | self._reaper.environment
            # Elsewhere, system libraries do not survive a fork.
            self._server = ForkServer(self.environment) if sys.platform == "linux" else None
        self.fork_client = self._server.client_arguments if self._server else []

    def close(self) -> None:
        self._reaper.close()
        if self._server:
            self._server.close()


_unclaimed: list[Launch] = []


def launch_early() -> None:
    """For a run that will probably embed Ray. `claim_launch` or `cancel_launch` must follow."""
    _unclaimed.append(Launch())


def claim_launch() -> Launch:
    return _unclaimed.pop() if _unclaimed else Launch()


def cancel_launch() -> None:
    while _unclaimed:
        _unclaimed.pop().close()
