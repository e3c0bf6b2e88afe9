"""The distributed schedule: one loop in the driver that gives out short turns and hears reports.

Workers have no loop of their own. So a pause is an order not given, a limit is a grant, and a
worker that is stuck is a call past its deadline.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from repertory.backends.base import Backend
from repertory.driver.controllers.actors import ActorController
from repertory.driver.controllers.evaluator import EvaluatorController
from repertory.driver.controllers.learner import LearnerController
from repertory.driver.controllers.outside import OutsideController, absence
from repertory.driver.controllers.shards import ShardController
from repertory.driver.fleet import Fleet
from repertory.driver.run import PAUSED, PAUSED_POLL_S, Run
from repertory.driver.stalls import StallWatch, Wait, stall_limit
from repertory.driver.state import Phase
from repertory.driver.supervisor import POLL_S, Slot, State
from repertory.driver.wind_up import WindUp
from repertory.machine import Machine, has_card, this_machine
from repertory.monitor.status import FleetStatus
from repertory.protos.spec import Task
from repertory.protos.support.errors import RunFailedError

if TYPE_CHECKING:
    from repertory.roles.actor import ActorRole


def run_distributed(run: Run, backend: Backend) -> None:
    stalls = StallWatch(stall_limit(run.setup.cluster))
    with closing(Fleet(run, backend)) as fleet:
        if _Start(run, fleet, stalls, backend.is_local).play():
            with closing(_Training(run, fleet, stalls)) as training:
                training.play()


class _Start:
    """The stage of a run until there is a plan. Environments are built on workers only, so an actor
    is asked for the spaces, or an outside one declares them. The learner is asked about its GPU."""

    def __init__(self, run: Run, fleet: Fleet, stalls: StallWatch, is_local: bool) -> None:
        self._run = run
        self._fleet = fleet
        self._stalls = stalls
        self._is_local = is_local
        self._prober: Slot[ActorRole] | None = None
        self._task: Task | None = None
        # None until the learner has said. Where there is no card, the plan need not wait for it.
        may_have_gpu = fleet.placement.learner_on_gpu and (not is_local or has_card())
        self._has_gpu: bool | None = None if may_have_gpu else False
        self._has_asked_learner = False
        fleet.supervisor.watch("actor", self._forget)
        fleet.supervisor.watch("learner", self._forget_learner)

    def play(self) -> bool:
        """Returns whether the run goes on."""
        run, fleet, supervisor = self._run, self._fleet, self._fleet.supervisor
        while not run.has_plan and run.tick():
            fleet.fill()
            if self._has_gpu is None:
                self._ask_learner()
            if run.setup.is_remote and (task := self._task or run.known_task):
                self._settle(task)
            elif run.setup.is_remote:
                if self._has_gpu is not None:
                    run.roster.settle(self._settle)
            elif not self._prober and (empty := supervisor.having("actor", State.EMPTY)):
                self._probe(next(iter(empty)))
            if run.is_status_due:
                run.show(fleet.status(), self._stalls.observe(supervisor.now, 0, self._waits()))
            supervisor.poll(POLL_S)
        return run.has_plan

    def _probe(self, slot: "Slot[ActorRole]") -> None:
        self._prober, env, supervisor = slot, self._run.setup.env, self._fleet.supervisor
        supervisor.call(slot, lambda actor: actor.probe(env), supervisor.startup, self._settle)

    def _ask_learner(self) -> None:
        slot, supervisor = self._fleet.learner, self._fleet.supervisor
        if slot.state is State.EMPTY and not self._has_asked_learner:
            self._has_asked_learner, required = True, self._run.setup.learner.device == "cuda"
            supervisor.call(slot, lambda r: r.finds_gpu(required), supervisor.startup, self._hear)

    def _hear(self, has_gpu: bool) -> None:
        self._has_gpu = has_gpu
        if self._task:
            self._settle(self._task)

    def _settle(self, task: Task) -> None:
        """Once both answers are in. A task that is refused is not kept."""
        if (has_gpu := self._has_gpu) is not None and not self._run.has_plan:
            machine = this_machine(has_gpu) if self._is_local else Machine(has_gpu)
            self._run.settle_plan(task, machine, shares_machine=self._is_local)
        self._task = task

    def _forget_learner(self, slot: object) -> None:
        self._has_asked_learner = False

    def _forget(self, slot: "Slot[ActorRole]") -> None:
        if slot is self._prober:
            self._prober = None

    def _waits(self) -> Iterator[Wait]:
        yield from self._fleet.placement.waits("learner", "shard", "actor")
        if self._has_gpu is None:
            yield from self._fleet.arrivals("learner")
        if self._run.setup.is_remote and not self._task:
            yield absence(self._run, "an outside actor to join", 0, self._fleet.supervisor.now)
        elif self._prober:
            yield Wait("the first environment to be built", self._prober.since)
        elif not (self._fleet.pool.wanted or self._task):
            yield Wait("actors", 0, "the run is scaled to 0")
        yield from self._fleet.arrivals("actor")


class _Training:
    """The stage of a run from the plan to the last save."""

    def __init__(self, run: Run, fleet: Fleet, stalls: StallWatch) -> None:
        self._run = run
        self._fleet = fleet
        self._stalls = stalls
        self._shards = ShardController(run, fleet)
        self._learner = LearnerController(run, fleet, self._shards)
        self._outside = OutsideController(run, fleet, self._shards)
        self._actors = ActorController(run, fleet, self._shards, self._outside)
        self._evaluator = EvaluatorController(run, fleet)
        # How long each side has been paused by the rate limiter. For actors, on average.
        self._paused_s = {"learner": 0.0, "actor": 0.0}
        run.describe_fleet = self._fleet_status

    def play(self) -> None:
        run = self._run
        try:
            with run.noting_failure():
                while run.tick():
                    self._advance()
                run.show(self._fleet_status())
                self._require_an_update()
        finally:
            if run.state.phase is Phase.RUNNING:
                controllers = self._learner, self._actors, self._evaluator, self._shards
                WindUp(run, self._fleet, *controllers, self._outside).play()

    def close(self) -> None:
        self._shards.close()

    def _advance(self) -> None:
        run, fleet = self._run, self._fleet
        fleet.supervisor.is_resting = run.state.is_paused
        fleet.fill()
        self._outside.receive()
        self._shards.advance(self._actors.unstored_rows + self._outside.unstored_rows)
        self._learner.advance()
        self._evaluator.advance()
        self._actors.advance(resting := self._evaluator.cores_to_borrow())
        run.checkpointer.save_replay_if_due(self._shards.links)
        if run.is_status_due:
            progress = run.limiter.env_steps + run.limiter.updates + run.state.offline_updates
            waiting_for = self._stalls.observe(fleet.supervisor.now, progress, self._waits())
            run.show(self._fleet_status(), waiting_for)
        self._poll(resting)
        is_held_up = resting or self._actors.blockages or run.state.env_steps_left <= 0
        is_held_up = is_held_up or run.state.is_paused
        can_judge = self._learner.is_working and not is_held_up
        fleet.pool.autoscale(can_judge, self._paused_s["learner"], self._paused_s["actor"])
        run.limiter.hold_high(fleet.pool.has_grown)

    def _fleet_status(self) -> FleetStatus:
        return self._fleet.status(self._shards.in_service.values(), self._outside.status())

    def _poll(self, resting: int) -> None:
        """Hears the workers, and accounts for the time that they have waited meanwhile."""
        supervisor, statistics = self._fleet.supervisor, self._run.statistics
        paused = {"learner": self._learner.is_paused, "actor": self._actors.paused_share(resting)}
        before = supervisor.now
        if self._run.state.is_paused:
            supervisor.poll(PAUSED_POLL_S)
            return
        supervisor.poll(POLL_S)
        for role, workers in ("learner", 1), ("actor", max(1, self._fleet.pool.working)):
            paused_s = paused[role] * (supervisor.now - before)
            self._paused_s[role] += paused_s
            statistics.note_wait(role, "pacing", paused_s)
            statistics.note_wait(role, "cpu", supervisor.take_core_wait_s(role) / workers)

    def _waits(self) -> Iterator[Wait]:
        """All that holds the run up, the deepest cause first."""
        fleet = self._fleet
        if self._run.state.is_paused:
            yield Wait(PAUSED, fleet.supervisor.now)
            return
        yield from fleet.placement.waits("learner", "shard", "actor")
        yield from fleet.arrivals("shard")
        yield from self._shards.waits()
        yield from fleet.arrivals("learner")
        yield from self._actors.waits()
        yield from self._learner.waits()
        yield from fleet.arrivals("actor")
        yield from fleet.placement.waits("evaluator")
        yield from self._evaluator.waits()
        yield from self._outside.unused_allowances()

    def _require_an_update(self) -> None:
        """A time limit must not pass off a run that never reached the shards as finished."""
        ending = self._run.state.ending
        if ending and ending.on_budget and not self._run.limiter.updates:
            for wait in self._actors.blockages.oldest() + self._learner.blockages.oldest():
                if wait.why:
                    raise RunFailedError(f"the run made no update. It was waiting for {wait}")
