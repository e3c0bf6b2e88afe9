"""The parts from which to write an algorithm of your own, for `--algo module:Class`.

docs/own-algorithm.md describes them, and examples/tqc.py uses them.
"""

from learner.algorithm import Algorithm, Batch, Context, Due, Outcome
from learner.algorithms.actor_critic import ActorCritic
from learner.algorithms.ddpg import DDPG
from learner.algorithms.dqn import DQN
from learner.algorithms.hybrid_sac import HybridSAC
from learner.algorithms.sac import SAC, GaussianPolicy, LogTemperature
from learner.algorithms.td3 import TD3
from learner.losses import squashed_gaussian, td_loss
from learner.networks import DeterministicPolicy, PolicyNetwork, critics, policy_body
from learner.networks.layers import Observation, policy_view
from learner.settings import (
    AlgorithmSettings,
    CriticSettings,
    DDPGSettings,
    DQNSettings,
    EntropySettings,
    HybridSACSettings,
    SACSettings,
    TD3Settings,
)
from learner.trainable import Follower, Trainable
from protos.spec import EnvSpec
from protos.support.settings import Count, Natural, Positive, Real, ShapesNetworks, Share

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
