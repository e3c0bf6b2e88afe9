"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math

import torch
from torch import Tensor, nn

from learner.algorithm import Algorithm, Batch, Context, Due, Outcome
from learner.losses import squashed_gaussian, td_loss
from learner.networks import PolicyNetwork, critics, policy_body
from learner.networks.layers import Observation, policy_view
from learner.settings import SACSettings
from learner.trainable import Follower, Trainable
from protos.spec import EnvSpec

LOG_STD_RANGE = (-20.0, 2.0)
LOG_TEMPERATURE_RANGE = (-16.0, 2.0)


class GaussianPolicy(PolicyNetwork):
    """Calling it gives the mean and log deviation before tanh, each [B, A]."""

    def __init__(self, spec: EnvSpec, settings: SACSettings) -> None:
        super().__init__()
        self.body = policy_body(spec, settings, 2 * spec.actions.size)

    def forward(self, obs: Observation) -> tuple[Tensor, Tensor]:
        mean, log_std = self.body(policy_view(obs)).chunk(2, dim=1)
        return mean, nn.functional.hardtanh(log_std, *LOG_STD_RANGE)

    def act(self, obs: Observation, noise_scale: float, generator: torch.Generator) -> Tensor:
        mean, log_std = self(obs)
        if noise_scale:
            noise = torch.empty_like(mean).normal_(std=noise_scale, generator=generator)
            mean = torch.addcmul(mean, log_std.exp(), noise)
        return mean.tanh()


class LogTemperature(nn.Module):
    def __init__(self, temperature: float | list[float]) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.tensor(temperature, dtype=torch.float64).log().float())

    def forward(self) -> Tensor:
        return self.value


class SAC(Algorithm):
    Settings = SACSettings
    Policy = GaussianPolicy
    actions = "continuous"

    def __init__(self, settings: SACSettings, context: Context) -> None:
        self.settings, self.context = settings, context
        spec, device = context.spec, context.device
        self.policy = Trainable(GaussianPolicy(spec, settings), settings, settings.lr, device)
        critic_lr = settings.critic_lr or settings.lr
        self.critic = Trainable(critics(spec, settings, members=2), settings, critic_lr, device)
        self.target_critic = Follower(self.critic, settings.tau)
        self.target_policy = Follower(self.policy, settings.tau) if settings.target_policy else None
        first, lr = LogTemperature(settings.temperature), settings.temperature_lr or settings.lr
        self.log_temperature = Trainable(first, settings, lr, device)
        given = settings.target_entropy
        self.target_entropy = -spec.actions.size if given is None else given

    def reapply_settings(self) -> None:
        if not self.settings.learn_temperature:
            self.log_temperature.flat.fill_(math.log(self.settings.temperature))

    def update(self, batch: Batch, due: Due) -> Outcome:
        settings = self.settings
        with torch.no_grad():
            temperature = self.log_temperature().exp()
            next_policy = self.target_policy or self.policy
            next_action, next_log_prob = self._draw(next_policy, batch.next_obs)
            next_q = self.target_critic(batch.next_obs, next_action).squeeze(2).amin(0)
            next_value = next_q - temperature * next_log_prob
            target = torch.addcmul(batch.reward, batch.discount, next_value)

        q = self.critic(batch.obs, batch.action).squeeze(2)
        errors = td_loss(q, target, settings.loss).sum(0)
        critic_loss = (batch.weight * errors).mean()
        self.critic.minimize(critic_loss)

        action, log_prob = self._draw(self.policy, batch.obs)
        judge = self.target_critic if settings.policy_through_target else self.critic
        policy_q = judge(batch.obs, action).squeeze(2).min(0).values
        policy_loss = (temperature * log_prob - policy_q).mean()
        self.policy.minimize(policy_loss)

        entropy = -log_prob.detach().mean()
        if settings.learn_temperature:
            self.log_temperature.minimize(self.log_temperature() * (entropy - self.target_entropy))
            self.log_temperature.flat.clamp_(*LOG_TEMPERATURE_RANGE)

        if due.targets:
            self.target_critic.follow()
            if self.target_policy:
                self.target_policy.follow()
        metrics = {"critic_loss": critic_loss, "policy_loss": policy_loss, "q": q.detach().mean()}
        return Outcome(errors, metrics | {"temperature": temperature, "entropy": entropy})

    def q(self, obs: Observation, action: Tensor) -> Tensor:
        return self.critic(obs, action).squeeze(2).mean(0)

    def _draw(self, policy: Trainable | Follower, obs: Observation) -> tuple[Tensor, Tensor]:
        mean, log_std = policy(obs)
        return squashed_gaussian(mean, log_std, self.context.noise_like(mean))
