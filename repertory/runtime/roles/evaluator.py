"""The evaluator, with its policy."""

import logging
import math
import time

from actors.environments import Environments
from actors.evaluator import Evaluation, Evaluator
from learner.acting import ActingPolicy
from protos.data import Weights
from repertory.runtime.plan import Plan, require_same_spaces

logger = logging.getLogger(__name__)


class EvaluatorRole:
    def __init__(self, plan: Plan, life: int = 0) -> None:
        config, self._settings = plan.config, plan.config.eval
        self._envs = Environments(
            config.env,
            min(config.eval.envs, config.eval.episodes),
            plan.rng("evaluator", life=life),
            evaluation=True,
            max_episode_steps=config.eval.max_episode_steps,
        )
        require_same_spaces(self._envs.spec, plan.spec, "training")
        self._policy = ActingPolicy(plan.spec, config.algorithm)

    def run(self, weights: Weights | None, duration_s: float = math.inf) -> Evaluation | None:
        """New `weights` begin an evaluation, and None continues it."""
        if weights is not None:
            self._policy.load(weights.arrays)
            self._evaluator = Evaluator(self._envs, self._policy, self._settings.episodes)
        deadline = time.monotonic() + duration_s
        while (evaluation := self._evaluator.step()) is None and time.monotonic() < deadline:
            pass
        if self._envs.faults:
            logger.warning("The evaluator dropped an episode: %s", self._envs.faults[-1])
            self._envs.faults.clear()
        return evaluation

    def leave(self) -> None:
        self._envs.close()
