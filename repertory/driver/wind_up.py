"""The end of a distributed run: last reports, the last evaluation, and the last saves."""

import math
from collections.abc import Callable

from repertory.driver.controllers.actors import ActorController
from repertory.driver.controllers.evaluator import EvaluatorController
from repertory.driver.controllers.learner import LearnerController
from repertory.driver.controllers.outside import OutsideController
from repertory.driver.controllers.shards import ShardController
from repertory.driver.fleet import Fleet
from repertory.driver.run import Run
from repertory.driver.supervisor import POLL_S, State
from repertory.roles.messages import LEAVE_WAIT_S

# `ray job stop` allows 3 s between SIGTERM and SIGKILL, and the checkpoint must be written too.
LAST_REPORTS_WAIT_S = 1.5
UNHURRIED_SNAPSHOT_WAIT_S = 10.0
OUTSIDE_WAIT_S = 300.0
# A last evaluation that ends this soon shares one checkpoint with the end of training.
SHARED_CHECKPOINT_WAIT_S = 2.0


class WindUp:
    """Saves what matters most first, so that any later step may be cut short without harm."""

    def __init__(
        self,
        run: Run,
        fleet: Fleet,
        learner: LearnerController,
        actors: ActorController,
        evaluator: EvaluatorController,
        shards: ShardController,
        outside: OutsideController,
    ) -> None:
        self._outside = outside
        self._run = run
        self._fleet = fleet
        self._learner = learner
        self._actors = actors
        self._evaluator = evaluator
        self._shards = shards
        self._is_saving_replay = False

    def play(self) -> None:
        run = self._run
        self._fleet.supervisor.heal_only()
        self._evaluator.close_with([])
        self._outside.dismiss()
        if run.stop_rule.is_signalled:
            run.commit()  # The backend may have had the signal too, and take the driver with it.
        try:
            with run.noting_failure():
                self._take_last_reports()
                if self._evaluator.owes_last:
                    self._overlap_last_evaluation()
        finally:
            run.commit()
            lacks_last_score = self._evaluator.owes_last
            try:
                self._save_replay()
                if lacks_last_score:
                    self._await_last_evaluation()
            finally:
                self._evaluator.dismiss()
                run.wait_for_replay()
        self._wait(lambda: self._has_left("evaluator"), self._leave_s, "the evaluator to close")

    @property
    def _leave_s(self) -> float:
        return LAST_REPORTS_WAIT_S if self._run.stop_rule.is_signalled else LEAVE_WAIT_S + 1

    def _take_last_reports(self) -> None:
        run, supervisor = self._run, self._fleet.supervisor
        began_at = supervisor.now
        self._learner.ask_for_snapshot()

        def has_snapshot() -> bool:
            is_late = run.stop_rule.is_signalled and supervisor.now - began_at > LAST_REPORTS_WAIT_S
            return is_late or not self._learner.has_orders

        self._wait(has_snapshot, UNHURRIED_SNAPSHOT_WAIT_S, "the learner's last snapshot")
        if self._evaluator.can_evaluate and (last := run.last_versions_to_evaluate()):
            self._evaluator.close_with(last)
            supervisor.heal_only("evaluator")
            self._fleet.placement.resume_wait_for_evaluator()
        left_s = began_at + LAST_REPORTS_WAIT_S - supervisor.now
        self._wait(self._have_actors_reported, left_s, "the actors' last reports")

    def _have_actors_reported(self) -> bool:
        return not self._actors.granted and self._outside.has_left

    def _overlap_last_evaluation(self) -> None:
        deadline = self._fleet.supervisor.now + SHARED_CHECKPOINT_WAIT_S
        self._dismiss_writers()
        self._wait(
            self._have_writers_left, SHARED_CHECKPOINT_WAIT_S, "the actors' last transitions"
        )
        if self._have_writers_left():
            self._save_replay()
        left_s = deadline - self._fleet.supervisor.now
        self._wait(lambda: not self._evaluator.owes_last, left_s, "the last evaluation")

    def _await_last_evaluation(self) -> None:
        """It takes as long as it takes: each step has its limit, and so has the wait for a node."""
        run, evaluator = self._run, self._evaluator
        if evaluator.owes_last:
            what = run.announce_last_evaluation()
            self._wait(lambda: not evaluator.owes_last, math.inf, what)
        run.commit()

    def _dismiss_writers(self) -> None:
        """Actors send the shards their last transitions, and the learner its last priorities."""
        self._fleet.pool.dismiss_all()
        self._learner.dismiss()

    def _have_writers_left(self) -> bool:
        return self._has_left("actor") and self._has_left("learner") and self._outside.has_left

    def _has_heard_outside(self) -> bool:
        is_hurried = self._run.stop_rule.is_signalled or self._run.stop_rule.requests > 1
        return is_hurried or not self._outside.is_delivering

    def _has_left(self, role: str) -> bool:
        return not self._fleet.supervisor.having(role, State.LEAVING)

    def _save_replay(self) -> None:
        if self._is_saving_replay:
            return
        self._is_saving_replay = True
        try:
            self._dismiss_writers()
            self._wait(self._have_writers_left, self._leave_s, "the actors' last transitions")
            self._wait(self._has_heard_outside, OUTSIDE_WAIT_S, "the outside actors' queues")
            self._run.roster.takes_rows = False
            self._shards.ask_once_more()
            self._wait(self._shards.has_answered, math.inf, "the shards")
        finally:
            self._run.checkpointer.save_replay(self._shards.links)

    def _wait(self, condition: Callable[[], bool], timeout_s: float, what: str) -> None:
        run, supervisor = self._run, self._fleet.supervisor
        deadline = supervisor.now + timeout_s
        while True:
            self._outside.receive()
            self._advance_evaluation()
            if condition() or supervisor.now >= deadline or run.stop_rule.is_repeated:
                return
            lack = next(self._fleet.placement.waits("evaluator"), None)
            run.show_wait(str(lack) if lack and self._evaluator.owes_last else what)
            supervisor.poll(POLL_S)

    def _advance_evaluation(self) -> None:
        run, evaluator = self._run, self._evaluator
        if not evaluator.owes_last:
            return
        if run.abandons_last_evaluation(evaluator.elapsed_s):
            evaluator.close_with([])
            self._fleet.supervisor.heal_only()
        else:
            self._fleet.placement.place_evaluator()
            evaluator.advance()
