"""Policy and critic networks, and their layers."""

from repertory.learner.networks.models import (
    DeterministicPolicy,
    PolicyNetwork,
    critics,
    exploration_noise,
    policy_body,
)
from repertory.learner.networks.users import user_module

__all__ = [
    "DeterministicPolicy",
    "PolicyNetwork",
    "critics",
    "exploration_noise",
    "policy_body",
    "user_module",
]
