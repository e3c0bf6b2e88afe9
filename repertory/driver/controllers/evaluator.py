"""The evaluator's controller: it runs one evaluation at a time, in short turns."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from repertory.actors.evaluator import Evaluation
from repertory.backends.remote.roster import Job, Member
from repertory.driver.calls import LEAVING, step_deadline
from repertory.driver.fleet import Fleet
from repertory.driver.run import Run
from repertory.driver.stalls import Wait
from repertory.driver.supervisor import Slot, State
from repertory.driver.weights import Version
from repertory.machine import spare_cores
from repertory.protos.data import Weights

if TYPE_CHECKING:
    from repertory.roles.evaluator import EvaluatorRole

logger = logging.getLogger(__name__)

# Short, since the last evaluation must wait for the turn of one that it replaces.
TURN_S = 0.1


class EvaluatorController:
    """An evaluation that is lost with its worker is begun again by the next.

    An outside evaluator, while there is one, takes the place of the run's own.
    """

    def __init__(self, run: Run, fleet: Fleet) -> None:
        self._run = run
        self._fleet = fleet
        self._supervisor = fleet.supervisor
        self._slot = fleet.evaluator
        self._current: Version | None = None
        self._began_at = 0.0
        self._is_closing = False
        # So that a late score fits no job of a resume.
        self._jobs = run.parts.rollout.invocation << 32
        self._last: list[Version] = []
        fleet.supervisor.watch("evaluator", self._forget)

    @property
    def owes_last(self) -> bool:
        """Whether the run's last evaluation is still to come or under way."""
        return bool(self._last)

    @property
    def elapsed_s(self) -> float:
        """Of the evaluation under way."""
        return self._supervisor.now - self._began_at if self._current else 0

    @property
    def can_evaluate(self) -> bool:
        return bool(self._slot or self._run.roster.evaluators())

    def advance(self) -> None:
        slot, plan, outside = self._slot, self._run.parts.rollout, self._run.roster.evaluators()
        if slot and slot.state is State.EMPTY:
            self._supervisor.start(slot, lambda Role: Role(plan, slot.life))
        self._follow_job(outside)
        is_ready = outside or (slot and slot.state is State.WORKING)
        if is_ready and not self._current and (version := self._next()):
            self._current, self._began_at = version, self._supervisor.now
            weights = self._run.weights.for_evaluation(version)
            self._jobs += 1
            if outside:
                self._run.roster.job = Job(outside[0], self._jobs, weights)
            else:
                self._order(weights)

    def close_with(self, last: list[Version]) -> None:
        """Drops the evaluation under way. Only those of `last` remain."""
        self._is_closing, self._last = True, last
        self._current = self._run.roster.job = None

    def dismiss(self) -> None:
        self.close_with([])
        self._run.roster.dismissed.add("evaluator")
        if self._slot:
            self._supervisor.dismiss(self._slot, lambda evaluator: evaluator.leave(), LEAVING)

    def cores_to_borrow(self) -> int:
        """On a machine that is short of cores, an evaluation that may end the run takes the
        actors'."""
        identity, actors = self._slot and self._slot.identity, self._fleet.pool.working
        is_urgent = self._current and not self._run.roster.job and self._run.evaluations.may_end_run
        if is_urgent and identity and self._fleet.backend.is_local:
            return min(actors, max(0, -spare_cores(identity.cores, actors)))
        return 0

    def waits(self) -> Iterator[Wait]:
        if self.cores_to_borrow():
            yield Wait("an evaluation that may end the run", self._began_at)

    def _forget(self, slot: "Slot[EvaluatorRole]") -> None:
        if not self._run.roster.job:
            self._current = None

    def _follow_job(self, outside: list[Member]) -> None:
        roster, version = self._run.roster, self._current
        if (job := roster.job) and version:
            if (score := job.member.score) and score[0] == job.number:
                self._finish(version, score[1])
            elif job.member not in outside:
                self._current = roster.job = None
                logger.warning("An evaluation is lost: %s has gone, or is stuck", job.member)
        if not self.can_evaluate:
            self._last = []

    def _next(self) -> Version | None:
        if self._is_closing:
            return next(iter(self._last), None)
        # With the budget spent, the last evaluation would only have to wait for this one.
        is_needed = self._run.state.env_steps_left > 0 or self._run.evaluations.may_end_run
        is_due = is_needed and not self._run.state.is_paused
        return self._run.version_to_evaluate() if is_due else None

    def _order(self, new_weights: Weights | None) -> None:
        assert self._slot
        news = (self._run.training, self._run.parts.rollout) if new_weights else (None, None)
        self._supervisor.call(
            self._slot,
            lambda evaluator: evaluator.run(new_weights, TURN_S, *news),
            step_deadline(self._run.plan.actors, TURN_S),
            partial(self._hear, self._jobs),
        )

    def _hear(self, job: int, evaluation: Evaluation | None) -> None:
        """A dropped evaluation may still answer, even after its weights have begun another."""
        if job != self._jobs or not (self._slot and (version := self._current)):
            return
        if evaluation is None:
            self._order(None)
        else:
            self._supervisor.forgive(self._slot)
            self._finish(version, evaluation)

    def _finish(self, version: Version, evaluation: Evaluation) -> None:
        self._current = self._run.roster.job = None
        self._last = self._last[1:]
        self._run.hear_evaluation(version, evaluation)
