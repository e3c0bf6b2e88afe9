"""Tells the user when learning goes wrong, and which setting to try."""

import logging
import math
from collections import deque

from repertory.actors.envs.episodes import Episodes
from repertory.actors.evaluator import Evaluation
from repertory.learner.settings import AlgorithmSettings, CriticSettings, DeterministicSettings
from repertory.roles.messages import LearningReport

logger = logging.getLogger(__name__)

# Q must be this many times the largest possible return, for this many updates on end.
RUNAWAY_RATIO, RUNAWAY_UPDATES = 3, 1000
# A young policy is often saturated, and its score often dips. Either must last this long.
EVALUATIONS_ON_END = 3
MIN_UPDATES = 10_000
FIRST_EPISODES = 20
SATURATED_SHARE = 0.95
# Two scores differ if they are this many standard errors apart.
STANDARD_ERRORS = 4


class HealthWatch:
    """Warns when learning goes wrong. Each kind of trouble is named once in an invocation."""

    def __init__(self, algo: AlgorithmSettings, earlier_best: float | None = None) -> None:
        self._algo = algo
        self._named: set[str] = set()
        self._runaway_updates = 0
        self._recent: deque[Evaluation] = deque(maxlen=EVALUATIONS_ON_END)
        self._best = None if earlier_best is None else Evaluation((earlier_best,), 0, 0)
        self._first, self._last = self._best, self._best
        self._first_training_returns: list[float] = []

    def hear_training(self, episodes: Episodes) -> None:
        if not self._last and len(self._first_training_returns) < FIRST_EPISODES:
            self._first_training_returns += episodes.returns.tolist()

    def hear_learning(self, report: LearningReport) -> None:
        q, bound = report.metrics.get("q", 0.0), report.value_bound
        is_far_out = abs(q) > RUNAWAY_RATIO * bound
        self._runaway_updates = self._runaway_updates + report.updates if is_far_out else 0
        if self._runaway_updates >= RUNAWAY_UPDATES:
            self._say(
                "Values have run away",
                f"Q is {q:,.4g}, and the rewards so far allow at most ±{bound:,.4g}. "
                f"Try {self._against_runaway()}",
            )

    def hear_evaluation(self, evaluation: Evaluation, updates: int) -> None:
        first = self._first = self._first or evaluation
        self._last = evaluation
        if self._best is None or evaluation.mean_return > self._best.mean_return:
            self._best = evaluation
        if updates < MIN_UPDATES:
            return
        self._recent.append(evaluation)
        if len(self._recent) < EVALUATIONS_ON_END:
            return
        best, latest = self._best, evaluation.mean_return
        is_saturated = all(each.saturation >= SATURATED_SHARE for each in self._recent)
        if is_saturated and not _is_clearly_above(best, first):
            self._say(
                "The policy is saturated",
                f"{evaluation.saturation:.0%} of its actions are at a bound, and its return has "
                f"not risen. Try {self._against_saturation()}",
            )
        elif all(map(self._has_fallen, self._recent)):
            self._say(
                "The policy has collapsed",
                f"its return is {latest:,.4g}, from {best.mean_return:,.4g} at best. "
                f"best.safetensors keeps that one. Try algo.lr={self._algo.lr / 3:.1g}, or "
                f"algo.average_rate={self._algo.average_rate / 5:.1g}",
            )

    def hear_end(self) -> None:
        """The latest evaluation was of the run's last policy, so even one fall matters."""
        if self._best and (last := self._last) and self._has_fallen(last):
            self._say(
                "The last policy is far below the best",
                f"its return is {last.mean_return:,.4g}, against {self._best.mean_return:,.4g}. "
                "Give --best to eval and export, or --resume with a larger budget",
            )

    def _has_fallen(self, evaluation: Evaluation) -> bool:
        """Whether it has lost over half of the best evaluation's gain over the start of the run,
        or where there was no gain, over half of its size."""
        first, best = self._first, self._best
        assert first and best
        starts = [first]
        if self._first_training_returns:
            starts.append(Evaluation(tuple(self._first_training_returns), 0, 0))
        gains = [
            best.mean_return - each.mean_return for each in starts if _is_clearly_above(best, each)
        ]
        loss = best.mean_return - evaluation.mean_return
        return loss > max(gains, default=abs(best.mean_return)) / 2 and _is_clearly_above(
            best, evaluation
        )

    def _against_runaway(self) -> str:
        norm = "critic_layer_norm" if isinstance(self._algo, CriticSettings) else "layer_norm"
        if not getattr(self._algo, norm):
            return f"algo.{norm}=true"
        return f"algo.tau={self._algo.tau / 4:.1g}, or a lower algo.gamma"

    def _against_saturation(self) -> str:
        algo = self._algo
        if not algo.normalize_obs:
            return "algo.normalize_obs=true"
        if isinstance(algo, DeterministicSettings):
            return f"algo.saturation_penalty={max(10 * algo.saturation_penalty, 1e-3):.1g}"
        return f"algo.target_entropy=0, or algo.lr={algo.lr / 3:.1g}"

    def _say(self, trouble: str, details: str) -> None:
        if trouble not in self._named:
            self._named.add(trouble)
            logger.warning("%s: %s", trouble, details)


def _is_clearly_above(high: Evaluation, low: Evaluation) -> bool:
    error = math.hypot(*(each.std_return / math.sqrt(len(each.returns)) for each in (high, low)))
    return high.mean_return - low.mean_return > STANDARD_ERRORS * error
