"""The pool of actor slots: how many there are, and which go first when there are too many."""

import itertools
from collections import Counter
from typing import TYPE_CHECKING

from repertory.backends.base import Backend
from repertory.config.sections import ActorsSection
from repertory.control.limits import MAX_ACTORS
from repertory.driver.calls import LEAVING
from repertory.driver.run import Run
from repertory.driver.scaling import Autoscaler, Load
from repertory.driver.supervisor import Slot, State, Supervisor
from repertory.machine import core_share

if TYPE_CHECKING:
    from repertory.roles.actor import ActorRole

# An actor that has waited this long for a node no longer counts as being on its way.
PENDING_AFTER_S = 3.0


class ActorPool:
    """Keeps as many slots as the plan, `repertory scale` or the autoscaler asks for."""

    def __init__(self, run: Run, supervisor: Supervisor, backend: Backend) -> None:
        self._run = run
        self._backend = backend
        self._supervisor = supervisor
        self._slots: dict[Slot[ActorRole], None] = {}
        self._autoscaler: Autoscaler | None = None
        self.wanted = run.setup.first_actors
        # The share of a turn for which actors have lately wanted a core.
        self.busy_share = 1.0

    @property
    def size(self) -> int:
        """Slots in any state but leaving."""
        return len(self._slots)

    @property
    def working(self) -> int:
        return len(self._supervisor.having("actor", State.WORKING))

    @property
    def is_autoscaled(self) -> bool:
        return self._autoscaler is not None

    @property
    def has_grown(self) -> bool:
        """Whether the autoscaler has added actors to the fewest."""
        return self.is_autoscaled and self.working > self._settings.min_count

    @property
    def _settings(self) -> ActorsSection:
        return self._run.plan.actors if self._run.has_plan else self._run.setup.actors

    def resize(self) -> None:
        if self._run.setup.is_remote:
            return
        settings, commanded = self._settings, self._run.steering.actors
        if self._run.has_plan and self._run.state.is_offline:
            self._autoscaler, self.wanted = None, 0
        elif (count := settings.count if commanded is None else commanded) != "auto":
            self._autoscaler, self.wanted = None, count
        elif self._autoscaler is None:
            self._autoscaler = Autoscaler(
                settings.min_count, min(self.wanted, settings.max_count or MAX_ACTORS)
            )
            self.wanted = self._autoscaler.count
        elif settings.max_count and self.wanted > settings.max_count:
            self.wanted = self._autoscaler.count = settings.max_count
        if self.size > self.wanted:
            for slot in self._first_to_leave()[: self.size - self.wanted]:
                self.dismiss(slot)
        elif self.size < self.wanted:
            taken = {slot.index for slot in self._supervisor.slots if slot.role == "actor"}
            free = (index for index in itertools.count() if index not in taken)
            for index in itertools.islice(free, self.wanted - self.size):
                self._slots[self._supervisor.add("actor", index)] = None
        self._run.scale_limits.note_fleet(self.working)

    def autoscale(self, can_judge: bool, learner_waited_s: float, actor_paused_s: float) -> None:
        """The times are running totals of each side's waits for the other."""
        if scaler := self._autoscaler:
            working = self.working if can_judge and self._is_steady() else 0
            limiter = self._run.limiter
            totals = limiter.is_warm, limiter.env_steps, learner_waited_s, actor_paused_s
            scaler.observe(Load(self._supervisor.now, working, *totals), self._most)
            self.wanted = scaler.count

    def dismiss(self, slot: "Slot[ActorRole]") -> None:
        """The actor first writes its last transitions to the replay buffer."""
        del self._slots[slot]
        self._supervisor.dismiss(
            slot, lambda actor: actor.leave(), LEAVING, self._run.hear_last_rows
        )

    def dismiss_all(self) -> None:
        for slot in list(self._slots):
            self.dismiss(slot)

    def _most(self) -> float:
        settings, limits = self._settings, self._run.scale_limits
        if settings.max_count:
            return min(settings.max_count, limits.most())
        cluster = self._backend.cluster()
        if self._backend.is_local:
            cores = max((s.identity.cores for s in self._slots if s.identity), default=1)
            return min(
                MAX_ACTORS, limits.most_worth_having(min(cores, core_share()), self.busy_share)
            )
        # Only what is there already: an actor that is left pending may have a node rented for it.
        each = settings.cpus or 1, settings.gpus, settings.memory_gb * 1e9
        room = min(free // need for free, need in zip(cluster.available, each, strict=True) if need)
        return min(MAX_ACTORS, self.working * bool(settings.cpus) + room, core_share() - 1)

    def _is_steady(self) -> bool:
        """Whether every actor is at work, or else waits for a node that may never come."""
        pending = self._supervisor.having("actor", State.PLACING)
        oldest_s = self._supervisor.now - next(iter(pending)).since if pending else 0
        return self.working + len(pending) * (oldest_s > PENDING_AFTER_S) == self.size

    def _first_to_leave(self) -> "list[Slot[ActorRole]]":
        """Those not yet at work, then whole nodes, so that the cluster can release them: the
        emptiest first, and last those that other roles keep in use anyway."""
        nodes = {s: s.identity.node if s.identity else "" for s in self._supervisor.slots}
        shared = {node for slot, node in nodes.items() if slot.role != "actor"}
        load = Counter(nodes[slot] for slot in self._slots)

        def rank(slot: "Slot[ActorRole]") -> tuple[bool, bool, int, str, int]:
            node = nodes[slot]
            return slot.state is State.WORKING, node in shared, load[node], node, -slot.index

        return sorted(self._slots, key=rank)
