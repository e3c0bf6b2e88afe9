"""The process that hosts one role. Ray starts it empty, and the driver then fills it."""

import gc
import logging
import os
import socket
import sys
import traceback
from collections import deque
from importlib import import_module
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from protos.errors import InputError
from protos.heap import collector_paused
from repertory.runtime.cores import core_wait_s, usable_cores
from replay_server.memory import available_bytes

_CLASSES = {role: f"{role.title()}Role" for role in ("actor", "shard", "learner", "evaluator")}
# Where processes share cores, the learner is the one that must not wait.
_NICENESS = 4


class Identity(NamedTuple):
    host: str
    pid: int
    available_bytes: int
    ip: str = ""
    node: str = ""
    cores: int = 1

    def describe(self, role: str) -> dict[str, Any]:
        return {"role": role, "host": self.host, "pid": self.pid}


def identify() -> Identity:
    return Identity(socket.gethostname(), os.getpid(), available_bytes(), cores=usable_cores())


class Answer(NamedTuple):
    """An exception travels as text, since the user's own class may not unpickle in the driver."""

    value: Any = None
    warnings: tuple[str, ...] = ()
    error: str | None = None
    # Set where a retry cannot help: `input` or `diverged`.
    fatal: str | None = None
    core_wait_s: float = 0.0


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: deque[str] = deque(maxlen=16)

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class Worker:
    def __init__(self, role: str, threads: int, import_paths: list[str]) -> None:
        self._role = role
        self._threads = threads
        self._target: Any = self
        sys.path += [path for path in import_paths if path not in sys.path]
        self._warnings = _Warnings()
        logger = logging.getLogger("repertory")
        logger.addHandler(self._warnings)
        logger.propagate = False

    def call(self, method: str, *args: Any) -> Answer:
        """Calls one of the methods below, or else one of the role's."""
        waited_s = core_wait_s()
        try:
            value = (getattr(self, method, None) or getattr(self._target, method))(*args)
        except InputError as error:
            return Answer(error=str(error), fatal="input")
        except Exception as error:
            if self._role == "learner" and isinstance(error, FloatingPointError):
                return Answer(error=str(error), fatal="diverged")
            return Answer(error=traceback.format_exc())
        warnings = tuple(self._warnings.messages)
        self._warnings.messages.clear()
        return Answer(value, warnings, core_wait_s=core_wait_s() - waited_s)

    def hello(self) -> Identity:
        import ray

        node = ray.get_runtime_context().get_node_id()
        return identify()._replace(ip=ray.util.get_node_ip_address(), node=node)

    def prepare(self) -> None:
        """The slow imports, which can happen before the plan is known."""
        os.nice(_NICENESS if self._role == "evaluator" else 0)
        # For libraries yet to be loaded, and for the environment's own child processes.
        for variable in "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS":
            os.environ[variable] = str(self._threads)
        with collector_paused():
            module = import_module(f"repertory.runtime.roles.{self._role}")
            self._target = getattr(module, _CLASSES[self._role])
            gc.freeze()
        self.limit_threads(self._threads)

    def limit_threads(self, threads: int) -> None:
        threadpool_limits(threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)

    def start(self, *args: Any) -> None:
        self._target = self._target(*args)
        # Only now, so that the first rows are collected while the learner is still starting.
        os.nice(_NICENESS if self._role == "actor" else 0)

    def ping(self) -> None:
        """Answering is all there is to it."""
