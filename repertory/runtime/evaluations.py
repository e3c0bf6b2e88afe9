"""Decides which weights are evaluated when, and what follows from a score."""

import logging
import math

from actors.evaluator import Evaluation
from protos.data import Weights
from repertory.config.schema import Config

logger = logging.getLogger(__name__)

MIN_ENV_STEPS_BETWEEN = 2000
# Training makes this many env steps for each one of evaluation.
TRAINING_STEPS_PER_EVALUATION_STEP = 4


class EvaluationSchedule:
    """A score that reaches `stop_return` must do so again on new episodes: the first of many
    scores to pass a mark is a lucky one more often than not."""

    def __init__(self, config: Config, env_steps: int, best_return: float | None) -> None:
        self._settings = config.eval
        self._stop_return = config.run.stop_return
        self._due_at = env_steps + (config.eval.every_env_steps or 0)
        self._started_at = env_steps
        self._candidate: Weights | None = None
        self._has_warned = False
        self.best_return = -math.inf if best_return is None else best_return
        self.winner: Weights | None = None
        self.last_version = -1

    def next_weights(self, env_steps: int, newest: Weights | None) -> Weights | None:
        """The weights to evaluate now, if any."""
        if self._candidate is not None:
            return self._candidate
        if newest is None or newest.version == self.last_version or env_steps < self._due_at:
            return None
        self._started_at = env_steps
        return newest

    def record(self, weights: Weights, evaluation: Evaluation) -> bool:
        """Returns whether these are the best weights so far."""
        if evaluation.capped_episodes and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Evaluation episodes were cut at the cap of %d steps (eval.max_episode_steps)",
                self._settings.max_episode_steps,
            )
        automatic = TRAINING_STEPS_PER_EVALUATION_STEP * evaluation.env_steps
        gap = self._settings.every_env_steps or max(automatic, MIN_ENV_STEPS_BETWEEN)
        self._due_at = self._started_at + gap
        self.last_version = weights.version
        score = evaluation.mean_return
        passed = self._stop_return is not None and score >= self._stop_return
        if passed and weights is self._candidate:
            self.winner = weights
        self._candidate = weights if passed and self.winner is None else None
        # On a tie the later weights win: they have had more training.
        is_best = score >= self.best_return
        self.best_return = max(score, self.best_return)
        return is_best
