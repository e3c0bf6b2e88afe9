"""The config's sections as classes, for editors and type checkers. Mappings do as well.

Config(env=Env(id="Pendulum-v1"), algo=TD3(lr=3e-4), run=Run(env_steps=50_000))
"""

from repertory.actors.settings import EnvSettings as Env
from repertory.actors.settings import ExplorationSettings as Exploration
from repertory.config.sections import ActorsSection as Actors
from repertory.config.sections import CheckpointSection as Checkpoint
from repertory.config.sections import ClusterSection as Cluster
from repertory.config.sections import EvalSection as Eval
from repertory.config.sections import LearnerSection as Learner
from repertory.config.sections import MetricsSection as Metrics
from repertory.config.sections import PacingSection as Pacing
from repertory.config.sections import ReplaySection as Replay
from repertory.config.sections import RunSection as Run
from repertory.learner.settings import DDPGSettings as DDPG
from repertory.learner.settings import DQNSettings as DQN
from repertory.learner.settings import HybridSACSettings as HybridSAC
from repertory.learner.settings import SACSettings as SAC
from repertory.learner.settings import TD3Settings as TD3

__all__ = [
    "DDPG",
    "DQN",
    "SAC",
    "TD3",
    "Actors",
    "Checkpoint",
    "Cluster",
    "Env",
    "Eval",
    "Exploration",
    "HybridSAC",
    "Learner",
    "Metrics",
    "Pacing",
    "Replay",
    "Run",
]
