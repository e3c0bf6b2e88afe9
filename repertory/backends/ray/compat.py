"""Every use of Ray's private names: shortcuts of an embedded Ray's start and stop, and heartbeats.

They are those of the one minor version that pyproject.toml allows. The figures are what each
shortcut saves a start, which takes about 1.1 CPU seconds with all of them, besides torch's import.
"""

import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any
from unittest.mock import patch

from ray._private import node, services, utils
from ray.experimental import internal_kv
from ray.util import serialization_addons
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from repertory.backends.ray import on_demand

_HEARTBEATS = b"repertory-heartbeats"
# A raylet waits for each agent to report its ports, unless they are given. -1 means none.
_DASHBOARD_PORTS = (
    "--metrics-agent-port",
    "--metrics_export_port",
    "--dashboard_agent_listen_port",
)
# With one of these set, Ray may give the job a runtime environment, whose workers cannot be forks.
_RUNTIME_ENV_VARIABLES = {"RAY_RUNTIME_ENV_HOOK", "RAY_JOB_CONFIG_JSON_ENV_VAR"}
# The raylet insists on its agents, and ends when one does.
_IDLE_AGENT = subprocess.list2cmdline([sys.executable, "-Sc", "import signal; signal.pause()"])
# A path with a space in it is quoted.
_WORKER_SCRIPT = re.compile(r'"[^"]*/default_worker\.py"|\S*/default_worker\.py(?= )')


@contextmanager
def quick_start(fork_client: Sequence[str]) -> Iterator[None]:
    """Leaves out processes that have no work here. Python processes start through `fork_client`,
    if there is one."""
    start_process = services.start_ray_process

    def start(command: list[str], *args: Any, **kwargs: Any) -> Any:
        if not _RUNTIME_ENV_VARIABLES & os.environ.keys():
            command = shortened(command, fork_client)
        return start_process(command, *args, **kwargs)

    with (
        patch.object(services, "start_ray_process", start),
        patch.object(node.Node, "start_monitor", _skip),  # The autoscaler: 0.5 s.
        patch.object(node.Node, "start_api_server", _skip),  # It runs with no dashboard too: 0.7 s.
        # To find out, the driver would import all that the dashboard needs: 0.2 s.
        patch.object(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


def shortened(command: list[str], fork_client: Sequence[str]) -> list[str]:
    """The command of one of Ray's processes. The raylet's holds those of its children."""
    client = subprocess.list2cmdline(fork_client)
    arguments = []
    for argument in command:
        flag, _, value = argument.partition("=")
        if argument.endswith("/log_monitor.py"):  # Its import of Ray: 0.4 s.
            arguments += [*fork_client, argument]
        elif flag == "--python_worker_command" and client:  # Each worker's imports.
            arguments.append(_WORKER_SCRIPT.sub(lambda script: f"{client} {script[0]}", argument))
        elif flag == "--dashboard_agent_command":  # 0.7 s, which the raylet would wait for.
            arguments += [f"{flag}={_IDLE_AGENT}", *(f"{port}=-1" for port in _DASHBOARD_PORTS)]
        elif flag == "--runtime_env_agent_command":  # 0.4 s, which it would also wait for.
            arguments += _on_demand(flag, agent=value)
        else:
            arguments.append(argument)
    return arguments


def _on_demand(flag: str, agent: str) -> list[str]:
    """Only a user's own task with a `runtime_env` needs this agent, so it starts when one asks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    waiter = subprocess.list2cmdline([sys.executable, "-SP", on_demand.__file__, str(port)])
    command = f"{waiter} {agent} --runtime-env-agent-port={port}"
    return [f"{flag}={command}", f"--runtime_env_agent_port={port}"]


def quick_stop() -> AbstractContextManager[object]:
    """Ray would wait 3 s for its processes to drain, but they hold nothing of ours."""
    kill_all = node.Node.kill_all_processes

    def kill_at_once(*args: Any, **options: Any) -> None:
        options["allow_graceful"] = False
        kill_all(*args, **options)

    return patch.object(node.Node, "kill_all_processes", kill_at_once)


def without_serializer_addons() -> AbstractContextManager[object]:
    """Each process would import pyarrow and pydantic.v1, for types that no message has: 0.3 s."""
    return patch.object(serialization_addons, "apply", _skip)


def on_loopback() -> AbstractContextManager[object]:
    """Not for speed: Ray would listen on the network. It reads its own switch for this as it is
    imported, which the caller may have done already."""
    return patch.object(services, "resolve_ip_for_localhost", lambda host: host)


def node_preference(node_id: str) -> NodeAffinitySchedulingStrategy:
    """This node, or any other if it is gone or full."""
    return NodeAffinitySchedulingStrategy(node_id, soft=True, _spill_on_unavailable=True)


def post_heartbeat(name: str) -> None:
    """Through the head, since a worker in a long call can answer no other."""
    with suppress(Exception):  # It must not be taken for the environment's.
        internal_kv._internal_kv_put(name, b"", namespace=_HEARTBEATS)


def take_heartbeats(prefix: str) -> list[str]:
    """The names with this prefix that have posted one since the last call."""
    names = internal_kv._internal_kv_list(prefix, namespace=_HEARTBEATS)
    for name in names:
        internal_kv._internal_kv_del(name, namespace=_HEARTBEATS)
    return [name.decode() for name in names]


def _skip(*args: Any, **kwargs: Any) -> None:
    pass
