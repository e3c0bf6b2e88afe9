"""The Ray schedule: one loop in the driver that hands out short turns and hears the reports.

Workers have no loop of their own. So a pause is an order not given, a limit is a grant, and a
worker that is stuck is a call past its deadline.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from actors.evaluator import Evaluation
from protos.data import Weights
from repertory.errors import RunFailedError
from repertory.runtime.cluster import Cluster
from repertory.runtime.cores import spare_cores, usable_cores
from repertory.runtime.fleet import Fleet, Slot, State
from repertory.runtime.messages import LearningOrder, LearningReport
from repertory.runtime.plan import Plan
from repertory.runtime.roles.connections import LEAVE_WAIT_S
from repertory.runtime.rollouts import ORDERS_IN_FLIGHT, Rollouts
from repertory.runtime.session import FINAL_EVALUATION_S, Session
from repertory.runtime.shards import Shards

logger = logging.getLogger(__name__)

POLL_S = 0.05
# A shard's answer does not wake the loop as a worker's does.
POLL_S_FOR_SHARDS = 0.004
# Short, since the last evaluation must wait for the turn of one that it replaces.
EVALUATION_TURN_S = 0.1
# `ray job stop` allows 3 s between SIGTERM and SIGKILL, and the checkpoint must be written too.
LAST_REPORTS_WAIT_S = 1.5
UNHURRIED_LAST_REPORTS_WAIT_S = 10.0
# How long the learner or a shard waits for a node before actors make room for it.
MAKE_ROOM_AFTER_S = 4.0
ANNOUNCE_WAIT_AFTER_S = 10.0
FIRST_LOCAL_ACTORS = max(1, usable_cores() // 2)


def run_distributed(session: Session, cluster: Cluster) -> None:
    with closing(_RaySchedule(session, cluster)) as schedule:
        try:
            while session.tick():
                schedule.advance()
        finally:
            schedule.wind_up()


class _RaySchedule:
    def __init__(self, session: Session, cluster: Cluster) -> None:
        self._session = session
        self._cluster = cluster
        self._fleet = fleet = Fleet(session.config, cluster, session.totals)
        self._learner = fleet.add("learner")
        self._shards = Shards(session, fleet)
        self._evaluator = fleet.add("evaluator")
        self._rollouts = Rollouts(session, fleet)
        self._prober: tuple[Slot, int] | None = None
        self._evaluating: Weights | None = None
        self._advanced_at = self._made_room_at = self._had_actors_at = time.monotonic()
        self._announced: set[str] = set()

    def advance(self) -> None:
        session = self._session
        self._rollouts.resize(self._learner.state is State.WORKING and session.plan is not None)
        self._place()
        if session.plan is None:
            self._probe()
        else:
            self._shards.maintain(session.plan)
            self._size_threads()
            self._start_roles(session.plan)
            self._order_learning()
            self._order_evaluation()
            self._rollouts.give_orders(self._shards.in_service, self._actors_to_rest())
            session.save_replay_if_due(self._shards.links)
        idle = self._idle_shares()
        self._fleet.poll(POLL_S_FOR_SHARDS if self._shards.is_awaited else POLL_S)
        now = time.monotonic()
        for role, share in idle.items():
            session.progress.waited_s[role, "pacing"] += share * (now - self._advanced_at)
        self._advanced_at = now
        self._take_core_waits()
        self._take_census()

    def _place(self) -> None:
        """The learner and the shards choose their nodes before any actor does."""
        core, now = [self._learner, *self._shards.slots], time.monotonic()
        for slot in core:
            self._fleet.spawn_if_due(slot)
        unplaced = [slot for slot in core if slot.identity is None]
        if not unplaced or self._cluster.is_embedded:
            # On one machine, the evaluator's imports would slow down the start of the others.
            if not self._cluster.is_embedded or self._session.weights:
                self._fleet.spawn_if_due(self._evaluator)
            # So would more actors than there are cores for.
            staggered = self._cluster.is_embedded and self._session.plan is None
            for slot in self._rollouts.slots[: FIRST_LOCAL_ACTORS if staggered else None]:
                self._fleet.spawn_if_due(slot)
        for slot in unplaced:
            self._check_wait(slot.role, now - slot.since)
            waited_s = now - max(slot.since, self._made_room_at)
            if waited_s > MAKE_ROOM_AFTER_S and self._cluster.reservation(slot.role)["num_cpus"]:
                self._made_room_at = now
                self._rollouts.make_room()
        if unplaced or not self._rollouts.wanted or any(s.identity for s in self._rollouts.slots):
            self._had_actors_at = now
        self._check_wait("actor", now - self._had_actors_at)

    def _check_wait(self, role: str, waited_s: float) -> None:
        settings, starting = (
            self._session.config.cluster,
            self._session.progress.status == "starting",
        )
        key = "placement_timeout_s" if starting else "replacement_timeout_s"
        if waited_s > getattr(settings, key):
            raise RunFailedError(
                f"no node took the {role} within {getattr(settings, key):g} s (cluster.{key}): "
                + self._cluster.shortage(role)
            )
        if waited_s > ANNOUNCE_WAIT_AFTER_S and role not in self._announced:
            self._announced.add(role)
            logger.info("Waiting for a node for the %s: %s", role, self._cluster.shortage(role))

    def _probe(self) -> None:
        """Environments are built on workers only, so an actor reports the spaces."""
        if self._prober and self._prober[0].handle and self._prober[0].life == self._prober[1]:
            return
        for slot in self._rollouts.slots:
            if slot.state is State.EMPTY:
                self._prober = slot, slot.life
                self._fleet.call(
                    slot, "probe", self._session.config.env, then=self._session.make_plan
                )
                return

    def _size_threads(self) -> None:
        """Again whenever the learner is replaced, or the number of actors changes."""
        if (learner := self._learner).identity:
            threads = self._cluster.learner_threads(learner.identity.cores, self._rollouts.wanted)
            if threads != learner.threads:
                learner.threads = threads
                self._fleet.call(learner, "limit_threads", threads)

    def _start_roles(self, plan: Plan) -> None:
        session, learner = self._session, self._learner
        if learner.state is State.EMPTY:
            state = session.snapshot, session.inheritance.donor
            rows_to_come = session.rows_to_come(self._shards_beside(learner))
            self._fleet.start(
                learner, plan, self._cluster.learner_on_gpu, *state, learner.life, rows_to_come
            )
            self._fleet.call(
                learner, "run", LearningOrder(0, snapshot=True), then=self._hear_learner
            )
        if self._evaluator.state is State.EMPTY:
            self._evaluating = None
            self._fleet.start(self._evaluator, plan, self._evaluator.life)
        for slot in self._rollouts.slots:
            if slot.state is State.EMPTY:
                self._fleet.start(slot, plan, slot.index, slot.life)

    def _shards_beside(self, slot: Slot) -> list[int]:
        """Those on the same node, and those that may yet be placed there."""
        assert slot.identity
        node = slot.identity.node
        return [s.index for s in self._shards.slots if not s.identity or s.identity.node == node]

    def _order_learning(self) -> None:
        session, learner, pacer = self._session, self._learner, self._session.pacer
        if learner.state is not State.WORKING or len(learner.calls) >= ORDERS_IN_FLIGHT:
            return
        allowed = pacer.updates_allowed() if session.env_steps_left > 0 else pacer.updates_owed()
        grant = math.floor(max(0, min(allowed - learner.granted, 2 * pacer.turn_updates + 8)))
        snapshot = session.take_snapshot_turn()
        if grant or snapshot:
            turn_s = session.config.learner.publish_every_s
            order = LearningOrder(grant, snapshot, self._shards.in_service, turn_s)
            timeout_s = turn_s + session.config.actors.step_timeout_s
            self._fleet.call(
                learner, "run", order, timeout_s=timeout_s, then=self._hear_learner, grant=grant
            )

    def _hear_learner(self, report: LearningReport) -> None:
        self._session.record_learning(report)
        if report.updates:
            self._learner.failures = 0
            turn_s = self._session.config.learner.publish_every_s
            self._session.pacer.observe_turn(report.updates * turn_s / report.elapsed_s)

    def _order_evaluation(self) -> None:
        session = self._session
        is_free = self._evaluator.state is State.WORKING and self._evaluating is None
        # With the budget spent, the last evaluation would only have to wait for this one.
        is_needed = session.env_steps_left > 0 or session.evaluations.may_end_run
        if is_free and is_needed and (weights := session.weights_to_evaluate()):
            self._evaluate(weights, is_new=True)

    def _actors_to_rest(self) -> int:
        """Where cores are short, an evaluation that may end the run gets one of the actors'."""
        identity = self._evaluator.identity
        is_urgent = self._evaluating is not None and self._session.evaluations.may_end_run
        if not (is_urgent and identity and self._cluster.is_embedded):
            return 0
        return max(0, -spare_cores(identity.cores, len(self._rollouts.working)))

    def _evaluate(self, weights: Weights, is_new: bool) -> None:
        self._evaluating = weights
        timeout_s = EVALUATION_TURN_S + self._session.config.actors.step_timeout_s
        then = partial(self._hear_evaluator, weights)
        news = weights if is_new else None
        self._fleet.call(
            self._evaluator, "run", news, EVALUATION_TURN_S, timeout_s=timeout_s, then=then
        )

    def _hear_evaluator(self, weights: Weights, evaluation: Evaluation | None) -> None:
        if weights is not self._evaluating:
            return
        if evaluation is None:
            self._evaluate(weights, is_new=False)
        else:
            self._evaluating, self._evaluator.failures = None, 0
            self._session.record_evaluation(weights, evaluation)

    def _idle_shares(self) -> dict[str, float]:
        actors, learner = self._rollouts.working[self._actors_to_rest() :], self._learner
        return {
            "actor": sum(not slot.granted for slot in actors) / max(1, len(actors)),
            "learner": learner.state is State.WORKING and not learner.granted,
        }

    def _take_core_waits(self) -> None:
        for slots in [self._learner], self._rollouts.working:
            for slot in slots:
                self._session.progress.waited_s[slot.role, "cpu"] += slot.core_wait_s / len(slots)
                slot.core_wait_s = 0

    def _take_census(self) -> None:
        progress = self._session.progress
        progress.actors = len(self._rollouts.working)
        progress.pending_actors = len(self._rollouts.slots) - progress.actors
        progress.shard_addresses = list(self._shards.in_service.values())
        progress.starting_workers = sum(
            slot.state not in (State.WORKING, State.LEAVING) for slot in self._fleet.slots
        )
        progress.workers = [s.identity.describe(s.role) for s in self._fleet.slots if s.identity]

    def wind_up(self) -> None:
        """Only the last reports and the last evaluation come before the checkpoint. What follows
        it may be cut short without harm."""
        session, fleet = self._session, self._fleet
        fleet.is_healing, self._evaluating = False, None
        if session.progress.status == "starting":
            return
        actors, actors_deadline = self._rollouts.working, time.monotonic() + LAST_REPORTS_WAIT_S
        try:
            self._take_last_snapshot()
            if weights := session.final_weights_to_evaluate():
                self._begin_last_evaluation(weights)
            self._wait_until(
                lambda: not any(slot.granted for slot in actors), actors_deadline - time.monotonic()
            )
            is_saving_replay = self._evaluating is not None and self._finish_last_evaluation()
        finally:
            session.commit()
        if self._evaluator.state is State.WORKING:
            fleet.call(self._evaluator, "leave", timeout_s=LEAVE_WAIT_S, grant=1)
        if not is_saving_replay:
            self._dismiss_writers()
        self._wait_until(lambda: self._writers_left() and not self._evaluator.granted, LEAVE_WAIT_S)
        if not is_saving_replay:
            self._save_replay()
        session.wait_for_replay()

    def _take_last_snapshot(self) -> None:
        if self._learner.state is State.WORKING:
            order = LearningOrder(0, snapshot=True)
            self._fleet.call(self._learner, "run", order, then=self._hear_learner, grant=1)
        is_hurried = bool(self._session.signals.received)
        wait_s = LAST_REPORTS_WAIT_S if is_hurried else UNHURRIED_LAST_REPORTS_WAIT_S
        self._wait_until(lambda: not self._learner.granted, wait_s)

    def _begin_last_evaluation(self, weights: Weights) -> None:
        session, evaluator = self._session, self._evaluator

        def has_arrived() -> bool:
            arriving = evaluator.state in (State.PLACING, State.PREPARING, State.STARTING)
            return not arriving or bool(session.signals.received)

        # A very short run can end before its evaluator has started.
        self._wait_until(has_arrived, FINAL_EVALUATION_S)
        if evaluator.state is State.EMPTY and not session.signals.received:
            self._fleet.start(evaluator, session.plan, evaluator.life)
            self._wait_until(has_arrived, FINAL_EVALUATION_S)
        if evaluator.state is State.WORKING:
            self._evaluate(weights, is_new=True)

    def _finish_last_evaluation(self) -> bool:
        """Replay's last save begins meanwhile, if it can. Returns whether it has."""

        def is_over() -> bool:
            is_running = self._evaluating is not None and self._evaluator.calls
            return not is_running or bool(self._session.signals.received)

        deadline = time.monotonic() + FINAL_EVALUATION_S
        self._dismiss_writers()
        self._wait_until(lambda: self._writers_left() or is_over(), FINAL_EVALUATION_S)
        if is_saving := self._writers_left() and not is_over():
            self._save_replay()
        self._wait_until(is_over, deadline - time.monotonic())
        self._evaluating = None
        return is_saving

    def _dismiss_writers(self) -> None:
        """Actors give replay their last rows, and the learner its last priorities."""
        for slot in self._rollouts.slots:
            self._rollouts.dismiss(slot)
        if self._learner.state is State.WORKING:
            self._fleet.call(self._learner, "leave", timeout_s=LEAVE_WAIT_S, grant=1)

    def _writers_left(self) -> bool:
        return not any(s.calls for s in self._fleet.slots if s.role in ("actor", "learner"))

    def _save_replay(self) -> None:
        self._shards.take_last_stats()
        self._session.save_replay(self._shards.links)

    def _wait_until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition() and time.monotonic() < deadline:
            self._fleet.poll(POLL_S)

    def close(self) -> None:
        self._shards.close()
        self._fleet.close()
