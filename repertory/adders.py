"""Chooses the adder that a config asks for."""

import numpy as np

from repertory.actors.adders.adder import Adder
from repertory.actors.adders.hindsight import HindsightAdder
from repertory.actors.adders.n_step import NStepAdder
from repertory.actors.adders.sequences import SequenceAdder
from repertory.actors.envs.environments import Environments
from repertory.config.schema import Config
from repertory.learner.sizes import sequence_layout
from repertory.protos.spec import EnvSpec


def plain_adder(config: Config, spec: EnvSpec, streams: int) -> Adder:
    """One that needs no environment."""
    if layout := sequence_layout(spec, config.algorithm):
        return SequenceAdder(layout, config.algorithm.gamma, streams)
    return NStepAdder(config.algorithm, streams)


def actors_adder(config: Config, envs: Environments, rng: np.random.Generator) -> Adder:
    adder = plain_adder(config, envs.spec, envs.size)
    if goals := config.replay.hindsight:
        return HindsightAdder(adder, envs, goals, config.algorithm.gamma, rng)
    return adder
