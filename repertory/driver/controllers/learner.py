"""The learner's controller: it grants the updates that the rate limiter allows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from repertory.driver.calls import LEAVING, ORDERS_IN_FLIGHT, Deadline, step_deadline
from repertory.driver.controllers.shards import ShardController
from repertory.driver.fleet import Fleet
from repertory.driver.run import Run
from repertory.driver.stalls import SHOW_AFTER_S, Blockages, Wait, stall_limit
from repertory.driver.supervisor import Slot, State
from repertory.protos.support.errors import RunFailedError
from repertory.roles.messages import LearningOrder, LearningReport

if TYPE_CHECKING:
    from repertory.roles.learner import LearnerRole

# A grant may be this much more than two turns' worth, so that it grows quickly from nothing.
_SPARE_UPDATES = 8


class LearnerController:
    """Starts each learner from the newest snapshot, and keeps two orders ahead of it."""

    def __init__(self, run: Run, fleet: Fleet, shards: ShardController) -> None:
        self._run = run
        self._supervisor = fleet.supervisor
        self._slot = fleet.learner
        self._placement = fleet.placement
        self._shards = shards
        # The settings that the learner has.
        self._algo = run.plan.algo
        self.blockages = Blockages(stall_limit(run.plan.cluster))
        self._forget(fleet.learner)
        fleet.supervisor.watch("learner", self._forget)

    @property
    def is_working(self) -> bool:
        return self._slot.state is State.WORKING

    @property
    def is_paused(self) -> bool:
        """Whether the rate limiter leaves it without a grant."""
        return self.is_working and not self._granted

    @property
    def has_orders(self) -> bool:
        return bool(self._orders)

    def advance(self) -> None:
        self._size_threads()
        if self._slot.state is State.EMPTY and self._shards.are_checked:
            self._start()
        if self.is_working and self._orders < ORDERS_IN_FLIGHT:
            self._grant_updates()

    def ask_for_snapshot(self) -> None:
        if self.is_working:
            self._order(LearningOrder(0, snapshot=True), self._supervisor.startup)

    def dismiss(self) -> None:
        """It first gives the shards its last priorities."""
        self._supervisor.dismiss(self._slot, lambda learner: learner.leave(), LEAVING)

    def waits(self) -> Iterator[Wait]:
        yield from self.blockages.oldest()
        turn_s = self._run.plan.learner.publish_every_s
        if self._orders and self._supervisor.now - self._slot.heard_at > turn_s + SHOW_AFTER_S:
            yield Wait("the learner's update", self._slot.heard_at)

    def _forget(self, slot: "Slot[LearnerRole]") -> None:
        self._orders, self._granted = 0, 0.0
        self._threads = self._placement.learner_threads()
        self.blockages.clear(slot)

    def _size_threads(self) -> None:
        """Again whenever the learner is replaced, or the number of actors changes."""
        if identity := self._slot.identity:
            threads, supervisor = self._placement.learner_threads(identity.cores), self._supervisor
            if threads != self._threads:
                self._threads = threads
                supervisor.call_worker(
                    self._slot, lambda worker: worker.limit_threads(threads), supervisor.startup
                )

    def _start(self) -> None:
        slot, plan, weights = self._slot, self._run.parts.learner, self._run.weights
        assert slot.identity
        on_gpu = self._placement.learner_on_gpu
        rows_to_come = self._shards.rows_to_come(slot.identity.node)
        self._algo = plan.algo
        state, demos = (weights.snapshot, weights.initial_networks), self._run.logged.rows
        self._supervisor.start(
            slot, lambda Role: Role(plan, on_gpu, *state, slot.life, rows_to_come, demos)
        )
        self._order(LearningOrder(0, snapshot=True), self._supervisor.startup)

    def _grant_updates(self) -> None:
        run, limiter = self._run, self._run.limiter
        has_steps_left = run.state.env_steps_left > 0
        allowed = limiter.updates_allowed() if has_steps_left else limiter.updates_owed()
        if run.state.is_offline:
            allowed = run.state.offline_updates_left
        if run.state.is_paused:
            allowed = 0
            self.blockages.clear_all()
        most = 2 * limiter.turn_updates + _SPARE_UPDATES
        grant = math.floor(max(0, min(allowed - self._granted, most)))
        if (snapshot := run.weights.asks_for_snapshot(run.plan.checkpoint.every_s)) or grant:
            turn_s = run.plan.learner.publish_every_s * run.state.turn_share
            order = run.learning_order(grant, snapshot, run.stop_rule.share_left())
            algo, self._algo = None if self._algo is run.plan.algo else run.plan.algo, run.plan.algo
            order = replace(order, shards=self._shards.in_service, duration_s=turn_s, algo=algo)
            self._order(order, step_deadline(run.plan.actors, turn_s))

    def _order(self, order: LearningOrder, deadline: Deadline) -> None:
        self._orders += 1
        self._granted += order.max_updates
        hear = partial(self._hear, order)
        self._supervisor.call(self._slot, lambda learner: learner.run(order), deadline, hear)

    def _hear(self, order: LearningOrder, report: LearningReport) -> None:
        run, slot = self._run, self._slot
        self._orders -= 1
        self._granted -= order.max_updates
        run.hear_learning(report)
        cause = self._shards.explain(slot, report.unreachable)
        if report.updates:
            self._supervisor.forgive(slot)
            run.limiter.observe_turn(report.updates * order.duration_s / report.elapsed_s)
        if report.updates or not run.limiter.is_warm:
            self.blockages.clear(slot)
        elif order.max_updates and self.blockages.note(slot, cause or "", self._supervisor.now):
            too_few = "the shards hold enough transitions, but too few have reached it"
            cause = self.blockages.cause(slot) or too_few
            raise RunFailedError(f"{slot} made no update for {self.blockages.limit}: {cause}")
