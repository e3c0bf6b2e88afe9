"""The supervisor: it starts workers, watches their calls, and replaces those that fail.

It alone changes a slot or counts a failure. No method's cost grows with the number of slots.
"""

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, TypeVar

from repertory.backends.base import Backend, Death, Handle, Request
from repertory.config.sections import ClusterSection
from repertory.driver.calls import Deadline, recorded
from repertory.protos.support.errors import InputError, RunFailedError
from repertory.roles.messages import LEAVE_WAIT_S, Answer, Identity
from repertory.roles.worker import Worker

logger = logging.getLogger(__name__)

R = TypeVar("R")
T = TypeVar("T")

POLL_S = 0.05
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.25, 4.0
# A large fleet is pinged and checked less often, so that both cost the same at any size.
PING_EVERY_S, MAX_PINGS_PER_S = 1.0, 32
# A paused run asks after its workers this many times less often.
RESTING_SLOWDOWN = 10
CHECK_EVERY_S, MAX_CHECKS_PER_S = 0.1, 2000
# Any longer gap between two polls is a pause of the driver's own, and counts as this much.
MAX_POLL_GAP_S = 0.5
# A worker is not replaced for a signal before the driver can have had the same one.
SIGNAL_SPREAD_S = 0.5


class State(Enum):
    ABSENT = auto()  # waiting to be started, or to be tried again
    PLACING = auto()  # waiting for a node
    PREPARING = auto()  # importing
    EMPTY = auto()  # waiting for its role
    STARTING = auto()  # building its role
    WORKING = auto()
    LEAVING = auto()


class _Call(NamedTuple):
    method: str
    deadline: Deadline
    then: Callable[[Any], object] | None


@dataclass(eq=False)
class Slot(Generic[R]):
    """One place in the fleet, for a role of class R. It outlives the workers that fill it."""

    role: str
    index: int
    state: State = State.ABSENT
    since: float = 0.0
    # How many workers have had this role and index before the present one.
    life: int = 0
    identity: Identity | None = None
    failures: int = 0
    retry_at: float = 0.0
    handle: Handle | None = None
    calls: deque[_Call] = field(default_factory=deque)
    heard_at: float = 0.0
    signalled_at: float = math.inf

    @property
    def may_hold_environments(self) -> bool:
        has_a_role = self.state in (State.STARTING, State.WORKING, State.LEAVING)
        is_probing = any(call.method == "probe" for call in self.calls)
        return self.role in ("actor", "evaluator") and (has_a_role or is_probing)

    def __str__(self) -> str:
        is_one_of_many = self.role in ("actor", "shard")
        return f"{self.role} {self.index}" if is_one_of_many else f"the {self.role}"


@dataclass
class _Closing:
    """A worker that has lost its slot, and is closing its environments before it is killed."""

    place: tuple[str, int]
    answers_due: int
    since: float


