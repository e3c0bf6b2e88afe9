"""The evaluation schedule: which weights are evaluated when, and what follows from a score."""

import logging
import math

from repertory.actors.envs.environments import ENDLESS_STEPS
from repertory.actors.envs.episodes import NO_EPISODES, Episodes, TaskReport
from repertory.actors.evaluator import Evaluation
from repertory.config.plan import Workload
from repertory.driver.peaks import PeakWatch
from repertory.driver.weights import Version
from repertory.protos.support.errors import InputError

logger = logging.getLogger(__name__)

MIN_ENV_STEPS_BETWEEN = 2000
# Thousands of copies make env steps far more cheaply than the evaluator's few.
STEPS_OF_EACH_COPY = 50
# Training's env steps for each one of evaluation: while the run is young, once it is not, and at
# the least when it nears its mark.
EARLY_RATIO, LATE_RATIO, NEAR_THE_MARK_RATIO = 4, 10, 2


class EvaluationSchedule:
    """Spaces evaluations by their cost, and keeps the best score.

    A score that reaches a mark, `stop_return` or `stop_success`, must do so again on new episodes:
    the first of many scores to pass is a lucky one more often than not.
    """

    def __init__(
        self,
        plan: Workload,
        env_steps: int,
        best_return: float | None,
        best_training_return: float | None = None,
    ) -> None:
        self._copies = plan.copies
        self._take_settings(plan)
        self._awaits_success = plan.run.stop_success is not None
        self._due_at = env_steps + (plan.eval.every_env_steps or 0)
        if self._mark is not None and not (self._due_at or plan.run.init_from):
            # The first weights are as good as untrained, and cannot meet the mark.
            self._due_at = 2 * plan.replay.warmup_rows
        self._started_at = env_steps
        self._candidate: Version | None = None
        self._wanted: Version | None = None
        self._peaks = PeakWatch()
        self._scores: dict[int, float] = {}  # The first and the latest two, by env steps.
        self._expects_a_pass = False
        self._has_warned = False
        # Whether the evaluation under way began on an earlier task.
        self.is_outdated = False
        self._training = NO_EPISODES
        self._has_scored_training = self._has_training_passed = False
        self.best_return = -math.inf if best_return is None else best_return
        self._best_training = -math.inf if best_training_return is None else best_training_return
        self.winner: Version | None = None
        self.reason = ""  # The mark that it reached.
        self.last: Version | None = None

    def follow(self, plan: Workload, env_steps: int) -> None:
        """Takes settings that have changed. A new interval or mark holds for the next
        evaluation."""
        settings, run = self._settings, self._run
        self._take_settings(plan)
        if (every := plan.eval.every_env_steps) != settings.every_env_steps:
            self._due_at = self._started_at + every if every else env_steps
        if (run.stop_return, run.stop_success) != (plan.run.stop_return, plan.run.stop_success):
            self._scores, self._candidate, self._expects_a_pass = {}, None, False
            self._due_at = min(self._due_at, env_steps + MIN_ENV_STEPS_BETWEEN)

    def start_afresh(self) -> None:
        """For another task, on which no earlier score counts."""
        self.best_return = self._best_training = -math.inf
        self._scores, self._training, self._has_training_passed = {}, NO_EPISODES, False
        self._candidate = self._wanted = self.last = None
        self._expects_a_pass, self.is_outdated = False, True

    def insist_on(self, version: Version | None) -> None:
        """These weights are evaluated next, whatever is due."""
        self._wanted = version

    def forget_training(self) -> None:
        self._peaks = PeakWatch()

    def _take_settings(self, plan: Workload) -> None:
        self._settings, self._run = plan.eval, plan.run
        # The one whose approach the schedule follows.
        self._mark = plan.run.stop_success if plan.run.stop_return is None else plan.run.stop_return

    @property
    def may_end_run(self) -> bool:
        """Whether the next evaluation, or the one under way, is likely to reach the mark."""
        return self._candidate is not None or self._expects_a_pass

    def next_version(self, env_steps: int, newest: Version | None) -> Version | None:
        """The weights to evaluate now, if any."""
        self.is_outdated = False
        if waiting := self._candidate or self._wanted or self._peaks.missed:
            return waiting
        if newest is None or newest is self.last or env_steps < self._due_at:
            return None
        self._started_at = env_steps
        return newest

    def last_versions(self, newest: Version | None) -> list[Version]:
        """The weights to evaluate at the end, oldest first: any that still wait their turn, since
        they may be the run's best, and the newest, unless they have been."""
        self.is_outdated = False
        owed = self._wanted, self._peaks.missed, None if newest is self.last else newest
        by_number = {version.weights.version: version for version in owed if version}
        return [by_number[number] for number in sorted(by_number)]

    def note_training(self, episodes: Episodes, acting: Version | None = None) -> None:
        if episodes and not self._settings.every_env_steps and acting is not self.last:
            self._peaks.add(episodes.returns, acting)
        if self._awaits_success and TaskReport.of(episodes).success_rate is not None:
            self._awaits_success = False

    def discard(self) -> None:
        """For the evaluation that `is_outdated`."""
        self._due_at = self._started_at + MIN_ENV_STEPS_BETWEEN

    def record(self, version: Version, evaluation: Evaluation, rating: float | None = None) -> bool:
        """Returns whether these are the best weights so far: by `rating`, if there is one."""
        if evaluation.capped_episodes and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Evaluation episodes were cut at the cap of %d steps (eval.max_episode_steps)",
                self._settings.max_episode_steps or ENDLESS_STEPS,
            )
        self._check_success_is_reported(evaluation.success_rate)
        self._wanted = None if version is self._wanted else self._wanted
        score, rate = evaluation.mean_return, evaluation.success_rate or 0
        followed = rate if self._run.stop_return is None else score
        scores = [*(self._scores | {self._started_at: followed}).items()]
        self._scores = dict(scores[:1] + scores[-2:])
        to_mark = self._env_steps_to_mark()
        gap = self._settings.every_env_steps or self._gap(evaluation.env_steps, to_mark)
        self._due_at, self._expects_a_pass = self._started_at + gap, to_mark <= gap
        self.last = version
        self._peaks.note_evaluation(version)
        passed = self._mark_reached("evaluation", score, rate)
        if passed and version is self._candidate:
            self.winner, self.reason = version, passed
        self._candidate = version if passed and self.winner is None else None
        # On a tie the later weights win: they have had more training.
        merit = score if rating is None else rating
        is_best, self.best_return = merit >= self.best_return, max(merit, self.best_return)
        return is_best

    def record_training(self, version: Version, episodes: Episodes) -> float | None:
        """As `record`, for a run without an evaluator: every `eval.episodes` of its training
        episodes make one score. Returns it, if it makes these the best weights so far."""
        self._training = Episodes.join([self._training, episodes])
        if len(self._training) < self._settings.episodes:
            return None
        if not self._has_scored_training:
            self._has_scored_training = True
            logger.info(
                "No evaluator has joined, so --stop-return and the best policy go by training "
                "returns, which include exploration"
            )
        scored, self._training = self._training, NO_EPISODES
        score, rate = float(scored.returns.mean()), TaskReport.of(scored).success_rate
        self._check_success_is_reported(rate)
        passed = self._mark_reached("training", score, rate or 0)
        if passed and self._has_training_passed:
            self.winner, self.reason = version, passed
        self._has_training_passed = bool(passed)
        # The two kinds of score do not compare, and an evaluation is the better judge.
        if self.best_return > -math.inf or score < self._best_training:
            return None
        self._best_training = score
        return score

    def _mark_reached(self, kind: str, mean_return: float, success_rate: float) -> str | None:
        for name, score, mark in (
            (f"{kind} return", mean_return, self._run.stop_return),
            (
                "training " * (kind == "training") + "success rate",
                success_rate,
                self._run.stop_success,
            ),
        ):
            if mark is not None and score >= mark:
                return f"the {name} reached {mark:g}"
        return None

    def _check_success_is_reported(self, success_rate: float | None) -> None:
        """A task may speak of success only when it has one, so its silence proves nothing."""
        if self._awaits_success and success_rate is None:
            cause = "no episode so far has had is_success or success in its last step's info"
            if self._run.limits == ["stop_success"]:
                raise InputError(
                    f"--stop-success may never end this run: {cause}. Report one of them, also "
                    "on failure, or add --env-steps or --time-limit"
                )
            logger.warning("--stop-success has nothing to go by yet: %s", cause)
        self._awaits_success = False

    def _gap(self, cost: int, to_mark: float) -> int:
        """Env steps until the next evaluation, after one that took `cost` of them."""
        usual = min(max(EARLY_RATIO * cost, self._started_at // 2), LATE_RATIO * cost)
        gap = min(
            max(usual, STEPS_OF_EACH_COPY * self._copies), max(to_mark, NEAR_THE_MARK_RATIO * cost)
        )
        return math.ceil(max(gap, MIN_ENV_STEPS_BETWEEN))

    def _env_steps_to_mark(self) -> float:
        """Where the score would meet the mark, at its recent pace or at that of the whole
        run, whichever is faster: one noisy score can hide the recent one."""
        *earlier, (now, score) = self._scores.items()
        paces = [(score - before) / (now - then) for then, before in earlier]
        if self._mark is None or (pace := max(paces, default=0)) <= 0:
            return math.inf
        return (self._mark - score) / pace
