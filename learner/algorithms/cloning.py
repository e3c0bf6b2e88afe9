"""Behaviour cloning: supervised learning of the logged actions, whatever they earned."""

import torch
from torch import Tensor

from repertory.learner.algorithm import Algorithm, Batch, Context, Due, Outcome
from repertory.learner.networks import PolicyNetwork, policy_body
from repertory.learner.networks.choices import Choices
from repertory.learner.networks.layers import Observation, policy_view
from repertory.learner.settings import CloningSettings
from repertory.learner.trainable import Trainable
from repertory.protos.spec import MASK, EnvSpec


class ClonedPolicy(PolicyNetwork):
    """Calling it gives the continuous actions [B, A], and the discrete ones' logits [B, S]."""

    def __init__(self, spec: EnvSpec, settings: CloningSettings) -> None:
        super().__init__()
        self.choices = Choices(spec.actions)
        self.body = policy_body(spec, settings, self.choices.amounts + self.choices.options)

    def forward(self, obs: Observation) -> tuple[Tensor, Tensor]:
        outputs, amounts = self.body(policy_view(obs)), self.choices.amounts
        return outputs[:, :amounts].tanh(), outputs[:, amounts:]

    def act(self, obs: Observation, noise_scale: float, generator: torch.Generator) -> Tensor:
        amounts, logits = self(obs)
        if not self.choices.options:
            return amounts
        return self.choices.to_action(self.choices.best(logits, obs.get(MASK)), amounts)


class Cloning(Algorithm):
    Settings = CloningSettings
    Policy = ClonedPolicy
    actions = "any"

    def __init__(self, settings: CloningSettings, context: Context) -> None:
        network = ClonedPolicy(context.spec, settings)
        self.choices = network.choices
        self.policy = Trainable(network, settings, settings.lr, context.device, context.encoder)

    def update(self, batch: Batch, due: Due) -> Outcome:
        (amounts, logits), choices = self.policy(batch.obs), self.choices
        errors = torch.zeros_like(batch.weight)
        if choices.amounts:
            errors = errors + (amounts - batch.action[:, : choices.amounts]).square().mean(1)
        if choices.options:
            logs = choices.log_softmax(logits, batch.obs.get(MASK)).unsqueeze(2)
            errors = errors - choices.joint(logs, choices.of_action(batch.action)).squeeze(1)
        loss = (batch.weight * errors).mean()
        self.policy.minimize(loss)
        return Outcome(errors, {"policy_loss": loss})
