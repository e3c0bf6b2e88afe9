"""A worker: the process that hosts one role. It starts empty, and the driver then fills it."""

import gc
import logging
import os
import signal
import socket
import sys
import traceback
from collections import deque
from importlib import import_module
from typing import Any

import psutil
from threadpoolctl import threadpool_limits

from repertory.actors import heartbeat
from repertory.machine import available_bytes, core_wait_s, usable_cores
from repertory.protos.support import references
from repertory.protos.support.errors import InputError
from repertory.protos.support.interpreter import collector_paused
from repertory.protos.support.signals import ENDING_SIGNALS, signals_to_handle
from repertory.roles.messages import HEARTBEAT_EVERY_S, Answer, Identity

# Where processes share cores, the learner is the one that must not wait.
_NICENESS = 4


def identify() -> Identity:
    return Identity(socket.gethostname(), os.getpid(), available_bytes(), cores=usable_cores())


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: deque[str] = deque(maxlen=16)

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class Worker:
    """Hosts a role. The driver calls `hello`, `prepare` and `start`, and then the role's methods.

    A backend's subclass says where the process is, and carries its heartbeats to the driver.
    """

    def __init__(self, role: str, import_paths: list[str]) -> None:
        self._role = role
        self._target: Any = self
        self._signal: str | None = None
        self._has_started = False
        sys.path += [path for path in import_paths if path not in sys.path]
        references.first_folders[:] = import_paths
        self._warnings = _Warnings()
        logger = logging.getLogger("repertory")
        logger.addHandler(self._warnings)
        logger.propagate = False

    def call(self, method: str, *args: Any) -> Answer:
        """Calls one of the methods below, or else one of the role's."""
        waited_s = core_wait_s()
        try:
            with heartbeat.listening(self.send_heartbeat, HEARTBEAT_EVERY_S):
                value = (getattr(self, method, None) or getattr(self._target, method))(*args)
        except InputError as error:
            return Answer(error=str(error), fatal="input")
        except Exception as error:
            if self._role == "learner" and isinstance(error, FloatingPointError):
                return Answer(error=str(error), fatal="diverged")
            return Answer(error=traceback.format_exc())
        warnings = tuple(self._warnings.messages)
        self._warnings.messages.clear()
        return Answer(value, warnings, core_wait_s=core_wait_s() - waited_s, signal=self._signal)

    def send_heartbeat(self) -> None:
        """Without heartbeats, a call's time limit is for the whole of it."""

    def hello(self) -> Identity:
        return identify()

    def prepare(self, threads: int) -> None:
        """Makes the role's slow imports, which need not wait for the plan."""
        os.nice(_NICENESS if self._role == "evaluator" else 0)
        self._outlast_signals()
        # For libraries yet to be loaded, and for the environment's own child processes.
        for variable in "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS":
            os.environ[variable] = str(threads)
        with collector_paused():
            module = import_module(f"repertory.roles.{self._role}")
            self._target = getattr(module, f"{self._role.title()}Role")
            gc.freeze()
        self.limit_threads(threads)

    def _outlast_signals(self) -> None:
        """When all get one signal, the driver still has to save what each of them holds."""
        handled = signals_to_handle()

        def note(number: int, frame: object) -> None:
            self._signal = signal.Signals(number).name

        def restore_defaults() -> None:
            for number in handled:
                signal.signal(number, signal.SIG_DFL)

        for number in handled:
            signal.signal(number, note)
        # An environment must be able to end the processes that it forks.
        os.register_at_fork(after_in_child=restore_defaults)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING_SIGNALS)

    def limit_threads(self, threads: int) -> None:
        threadpool_limits(threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)

    def start(self, *args: Any) -> None:
        """Builds the role from its constructor's arguments."""
        self._target, self._has_started = self._target(*args), True
        # Only now, so that the first transitions are collected while the learner is still starting.
        os.nice(_NICENESS if self._role == "actor" else 0)

    def close(self) -> None:
        """Has an actor or evaluator close its environments, before the process is killed."""
        if self._has_started:
            self._target.close()

    def own_memory_bytes(self) -> int:
        """The memory that this process shares with no other."""
        return psutil.Process().memory_full_info().uss

    def ping(self) -> None:
        """Does nothing. Its answer shows that the process is alive."""
