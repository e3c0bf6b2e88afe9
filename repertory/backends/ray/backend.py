"""The Ray backend: each worker is a Ray actor.

Answers arrive by callback, so that waiting costs the same for any number of workers. Whatever asks
Ray's head is done on a second thread, so that a head that is slow or dead never holds the driver.
"""

import itertools
import os
import sys
import textwrap
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import ActorUnavailableError, ActorUnschedulableError, RayError

from repertory.backends.base import (
    Cluster,
    Death,
    Event,
    Handle,
    Heartbeat,
    Node,
    Request,
    Resources,
)
from repertory.backends.clock import SystemClock
from repertory.backends.ray import compat
from repertory.backends.ray.worker import RayWorker
from repertory.machine import CARD_SHARE_VARIABLE, VISIBLE_CARDS_VARIABLE
from repertory.protos.support import references
from repertory.protos.support.errors import InputError, RunFailedError
from repertory.protos.transport import Access
from repertory.replay_server.client.links import RemoteLink

T = TypeVar("T")

HEARTBEATS_EVERY_S = 0.5
VIEW_LASTS_S = 1.0
# How long news of a death is held back, for a view that says whether its node is gone too.
DEATH_WAIT_S = 1.0
_CLOSE_WAIT_S = 2.0


@dataclass
class _Process:
    actor: Any
    # Each with its reference, which keeps the result in the object store.
    calls: deque[tuple[Future[Any], Any]] = field(default_factory=deque)


