"""Connects to Ray, or starts an embedded one, and says where each role may run."""

import logging
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from protos.errors import InputError
from repertory.config.schema import Config
from repertory.config.sections import Placement
from repertory.runtime.cores import learner_threads
from repertory.runtime.embedded import embedded_ray
from repertory.runtime.shipping import stage_local_code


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
        # Whether it tries for one. Without a usable GPU, `auto` falls back to the CPU.
        self.learner_on_gpu = device == "cuda" or (
            device == "auto" and (embedded or ray.cluster_resources().get("GPU", 0) > 0)
        )
        # On one machine, workers import from wherever the driver does.
        self.import_paths = [str(Path(entry).resolve()) for entry in sys.path] if embedded else []

    def options(self, role: str, index: int) -> dict[str, Any]:
        """Ray's options for a process of this role."""
        options = self.reservation(role)
        if role == "shard" and not self.is_embedded:
            # Ray places a process that reserves nothing at random, whatever its strategy.
            options.setdefault("memory", 2**20)
            options["scheduling_strategy"] = self._spread(index, options)
        return options

    def reservation(self, role: str) -> dict[str, Any]:
        """The options that say what a node must have."""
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
            return {"num_cpus": 0, "num_gpus": 0}
        options: dict[str, Any] = {"num_cpus": placement.cpus, "num_gpus": gpus}
        if placement.memory_gb:
            options["memory"] = int(placement.memory_gb * 1e9)
        if placement.labels:
            options["label_selector"] = placement.labels
        return options

    def learner_threads(self, cores: int, actors: int) -> int:
        """`cores` are those that the learner's process may use."""
        settings = self._config.learner
        if settings.threads != "auto":
            return settings.threads
        if self.is_embedded:
            return learner_threads(cores, actors)
        return max(1, min(cores, math.floor(settings.cpus)))

    def _spread(self, index: int, options: dict[str, Any]) -> Any:
        """Deals shards over the nodes that could hold one, the driver's first: a run cannot
        outlive that node anyway."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = [
            node["NodeID"]
            for node in ray.nodes()
            if node["Alive"]
            and options.get("label_selector", {}).items() <= node["Labels"].items()
            and all(node["Resources"].get(name, 0) >= n for name, n in _needs(options).items())
        ]
        if not nodes:
            return "SPREAD"
        here = ray.get_runtime_context().get_node_id()
        node = sorted(nodes, key=lambda node: (node != here, node))[index % len(nodes)]
        return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)

    def shortage(self, role: str) -> str:
        import ray

        def resources(amounts: dict[str, float]) -> str:
            memory_gb = amounts.get("memory", 0) / 1e9
            return (
                f"{amounts.get('CPU', 0):g} CPU, {amounts.get('GPU', 0):g} GPU, {memory_gb:.1f} GB"
            )

        options = self.reservation(role)
        labels = (
            f" and the labels {options['label_selector']}" if "label_selector" in options else ""
        )
        return (
            f"it needs {resources(_needs(options))}{labels} on one node. The cluster has "
            f"{resources(ray.cluster_resources())}, of which "
            f"{resources(ray.available_resources())} are available"
        )


def _needs(options: dict[str, Any]) -> dict[str, float]:
    memory = options.get("memory", 0)
    return {"CPU": options["num_cpus"], "GPU": options["num_gpus"], "memory": memory}


@contextmanager
def connect(config: Config) -> Iterator[Cluster]:
    """Leaves a connection that the caller had already made as it is."""
    if not joins_a_cluster(config):
        with embedded_ray(config):
            yield Cluster(config, embedded=True)
        return
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            options = _joining_options(config, stack)
            try:
                ray.init(logging_level=logging.ERROR, **options)
            except (ConnectionError, ValueError) as error:
                raise InputError(
                    f"cannot join the Ray cluster at {options['address']}: {error}"
                ) from None
        yield Cluster(config, embedded=False)


def _joining_options(config: Config, stack: ExitStack) -> dict[str, Any]:
    options: dict[str, Any] = {"address": config.cluster.address or os.environ["RAY_ADDRESS"]}
    # A job's own working directory already reaches every node, and Ray refuses a second.
    if "working_dir" not in os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", ""):
        staging = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="repertory-")))
        if stage_local_code(config, staging):
            options["runtime_env"] = {"working_dir": str(staging)}
    return options
