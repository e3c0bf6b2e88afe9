"""DQN (Mnih et al., 2015), with each of Rainbow's additions (Hessel et al., 2018) as a switch."""

from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from learner.algorithm import Algorithm, Batch, Context, Due, Outcome
from learner.networks import PolicyNetwork, user_module
from learner.networks.layers import Dense, Encoder, Mlp, NoisyDense, Observation
from learner.settings import DQNSettings
from learner.trainable import Follower, Trainable
from learner.values import make_values
from protos.spec import EnvSpec


class QNetwork(PolicyNetwork):
    """Calling it gives [B, actions, K]: K logits, or one value. A user's module is its torso."""

    def __init__(self, spec: EnvSpec, settings: DQNSettings) -> None:
        super().__init__()
        self._dueling = settings.dueling
        self._outputs = settings.atoms or 1
        self._has_noise = False
        self.torso: nn.Module
        if settings.policy:
            features, *hidden = settings.hidden
            self.torso = user_module(settings.policy, "algo.policy", spec, features)
        else:
            self.torso = Encoder(spec.shapes)
            features, hidden = self.torso.size, list(settings.hidden)
        outputs = (spec.actions.size + settings.dueling) * self._outputs
        layer = partial(NoisyDense, sigma=settings.noisy_sigma) if settings.noisy else Dense
        self.head = Mlp((features, *hidden, outputs), settings, settings.layer_norm, layer)

    def forward(self, obs: Observation) -> Tensor:
        outputs = self.head(self.torso(obs)).unflatten(1, (-1, self._outputs))
        if not self._dueling:
            return outputs
        value, advantages = outputs.split([1, outputs.shape[1] - 1], dim=1)
        return advantages + (value - advantages.mean(1, keepdim=True))

    def best_action(self, outputs: Tensor) -> Tensor:
        """[B, actions, K] → [B]. The order of evenly spaced atoms is all that matters."""
        if self._outputs == 1:
            return outputs.squeeze(2).argmax(1)
        ranks = torch.arange(self._outputs, dtype=outputs.dtype, device=outputs.device)
        return (outputs.softmax(2) @ ranks).argmax(1)

    def redraw(self, generator: torch.Generator, scale: float = 1.0) -> None:
        self._has_noise = bool(scale)
        for layer in self.head.layers:
            if isinstance(layer, NoisyDense):
                layer.redraw(generator, scale)

    def act(self, obs: Observation, noise_scale: float, generator: torch.Generator) -> Tensor:
        if noise_scale or self._has_noise:
            self.redraw(generator, noise_scale)
        return self.best_action(self(obs))


class DQN(Algorithm):
    Settings = DQNSettings
    Policy = QNetwork
    actions = "discrete"

    def __init__(self, settings: DQNSettings, context: Context) -> None:
        self.settings, self.context = settings, context
        self.values = make_values(settings, settings.loss, context.reward_scale)
        self.policy = Trainable(
            QNetwork(context.spec, settings), settings, settings.lr, context.device
        )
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
            next_outputs = _select(next_outputs, online.best_action(choosing))

        outputs = _select(online(batch.obs), batch.action)
        errors, metrics = self.values.loss(outputs, next_outputs, batch)
        loss = (batch.weight * errors).mean()
        self.policy.minimize(loss)

        if due.targets:
            self.target_policy.follow()
        metrics |= {"critic_loss": loss, "q": self.values.mean(outputs.detach()).mean()}
        return Outcome(errors, metrics)


def _select(outputs: Tensor, action: Tensor) -> Tensor:
    """[B, actions, K] and [B] → [B, K]."""
    return outputs.gather(1, action[:, None, None].expand(-1, 1, outputs.shape[2])).squeeze(1)
