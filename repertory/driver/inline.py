"""The inline schedule: every role in this process, in an order that no clock affects."""

import math
import time
from dataclasses import replace

from repertory.backends.inline import InlineBackend
from repertory.driver.run import PAUSED_POLL_S, Run
from repertory.driver.weights import Version
from repertory.driver.wind_up import SHARED_CHECKPOINT_WAIT_S
from repertory.machine import available_bytes, this_machine
from repertory.memory import require_room_for_shards
from repertory.monitor.status import FleetStatus, WorkerStatus
from repertory.protos.support.errors import RunFailedError
from repertory.replay_server.client.links import Link, LocalLink
from repertory.roles.actor import ActorRole
from repertory.roles.evaluator import EvaluatorRole
from repertory.roles.learner import LearnerRole
from repertory.roles.messages import LEAVE_WAIT_S, LearningOrder, RolloutOrder
from repertory.roles.worker import identify

ROUND_ENV_STEPS = 256
UNPACED_ROUND_UPDATES, OFFLINE_ROUND_UPDATES = 16, 128


def run_inline(run: Run) -> None:
    _InlineSchedule(run).play()


class _InlineSchedule:
    """A round is a turn for each actor, the updates that those transitions earn, and an evaluation
    if one is due. With a range of samples per insert, it keeps to the low end."""

    _learner: LearnerRole

    def __init__(self, run: Run) -> None:
        self._run = run
        threads = run.setup.learner.threads
        # The bits of a sum depend on the threads that share it, so `auto` ignores the machine.
        self._backend = InlineBackend(
            1 if threads == "auto" else threads, run.setup.actors.step_timeout_s, self._look_up
        )
        self._links: dict[int, Link] = {}
        self._evaluator: EvaluatorRole | None = None
        self._actors: list[ActorRole] = []
        self._last_evaluation_at_s: float | None = None
        self._waiting_for: str | None = None

    def play(self) -> None:
        run = self._run
        with self._backend.running():
            try:
                if self._start():
                    try:
                        with run.noting_failure():
                            while run.tick():
                                self._rest() if run.state.is_paused else self._play_round()
                    finally:
                        self._wind_up()
            finally:
                for role in *self._actors, self._evaluator:
                    if role:
                        with self._backend.calling(_takes_too_long_to_leave):
                            role.close()

    def _start(self) -> bool:
        """Builds the roles. Returns whether the run goes on."""
        run = self._run
        self._waiting_for = "the environments to be built"
        with self._backend.calling(self._is_interrupted):
            machine = this_machine(False if run.setup.learner.device == "cpu" else None)
            task = run.known_task if run.setup.is_remote else None
            run.settle_plan(task or ActorRole.probe(run.setup.env), machine)
        if not run.tick():
            return False
        self._build_shards()
        self._build_learner()
        with self._backend.calling(self._is_interrupted):
            self._evaluator = None if run.plan.is_remote else EvaluatorRole(run.parts.rollout)
        self._build_actors(0 if run.state.is_offline else run.plan.first_actors)
        if not run.tick():
            return False
        run.hear_learning(self._learner.run(LearningOrder(0, snapshot=True)))
        self._observe_shards()
        return True

    def _build_actors(self, count: int) -> None:
        run = self._run
        with self._backend.calling(self._is_interrupted):
            for index in range(count):
                self._actors.append(ActorRole(run.parts.rollout, index, links=self._links))
        self._waiting_for, identity = None, identify()
        roles = ["learner"] + ["evaluator"] * bool(self._evaluator) + ["shard"] * len(self._links)
        roles += ["actor"] * len(self._actors)
        workers = tuple(WorkerStatus(role, identity.host, identity.pid) for role in roles)
        run.show(FleetStatus(actors=len(self._actors), workers=workers))

    def _build_shards(self) -> None:
        run, shards = self._run, self._run.plan.replay.shards
        require_room_for_shards(run.plan, shards, available_bytes())
        for index in range(shards):
            link = self._links[index] = LocalLink(run.parts.shard.new_shard(index))
            if run.checkpointer.has_replay:
                run.checkpointer.restore_shard(index, link, self._is_interrupted)

    def _build_learner(self) -> None:
        plan, weights = self._run.parts.learner, self._run.weights
        capacity = plan.replay.shard_capacity
        self._learner = LearnerRole(
            plan,
            plan.learner.device != "cpu",
            weights.snapshot,
            weights.initial_networks,
            rows_to_come=sum(capacity - k.stats().result().size for k in self._links.values()),
            links=self._links,
            demos=self._run.logged.rows,
        )

    def _rest(self) -> None:
        run = self._run
        if run.weights.asks_for_snapshot(run.plan.checkpoint.every_s):
            run.hear_learning(self._learner.run(LearningOrder(0, snapshot=True)))
        run.checkpointer.save_replay_if_due(self._links)
        self._look_up()
        time.sleep(PAUSED_POLL_S)

    def _play_round(self) -> None:
        run, share_left = self._run, self._run.stop_rule.share_left()
        if run.state.is_offline:
            self._learn(min(OFFLINE_ROUND_UPDATES, run.state.offline_updates_left), share_left)
        else:
            self._learn(self._collect(), share_left)
        while not (run.state.ending or run.state.is_paused or self._is_interrupted()):
            if not self._evaluator or (version := run.version_to_evaluate()) is None:
                break
            with self._backend.calling(self._is_interrupted):
                self._evaluate(version)
        run.checkpointer.save_replay_if_due(self._links)
        self._look_up()

    def _collect(self) -> int:
        """Gives each actor its turn. Returns the updates that are then owed."""
        run = self._run
        if not self._actors:
            self._build_actors(run.plan.first_actors)
        run.state.note_first_step()
        for index, actor in enumerate(self._actors):
            self._roll_out(index, actor)
        self._observe_shards()
        is_paced = run.plan.pacing.samples_per_insert is not None
        owed = run.limiter.updates_owed() if is_paced else UNPACED_ROUND_UPDATES
        return math.floor(owed) if run.limiter.is_warm else 0

    def _roll_out(self, index: int, actor: ActorRole) -> None:
        run = self._run
        steps = min(-(-ROUND_ENV_STEPS // len(self._actors)), run.state.env_steps_left)
        if steps <= 0 or self._is_interrupted():
            return
        conditions, report = run.parts.rollout.conditions, None
        order = RolloutOrder(steps, run.state.env_steps, run.gamma, conditions=conditions)
        with self._backend.calling(self._is_interrupted):
            report = actor.run(order, run.weights.for_acting, run.is_being_steered)
        if report:
            run.statistics.note_wait("learner", "pacing", report.elapsed_s)
            run.hear_rollout(f"actor {index}", report, len(self._actors))
            if report.error:
                raise RunFailedError(f"actor {index} failed:\n{report.error}")

    def _learn(self, updates: int, share_left: float) -> None:
        if updates > 0 and not self._is_interrupted():
            plan = self._run.plan
            snapshot = self._run.weights.asks_for_snapshot(plan.checkpoint.every_s)
            order = replace(self._run.learning_order(updates, snapshot, share_left), algo=plan.algo)
            # An update that is cut short would leave the networks half changed.
            with self._backend.calling(self._is_interrupted, may_interrupt=False):
                report = self._learner.run(order)
            self._run.statistics.note_wait("actor", "pacing", report.elapsed_s)
            self._run.hear_learning(report)

    def _evaluate(self, version: Version) -> None:
        assert self._evaluator
        run = self._run
        weights = run.weights.for_evaluation(version)
        evaluation = self._evaluator.run(weights, math.inf, run.training, run.parts.rollout)
        assert evaluation
        # The callback that this leads to is the user's to take as long as they like.
        with self._backend.calling(lambda _: False, may_interrupt=False):
            run.hear_evaluation(version, evaluation)

    def _observe_shards(self) -> None:
        stats = {index: link.stats().result() for index, link in self._links.items()}
        self._run.hear_shards(stats, self._run.limiter.env_steps)

    def _is_interrupted(self, step_s: float = 0) -> bool:
        return self._run.stop_rule.interruption() is not None

    def _look_up(self) -> None:
        run, began_at_s = self._run, self._last_evaluation_at_s
        is_slow = began_at_s and run.state.wall_s - began_at_s > SHARED_CHECKPOINT_WAIT_S
        if is_slow and not self._waiting_for:
            run.commit()
            self._waiting_for = run.announce_last_evaluation()
        if run.is_status_due:
            run.show(waiting_for=self._waiting_for)

    def _wind_up(self) -> None:
        run = self._run
        try:
            with run.noting_failure():
                run.hear_learning(self._learner.run(LearningOrder(0, snapshot=True)))
                for version in run.last_versions_to_evaluate() if self._evaluator else ():
                    self._evaluate_last(version)
        finally:
            run.commit()
            self._save_replay()

    def _evaluate_last(self, version: Version) -> None:
        run, limit_s = self._run, self._run.plan.actors.step_timeout_s
        self._last_evaluation_at_s = began_at_s = run.state.wall_s

        def gives_up(step_s: float) -> bool:
            return step_s > limit_s or run.abandons_last_evaluation(run.state.wall_s - began_at_s)

        with self._backend.calling(gives_up):
            self._evaluate(version)
        self._last_evaluation_at_s = self._waiting_for = None

    def _save_replay(self) -> None:
        self._learner.leave()
        for actor in self._actors:
            with self._backend.calling(_takes_too_long_to_leave):
                self._run.hear_last_rows(actor.leave())
        self._observe_shards()
        self._run.checkpointer.save_replay(self._links)
        self._run.wait_for_replay()


def _takes_too_long_to_leave(step_s: float) -> bool:
    return step_s > LEAVE_WAIT_S
