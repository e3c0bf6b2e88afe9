"""A Ray of the run's own, on loopback, that starts quickly and leaves nothing behind."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from repertory.config.schema import Config
from repertory.errors import RunFailedError
from repertory.runtime.imports import collector_paused
from repertory.runtime.reaper import reaping

_ENVIRONMENT = {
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
_OBJECT_STORE_BYTES = 2**30
# Ray's sockets lie about 70 bytes below this folder, and a socket's path is limited to 107.
_MAX_TEMP_PATH = 30
_MAX_PRESTARTED_WORKERS = 16


@contextmanager
def embedded_ray(config: Config) -> Iterator[None]:
    temp = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    workers = config.actors.first_count + config.replay.shards + 2
    with ExitStack() as stack:
        mark = stack.enter_context(reaping())
        with patch.dict(os.environ, _ENVIRONMENT | mark), collector_paused():
            import ray

            stack.callback(ray.shutdown)
            try:
                with _without_cluster_services():
                    ray.init(
                        address="local",
                        # Ray starts a process for each CPU ahead of time.
                        num_cpus=min(workers, _MAX_PRESTARTED_WORKERS),
                        num_gpus=0,
                        include_dashboard=False,
                        object_store_memory=_OBJECT_STORE_BYTES,
                        logging_level=logging.ERROR,
                        _node_ip_address="127.0.0.1",
                        _temp_dir=f"{temp if len(temp) <= _MAX_TEMP_PATH else '/tmp'}/ray",
                    )
            except Exception as error:
                raise RunFailedError(f"Ray did not start (--inline needs none): {error}") from error
        yield


def _without_cluster_services() -> ExitStack:
    """Ray has no switch for its autoscaler, API server and dashboard agent, which take seconds
    to start and have no work here. A version that names them otherwise simply starts them."""
    from ray._private import utils
    from ray._private.node import Node

    stack = ExitStack()
    for method in "start_monitor", "start_api_server":
        stack.enter_context(patch.object(Node, method, create=True))
    lacking = patch.object(utils, "get_dashboard_dependency_error", ImportError, create=True)
    stack.enter_context(lacking)
    return stack
