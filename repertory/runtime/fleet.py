"""Keeps worker processes alive: starts them, watches their calls, and replaces those that fail."""

import logging
import math
import textwrap
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorUnavailableError, ActorUnschedulableError, RayError

from protos.errors import InputError
from repertory.config.schema import Config
from repertory.errors import RunFailedError
from repertory.runtime.cluster import Cluster
from repertory.runtime.worker import Answer, Identity, Worker
from repertory.store.checkpoints import Totals

logger = logging.getLogger(__name__)

PING_EVERY_S = 1.0
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.25, 4.0
# A worker that has lasted this long has its earlier failures forgiven.
HEALTHY_AFTER_S = 30.0


class State(Enum):
    ABSENT = auto()  # waiting to be started, or to be tried again
    PLACING = auto()  # waiting for a node
    PREPARING = auto()  # importing
    EMPTY = auto()  # waiting for its role
    STARTING = auto()
    WORKING = auto()
    LEAVING = auto()


class Call(NamedTuple):
    method: str
    ref: Any
    timeout_s: float
    then: Callable[[Any], object] | None
    # The env steps or updates that the call may use.
    grant: float


@dataclass(eq=False)
class Slot:
    """One place in the fleet, which outlives the processes that fill it."""

    role: str
    index: int = 0
    state: State = State.ABSENT
    since: float = field(default_factory=time.monotonic)
    life: int = 0
    failures: int = 0
    retry_at: float = 0.0
    handle: Any = None
    identity: Identity | None = None
    calls: deque[Call] = field(default_factory=deque)
    heard_at: float = 0.0
    weights_version: int = -1
    threads: int = 1
    # Time in turns without a core, since the schedule last took it.
    core_wait_s: float = 0.0

    def __str__(self) -> str:
        return (
            f"{self.role} {self.index}" if self.role in ("actor", "shard") else f"the {self.role}"
        )

    def enter(self, state: State) -> None:
        self.state, self.since = state, time.monotonic()

    @property
    def granted(self) -> float:
        return sum(call.grant for call in self.calls)


