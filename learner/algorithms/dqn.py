"""DQN (Mnih et al., 2015), with each of Rainbow's additions (Hessel et al., 2018) as a switch.

With several discrete actions, each has a head, and the Q-value is the mean of theirs, as in
DecQN (Seyde et al., 2023).
"""

from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from repertory.learner.algorithm import Algorithm, Batch, Context, Due, Outcome
from repertory.learner.networks import PolicyNetwork, user_module
from repertory.learner.networks.choices import Choices
from repertory.learner.networks.encoders import Encoder
from repertory.learner.networks.layers import (
    Dense,
    Mlp,
    NoisyDense,
    Observation,
    policy_view,
)
from repertory.learner.offline import conservative_penalty
from repertory.learner.settings import DQNSettings
from repertory.learner.trainable import Follower, Trainable
from repertory.learner.values import make_values
from repertory.protos.spec import MASK, EnvSpec


class QNetwork(PolicyNetwork):
    """DQN's Q-network. Calling it gives [B, options, K]: K logits, or one value. A user's module is
    its torso."""

    def __init__(self, spec: EnvSpec, settings: DQNSettings) -> None:
        super().__init__()
        self._dueling, self._temperature = settings.dueling, settings.softmax_temperature
        self._outputs = settings.atoms or 1
        self.has_noise = False
        self.choices = Choices(spec.actions)
        self.torso: nn.Module
        if settings.policy:
            features, *hidden = settings.hidden
            self.torso = user_module(settings.policy, "algo.policy", spec.shapes, features)
        else:
            motion = settings.encoder == "small"
            self.torso = Encoder(spec.shapes, spec, settings.encoder, motion)
            features, hidden = self.torso.size, list(settings.hidden)
        outputs = (self.choices.options + settings.dueling) * self._outputs
        layer = partial(NoisyDense, sigma=settings.noisy_sigma) if settings.noisy else Dense
        widths = features, *hidden, outputs
        self.head = Mlp(widths, settings, settings.layer_norm, layer, settings.residual)

    def forward(self, obs: Observation) -> Tensor:
        outputs = self.head(self.torso(policy_view(obs))).unflatten(1, (-1, self._outputs))
        if not self._dueling:
            return outputs
        return self.choices.dueling(*outputs.split([1, self.choices.options], dim=1))

    def choose(self, outputs: Tensor, obs: Observation, generator: torch.Generator) -> Tensor:
        """[B, options, K] → [B, P] legal ones. Only the order of evenly spaced atoms matters."""
        if self._outputs == 1:
            values = outputs.squeeze(2)
            if self._temperature:
                values = values + self._temperature * _gumbel_like(values, generator)
            return self.choices.best(values, obs.get(MASK))
        ranks = torch.arange(self._outputs, dtype=outputs.dtype, device=outputs.device)
        return self.choices.best(outputs.softmax(2) @ ranks, obs.get(MASK))

    def redraw(self, generator: torch.Generator, scale: float = 1.0) -> None:
        self.has_noise = bool(scale)
        for layer in self.head.layers:
            if isinstance(layer, NoisyDense):
                layer.redraw(generator, scale)

    def act(self, obs: Observation, noise_scale: float, generator: torch.Generator) -> Tensor:
        if noise_scale or self.has_noise:
            self.redraw(generator, noise_scale)
        return self.choices.to_action(self.choose(self(obs), obs, generator))


def _gumbel_like(values: Tensor, generator: torch.Generator) -> Tensor:
    """The largest of values with this noise added is a draw from their softmax."""
    if torch.compiler.is_exporting():  # A model brings its own generator.
        uniform = torch.rand_like(values)
    else:
        uniform = torch.empty_like(values).uniform_(generator=generator)
    return -(-uniform.clamp(1e-20, 1 - 1e-7).log()).log()


class DQN(Algorithm):
    Settings = DQNSettings
    Policy = QNetwork
    actions = "discrete"

    def __init__(self, settings: DQNSettings, context: Context) -> None:
        self.settings, self.context = settings, context
        self.values = make_values(settings, settings.loss, context.reward_scale)
        network = QNetwork(context.spec, settings)
        network.has_noise = True  # As every update leaves it.
        self.choices = network.choices
        self.policy = Trainable(network, settings, settings.lr, context.device, context.encoder)
        self.target_policy = Follower(self.policy, settings.tau)

    def calibrate(self, reward: Tensor, discount: Tensor) -> None:
        self.values.calibrate(reward, discount)

    def update(self, batch: Batch, due: Due) -> Outcome:
        online, target = (cast(QNetwork, net.module) for net in (self.policy, self.target_policy))
        online.redraw(self.context.generator)
        target.redraw(self.context.generator)
        with torch.no_grad():
            next_outputs = target(batch.next_obs)
            choosing = online(batch.next_obs) if self.settings.double else next_outputs
            chosen = online.choose(choosing, batch.next_obs, self.context.generator)
            if self.settings.munchausen:
                # A state's soft value is any action's Q, less its scaled log-probability.
                soft = -self._scaled_log_policy(batch.next_obs, next_outputs, chosen)
                bonus = self._munchausen_bonus(batch.obs, target(batch.obs), batch.action)
                batch = batch._replace(reward=batch.reward + bonus).with_bonus(soft)
            next_outputs = self.choices.joint(next_outputs, chosen)

        of_options = self.policy(batch.obs)
        outputs = self._taken(of_options, batch.action)
        errors, metrics = self.values.loss(outputs, next_outputs, batch)
        loss = (batch.weight * errors).mean()
        if weight := self.settings.conservatism:
            penalty = conservative_penalty(self.choices, self.values.mean(of_options), batch)
            loss = loss + weight * self.context.caution * penalty
        self.policy.minimize(loss)

        if due.targets:
            self.target_policy.follow()
        metrics |= {"critic_loss": loss, "q": self.values.mean(outputs.detach()).mean()}
        return Outcome(errors, metrics)

    def q(self, obs: Observation, action: Tensor) -> Tensor:
        outputs = self.policy(obs)
        q = self.values.mean(self._taken(outputs, action))
        return q - self._munchausen_bonus(obs, outputs, action) if self.settings.munchausen else q

    def _munchausen_bonus(self, obs: Observation, outputs: Tensor, action: Tensor) -> Tensor:
        """Of Vieillard et al. (2020). → [B]."""
        logs = self._scaled_log_policy(obs, outputs, self.choices.of_action(action))
        return self.settings.munchausen * logs.clamp(min=-1)

    def _scaled_log_policy(self, obs: Observation, outputs: Tensor, taken: Tensor) -> Tensor:
        """t·log π, where π is the softmax of Q / t. → [B]."""
        temperature = self.settings.munchausen_temperature
        logs = self.choices.log_softmax(self.values.mean(outputs) / temperature, obs.get(MASK))
        return temperature * self.choices.joint(logs.unsqueeze(2), taken).squeeze(1)

    def _taken(self, outputs: Tensor, action: Tensor) -> Tensor:
        """[B, options, K] → [B, K]."""
        return self.choices.joint(outputs, self.choices.of_action(action))
