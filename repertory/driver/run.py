"""One invocation of a run: the parts that both schedules share, and what follows from a report."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from repertory.actors.evaluator import Evaluation
from repertory.backends.clock import Clock
from repertory.backends.remote.roster import Roster
from repertory.config.idle import idle_settings
from repertory.config.schema import Config
from repertory.control.server import Commands
from repertory.driver.checkpointer import Checkpointer
from repertory.driver.evaluations import EvaluationSchedule
from repertory.driver.health import HealthWatch
from repertory.driver.rate_limiter import RateLimiter
from repertory.driver.restore import StoredState
from repertory.driver.scale_limits import ScaleLimits
from repertory.driver.signals import SignalWatch
from repertory.driver.state import Ending, Phase, RunState
from repertory.driver.stop_rule import StopRule
from repertory.driver.weights import Version, WeightStore
from repertory.machine import Machine
from repertory.memory import require_room_for_embedded_run
from repertory.monitor.monitor import Monitor
from repertory.monitor.status import FleetStatus, Status
from repertory.protos.data import Rows
from repertory.protos.replay_pb2 import ShardStats
from repertory.protos.spec import Goals, Task
from repertory.protos.support.errors import InputError
from repertory.protos.transport import Access
from repertory.protos.wording import describe_reading
from repertory.result import EvaluationReport
from repertory.roles.messages import LastRows, LearningReport, RolloutReport
from repertory.roles.plan import Plan
from repertory.store.checkpoints import Checkpoint
from repertory.store.policy_file import StoredPolicy

logger = logging.getLogger(__name__)

STATUS_EVERY_S = 0.2
FAULT_LOG_EVERY_S = 5.0
# A time limit is overrun by at most this for the score of a policy that was never trained.
UNTRAINED_EVALUATION_S = 5.0

Callback = Callable[[EvaluationReport], object]


class Run:
    """Passes each report to the parts that own what it changes. A schedule reads the parts, and
    decides who works next."""

    # These exist once `has_plan`.
    plan: Plan
    limiter: RateLimiter
    demos: Rows

    def __init__(
        self,
        config: Config,
        restored: StoredState,
        access: Access,
        commands: Commands,
        signals: SignalWatch,
        scale_limits: ScaleLimits,
        checkpointer: Checkpointer,
        monitor: Monitor,
        clock: Clock,
        on_evaluation: Callback | None = None,
        roster: Roster | None = None,
    ) -> None:
        self.roster = roster or Roster(config, clock)
        self.config = config
        self.access = access
        self.commands = commands
        self.scale_limits = scale_limits
        self.checkpointer = checkpointer
        self.statistics = monitor.statistics
        self.state = state = RunState(config, restored.totals, clock)
        self.stop_rule = StopRule(config.run, state, signals, commands, clock)
        self.weights = WeightStore(config, state, restored, clock)
        self.evaluations = EvaluationSchedule(
            config, state.env_steps, restored.best_return, restored.best_training_return
        )
        self.has_plan = self.has_begun = False
        self._restored = restored
        self._monitor = monitor
        self._clock = clock
        self._on_evaluation = on_evaluation
        self._fleet = FleetStatus()
        self._is_final = False
        self._series_due_at = 0.0
        self._shown_at = self._fault_logged_at = -math.inf

    def settle_plan(self, task: Task, machine: Machine, shares_machine: bool = False) -> None:
        """Decides what had to wait until the environment was known. A refusal changes nothing."""
        spec, capacity = task.spec, self.config.replay.capacity
        config = self.config.fitted_to(task, machine)
        self._restored.check_spaces(spec)
        if shares_machine:
            require_room_for_embedded_run(config, spec)
        self.demos = self.checkpointer.load_demos(config, spec)
        self.config = config
        if config.replay.capacity < capacity * min(1, config.rows_per_env_step):
            logger.info(f"replay.capacity is {config.replay.capacity:,}, to fit in memory")
        for line in idle_settings(config):
            logger.warning("%s", line)
        algo, band = config.algorithm, config.pacing.samples_per_insert
        sizes = algo.batch_size, config.replay.warmup_rows, config.rows_per_env_step
        starts_empty = not (config.run.resume or config.replay.addresses)
        self.limiter = RateLimiter(band, *sizes, starts_empty)
        invocation = self.state.totals().invocations
        self.plan = Plan(config, spec, self.access, invocation, self.checkpointer.run_id)
        self.statistics.note_algorithm(algo.name, algo.batch_size, config.rows_per_env_step)
        self._health = HealthWatch(algo)
        self.roster.plan, self.has_plan = self.plan, True

    @property
    def stored_task(self) -> Task | None:
        """That of the run which is being resumed. Its defaults have been fitted already."""
        spec = self._restored.spec
        return Task(spec, goals=Goals(True)) if spec and self._restored.snapshot else None

    def tick(self) -> bool:
        """Applies the stop rule. Returns whether the run goes on."""
        self.checkpointer.check()
        is_settled = self.has_plan and self.limiter.is_settled()
        if ending := self.stop_rule.interruption() or self.stop_rule.completion(is_settled):
            self.state.end(ending)
        return self.state.ending is None

    def hear_rollout(self, actor: str, report: RolloutReport, actors: int) -> None:
        state = self.state
        state.count_rollout(report.env_steps, report.rows, len(report.episodes))
        self.limiter.count(env_steps=report.env_steps)
        self.evaluations.note_training(report.episodes)
        self.statistics.note_rollout(report, actors, state.moment())
        if report.faults and self._clock.now() - self._fault_logged_at >= FAULT_LOG_EVERY_S:
            self._fault_logged_at = self._clock.now()
            logger.warning("%s dropped an episode: %s", actor.capitalize(), report.faults[0])
        if self.config.is_remote and report.episodes and not state.ending:
            self._score_training(report)

    def hear_last_rows(self, rows: LastRows) -> None:
        self.state.count_rollout(0, rows.made, 0)
        self.statistics.note_lost_rows(rows.lost)

    def hear_learning(self, report: LearningReport) -> None:
        self.state.count_updates(report.updates)
        self.limiter.count(updates=report.updates)
        self.weights.take(report)
        self._health.hear_learning(report)
        self.statistics.note_learning(report)
        if self.state.phase is Phase.STARTING:
            self._begin(report)
        if report.source_choice:
            logger.info("%s", report.source_choice)
        if report.updates and self.state.env_steps >= self._series_due_at:
            self._add_to_series()
        if report.snapshot is not None and not self.state.ending and self.checkpointer.is_due:
            self._save()

    def hear_shards(
        self, stats: Mapping[int, ShardStats | None], env_steps_then: int, unstored_rows: int = 0
    ) -> None:
        self.statistics.note_shards(stats)
        size = sum(each.size for each in stats.values() if each)
        self.limiter.observe_replay(size, env_steps_then, unstored_rows)

    def hear_evaluation(self, version: Version, evaluation: Evaluation) -> None:
        """A score belongs to the env step at which its weights were published."""
        state, score = self.state, evaluation.mean_return
        report = EvaluationReport(
            version.env_steps,
            version.weights.updates,
            state.wall_s,
            score,
            evaluation.std_return,
            evaluation.success_rate,
            evaluation.info,
        )
        state.note_evaluation(report)
        self.statistics.note_evaluation(report)
        self._health.hear_evaluation(evaluation, version.weights.updates)
        if self.evaluations.record(version, evaluation):
            self.checkpointer.save_best(self._stored(version, score))
        if evaluation.video:
            self.checkpointer.save_video(version.env_steps, evaluation.video)
        if self.evaluations.winner:
            state.end(Ending("finished", self.evaluations.reason))
        self.show()  # The callback may read the journal.
        if self._on_evaluation and self._on_evaluation(report):
            state.end(Ending("stopped", "the callback asked to stop"))

    def version_to_evaluate(self) -> Version | None:
        trained = self.weights.newest if self.state.updates else None
        return self.evaluations.next_version(self.state.env_steps, trained)

    def last_version_to_evaluate(self) -> Version | None:
        ending, newest = self.state.ending, self.weights.newest
        is_wanted = ending and ending.on_budget and not self.stop_rule.requests
        return newest if is_wanted and newest is not self.evaluations.last else None

    def announce_last_evaluation(self) -> str:
        """For one that takes a while. Returns its name as a wait."""
        logger.info("Training is over and saved. Ctrl-C or `stop` skips the last evaluation")
        return "the last evaluation"

    def abandons_last_evaluation(self, elapsed_s: float) -> bool:
        is_pointless = self.weights.is_untrained and self.state.env_steps_left > 0
        return bool(self.stop_rule.requests) or (
            is_pointless and elapsed_s > UNTRAINED_EVALUATION_S
        )

    @property
    def is_status_due(self) -> bool:
        return self._clock.now() - self._shown_at >= STATUS_EVERY_S

    def show(self, fleet: FleetStatus | None = None, waiting_for: str | None = None) -> None:
        """Publishes the status. Without `fleet`, the last that was given stays in it."""
        self._shown_at, self._fleet = self._clock.now(), fleet or self._fleet
        state = self.state
        ending = state.ending if state.phase is Phase.ENDED or self._is_final else None
        rate = self._monitor.latest.measures.env_steps_per_s
        status = Status(
            status=ending.status if ending else state.phase.name.lower(),
            reason=ending.reason if ending else None,
            waiting_for=waiting_for,
            totals=state.totals(),
            fleet=self._fleet,
            saves=self.checkpointer.status(),
            noise_multiplier=self.commands.noise_scale,
            time_left_s=self.stop_rule.time_left_s(rate),
        )
        self._monitor.publish(status)

    def show_wait(self, what: str) -> None:
        """For the waits of a run that is ending, in which a full disk must not stop a save."""
        if self.is_status_due:
            with suppress(OSError):
                self.show(waiting_for=what)

    def commit(self) -> None:
        """Writes a checkpoint and the policy from the newest sound snapshot, and waits for it."""
        if self.state.phase is Phase.RUNNING:
            self._save()
            if self.state.updates:
                self._add_to_series()
            self.checkpointer.wait_for_files()
            if self.stop_rule.is_signalled:
                # SIGKILL may follow, and the run would then look as if it had been lost.
                self._is_final = True
                self.show()

    def abandon(self) -> None:
        """Saves what is in hand, from another thread, when the driver's own is stuck."""
        self.state.end(Ending("stopped", "received a repeated signal"))
        self.commit()
        self.state.conclude()
        self.show()

    def wait_for_replay(self) -> None:
        self.checkpointer.wait_for_replay(self._waiter("replay to be saved"))

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.state.end(Ending("failed", str(error) or repr(error)))
            raise

    @contextmanager
    def concluding(self) -> Iterator[None]:
        """Records how the block ends, unless it refuses its input before training has begun."""
        try:
            with self.noting_failure():
                yield
        except BaseException as error:
            if self.has_begun or not isinstance(error, InputError):
                with suppress(OSError):
                    self._conclude()
            raise
        self._conclude()

    def _score_training(self, report: RolloutReport) -> None:
        """Without an evaluator, training episodes stand in for evaluations."""
        newest, evaluations = self.weights.newest, self.evaluations
        if newest and report.policy_updates and not self.roster.evaluators():
            if (best := evaluations.record_training(newest, report.episodes)) is not None:
                self.checkpointer.save_best(replace(self._stored(newest), training_return=best))
            if evaluations.winner:
                self.state.end(Ending("finished", evaluations.reason))

    def _begin(self, report: LearningReport) -> None:
        config = self.config
        self.checkpointer.begin(config, self.demos, self._restored.changes, self.state.env_steps)
        self.state.begin()
        self.has_begun = True
        self.show()
        logger.info(
            "Training %s on %s, learning on %s", config.algo.name, config.env.id, report.device
        )
        for line in describe_reading(self.plan.spec, config.env.ignore):
            logger.info("  %s", line)
        if goals := config.replay.hindsight:
            logger.info("  hindsight: each step is stored with %d more goals", goals)
        logger.info("Updates run as %s", report.update_method)

    def _conclude(self) -> None:
        ending = self.state.ending
        assert ending
        self.state.conclude()
        self.show()
        if ending.on_budget and not self.state.updates:
            logger.warning(
                f"No update was made: replay held {self._monitor.latest.measures.replay_size:,} "
                f"rows, and replay.warmup_rows is {self.config.replay.warmup_rows:,}"
            )
        if self.has_plan and self.evaluations.last is self.weights.newest:
            self._health.hear_end()
        is_hurried = bool(self.stop_rule.requests)
        self.checkpointer.wait_for_mirror(self._waiter("the mirror"), is_hurried)
        if ending.status != "failed":
            logger.info("%s: %s", ending.status.capitalize(), ending.reason)

    def _waiter(self, what: str) -> Callable[[], bool]:
        """A check for each moment of a long wait: whether no new request to end has come."""
        requests = self.stop_rule.requests

        def goes_on() -> bool:
            if self.state.phase is not Phase.ENDED:
                self.show_wait(what)
            return self.stop_rule.requests == requests and not self.stop_rule.is_repeated

        return goes_on

    def _save(self) -> None:
        newest, snapshot = self.weights.newest, self.weights.snapshot
        assert newest and snapshot is not None
        checkpoint = Checkpoint(self.plan.spec, self.state.totals(), snapshot)
        self.checkpointer.save(checkpoint, self._stored(self.evaluations.winner or newest))

    def _add_to_series(self) -> None:
        if newest := self.weights.newest:
            self.checkpointer.add_to_series(newest.env_steps, self._stored(newest))
            self._series_due_at = self.state.env_steps * (1 + 1 / self.config.checkpoint.policies)

    def _stored(self, version: Version, score: float | None = None) -> StoredPolicy:
        config = self.config
        return StoredPolicy(config.env, self.plan.spec, config.algorithm, version.weights, score)
