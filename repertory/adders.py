"""Chooses the adder that a plan asks for."""

import numpy as np

from repertory.actors.adders import Adder
from repertory.actors.adders.hindsight import HindsightAdder
from repertory.actors.adders.n_step import NStepAdder
from repertory.actors.adders.sequences import SequenceAdder
from repertory.actors.envs.environments import Environments
from repertory.config.plan import Workload
from repertory.learner.sizes import sequence_layout


def plain_adder(plan: Workload, streams: int, shares_frames: bool = False) -> Adder:
    """One that needs no environment."""
    if layout := sequence_layout(plan.spec, plan.algo):
        return SequenceAdder(layout, plan.algo.stored_gamma, streams)
    return NStepAdder(plan.algo, streams, shares_frames)


def actors_adder(plan: Workload, envs: Environments, rng: np.random.Generator) -> Adder:
    adder = plain_adder(plan, envs.size, shares_frames=not plan.replay.hindsight)
    if goals := plan.replay.hindsight:
        return HindsightAdder(adder, envs, goals, plan.algo.stored_gamma, rng)
    return adder
