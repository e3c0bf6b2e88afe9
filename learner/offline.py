"""What keeps a policy near the actions in its data, where values of others are only guesses."""

from torch import Tensor

from repertory.learner.algorithm import Batch, Context, Metrics
from repertory.learner.networks import DeterministicPolicy
from repertory.learner.networks.choices import Choices
from repertory.learner.settings import ActorCriticSettings
from repertory.learner.trainable import Trainable
from repertory.protos.spec import MASK

# The penalties' weights against values in scaled rewards, at an `algo.conservatism` of 1.
DISTANCE_WEIGHT, SOFTMAX_WEIGHT = 0.3, 0.002
# Of logged actions in one state, in half-ranges; and of the softmax over Q-values.
LEAST_SPREAD, SOFTMAX_TEMPERATURE = 0.01, 0.3


class BehaviorPenalty:
    """A behaviour regulariser for continuous actions: the KL divergence from a Gaussian clone.

    The clone learns beside the policy. Its error tells how widely the logged actions spread in one
    state, and so how far values can be trusted. The policy pays for its squared distance from the
    clone, in units of that spread.
    """

    def __init__(self, settings: ActorCriticSettings, context: Context) -> None:
        clone = DeterministicPolicy(context.spec, settings)
        self._clone = Trainable(clone, settings, settings.lr, context.device)
        self._weight, self._caution = DISTANCE_WEIGHT * settings.conservatism, context.caution

    def __call__(self, batch: Batch, chosen: Tensor) -> tuple[Tensor, Metrics]:
        """For the policy's actions [B, A] in the batch's states. The clone makes a step too."""
        usual = self._clone(batch.obs).tanh()
        variance = (usual - batch.action).square().mean()
        self._clone.minimize(variance)
        distance = (chosen - usual.detach()).square().mean() / (variance.detach() + LEAST_SPREAD**2)
        return self._weight * self._caution * distance, {"action_spread": variance.sqrt()}

    def tensors(self) -> dict[str, Tensor]:
        return self._clone.tensors()


def conservative_penalty(choices: Choices, values: Tensor, batch: Batch) -> Tensor:
    """That of CQL (Kumar et al., 2020), on Q-values [B, S]: how far the logged action's is below
    their soft maximum."""
    logs = choices.log_softmax(values / SOFTMAX_TEMPERATURE, batch.obs.get(MASK))
    taken = choices.joint(logs.unsqueeze(2), choices.of_action(batch.action)).squeeze(1)
    return -SOFTMAX_WEIGHT * (batch.weight * taken).mean()
