"""The parts from which to write an algorithm of your own, for `--algo module:Class`.

docs/extending.md describes them, and examples/tqc.py uses them.
"""

from repertory.learner.algorithm import Algorithm, Batch, Context, Due, Outcome
from repertory.learner.algorithms.actor_critic import ActorCritic
from repertory.learner.algorithms.ddpg import DDPG
from repertory.learner.algorithms.dqn import DQN
from repertory.learner.algorithms.hybrid_sac import HybridSAC
from repertory.learner.algorithms.sac import SAC, GaussianPolicy, LogTemperature
from repertory.learner.algorithms.td3 import TD3
from repertory.learner.losses import squashed_gaussian, td_loss
from repertory.learner.networks import DeterministicPolicy, PolicyNetwork, critics, policy_body
from repertory.learner.networks.layers import Observation, policy_view
from repertory.learner.settings import (
    AlgorithmSettings,
    CriticSettings,
    DDPGSettings,
    DQNSettings,
    EntropySettings,
    HybridSACSettings,
    SACSettings,
    TD3Settings,
)
from repertory.learner.trainable import Follower, Trainable
from repertory.protos.spec import EnvSpec
from repertory.protos.support.settings import Count, Natural, Positive, Real, ShapesNetworks, Share

__all__ = [
    "DDPG",
    "DQN",
    "SAC",
    "TD3",
    "ActorCritic",
    "Algorithm",
    "AlgorithmSettings",
    "Batch",
    "Context",
    "Count",
    "CriticSettings",
    "DDPGSettings",
    "DQNSettings",
    "DeterministicPolicy",
    "Due",
    "EntropySettings",
    "EnvSpec",
    "Follower",
    "GaussianPolicy",
    "HybridSAC",
    "HybridSACSettings",
    "LogTemperature",
    "Natural",
    "Observation",
    "Outcome",
    "PolicyNetwork",
    "Positive",
    "Real",
    "SACSettings",
    "ShapesNetworks",
    "Share",
    "TD3Settings",
    "Trainable",
    "critics",
    "policy_body",
    "policy_view",
    "squashed_gaussian",
    "td_loss",
]
