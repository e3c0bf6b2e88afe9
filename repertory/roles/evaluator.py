"""The evaluator's role: it scores weights on environments of its own, and films an episode."""

import logging
import math
import time
from dataclasses import replace

from repertory.actors.envs.closing import closed_on_error
from repertory.actors.envs.copies import Purpose
from repertory.actors.envs.environments import Environments, Expected
from repertory.actors.evaluator import Evaluation, Evaluator
from repertory.actors.video import Camera, Filming
from repertory.learner.acting import ActingPolicy, RolloutPolicy
from repertory.learner.networks.users import import_networks
from repertory.protos.data import Weights
from repertory.roles.parts import RolloutPlan

logger = logging.getLogger(__name__)


class EvaluatorRole:
    """Works on one evaluation at a time, over as many turns as that takes."""

    def __init__(self, plan: RolloutPlan, life: int = 0) -> None:
        self._plan, self._settings = plan, plan.eval
        import_networks(plan.algo)
        self._camera, expected = None, Expected(plan.spec, "training")
        if plan.eval.video_every_s:
            rng, steps = plan.rng("evaluator", 1, life), plan.eval.video_steps
            self._camera = Camera(plan.env, rng, steps, expected, copy_index=plan.eval.envs)
        with closed_on_error(self._camera):
            self._envs = Environments(
                plan.env,
                min(plan.eval.envs, plan.eval.episodes),
                plan.rng("evaluator", life=life),
                Purpose(evaluation=True),
                expected,
                plan.eval.max_episode_steps,
            )
        with closed_on_error(self):
            self._policy = RolloutPolicy(plan.spec, plan.algo, graphs=plan.learner.graphs)
        self._filming: Filming | None = None
        self._video: bytes | None = None
        self._film_at = -math.inf

    def run(self, weights: Weights | None, duration_s: float = math.inf) -> Evaluation | None:
        """New `weights` begin an evaluation, and None continues it."""
        if weights is not None:
            self._begin(weights)
        deadline = time.monotonic() + duration_s
        while (evaluation := self._step()) is None and time.monotonic() < deadline:
            pass
        if self._envs.faults:
            logger.warning("The evaluator dropped an episode: %s", self._envs.faults[-1])
            self._envs.faults.clear()
        return evaluation and replace(evaluation, video=self._video)

    def _begin(self, weights: Weights) -> None:
        self._policy.load(weights.arrays)
        self._evaluator = Evaluator(self._envs, self._policy, self._settings.episodes)
        self._filming = self._video = None
        if self._camera and time.monotonic() >= self._film_at:
            # A policy of its own, since the camera's batch has another size.
            policy = ActingPolicy(self._plan.spec, self._plan.algo)
            policy.load(weights.arrays)
            self._filming = Filming(self._camera, policy)

    def _step(self) -> Evaluation | None:
        if self._filming is None:
            return self._evaluator.step()
        if video := self._filming.step():
            self._filming, self._video = None, video
            self._film_at = time.monotonic() + (self._settings.video_every_s or 0)
        return None

    def close(self) -> None:
        self._envs.close()
        if self._camera:
            self._camera.close()

    leave = close
