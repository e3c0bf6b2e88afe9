"""One invocation of a run: the parts that both schedules share, and what follows from a report."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from repertory.actors.envs.episodes import task_scores
from repertory.actors.evaluator import Evaluation
from repertory.actors.settings import Training
from repertory.backends.clock import Clock
from repertory.backends.remote.roster import Roster
from repertory.config import rules
from repertory.config.files import parse_config
from repertory.config.live import live_values
from repertory.config.plan import Plan, Setup
from repertory.config.recipe.collection import MAX_WARMUP_SHARE, MIN_WARMUP_ROWS
from repertory.config.resolver import resolve
from repertory.config.sections import SECTIONS
from repertory.config.values import Request
from repertory.diagnosis.history import OFFLINE_UPDATE_STEPS
from repertory.driver.announcements import announce_changes, announce_start
from repertory.driver.checkpointer import Checkpointer
from repertory.driver.episode_recorder import EpisodeRecorder
from repertory.driver.evaluations import EvaluationSchedule
from repertory.driver.league import RATING
from repertory.driver.rate_limiter import RateLimiter
from repertory.driver.reach import Reach
from repertory.driver.restore import StoredState
from repertory.driver.signals import SignalWatch
from repertory.driver.state import Ending, Phase, RunState
from repertory.driver.steering import OwnChannel, Steering
from repertory.driver.stop_rule import StopRule
from repertory.driver.weights import Version, WeightStore
from repertory.handle import RunHandle
from repertory.logged import Logged, logged_task
from repertory.machine import Machine
from repertory.memory import require_room_for_embedded_run
from repertory.monitor.monitor import Monitor
from repertory.monitor.status import FleetStatus, Status
from repertory.protos.replay_pb2 import ShardStats
from repertory.protos.spec import Goals, Task
from repertory.protos.support.errors import InputError
from repertory.protos.transport import Access
from repertory.result import EvaluationReport
from repertory.roles.messages import LastRows, LearningOrder, LearningReport, RolloutReport
from repertory.roles.parts import Parts
from repertory.store.changes import Change
from repertory.store.checkpoints import Checkpoint
from repertory.store.policy_file import StoredPolicy

logger = logging.getLogger(__name__)

STATUS_EVERY_S, PAUSED_POLL_S = 0.2, 0.4
FAULT_LOG_EVERY_S = 5.0
# What a paused run waits for.
PAUSED = "`repertory continue`"
# A time limit is overrun by at most this for the score of a policy that was never trained.
UNTRAINED_EVALUATION_S = 5.0

Callback = Callable[[EvaluationReport], object]


class Run:
    """Passes each report to the parts that own what it changes. A schedule reads the parts, and
    decides who works next."""

    # These exist once `has_plan`.
    plan: Plan
    parts: Parts
    limiter: RateLimiter
    weights: WeightStore
    evaluations: EvaluationSchedule
    logged: Logged
    _reach: Reach

    def __init__(
        self,
        request: Request,
        setup: Setup,
        restored: StoredState,
        access: Access,
        steering: Steering,
        signals: SignalWatch,
        checkpointer: Checkpointer,
        monitor: Monitor,
        clock: Clock,
        on_evaluation: Callback | None = None,
        roster: Roster | None = None,
    ) -> None:
        self.roster = roster or Roster(setup, clock)
        self.setup = setup
        self.access = access
        self.steering, self.scale_limits = steering, steering.limits
        self.checkpointer = checkpointer
        self.statistics = monitor.statistics
        self.state = state = RunState(setup, restored.totals, clock)
        self.stop_rule = StopRule(setup.run, state, signals, steering)
        self.has_plan = self.has_begun = False
        self.most_actors = max(1, setup.first_actors)
        # What the callback raised in order to end the run, for `train` to raise again.
        self.interruption: BaseException | None = None
        self._request = request
        self._restored = restored
        self._monitor = monitor
        self._clock = clock
        self._on_evaluation = on_evaluation
        self._fleet = FleetStatus()
        # A schedule whose workers come and go says here how they stand.
        self.describe_fleet: Callable[[], FleetStatus] = lambda: self._fleet
        self._episodes = EpisodeRecorder(state, checkpointer.add_episodes)
        self._handle = RunHandle(OwnChannel(steering, lambda: monitor.latest.summary()))
        self._adopted_changes = 0
        self._cut_warmup_rows: int | None = None
        self._is_final = False
        self._series_due_at = 0.0
        self._shown_at = self._fault_logged_at = -math.inf

    def settle_plan(self, task: Task, machine: Machine, shares_machine: bool = False) -> None:
        """Decides what had to wait until the environment was known. A refusal changes nothing."""
        restored, state = self._restored, self.state
        if restored.spec:
            task = task._replace(spec=task.spec.read_like(restored.spec))
        plan = resolve(self._request, task, machine)
        restored.check_spaces(plan.spec)
        if shares_machine:
            require_room_for_embedded_run(plan)
        self.logged = self.checkpointer.load_logged(plan)
        self._reach = Reach(is_game=bool(plan.spec.game))
        if plan.offline.datasets:
            self._reach.add(self.logged.episodes)
        for line in plan.warnings:
            logger.warning("%s", line)
        algo, band = plan.algo, plan.pacing.samples_per_insert
        sizes = algo.batch_size, plan.replay.warmup_rows, plan.rows_per_env_step
        starts_empty = not (plan.run.resume or plan.replay.addresses)
        self.limiter = RateLimiter(band, *sizes, starts_empty)
        self.weights = WeightStore(plan, state, restored, self._clock)
        bests = restored.best_return, restored.best_training_return
        if plan.changes_returns:
            bests = None, None
            state.forget_evaluation()
        self.evaluations = EvaluationSchedule(plan, self._progress, *bests)
        self.statistics.note_algorithm(algo.name, algo.batch_size, plan.rows_per_env_step)
        self._task, self._machine = task, machine
        # The discount that the learner has reached.
        self.gamma = algo.stored_gamma
        self.most_actors = max(1, plan.first_actors)
        self._take_plan(plan)
        self.has_plan = True

    @property
    def training(self) -> Training:
        """What its environments have been so far."""
        return Training(self.most_actors, self.plan.actors.envs, self.state.tasks)

    @property
    def known_task(self) -> Task | None:
        """For a run with no environment: that of the run which is being resumed, whose defaults
        have been fitted already, or else that of its data sets."""
        if (spec := self._restored.spec) and self._restored.snapshot:
            return Task(spec, goals=Goals(True))
        return logged_task(self.setup) if self.setup.offline.datasets else None

    @property
    def _progress(self) -> int:
        """What evaluations are spaced by."""
        return self.state.env_steps + OFFLINE_UPDATE_STEPS * self.state.offline_updates

    def tick(self) -> bool:
        """Applies the steering and the stop rule. Returns whether the run goes on."""
        self.checkpointer.check()
        self.checkpointer.write_episodes_if_idle()
        self._follow_steering()
        is_settled = self.has_plan and self.limiter.is_settled()
        if ending := self.stop_rule.interruption() or self.stop_rule.completion(is_settled):
            self.state.end(ending)
        self.steering.is_ending = self.state.ending is not None
        return self.state.ending is None

    def is_being_steered(self) -> bool:
        """Whether a change or a pause waits for the next `tick`."""
        wanted = self.steering.wanted
        return self.steering.is_paused or bool(wanted and wanted.changes > self._adopted_changes)

    def hear_rollout(self, actor: str, report: RolloutReport, actors: int) -> None:
        state = self.state
        state.count_rollout(report.env_steps, report.rows, len(report.episodes))
        self.most_actors = max(self.most_actors, actors)
        state.note_tasks(report.episodes)
        self._episodes.add_training(report.episodes)
        self.limiter.count(env_steps=report.env_steps)
        # A return against oneself has no peak to miss.
        trained = self.weights.newest if report.policy_updates and not self.plan.spec.game else None
        self.evaluations.note_training(report.episodes, trained)
        self._reach.add(report.episodes)
        self.statistics.note_rollout(report, actors, state.moment(), state.tasks)
        if report.faults and self._clock.now() - self._fault_logged_at >= FAULT_LOG_EVERY_S:
            self._fault_logged_at = self._clock.now()
            logger.warning("%s dropped an episode: %s", actor.capitalize(), report.faults[0])
        if self.plan.is_remote and report.episodes and not state.ending:
            self._score_training(report)

    def hear_last_rows(self, rows: LastRows) -> None:
        self.state.count_rollout(0, rows.made, 0)
        self.statistics.note_lost_rows(rows.lost)

    def hear_learning(self, report: LearningReport) -> None:
        was_offline = self.state.is_offline
        self.state.count_updates(report.updates)
        self.limiter.count(updates=0 if was_offline else report.updates)
        self.weights.take(report)
        if was_offline and not self.state.is_offline:
            logger.info(f"Going live, after {self.state.updates:,} updates offline")
            self.evaluations.insist_on(self.weights.newest)
        self.gamma = report.metrics.get("gamma", self.gamma)
        self.statistics.note_learning(report)
        if self.state.phase is Phase.STARTING:
            self._begin(report)
        if report.source_choice:
            logger.info("%s", report.source_choice)
        if self.state.ending:  # `commit` writes what remains, and waits for it.
            return
        is_due = self.state.env_steps >= self._series_due_at and not self.state.is_offline
        if report.updates and is_due:
            self._add_to_series()
        if report.snapshot is not None and (self.checkpointer.is_due or self.state.is_paused):
            self._save()
            if self.state.is_paused:
                self.checkpointer.make_replay_due()

    def hear_shards(
        self, stats: Mapping[int, ShardStats | None], env_steps_then: int, unstored_rows: int = 0
    ) -> None:
        self.statistics.note_shards(stats)
        size = sum(each.size for each in stats.values() if each)
        is_late = self.plan.may_cut_warmup and self.stop_rule.has_spent(MAX_WARMUP_SHARE)
        if (
            is_late
            and size >= MIN_WARMUP_ROWS
            and not (self.limiter.is_warm or self.limiter.updates)
        ):
            self._cut_warmup_rows = min(size, self.plan.replay.warmup_rows)
            self.limiter.cut_warmup(self._cut_warmup_rows)
            logger.info(f"The warm-up ends at {size:,} transitions, to leave time for learning")
        self.limiter.observe_replay(size, env_steps_then, unstored_rows)

    def learning_order(
        self, max_updates: float, snapshot: bool, share_left: float
    ) -> LearningOrder:
        """With all that the learner follows as the run goes on."""
        return LearningOrder(
            max_updates,
            snapshot,
            share_left=share_left,
            horizon_limit=self._reach.steps,
            warmup_rows=self._cut_warmup_rows,
            env_steps=None if self.state.is_offline else self.state.env_steps,
            realized_q=self.statistics.realized_q,
        )

    def hear_evaluation(self, version: Version, evaluation: Evaluation) -> None:
        """A score belongs to the env step at which its weights were published."""
        state, score = self.state, evaluation.mean_return
        state.note_tasks(evaluation.episodes)
        self._episodes.add_evaluation(evaluation.episodes, version.env_steps)
        # A score of an earlier task would mislead a curriculum, and whoever reads the curve.
        if self.evaluations.is_outdated:
            self.evaluations.discard()
            return
        league = self.weights.league
        rating = league.record(version.weights, evaluation.episodes) if league else None
        report = EvaluationReport(
            version.env_steps,
            version.weights.updates,
            state.wall_s,
            score,
            evaluation.std_return,
            evaluation.success_rate,
            evaluation.info | ({} if rating is None else {RATING: rating}),
            task_scores(evaluation.episodes.by_task(state.tasks)),
        )
        object.__setattr__(report, "run", self._handle)
        state.note_evaluation(report)
        self.statistics.note_evaluation(report, evaluation)
        # Random play is soon beaten every time, and then only the rating tells policies apart.
        rating = rating if set(self.plan.eval.opponents) <= {"random", "past"} else None
        if self.evaluations.record(version, evaluation, rating):
            self.checkpointer.save_best(replace(self._stored(version, score), rating=rating))
        if evaluation.video:
            self.checkpointer.save_video(version.env_steps or report.updates, evaluation.video)
        if self.evaluations.winner:
            state.end(Ending("finished", self.evaluations.reason))
        # The callback may read the journal. `show` would put off the schedule's own status, with
        # its check for stalls, for as long as evaluations keep coming.
        self._publish_news()
        self.steering.is_ending = state.ending is not None
        try:
            if self._on_evaluation and not self.interruption and self._on_evaluation(report):
                state.end(Ending("stopped", "the callback asked to stop"))
        except BaseException as error:
            if not _asks_to_stop(error):
                raise
            self.interruption = error
            state.end(Ending("stopped", f"the callback raised {type(error).__name__}"))
        self._follow_steering()

    def version_to_evaluate(self) -> Version | None:
        trained = self.weights.newest if self.state.updates else None
        return self.evaluations.next_version(self._progress, trained)

    def last_versions_to_evaluate(self) -> list[Version]:
        ending, newest = self.state.ending, self.weights.newest
        is_wanted = ending and ending.on_budget and not self.stop_rule.requests
        return self.evaluations.last_versions(newest) if is_wanted else []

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
        self._publish(waiting_for)

    def _publish_news(self) -> None:
        """Between two of the schedule's statuses. A worker may have died since the last."""
        if not self.state.ending:
            self._fleet = self.describe_fleet()
        self._publish()

    def _publish(self, waiting_for: str | None = None) -> None:
        state = self.state
        ending = state.ending if state.phase is Phase.ENDED or self._is_final else None
        phase = "paused" if state.is_paused else state.phase.name.lower()
        pace = self._monitor.latest.measures
        status = Status(
            status=ending.status if ending else phase,
            reason=ending.reason if ending else None,
            waiting_for=PAUSED if state.is_paused else waiting_for,
            totals=state.totals(),
            fleet=self._fleet,
            saves=self.checkpointer.status(),
            noise_multiplier=self.plan.exploration.multiplier if self.has_plan else 1.0,
            attributes=self.plan.env.attributes if self.has_plan else {},
            time_left_s=self.stop_rule.time_left_s(pace.env_steps_per_s, pace.updates_per_s),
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
            self._adopt_changes()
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
        self.checkpointer.wait_for_replay(self._waiter("the replay buffer to be saved"))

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
        if (
            newest
            and report.policy_updates
            and not (self.roster.evaluators() or self.plan.spec.game)
        ):
            if (best := evaluations.record_training(newest, report.episodes)) is not None:
                self.checkpointer.save_best(replace(self._stored(newest), training_return=best))
            if evaluations.winner:
                self.state.end(Ending("finished", evaluations.reason))

    def _take_plan(self, plan: Plan) -> None:
        invocation, self.plan = self.state.totals().invocations, plan
        self.parts = Parts.of(plan, self.access, invocation, self.checkpointer.run_id)
        self.state.follow(plan)
        self.roster.follow(self.parts.rollout)

    def _begin(self, report: LearningReport) -> None:
        plan = self.plan
        self.checkpointer.begin(plan, self.logged, self.state.totals())
        self.state.begin()
        self.has_begun = True
        self._episodes.flush()  # Its block ends those that a crash has left.
        self._monitor.recall(self._restored.records)
        self._show_settings(plan.changes)
        self.steering.open(plan, self._task, self._machine)
        self.show()
        announce_start(plan, report)

    def _follow_steering(self) -> None:
        if self.state.phase is not Phase.RUNNING or self.state.ending:
            return
        if self.checkpointer.takes_changes:
            self._adopt_changes()
        if (is_paused := self.steering.is_paused) != self.state.is_paused:
            self.state.pause(is_paused)
            logger.info("Paused, until `repertory continue`" if is_paused else "Continuing")
            self._publish_news()

    def _adopt_changes(self) -> None:
        """Hands the latest plan to all that keep settings. Workers get it with their next order."""
        if not (wanted := self.steering.wanted) or wanted.changes == self._adopted_changes:
            return
        (plan, self._adopted_changes), before, state = wanted, self.plan, self.state
        sections = {name: getattr(plan, name) for name in SECTIONS}
        changes = rules.changes(live_values(before), sections, is_live=True)
        self._take_plan(plan)
        self.stop_rule.follow(plan.run)
        self.limiter.set_band(plan.pacing.samples_per_insert)
        self.evaluations.follow(plan, self._progress)
        if "env.attributes" in changes:
            self.evaluations.forget_training()
        if any(change.shapes_returns for change in changes.values()):
            self.evaluations.start_afresh()
            state.forget_evaluation()
        saved = partial(self.steering.note_saved, wanted.changes)
        self.checkpointer.save_change(plan, changes, state.totals(), saved)
        self._show_settings(changes)
        self._publish_news()
        announce_changes(changes, state.env_steps, set(plan.warnings) - set(before.warnings))

    def _show_settings(self, changes: Mapping[str, Change]) -> None:
        self._monitor.settings = parse_config(self.plan.text, "the config").values
        if changes:
            self.statistics.note_changes(changes, self.state.moment())

    def _conclude(self) -> None:
        ending = self.state.ending
        assert ending
        self.state.conclude()
        self.show()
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
        self._episodes.flush()
        pool = self.weights.league.pool if self.weights.league else ()
        checkpoint = Checkpoint(self.plan.spec, self.state.totals(), snapshot, pool)
        self.checkpointer.save(checkpoint, self._stored(self.evaluations.winner or newest))

    def _add_to_series(self) -> None:
        if newest := self.weights.newest:
            self.checkpointer.add_to_series(newest.env_steps, self._stored(newest))
            self._series_due_at = self.state.env_steps * (1 + 1 / self.plan.checkpoint.policies)

    def _stored(self, version: Version, score: float | None = None) -> StoredPolicy:
        plan = self.plan
        return StoredPolicy(
            plan.env.for_evaluation(plan.eval),
            plan.spec,
            plan.algo,
            version.weights,
            score,
            training=self.training,
            invocation=self.parts.rollout.invocation,
        )


def _asks_to_stop(error: BaseException) -> bool:
    """Tuners end a trial by raising: Optuna its `TrialPruned`, and Ray Tune `SystemExit`."""
    is_pruned = any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__)
    return is_pruned or isinstance(error, SystemExit | StopIteration)