class RayBackend:
    """Needs a connected Ray. With `is_local`, that is the run's own, on this machine.

    Every worker gets the `definitions` that protos/support/definitions.py has packed.
    """

    def __init__(self, is_local: bool, definitions: Mapping[str, bytes]) -> None:
        self._definitions = definitions
        self.clock = SystemClock()
        self.is_local = is_local
        self.driver_ip: str = ray.util.get_node_ip_address()
        self.address: str = ray.get_runtime_context().gcs_address
        self._worker_class: Any = ray.remote(RayWorker)
        # On one machine, workers import from wherever the driver does.
        folders = [*references.first_folders, *sys.path] if is_local else []
        self._import_paths = [str(Path(folder).resolve()) for folder in folders]
        # A sweep's Ray starts workers with the sweep's environment, which lacks this run's card.
        dealt = VISIBLE_CARDS_VARIABLE, CARD_SHARE_VARIABLE
        self._variables = {k: v for k, v in os.environ.items() if is_local and k in dealt}
        self._prefix = f"{os.urandom(8).hex()}-"
        self._names = (f"{self._prefix}{number}" for number in itertools.count())
        self._processes: dict[Handle, _Process] = {}
        # Each item is a worker with an answer, a heartbeat, or None to end the wait.
        self._inbox: SimpleQueue[tuple[Handle, Heartbeat | None] | None] = SimpleQueue()
        self._deaths: deque[tuple[float, Handle, Death]] = deque()
        self._doomed: deque[Any] = deque()
        self._driver_node: str = ray.get_runtime_context().get_node_id()
        self._viewed_at = self._view_wanted_at = self.clock.now()
        self._view = self._look()
        self._has_errands, self._is_closed = threading.Event(), False
        self._errands = threading.Thread(target=self._run_errands, daemon=True)
        self._errands.start()

    def spawn(self, role: str, request: Request) -> Handle:
        name = next(self._names)
        try:
            options = self._worker_class.options(**_options(request))
            actor = options.remote(
                role, self._import_paths, name, self._definitions, self._variables
            )
            self._processes[name] = _Process(actor)
        except ValueError as error:
            raise InputError(f"Ray refuses the placement of the {role}: {error}") from None
        return name

    def call(self, handle: Handle, method: str, args: tuple[Any, ...]) -> None:
        process = self._processes[handle]
        reference = process.actor.call.remote(method, *args)
        process.calls.append((future := reference.future(), reference))
        future.add_done_callback(lambda _: self._inbox.put((handle, None)))

    def wait(self, timeout_s: float) -> list[Event]:
        items = []
        with suppress(Empty):
            items.append(self._inbox.get(timeout=timeout_s))
            items += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
        events: list[Event] = []
        for handle, heartbeat in filter(None, items):
            events += [(handle, heartbeat)] if heartbeat else self._answers(handle)
        known_until = max(self._viewed_at, self.clock.now() - DEATH_WAIT_S)
        while self._deaths and (self.is_local or self._deaths[0][0] <= known_until):
            events.append(self._deaths.popleft()[1:])
        return events

    def wake(self) -> None:
        self._inbox.put(None)

    def kill(self, handle: Handle) -> None:
        self._doomed.append(self._processes.pop(handle).actor)
        self._has_errands.set()

    def put(self, value: T) -> T:
        return cast(T, ray.put(value))

    def link(self, address: str, access: Access) -> RemoteLink:
        return RemoteLink(address, access)

    def cluster(self) -> Cluster:
        if self.clock.now() - self._view_wanted_at > VIEW_LASTS_S:
            self._want_view()
        return self._view

    def close(self) -> None:
        """Must come before `ray.shutdown`: after that, a call into Ray would start a new one."""
        self._is_closed = True
        self._has_errands.set()
        self._errands.join(_CLOSE_WAIT_S)
        self._doomed.clear()  # Ray ends an actor when its last handle goes.

    def _answers(self, handle: Handle) -> list[Event]:
        """In the order of the calls, though a large answer can arrive after a later one."""
        events: list[Event] = []
        calls = self._processes[handle].calls if handle in self._processes else deque()
        while calls and calls[0][0].done():
            try:
                events.append((handle, calls.popleft()[0].result()))
            except ActorUnschedulableError as error:
                raise RunFailedError(f"a worker cannot be placed: {error}") from None
            except RayError as error:
                calls.clear()
                self._deaths.append((self.clock.now(), handle, _death(error)))
                self._want_view()
        return events

    def _want_view(self) -> None:
        if not self.is_local:
            self._view_wanted_at = self.clock.now()
            self._has_errands.set()

    def _run_errands(self) -> None:
        while not self._is_closed or self._doomed:
            self._has_errands.wait(HEARTBEATS_EVERY_S)
            self._has_errands.clear()
            # A head that does not answer shows as workers that are stuck or find no node.
            with suppress(Exception):
                while self._doomed:
                    ray.kill(self._doomed.popleft())
                if not self._is_closed and self._view_wanted_at > self._viewed_at:
                    began_at, self._view = self.clock.now(), self._look()
                    self._viewed_at = began_at
                    self.wake()
                for name in () if self._is_closed else compat.take_heartbeats(self._prefix):
                    self._inbox.put((name, Heartbeat()))

    def _look(self) -> Cluster:
        nodes = {
            node["NodeID"]: Node(_resources(node["Resources"]), node["Labels"])
            for node in ray.nodes()
            if node["Alive"]
        }
        available = Resources() if self.is_local else _resources(ray.available_resources())
        return Cluster(nodes, self._driver_node, available)


def _resources(amounts: Mapping[str, float]) -> Resources:
    return Resources(*(amounts.get(name, 0) for name in ("CPU", "GPU", "memory")))


def _options(request: Request) -> dict[str, Any]:
    cpus, gpus, memory_bytes = request.resources
    options: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus}
    if memory_bytes:
        options["memory"] = int(memory_bytes)
    if request.labels:
        options["label_selector"] = dict(request.labels)
    if request.preferred_node:
        options["scheduling_strategy"] = compat.node_preference(request.preferred_node)
    return options


def _death(error: RayError) -> Death:
    cause = f"its process ended: {textwrap.shorten(str(error), 1000)}"
    if "SYSTEM_ERROR" in str(error) or isinstance(error, ActorUnavailableError):
        cause = "its process exited, crashed or was killed"
    return Death(cause, is_preemption=getattr(error, "preempted", False))
