"""The fleet: the slots of a distributed run, which exist before its plan does."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from repertory.backends.base import Backend
from repertory.driver.actor_pool import ActorPool
from repertory.driver.placement import Placement
from repertory.driver.run import Run
from repertory.driver.stalls import Wait
from repertory.driver.supervisor import Slot, State, Supervisor
from repertory.monitor.status import FleetStatus, OutsideStatus, WorkerStatus
from repertory.roles.messages import LEAVE_WAIT_S

if TYPE_CHECKING:
    from repertory.roles.evaluator import EvaluatorRole
    from repertory.roles.learner import LearnerRole
    from repertory.roles.shard import ShardRole

# After a signal, SIGKILL may follow at any moment.
HURRIED_CLOSE_S = 1.0


class Fleet:
    """One slot each for the learner, the evaluator and every shard, and the pool of actors."""

    def __init__(self, run: Run, backend: Backend) -> None:
        self._run = run
        self.backend = backend
        self.supervisor = supervisor = Supervisor(
            backend, run.setup.cluster, run.state.count_restart
        )
        own_shards = 0 if run.setup.replay.addresses else run.setup.replay.shards
        self.learner: Slot[LearnerRole] = supervisor.add("learner")
        self.shards: list[Slot[ShardRole]] = [supervisor.add("shard", i) for i in range(own_shards)]
        self.evaluator: Slot[EvaluatorRole] | None = (
            None if run.setup.is_remote else supervisor.add("evaluator")
        )
        self.pool = ActorPool(run, supervisor, backend)
        self.placement = Placement(run.setup, backend, supervisor, self.pool)
        self._workers: tuple[WorkerStatus, ...] = ()
        self._changes_seen = -1

    def fill(self) -> None:
        """Adds or removes actors' slots, and spawns a worker for each slot that is due one."""
        self.pool.resize()
        run = self._run
        self.placement.advance(run.has_plan, run.has_plan and run.weights.newest is not None)

    def arrivals(self, role: str) -> Iterator[Wait]:
        """Workers that have a node and are not yet at work."""
        for state in State.STARTING, State.EMPTY, State.PREPARING:
            if slot := next(iter(self.supervisor.having(role, state)), None):
                yield Wait(f"{slot} to start", slot.since)

    def status(
        self, shard_addresses: Iterable[str] = (), outside: tuple[OutsideStatus, ...] = ()
    ) -> FleetStatus:
        if self._changes_seen != self.supervisor.changes:
            self._changes_seen = self.supervisor.changes
            placed = ((slot.role, slot.identity) for slot in self.supervisor.slots)
            self._workers = tuple(WorkerStatus(role, i.host, i.pid) for role, i in placed if i)
        pending = self.pool.size - self.pool.working
        others: list[Slot[Any]] = [self.learner, *filter(None, [self.evaluator]), *self.shards]
        return FleetStatus(
            actors=self.pool.working + sum(each.role == "actor" for each in outside),
            pending_actors=pending,
            starting_workers=pending + sum(slot.state is not State.WORKING for slot in others),
            workers=self._workers,
            shard_addresses=tuple(shard_addresses),
            outside=outside,
            refusals=self._run.roster.refusals,
        )

    def close(self) -> None:
        timeout_s = HURRIED_CLOSE_S if self._run.stop_rule.is_signalled else LEAVE_WAIT_S
        self.supervisor.close(timeout_s, lambda: self._run.show_wait("environments to close"))
