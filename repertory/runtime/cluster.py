"""Connects to Ray, or starts an embedded one, and says where each role may run."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from protos.errors import InputError
from repertory.config.schema import Config
from repertory.config.sections import Placement
from repertory.runtime.shipping import stage_local_code

logger = logging.getLogger(__name__)

_EMBEDDED_ENVIRONMENT = {
    # Despite its name, this keeps Ray on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, every worker would otherwise build the venv again.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "OMP_NUM_THREADS": "1",
}
_EMBEDDED_OBJECT_STORE_BYTES = 2**30
# Ray's sockets lie about 70 bytes below this folder, and a socket's path is limited to 107.
_MAX_TEMP_PATH = 30
_MAX_PRESTARTED_WORKERS = 16


def joins_a_cluster(config: Config) -> bool:
    if config.run.inline:
        return False
    ray = sys.modules.get("ray")
    address = config.cluster.address or os.environ.get("RAY_ADDRESS")
    return bool(ray and ray.is_initialized()) or address not in (None, "", "local")


class Cluster:
    def __init__(self, config: Config, embedded: bool) -> None:
        import ray

        self._config = config
        self.is_embedded = embedded
        self.host = ray.util.get_node_ip_address()
        device = config.learner.device
        self.learner_on_gpu = device == "cuda" or (
            device == "auto" and ray.cluster_resources().get("GPU", 0) > 0
        )
        # On one machine, workers import from wherever the driver does.
        self.import_paths = [str(Path(entry).resolve()) for entry in sys.path] if embedded else []

    def options(self, role: str) -> dict[str, Any]:
        """Ray's options for a process of this role."""
        config = self._config
        sections: dict[str, Placement] = {
            "actor": config.actors,
            "shard": config.replay,
            "learner": config.learner,
            "evaluator": config.eval,
        }
        placement = sections[role]
        gpus = placement.gpus if role != "learner" or self.learner_on_gpu else 0
        if self.is_embedded:  # It oversubscribes, so that any number of actors starts anywhere.
            return {"num_cpus": 0, "num_gpus": gpus if role == "learner" else 0}
        options: dict[str, Any] = {"num_cpus": placement.cpus, "num_gpus": gpus}
        if placement.memory_gb:
            options["memory"] = int(placement.memory_gb * 1e9)
        if placement.labels:
            options["label_selector"] = placement.labels
        if role == "shard":
            options["scheduling_strategy"] = "SPREAD"
        return options

    def shortage(self, role: str) -> str:
        import ray

        def resources(amounts: dict[str, float]) -> str:
            memory_gb = amounts.get("memory", 0) / 1e9
            return (
                f"{amounts.get('CPU', 0):g} CPU, {amounts.get('GPU', 0):g} GPU, {memory_gb:.1f} GB"
            )

        options = self.options(role)
        needed = {
            "CPU": options["num_cpus"],
            "GPU": options["num_gpus"],
            "memory": options.get("memory", 0),
        }
        labels = (
            f" and the labels {options['label_selector']}" if "label_selector" in options else ""
        )
        return (
            f"it needs {resources(needed)}{labels} on one node. The cluster has "
            f"{resources(ray.cluster_resources())}, of which {resources(ray.available_resources())} "
            "are available"
        )


@contextmanager
def connect(config: Config) -> Iterator[Cluster]:
    """Leaves a connection that the caller had already made as it is."""
    embedded = not joins_a_cluster(config)
    with ExitStack() as stack:
        with patch.dict(os.environ, _EMBEDDED_ENVIRONMENT if embedded else {}):
            import ray

            if not ray.is_initialized():
                stack.callback(ray.shutdown)
                options = _embedded_options(config) if embedded else _joining_options(config, stack)
                try:
                    ray.init(logging_level=logging.ERROR, **options)
                except (ConnectionError, ValueError) as error:
                    if embedded:
                        raise
                    raise InputError(
                        f"cannot join the Ray cluster at {options['address']}: {error}"
                    ) from None
        yield Cluster(config, embedded)


def _embedded_options(config: Config) -> dict[str, Any]:
    import torch

    if config.learner.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f"--device cuda needs 1 GPU, and torch {torch.__version__} finds 0 here")
    workers = config.actors.first_count + config.replay.shards + 2
    temp = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return {
        "address": "local",
        # Ray starts a process for each CPU ahead of time.
        "num_cpus": min(workers, _MAX_PRESTARTED_WORKERS),
        "num_gpus": torch.cuda.device_count(),
        "include_dashboard": False,
        "object_store_memory": _EMBEDDED_OBJECT_STORE_BYTES,
        "_node_ip_address": "127.0.0.1",
        "_temp_dir": f"{temp if len(temp) <= _MAX_TEMP_PATH else '/tmp'}/ray",
    }


def _joining_options(config: Config, stack: ExitStack) -> dict[str, Any]:
    options: dict[str, Any] = {"address": config.cluster.address or os.environ["RAY_ADDRESS"]}
    # A job's own working directory already reaches every node, and Ray refuses a second.
    if "working_dir" not in os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", ""):
        staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="repertory-")))
        if stage_local_code(config, staging):
            options["runtime_env"] = {"working_dir": str(staging)}
    return options