class Fleet:
    def __init__(self, config: Config, cluster: Cluster, totals: Totals) -> None:
        self.slots: list[Slot] = []
        self._config = config
        self._settings = config.cluster
        self._cluster = cluster
        self._totals = totals
        self._worker_class: Any = ray.remote(Worker)
        self._lives: dict[tuple[str, int], int] = {}
        self._recent_warnings: deque[str] = deque(maxlen=16)
        self.is_healing = True

    def add(self, role: str, index: int = 0) -> Slot:
        self.slots.append(slot := Slot(role, index))
        return slot

    def remove(self, slot: Slot) -> None:
        self._kill(slot)
        self.slots.remove(slot)

    def spawn_if_due(self, slot: Slot) -> None:
        if slot.state is not State.ABSENT or time.monotonic() < slot.retry_at:
            return
        # Counted by index, so that an actor that returns after a scale-down gets new seeds too.
        key = slot.role, slot.index
        slot.life = self._lives[key] = self._lives.get(key, -1) + 1
        given = self._config.learner.threads
        slot.threads = given if slot.role == "learner" and given != "auto" else 1
        try:
            options = self._worker_class.options(**self._cluster.options(slot.role, slot.index))
            slot.handle = options.remote(slot.role, slot.threads, self._cluster.import_paths)
        except ValueError as error:
            raise InputError(f"Ray refuses the placement of {slot}: {error}") from None
        slot.enter(State.PLACING)

        def placed(identity: Identity) -> None:
            slot.identity = identity
            slot.enter(State.PREPARING)

        self.call(slot, "hello", timeout_s=math.inf, then=placed)
        self.call(slot, "prepare", then=lambda _: slot.enter(State.EMPTY))

    def start(self, slot: Slot, *args: Any) -> None:
        """Builds the role inside an empty worker."""
        slot.enter(State.STARTING)
        self.call(slot, "start", *args, then=lambda _: slot.enter(State.WORKING))

    def call(
        self,
        slot: Slot,
        method: str,
        *args: Any,
        timeout_s: float | None = None,
        then: Callable[[Any], object] | None = None,
        grant: float = 0,
    ) -> None:
        """The time limit runs from when the call before it ends. It defaults to that of a start."""
        if not slot.calls:
            slot.heard_at = time.monotonic()
        ref = slot.handle.call.remote(method, *args)
        slot.calls.append(
            Call(method, ref, timeout_s or self._settings.startup_timeout_s, then, grant)
        )

    def poll(self, timeout_s: float) -> None:
        """Waits for an answer, handles all that have come, and then looks for silent workers."""
        waiting = {slot.calls[0].ref: slot for slot in self.slots if slot.calls}
        if not waiting:
            time.sleep(timeout_s)
        elif (ready := ray.wait(list(waiting), timeout=timeout_s)[0]) and len(waiting) > 1:
            ready = ray.wait(list(waiting), num_returns=len(waiting), timeout=0)[0]
        for ref in ready if waiting else ():
            if (slot := waiting[ref]).calls and slot.calls[0].ref == ref:
                self._receive(slot)
        now = time.monotonic()
        for slot in list(self.slots):
            silent_s = now - slot.heard_at
            if slot.calls and silent_s > slot.calls[0].timeout_s:
                self.fail(slot, f"it was stuck for {slot.calls[0].timeout_s:g} s")
            elif slot.handle and not slot.calls and silent_s > PING_EVERY_S:
                self.call(slot, "ping", timeout_s=self._settings.ping_timeout_s)
            if slot.failures and slot.state is State.WORKING and now - slot.since > HEALTHY_AFTER_S:
                slot.failures = 0

    def _receive(self, slot: Slot) -> None:
        call = slot.calls.popleft()
        slot.heard_at = time.monotonic()
        try:
            answer: Answer = ray.get(call.ref, timeout=self._settings.ping_timeout_s)
        except ActorUnschedulableError as error:
            raise RunFailedError(f"{slot} cannot be placed: {error}") from None
        except RayError as error:
            if getattr(error, "preempted", False) or not _is_alive(slot.identity):
                self.fail(slot, "its node was lost", counts=False)
            else:
                # An evaluator between evaluations has done nothing that could be its fault.
                was_idle = slot.role == "evaluator" and call.method == "ping"
                self.fail(slot, _cause_of_death(error), counts=not was_idle)
            return
        slot.core_wait_s += answer.core_wait_s if call.method == "run" else 0
        for warning in answer.warnings:
            if warning not in self._recent_warnings:  # Every actor may say the same.
                self._recent_warnings.append(warning)
                logger.warning("%s", warning)
        if answer.fatal and slot.state is not State.LEAVING:
            raise (InputError if answer.fatal == "input" else RunFailedError)(answer.error)
        if answer.error:
            self.fail(slot, f"it raised:\n{answer.error}")
        elif call.then:
            call.then(answer.value)

    def fail(self, slot: Slot, cause: str, counts: bool = True) -> None:
        if slot.state is State.LEAVING:
            self.remove(slot)
            return
        self._kill(slot)
        if not self.is_healing:
            return
        slot.failures += counts
        if slot.failures >= self._settings.max_failures:
            raise RunFailedError(
                f"{slot} failed {slot.failures} times in a row. The last time, {cause}"
            )
        self._totals.restarts[slot.role] += 1
        slot.retry_at = time.monotonic() + min(
            MAX_BACKOFF_S, FIRST_BACKOFF_S * 2 ** (slot.failures - 1)
        )
        lines = cause.strip().splitlines()
        logger.warning("Replacing %s: %s", slot, " ".join(dict.fromkeys([lines[0], lines[-1]])))

    def _kill(self, slot: Slot) -> None:
        if slot.handle is not None:
            ray.kill(slot.handle)
        slot.handle = slot.identity = None
        slot.calls.clear()
        slot.weights_version = -1
        slot.enter(State.ABSENT)

    def close(self) -> None:
        for slot in self.slots:
            self._kill(slot)


def _cause_of_death(error: RayError) -> str:
    if "SYSTEM_ERROR" in str(error) or isinstance(error, ActorUnavailableError):
        return "its process exited, crashed or was killed"
    return f"its process ended: {textwrap.shorten(str(error), 1000)}"


def _is_alive(identity: Identity | None) -> bool:
    """Whether the worker's node is. One that was never placed has lost none."""
    return identity is None or any(n["NodeID"] == identity.node and n["Alive"] for n in ray.nodes())
