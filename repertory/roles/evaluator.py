"""The evaluator's role: it scores weights on environments of its own, and films an episode."""

import logging
import math
import time
from dataclasses import replace

from repertory.actors.envs.closing import closed_on_error
from repertory.actors.envs.environments import Expected
from repertory.actors.evaluator import Evaluation, Evaluator
from repertory.actors.settings import Training
from repertory.actors.video import Camera, Filming
from repertory.learner.acting import ActingPolicy, RolloutPolicy
from repertory.learner.networks.users import import_networks
from repertory.opponents import Opponents, named_player
from repertory.protos.data import Weights, split_opponents
from repertory.roles.parts import RolloutPlan

logger = logging.getLogger(__name__)


class EvaluatorRole:
    """Works on one evaluation at a time, over as many turns as that takes."""

    def __init__(self, plan: RolloutPlan, life: int = 0) -> None:
        self._plan, self._settings = plan, plan.eval
        import_networks(plan.algo)
        for name in set(plan.eval.opponents) - {"past"}:  # So that a wrong name is told at once.
            named_player(name)
        self._camera, expected = None, Expected(plan.spec, "training")
        env = plan.env.for_evaluation(plan.eval)
        if plan.eval.video_every_s:
            rng, steps = plan.rng("evaluator", 1, life), plan.eval.video_steps
            self._camera = Camera(env, rng, steps, expected, copy_index=plan.eval.envs)
        training = Training(max(1, plan.first_actors), plan.actors.envs)
        with closed_on_error(self._camera):
            rng = plan.rng("evaluator", life=life)
            self._evaluator = Evaluator(env, plan.eval, training, rng, expected)
        with closed_on_error(self):
            self._policy = RolloutPolicy(plan.spec, plan.algo, graphs=plan.learner.graphs)
        self._opponents = Opponents.compiled(plan, rng)
        self._filming: Filming | None = None
        self._video: bytes | None = None
        self._film_at = -math.inf

    def run(
        self,
        weights: Weights | None,
        duration_s: float = math.inf,
        training: Training | None = None,
        plan: RolloutPlan | None = None,
    ) -> Evaluation | None:
        """New `weights` begin an evaluation, and None continues it. With them come what training
        has had so far, and the `plan` as it is by now."""
        if weights is not None:
            self._follow(plan or self._plan)
            self._begin(weights, training or Training(1, self._plan.actors.envs))
        deadline = time.monotonic() + duration_s
        while (evaluation := self._step()) is None and time.monotonic() < deadline:
            pass
        if self._evaluator.faults:
            logger.warning("The evaluator dropped an episode: %s", self._evaluator.faults[-1])
            self._evaluator.faults.clear()
        return evaluation and replace(evaluation, video=self._video)

    def _follow(self, plan: RolloutPlan) -> None:
        self._plan, env = plan, plan.env.for_evaluation(plan.eval)
        self._evaluator.follow(env, plan.eval)
        if self._camera:
            self._camera.envs.set_attributes(env.attributes)

    def _begin(self, weights: Weights, training: Training) -> None:
        own, past = split_opponents(weights.arrays)
        self._policy.load(own)
        matches = self._opponents.matches(self._plan.eval, past) if self._plan.spec.game else None
        self._steps = self._evaluator.evaluation(self._policy, training, matches)
        self._filming = self._video = None
        if self._camera and time.monotonic() >= self._film_at:
            # A policy of its own, since the camera's batch has another size.
            policy = ActingPolicy(self._plan.spec, self._plan.algo)
            policy.load(own)
            self._filming = Filming(self._camera, policy)

    def _step(self) -> Evaluation | None:
        if self._filming is None:
            return next(self._steps)
        if video := self._filming.step():
            self._filming, self._video = None, video
            self._film_at = time.monotonic() + (self._settings.video_every_s or 0)
        return None

    def close(self) -> None:
        self._evaluator.close()
        if self._camera:
            self._camera.close()

    leave = close
