"""Policy and critic networks, and their layers."""

from learner.networks.models import (
    DeterministicPolicy,
    PolicyNetwork,
    critics,
    policy_body,
)
from learner.networks.users import user_module

__all__ = ["DeterministicPolicy", "PolicyNetwork", "critics", "policy_body", "user_module"]