class Supervisor:
    """Calls are written as lambdas on the role's own class, so that mypy and editors follow them:

    supervisor.start(slot, lambda Role: Role(plan, slot.index))
    supervisor.call(slot, lambda actor: actor.run(order, weights), deadline, then=hear)
    """

    def __init__(
        self, backend: Backend, settings: ClusterSection, on_restart: Callable[[str], None]
    ) -> None:
        self._backend = backend
        self._settings = settings
        self._on_restart = on_restart
        # Dicts serve as ordered sets.
        self._slots: dict[Slot[Any], None] = {}
        self._by_state: dict[tuple[str, State], dict[Slot[Any], None]] = defaultdict(dict)
        self._by_handle: dict[Handle, Slot[Any]] = {}
        self._closing: dict[Handle, _Closing] = {}
        self._lives: Counter[tuple[str, int]] = Counter()
        self._watchers: dict[str, list[Callable[[Slot[Any]], None]]] = defaultdict(list)
        self._healed_roles: Collection[str] | None = None
        self._core_waits_s: dict[str, float] = defaultdict(float)
        self._recent_warnings: deque[str] = deque(maxlen=16)
        self._polled_at, self._checked_at = backend.clock.now(), 0.0
        self.startup = Deadline(settings.startup_timeout_s, "cluster.startup_timeout_s")
        self.ping = Deadline(settings.ping_timeout_s, "cluster.ping_timeout_s")
        # The time for which the driver has been listening. Every deadline runs on this clock.
        self.now = 0.0
        # Rises whenever a slot changes its state.
        self.changes = 0
        self.is_resting = False

    @property
    def slots(self) -> Collection[Slot[Any]]:
        return self._slots.keys()

    def having(self, role: str, state: State) -> Collection[Slot[Any]]:
        """A live view, with the slot that has been longest in that state first."""
        return self._by_state[role, state].keys()

    def watch(self, role: str, on_worker_gone: Callable[[Slot[Any]], None]) -> None:
        self._watchers[role].append(on_worker_gone)

    def heal_only(self, *roles: str) -> None:
        """From now on, a worker of any other role may fail without consequence."""
        self._healed_roles = roles

    def add(self, role: str, index: int = 0) -> Slot[Any]:
        slot: Slot[Any] = Slot(role, index)
        self._slots[slot] = None
        self._enter(slot, State.ABSENT)
        return slot

    def remove(self, slot: Slot[Any], can_close: bool = True) -> None:
        self._kill(slot, can_close)
        del self._slots[slot], self._by_state[slot.role, slot.state][slot]

    def is_due(self, slot: Slot[Any]) -> bool:
        """Whether the slot has waited out its backoff, and its last worker holds nothing."""
        if slot.state is not State.ABSENT or self.now < slot.retry_at:
            return False
        return all(each.place != (slot.role, slot.index) for each in self._closing.values())

    def spawn(self, slot: Slot[Any], request: Request, threads: int = 1) -> None:
        # Counted by index, so that an actor that returns after a scale-down gets new seeds too.
        slot.life = self._lives[slot.role, slot.index]
        self._lives[slot.role, slot.index] += 1
        slot.handle = self._backend.spawn(slot.role, request)
        self._by_handle[slot.handle] = slot
        self._enter(slot, State.PLACING)

        def placed(identity: Identity) -> None:
            slot.identity = identity
            self._enter(slot, State.PREPARING)

        # The wait for a node has limits of its own, in placement.py.
        self.call_worker(slot, lambda worker: worker.hello(), Deadline(math.inf), placed)
        self.call_worker(
            slot,
            lambda worker: worker.prepare(threads),
            self.startup,
            lambda _: self._enter(slot, State.EMPTY),
        )

    def start(
        self, slot: Slot[R], build: Callable[[type[R]], R], then: Callable[[], object] | None = None
    ) -> None:
        """Builds the role inside an empty worker."""

        def started(_: None) -> None:
            self._enter(slot, State.WORKING)
            if then:
                then()

        self._enter(slot, State.STARTING)
        self._send(slot, "start", recorded(build).args, self.startup, started)

    def call(
        self,
        slot: Slot[R],
        request: Callable[[R], T],
        deadline: Deadline,
        then: Callable[[T], object] | None = None,
    ) -> None:
        """Calls a method of the role. The deadline runs from when the call before it ends."""
        self._send(slot, *recorded(request), deadline, then)

    def call_worker(
        self,
        slot: Slot[Any],
        request: Callable[[Worker], T],
        deadline: Deadline,
        then: Callable[[T], object] | None = None,
    ) -> None:
        """As `call`, for a method of the worker that hosts the role."""
        self._send(slot, *recorded(request), deadline, then)

    def dismiss(
        self,
        slot: Slot[R],
        leave: Callable[[R], T],
        deadline: Deadline,
        then: Callable[[T], object] | None = None,
    ) -> None:
        """Removes a slot. A working role first ends its turns, and gets this last call."""

        def left(result: T) -> None:
            if then:
                then(result)
            self.remove(slot, can_close=False)

        if slot.state is State.WORKING:
            self._enter(slot, State.LEAVING)
            self.call(slot, leave, deadline, left)
        elif slot.state is not State.LEAVING and slot in self._slots:
            self.remove(slot)

    def forgive(self, slot: Slot[Any]) -> None:
        """Clears a slot's failures. Only progress earns this: time alone does not."""
        slot.failures = 0

    def fail(
        self, slot: Slot[Any], cause: str, counts: bool = True, can_close: bool = True
    ) -> None:
        """Ends a worker, to be replaced after a backoff. Too many in a row end the run.

        One that `can_close`, being neither dead nor stuck, first closes its environments.
        """
        if slot.state is State.LEAVING:
            self.remove(slot, can_close)
            return
        self._kill(slot, can_close)
        if self._healed_roles is not None and slot.role not in self._healed_roles:
            return
        slot.failures += counts
        if slot.failures >= self._settings.max_failures:
            raise RunFailedError(
                f"{slot} failed {slot.failures} times in a row. The last time, {cause}"
            )
        self._on_restart(slot.role)
        slot.retry_at = self.now + min(MAX_BACKOFF_S, FIRST_BACKOFF_S * 2 ** (slot.failures - 1))
        lines = cause.strip().splitlines()
        logger.warning("Replacing %s: %s", slot, " ".join(dict.fromkeys([lines[0], lines[-1]])))

    def take_core_wait_s(self, role: str) -> float:
        """How long this role's workers have waited for a core in their turns, since last asked."""
        return self._core_waits_s.pop(role, 0.0)

    def poll(self, timeout_s: float) -> None:
        """Waits for an answer, handles all that have come, and then looks for silent workers."""
        events = self._backend.wait(timeout_s)
        polled_at = self._backend.clock.now()
        self.now += min(polled_at - self._polled_at, max(timeout_s, MAX_POLL_GAP_S))
        self._polled_at = polled_at
        # A handler that raises ends the run, whose last save still needs the other answers.
        errors = []
        for handle, event in events:
            if slot := self._by_handle.get(handle):
                slot.heard_at = self.now
                try:
                    if isinstance(event, Answer):
                        self._hear(slot, event)
                    elif isinstance(event, Death):
                        self._hear_of_death(slot, event)
                except Exception as error:
                    errors.append(error)
            elif closing := self._closing.get(handle):
                closing.answers_due -= isinstance(event, Answer)
                if isinstance(event, Death) or not closing.answers_due:
                    self._end_closing(handle)
        if errors:
            raise errors[0]
        if self.now - self._checked_at >= max(CHECK_EVERY_S, len(self._slots) / MAX_CHECKS_PER_S):
            self._checked_at = self.now
            self._check_silence()

    def close(self, timeout_s: float, on_wait: Callable[[], None]) -> None:
        """Ends every worker. Those that were leaving have had their time already."""
        deadline = self.now + timeout_s
        try:
            for slot in list(self._slots):
                self.remove(slot, can_close=slot.state is not State.LEAVING)
            while self._closing and self.now < deadline:
                on_wait()
                self.poll(POLL_S)
        finally:
            for handle in list(self._closing):
                self._end_closing(handle)

    def _send(
        self,
        slot: Slot[Any],
        method: str,
        args: tuple[Any, ...],
        deadline: Deadline,
        then: Callable[[Any], object] | None,
    ) -> None:
        if not slot.calls:
            slot.heard_at = self.now
        slot.calls.append(_Call(method, deadline, then))
        self._backend.call(slot.handle, method, args)

    def _hear(self, slot: Slot[Any], answer: Answer) -> None:
        call = slot.calls.popleft()
        self._core_waits_s[slot.role] += answer.core_wait_s if call.method == "run" else 0
        for warning in answer.warnings:
            if warning not in self._recent_warnings:  # Every actor may say the same.
                self._recent_warnings.append(warning)
                logger.warning("%s", warning)
        if answer.fatal and slot.state is not State.LEAVING:
            self._kill(slot, can_close=True)
            raise (InputError if answer.fatal == "input" else RunFailedError)(answer.error)
        if answer.error:
            self.fail(slot, f"it raised:\n{answer.error}")
        elif call.then:
            call.then(answer.value)
        if answer.signal and slot.handle and self._healed_roles is None:
            slot.signalled_at = min(slot.signalled_at, self.now)
            if self.now - slot.signalled_at > SIGNAL_SPREAD_S:
                self.fail(slot, f"it received {answer.signal}")

    def _hear_of_death(self, slot: Slot[Any], death: Death) -> None:
        node = slot.identity and slot.identity.node
        if death.is_preemption or (node and node not in self._backend.cluster().nodes):
            self.fail(slot, "its node was lost", counts=False, can_close=False)
        else:
            # An evaluator between evaluations has done nothing that could be its fault.
            was_idle = slot.role == "evaluator" and all(c.method == "ping" for c in slot.calls)
            self.fail(slot, death.cause, counts=not was_idle, can_close=False)

    def _check_silence(self) -> None:
        ping_after_s = max(PING_EVERY_S, len(self._slots) / MAX_PINGS_PER_S)
        ping_after_s *= RESTING_SLOWDOWN if self.is_resting else 1
        for slot in list(self._by_handle.values()):
            silent_s = self.now - slot.heard_at
            if not slot.calls:
                if silent_s > ping_after_s:
                    self.call_worker(slot, lambda worker: worker.ping(), self.ping)
            elif (deadline := slot.calls[0].deadline).is_missed(silent_s):
                self.fail(slot, f"it was stuck for {deadline}", can_close=False)
        for handle, closing in list(self._closing.items()):
            if self.now - closing.since > LEAVE_WAIT_S:
                self._end_closing(handle)

    def _end_closing(self, handle: Handle) -> None:
        del self._closing[handle]
        self._backend.kill(handle)

    def _kill(self, slot: Slot[Any], can_close: bool) -> None:
        if (handle := slot.handle) is None:
            return
        if can_close and slot.may_hold_environments:
            self.call_worker(slot, lambda worker: worker.close(), Deadline(LEAVE_WAIT_S))
            self._closing[handle] = _Closing((slot.role, slot.index), len(slot.calls), self.now)
        else:
            self._backend.kill(handle)
        del self._by_handle[handle]
        slot.handle = slot.identity = None
        slot.signalled_at = math.inf
        slot.calls.clear()
        self._enter(slot, State.ABSENT)
        for watcher in self._watchers[slot.role]:
            watcher(slot)

    def _enter(self, slot: Slot[Any], state: State) -> None:
        self._by_state[slot.role, slot.state].pop(slot, None)
        self._by_state[slot.role, state][slot] = None
        slot.state, slot.since = state, self.now
        self.changes += 1
