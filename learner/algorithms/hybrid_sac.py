"""Soft actor-critic for hybrid (discrete and continuous) actions, after Delalleau et al. (2019).

The critic takes the continuous action, and gives a value for each discrete option. Unlike the
paper's, the policy picks its continuous action after its discrete one, and learns good continuous
actions for options that it does not prefer. Otherwise an option would be judged by another's
continuous action, and the first to lead would keep its lead.
"""

import math
from typing import cast

import torch
from torch import Tensor, nn

from repertory.learner.algorithm import Algorithm, Batch, Context, Due, Metrics, Outcome
from repertory.learner.algorithms.sac import LOG_STD_RANGE, EntropyTarget, LogTemperature
from repertory.learner.losses import squashed_gaussian, td_loss
from repertory.learner.networks import PolicyNetwork, critics, exploration_noise, policy_body
from repertory.learner.networks.choices import Choices
from repertory.learner.networks.layers import Mlp, Observation, policy_view
from repertory.learner.settings import HybridSACSettings
from repertory.learner.sizes import body_outputs, critic_outputs
from repertory.learner.trainable import Follower, Trainable
from repertory.protos.spec import MASK, EnvSpec

# The share of exploring steps that choose at random. A softmax alone all but drops an option that
# starts badly, and the critics then never see enough of it to learn better.
RANDOM_CHOICE_SHARE = 0.1


