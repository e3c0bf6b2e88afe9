"""One invocation of a run: what both schedules know, record and decide in the same way."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from actors.evaluator import Evaluation
from protos.data import Arrays, Weights, blank_rows
from protos.replay_pb2 import ShardStats
from protos.spec import EnvSpec
from repertory.config.schema import Config
from repertory.errors import RunFailedError
from repertory.monitor.progress import Progress
from repertory.result import EvaluationReport
from repertory.runtime.evaluations import EvaluationSchedule
from repertory.runtime.inheritance import Inheritance
from repertory.runtime.messages import LearningReport, RolloutReport
from repertory.runtime.outlets import Outlets
from repertory.runtime.pacing import Pacer
from repertory.runtime.plan import Plan
from repertory.runtime.signals import SignalWatch
from repertory.store.checkpoints import Checkpoint
from repertory.store.policy_file import StoredPolicy
from repertory.store.saver import Saver
from replay_server.client.links import Link
from replay_server.memory import require_memory
from replay_server.storage import stored_row_bytes

logger = logging.getLogger(__name__)

SNAPSHOT_EVERY_S = 4.0
FINAL_EVALUATION_S = 10.0
CHECKPOINT_WAIT_S = 120.0
REPLAY_SAVE_WAIT_S = 3600.0
FAULT_LOG_EVERY_S = 5.0

Callback = Callable[[EvaluationReport], object]


class Ending(NamedTuple):
    status: str
    reason: str
    # Only a run that ends on its budget takes the time for a last evaluation.
    on_budget: bool = False


class Session:
    def __init__(
        self,
        config: Config,
        inheritance: Inheritance,
        progress: Progress,
        outlets: Outlets,
        saver: Saver,
        signals: SignalWatch,
        on_evaluation: Callback | None,
    ) -> None:
        self.config = config
        self.inheritance = inheritance
        self.progress = progress
        self.totals = progress.totals
        self.outlets = outlets
        self.saver = saver
        self.signals = signals
        self.plan: Plan | None = None
        self.weights: Weights | None = None
        self.snapshot: Arrays | None = inheritance.snapshot
        self.ending: Ending | None = None
        self.evaluations = EvaluationSchedule(
            config, self.totals.env_steps, inheritance.best_return
        )
        self._on_evaluation = on_evaluation
        now = time.monotonic()
        self._wall_origin = now - self.totals.wall_s
        self._first_step_at: float | None = None
        self._snapshot_asked_at = self._checkpoint_at = self._replay_saved_at = now
        self._fault_logged_at = -math.inf

    def make_plan(self, spec: EnvSpec) -> Plan:
        """Settles what had to wait until the environment's spaces were known."""
        self.config = config = self.config.fitted_to(spec)
        self.inheritance.check_spaces(spec)
        algo = config.algorithm
        self.progress.algorithm, self.progress.batch_size = algo.name, algo.batch_size
        self.pacer = Pacer(
            config.pacing.samples_per_insert, algo.batch_size, config.replay.warmup_rows
        )
        self.plan = Plan(config, spec, self.outlets.access, self.totals.invocations)
        return self.plan

    def check_replay_memory(self, shards_on_machine: int, available_bytes: int) -> None:
        assert self.plan
        replay, spec = self.config.replay, self.plan.spec
        rows = replay.shard_capacity * shards_on_machine
        row_bytes = stored_row_bytes(blank_rows(spec, 1), spec.frame_stack, replay.prioritized)
        require_memory(rows, row_bytes, available_bytes)

    def rows_to_come(self, shards: Iterable[int]) -> int:
        """How many more rows these shards will take, as far as is known."""
        known = (self.progress.shards.get(shard) for shard in shards)
        return sum(self.config.replay.shard_capacity - (s.size if s else 0) for s in known)

    @property
    def acts_at_random(self) -> bool:
        untrained = self.totals.updates == 0 and self.inheritance.donor is None
        return untrained and self.config.exploration.random_warmup

    @property
    def acting_weights(self) -> Weights | None:
        return None if self.acts_at_random else self.weights

    @property
    def env_steps_left(self) -> float:
        return (self.config.run.env_step_budget or math.inf) - self.totals.env_steps

    def weights_to_evaluate(self) -> Weights | None:
        trained = self.weights if self.totals.updates else None
        return self.evaluations.next_weights(self.totals.env_steps, trained)

    def final_weights_to_evaluate(self) -> Weights | None:
        if self.weights and self.ending and self.ending.on_budget and not self.signals.received:
            return self.weights if self.weights.version != self.evaluations.last_version else None
        return None

    def take_snapshot_turn(self) -> bool:
        """Whether the learner's next order should ask for a snapshot."""
        every_s = min(SNAPSHOT_EVERY_S, self.config.checkpoint.every_s)
        if due := time.monotonic() - self._snapshot_asked_at >= every_s:
            self._snapshot_asked_at = time.monotonic()
        return due

    def note_first_step(self) -> None:
        if self._first_step_at is None:
            self._first_step_at = time.monotonic()

    def record_rollout(self, actor: int, report: RolloutReport) -> None:
        progress = self.progress
        self.totals.env_steps += report.env_steps
        self.pacer.env_steps += report.env_steps
        self.totals.episodes += len(report.episodes)
        self._advance_clock()
        self.outlets.note_episodes(report.episodes)
        self.outlets.exporter.observe_calls(report.latencies)
        progress.waited_s["actor", "replay"] += report.waited_s / max(1, progress.actors)
        progress.noise_scale = report.noise_scale
        progress.lost_rows += report.lost_rows
        progress.dropped_episodes += len(report.faults)
        if report.policy_updates is not None:
            progress.policy_lag = self.totals.updates - report.policy_updates
        if report.faults and time.monotonic() - self._fault_logged_at >= FAULT_LOG_EVERY_S:
            self._fault_logged_at = time.monotonic()
            logger.warning("Actor %d dropped an episode: %s", actor, report.faults[0])

    def record_learning(self, report: LearningReport) -> None:
        progress, totals = self.progress, self.totals
        totals.updates += report.updates
        self.pacer.updates += report.updates
        self.outlets.exporter.observe_calls(report.latencies)
        progress.waited_s["learner", "replay"] += report.waited_s
        progress.learning, progress.gpu = report.metrics, report.gpu
        if report.weights is not None and (report.updates or self.weights is None):
            totals.weights_version += 1
            self.weights = Weights(totals.weights_version, totals.updates, report.weights)
        progress.device = report.device
        if progress.status == "starting":
            self.outlets.begin(self.config)
            logger.info("Updates run as %s", report.update_method)
        if report.source_choice:
            logger.info(report.source_choice)
        if report.snapshot is not None:
            self.snapshot = report.snapshot
            age_s = time.monotonic() - self._checkpoint_at
            if self.ending is None and age_s >= self.config.checkpoint.every_s:
                self._save()

    def record_evaluation(self, weights: Weights, evaluation: Evaluation) -> None:
        score = self.totals.eval_return = evaluation.mean_return
        self._advance_clock()
        self.outlets.write_record({"eval_return": score, "eval_std_return": evaluation.std_return})
        if self.evaluations.record(weights, evaluation):
            self.saver.save_best(self._stored(weights, score))
        if evaluation.video:
            self.saver.save_video(self.totals.env_steps, evaluation.video)
        if self.evaluations.winner:
            self.end("finished", f"the evaluation return reached {self.config.run.stop_return:g}")
        totals = self.totals
        report = EvaluationReport(
            totals.env_steps, totals.updates, totals.wall_s, score, evaluation.std_return
        )
        if self._on_evaluation and self._on_evaluation(report):
            self.end("stopped", "the callback asked to stop")

    def record_shards(self, stats: dict[int, ShardStats | None], env_steps_then: int) -> None:
        self.progress.shards = stats
        self.pacer.observe_replay(self.progress.replay_size, env_steps_then)

    def end(self, status: str, reason: str, on_budget: bool = False) -> None:
        self.ending = self.ending or Ending(status, reason, on_budget)

    def tick(self) -> bool:
        """Keeps the records current. Returns whether the run goes on."""
        self._advance_clock()
        self.saver.check()
        run, left_s = self.config.run, math.inf
        if run.time_limit_s and self._first_step_at is not None:
            left_s = self._first_step_at + run.time_limit_s - time.monotonic()
        if self.signals.received:
            self.end("stopped", f"received {self.signals.received[0].name}")
        elif self.outlets.commands.stops:
            self.end("stopped", "asked to stop")
        elif left_s <= 0 and self.weights:
            self.end(
                "finished", f"reached the time limit of {run.time_limit_s:g} s", on_budget=True
            )
        elif self.env_steps_left <= 0 and self.weights and self.pacer.is_settled():
            self.end("finished", f"reached {run.env_step_budget:,} env steps", on_budget=True)
        if self.progress.env_steps_per_s:
            left_s = min(left_s, self.env_steps_left / self.progress.env_steps_per_s)
        self.progress.time_left_s = max(0, left_s) if math.isfinite(left_s) else None
        self.progress.checkpoint_age_s = time.monotonic() - self.saver.checkpointed_at
        self.outlets.tick()
        return self.ending is None

    def commit(self) -> None:
        """Writes the last checkpoint and policy, from the newest snapshot that was sound."""
        if self.progress.status == "starting":
            return
        self._save()
        if not self.saver.files.wait(CHECKPOINT_WAIT_S):
            raise RunFailedError(
                f"the disk took more than {CHECKPOINT_WAIT_S:g} s for a checkpoint"
            )
        if self.ending and self.signals.received:  # SIGKILL may follow at any moment.
            self.outlets.conclude(self.ending.status, self.ending.reason)

    def save_replay_if_due(self, links: Mapping[int, Link]) -> None:
        age_s = time.monotonic() - self._replay_saved_at
        if age_s >= self.config.checkpoint.replay_every_s and self.saver.replay.is_idle:
            self.save_replay(links)

    def wait_for_replay(self) -> None:
        """Waits for the save that is under way. One more signal cancels it."""
        signals, deadline = len(self.signals.received), time.monotonic() + REPLAY_SAVE_WAIT_S
        while not self.saver.replay.wait(0.05):
            if len(self.signals.received) > signals or time.monotonic() > deadline:
                logger.warning("Replay was not saved, and the last save stays")
                self.saver.cancel_replay()
                return

    def save_replay(self, links: Mapping[int, Link]) -> None:
        self._replay_saved_at = time.monotonic()
        replay = self.config.replay
        if replay.save is False or replay.addresses or self.progress.status == "starting":
            return
        self.saver.save_replay(dict(links), paced=lambda: self.ending is None)

    def _save(self) -> None:
        assert self.plan and self.weights and self.snapshot is not None
        self._advance_clock()
        self._checkpoint_at = time.monotonic()
        checkpoint = Checkpoint(self.plan.spec, self.totals.model_copy(deep=True), self.snapshot)
        self.saver.save(checkpoint, self._stored(self.evaluations.winner or self.weights))

    def _stored(self, weights: Weights, score: float | None = None) -> StoredPolicy:
        assert self.plan
        return StoredPolicy(self.config.env, self.plan.spec, self.config.algorithm, weights, score)

    def _advance_clock(self) -> None:
        self.totals.wall_s = time.monotonic() - self._wall_origin
