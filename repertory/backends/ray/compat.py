"""Every use of Ray's private names: shortcuts of an embedded Ray's start and stop, and heartbeats.

Where a version of Ray has renamed one, the run does without what it gave.
"""

import os
import pkgutil
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any
from unittest.mock import patch

from repertory.backends.ray import on_demand

_FORKS_AT_ONCE = 16
_KEY_VALUE_STORE = "ray.experimental.internal_kv"
_HEARTBEATS = b"repertory-heartbeats"
_NODE = "ray._private.node:Node"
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
    """Leaves out the autoscaler, the API server and idle agents, which take seconds to start
    and have no work here. Python processes start through `fork_client`, if there is one."""

    def start(original: Callable[..., Any], command: list[str], *args: Any, **kwargs: Any) -> Any:
        if not _RUNTIME_ENV_VARIABLES & os.environ.keys():
            command = shortened(command, fork_client)
        return original(command, *args, **kwargs)

    with suppress(ImportError):  # `ray.shutdown` imports it, and the driver has time to spare now.
        import_module("ray.dag.compiled_dag_node")
    with (
        _wrapped(_NODE, "start_monitor", _skip),
        _wrapped(_NODE, "start_api_server", _skip),
        _wrapped("ray._private.utils", "get_dashboard_dependency_error", lambda _: ImportError()),
        _wrapped("ray._private.services", "start_ray_process", start),
    ):
        yield


def shortened(command: list[str], fork_client: Sequence[str]) -> list[str]:
    """The command of one of Ray's processes. The raylet's holds those of its children."""
    client = subprocess.list2cmdline(fork_client)
    arguments = []
    for argument in command:
        flag = argument.partition("=")[0]
        if argument.endswith("/log_monitor.py"):
            arguments += [*fork_client, argument]
        elif flag == "--python_worker_command" and client:
            arguments.append(_WORKER_SCRIPT.sub(lambda script: f"{client} {script[0]}", argument))
        elif flag == "--maximum_startup_concurrency" and client:
            arguments.append(f"{flag}={_FORKS_AT_ONCE}")
        elif flag == "--dashboard_agent_command":
            arguments += [f"{flag}={_IDLE_AGENT}", *(f"{port}=-1" for port in _DASHBOARD_PORTS)]
        elif flag == "--runtime_env_agent_command":
            arguments += _on_demand(flag, agent=argument.partition("=")[2])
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


@contextmanager
def quick_stop() -> Iterator[None]:
    """Ray would give each of its processes a second to drain, but they hold nothing of ours."""

    def kill(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        options.pop("allow_graceful", None)
        return original(*args, **options)

    with _wrapped(_NODE, "kill_all_processes", kill):
        yield


def without_serializer_addons() -> ExitStack:
    """Each process would import pyarrow and pydantic.v1 to pickle types that no message has."""
    return _wrapped("ray.util.serialization_addons", "apply", _skip)


def on_loopback() -> ExitStack:
    """Ray reads its switch for this as it is imported, which the caller may have done already."""
    return _wrapped("ray._private.services", "resolve_ip_for_localhost", lambda _, host: host)


def node_preference(node: str) -> Any:
    """A scheduling strategy: this node, or any other if it is gone or full."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as Strategy

    try:
        return Strategy(node, soft=True, _spill_on_unavailable=True)
    except TypeError:
        return "SPREAD"


def post_heartbeat(name: str) -> None:
    """Through the head, since a worker in a long call can answer no other."""
    with suppress(Exception):  # It must not be taken for the environment's.
        import_module(_KEY_VALUE_STORE)._internal_kv_put(name, b"", namespace=_HEARTBEATS)


def take_heartbeats(prefix: str) -> list[str]:
    """The names with this prefix that have posted one since the last call."""
    with suppress(ImportError, AttributeError):
        store = import_module(_KEY_VALUE_STORE)
        names = store._internal_kv_list(prefix, namespace=_HEARTBEATS)
        for name in names:
            store._internal_kv_del(name, namespace=_HEARTBEATS)
        return [name.decode() for name in names]
    return []


def _skip(*args: Any, **kwargs: Any) -> None:
    pass


def _wrapped(owner: str, name: str, wrapper: Callable[..., Any]) -> ExitStack:
    """Sends calls to `wrapper`, with the original function as a first argument."""
    stack = ExitStack()
    with suppress(ImportError, AttributeError):
        target = pkgutil.resolve_name(owner)
        original = getattr(target, name)
        stack.enter_context(
            patch.object(target, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        )
    return stack