class HybridPolicy(PolicyNetwork):
    """The policy network. Calling it gives each discrete option's advantage [B, S], and features
    [B, H] for the continuous actions.

    It explores by a softmax of the advantages at `temperature`, and now and then at random.
    """

    temperature: Tensor

    def __init__(self, spec: EnvSpec, settings: HybridSACSettings) -> None:
        super().__init__()
        self.choices, outputs = Choices(spec.actions), body_outputs(spec, settings)
        self.body = policy_body(spec, settings, outputs)
        widths = outputs, settings.hidden[-1], 2 * spec.actions.amounts
        self.head = Mlp(widths, settings, settings.layer_norm) if spec.actions.amounts else None
        self.register_buffer("temperature", torch.tensor(settings.temperature))

    def forward(self, obs: Observation) -> tuple[Tensor, Tensor]:
        outputs = self.body(policy_view(obs))
        return outputs[:, : self.choices.options], outputs[:, self.choices.options :]

    def amounts(self, features: Tensor, chosen: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Continuous actions [B, A] for these discrete ones [B, P], and their log-density [B]."""
        if self.head is None:
            return noise, noise.new_zeros(noise.shape[0])
        outputs = self.head(torch.cat([features, self.choices.one_hot(chosen)], dim=1))
        mean, log_std = outputs.chunk(2, dim=1)
        return squashed_gaussian(mean, nn.functional.hardtanh(log_std, *LOG_STD_RANGE), noise)

    def act(self, obs: Observation, noise_scale: float, generator: torch.Generator) -> Tensor:
        advantages, features = self(obs)
        noise = features.new_zeros(features.shape[0], self.choices.amounts)
        if noise_scale:
            uniform = torch.empty(advantages.shape).uniform_(1e-9, 1, generator=generator)
            gumbel = -(-uniform.log()).log()
            dice = torch.empty(len(advantages), 1).uniform_(generator=generator)
            advantages = advantages * (dice >= noise_scale * RANDOM_CHOICE_SHARE)
            advantages = advantages + noise_scale * self.temperature * gumbel
            if self.head is not None:
                noise = exploration_noise(obs, noise, noise_scale, generator)
        chosen = self.choices.best(advantages, obs.get(MASK))
        return self.choices.to_action(chosen, self.amounts(features, chosen, noise)[0])


class HybridSAC(Algorithm):
    Settings = HybridSACSettings
    Policy = HybridPolicy
    actions = "mixed"

    def __init__(self, settings: HybridSACSettings, context: Context) -> None:
        self.settings, self.context = settings, context
        self.policy_period = settings.policy_period
        spec, device = context.spec, context.device
        self.policy = Trainable(HybridPolicy(spec, settings), settings, settings.lr, device)
        self.network = cast(HybridPolicy, self.policy.module)
        self.choices = self.network.choices
        critic = critics(spec, settings, members=2, outputs=critic_outputs(spec, settings))
        critic_lr = settings.critic_lr or settings.lr
        self.critic = Trainable(critic, settings, critic_lr, device, upstream=context.encoder)
        self.target_critic = Follower(self.critic, settings.tau)
        # The temperatures of the continuous actions and of the discrete ones.
        first, lr = LogTemperature([settings.temperature] * 2), settings.temperature_lr
        self.log_temperature = Trainable(first, settings, lr or settings.lr, device)
        self.target = EntropyTarget(settings, spec.actions.amounts, device)

    def follow_settings(self, settings: HybridSACSettings) -> None:
        self.target.follow(settings)

    def reapply_settings(self) -> None:
        if not self.settings.learn_temperature:
            self.log_temperature.flat.fill_(math.log(self.settings.temperature))
            self.network.temperature.fill_(self.settings.temperature)

    def update(self, batch: Batch, due: Due) -> Outcome:
        settings, network, choices = self.settings, self.network, self.choices
        with torch.no_grad():
            temperature = self.log_temperature()[0].exp()
            advantages, features = network(batch.next_obs)
            chosen = choices.best(advantages, batch.next_obs.get(MASK))
            amounts, log_prob = network.amounts(features, chosen, self._noise(batch))
            next_q = self._values(self.target_critic, batch.next_obs, chosen, amounts).amin(1)
            target = torch.addcmul(batch.reward, batch.discount, next_q - temperature * log_prob)

        q = self._values(self.critic, batch.obs, *self._split(batch.action)).T
        errors = td_loss(q, target, settings.loss).sum(0)
        critic_loss = (batch.weight * errors).mean()
        self.critic.minimize(critic_loss)
        metrics = {"critic_loss": critic_loss, "q": q.detach().mean()}

        if due.policy:
            metrics |= self._improve_policy(batch, temperature)
        if due.targets:
            self.target_critic.follow()
        return Outcome(errors, metrics)

    def q(self, obs: Observation, action: Tensor) -> Tensor:
        return self._values(self.critic, obs, *self._split(action)).mean(1)

    def _improve_policy(self, batch: Batch, temperature: Tensor) -> Metrics:
        """The preferred options meet random legal ones, each with its own continuous action."""
        choices, mask, noise = self.choices, batch.obs.get(MASK), self._noise(batch)
        advantages, features = self.network(batch.obs)
        own = choices.best(advantages.detach(), mask)
        rival = choices.best(self.context.noise_like(advantages.detach().contiguous()), mask)
        own_q, own_log_prob = self._try(batch.obs, features, own, noise)
        rival_q, rival_log_prob = self._try(batch.obs, features, rival, noise)
        amount_loss = (temperature * (own_log_prob + rival_log_prob) - own_q - rival_q).mean() / 2
        table = advantages.unsqueeze(2)
        lead = (choices.joint(table, own) - choices.joint(table, rival)).squeeze(1)
        policy_loss = amount_loss + td_loss(lead, (own_q - rival_q).detach(), "huber").mean()
        self.policy.minimize(policy_loss)

        entropy = -own_log_prob.detach().mean()
        if self.settings.learn_temperature:
            self._adjust_temperatures(entropy, advantages.detach(), mask)
        return {"policy_loss": policy_loss, "temperature": temperature, "entropy": entropy}

    def _values(
        self, critic: Trainable | Follower, obs: Observation, chosen: Tensor, amounts: Tensor
    ) -> Tensor:
        """→ [B, 2], from both critics."""
        outputs = critic(obs, amounts).permute(1, 2, 0)
        values = self.choices.dueling(*outputs.split([1, self.choices.options], dim=1))
        return self.choices.joint(values, chosen)

    def _try(
        self, obs: Observation, features: Tensor, chosen: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The value [B] of these discrete actions with the policy's continuous ones, and the
        log-density [B] of the latter."""
        amounts, log_prob = self.network.amounts(features, chosen, noise)
        return self._values(self.critic, obs, chosen, amounts).min(1).values, log_prob

    def _adjust_temperatures(
        self, entropy: Tensor, advantages: Tensor, mask: Tensor | None
    ) -> None:
        choice_entropy = self.choices.entropy(advantages / self.network.temperature, mask).mean()
        most = self.choices.entropy(torch.zeros_like(advantages), mask).mean()
        excess = entropy - self.target.entropy, choice_entropy - self.settings.choice_entropy * most
        self.log_temperature.minimize((self.log_temperature() * torch.stack(excess)).sum())
        self.target.confine(self.log_temperature)
        self.network.temperature.copy_(self.log_temperature.flat[1].exp())

    def _split(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """An internal action → its discrete part [B, P] and its continuous part [B, A]."""
        amounts = action.reshape(len(action), -1)[:, : self.choices.amounts].float()
        return self.choices.of_action(action), amounts

    def _noise(self, batch: Batch) -> Tensor:
        noise = batch.reward.new_empty(len(batch.reward), self.choices.amounts)
        return self.context.noise_like(noise) if self.choices.amounts else noise
