"""What keeps a policy near the actions in its data, where values of others are only guesses."""

import math

import torch
from torch import Tensor

from repertory.learner.algorithm import Batch, Context, Metrics
from repertory.learner.networks import DeterministicPolicy
from repertory.learner.networks.choices import Choices
from repertory.learner.settings import ActorCriticSettings
from repertory.learner.trainable import Trainable
from repertory.protos.spec import MASK

# The most that the logarithm of the penalty's weight moves in one update, and its range.
WEIGHT_STEP, LOG_WEIGHT_RANGE = 0.005, (math.log(1e-4), math.log(1e3))
# Of the softmax over Q-values, in scaled rewards.
CONSERVATIVE_TEMPERATURE = 0.1


class TrustRegion:
    """A behaviour constraint for continuous actions, whose weight tunes itself.

    A clone of the data learns beside the policy. Its error tells how widely the logged actions
    spread in one state, and so how far values can be trusted. The policy pays for its squared
    distance from the clone, at the weight which holds that distance at `trust_radius` spreads.
    """

    def __init__(self, settings: ActorCriticSettings, context: Context) -> None:
        assert settings.trust_radius
        clone = DeterministicPolicy(context.spec, settings)
        self._clone = Trainable(clone, settings, settings.lr, context.device)
        self._radius, self._caution = settings.trust_radius, context.caution
        self._log_weight = torch.zeros((), device=context.device)

    def penalty(self, batch: Batch, chosen: Tensor) -> tuple[Tensor, Metrics]:
        """For the policy's actions [B, A] in the batch's states. The clone makes a step too."""
        usual = self._clone(batch.obs).tanh()
        spread = (usual - batch.action).square().mean()
        self._clone.minimize(spread)
        distance = (chosen - usual.detach()).square().mean()
        allowed = spread.detach() * (self._radius / self._caution).square()
        excess = (distance.detach() - allowed) / (distance.detach() + allowed + 1e-12)
        self._log_weight.add_(WEIGHT_STEP * excess).clamp_(*LOG_WEIGHT_RANGE)
        weight = self._log_weight.exp()
        return weight * distance, {"trust_weight": weight, "action_spread": spread.sqrt()}

    def tensors(self) -> dict[str, Tensor]:
        return self._clone.tensors() | {"log_weight": self._log_weight}


def conservative_penalty(choices: Choices, values: Tensor, batch: Batch) -> Tensor:
    """That of CQL (Kumar et al., 2020), on Q-values [B, S]: how far the logged action's is below
    their soft maximum. → [B]."""
    logs = choices.log_softmax(values / CONSERVATIVE_TEMPERATURE, batch.obs.get(MASK))
    taken = choices.joint(logs.unsqueeze(2), choices.of_action(batch.action)).squeeze(1)
    return -CONSERVATIVE_TEMPERATURE * taken
