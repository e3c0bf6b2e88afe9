"""Truncated quantile critics (Kuznetsov et al., 2020), as an algorithm of your own.

repertory train --env Pendulum-v1 --algo tqc:TQC --env-steps 30000
"""

from typing import Annotated

import torch
from torch import Tensor, nn

from repertory import algorithms as rl


class TQCSettings(rl.EntropySettings):
    critics: Annotated[rl.Count, rl.ShapesNetworks] = 2
    quantiles: Annotated[rl.Count, rl.ShapesNetworks] = 25
    # For each critic, this many of the highest target quantiles are left out.
    dropped: rl.Natural = 2
    batch_size: rl.Count = 128


class TQC(rl.Algorithm):
    Settings = TQCSettings
    Policy = rl.GaussianPolicy
    actions = "continuous"

    def __init__(self, settings: TQCSettings, context: rl.Context) -> None:
        spec, device, count = context.spec, context.device, settings.quantiles
        self.context, self.policy_period = context, settings.policy_period
        self.policy = rl.Trainable(self.Policy(spec, settings), settings, settings.lr, device)
        critic, lr = rl.critics(spec, settings, settings.critics, count), settings.critic_lr
        self.critic = rl.Trainable(critic, settings, lr or settings.lr, device, context.encoder)
        self.target_critic = rl.Follower(self.critic, settings.tau)
        first, lr = rl.LogTemperature(settings.temperature), settings.temperature_lr
        self.log_temperature = rl.Trainable(first, settings, lr or settings.lr, device)
        given, self.learns_temperature = settings.target_entropy, settings.learn_temperature
        self.target_entropy = -spec.actions.size if given is None else given
        self.kept = settings.critics * max(1, count - settings.dropped)
        self.levels = (torch.arange(count, device=device)[:, None] + 0.5) / count

    def update(self, batch: rl.Batch, due: rl.Due) -> rl.Outcome:
        with torch.no_grad():
            temperature = self.log_temperature().exp()
            next_action, next_log_prob = self.draw(batch.next_obs)
            pooled = self.target_critic(batch.next_obs, next_action).transpose(0, 1).flatten(1)
            soft = pooled.sort(1).values[:, : self.kept] - temperature * next_log_prob[:, None]
            target = batch.reward[:, None] + batch.discount[:, None] * soft  # [B, kept]

        quantiles = self.critic(batch.obs, batch.action)  # [critics, B, quantiles]
        misses = target[:, None, :] - quantiles[..., None]
        huber = nn.functional.huber_loss(misses, torch.zeros_like(misses), reduction="none")
        errors = (torch.where(misses < 0, 1 - self.levels, self.levels) * huber).mean((0, 2, 3))
        critic_loss = (batch.weight * errors).mean()
        self.critic.minimize(critic_loss)
        metrics = {"critic_loss": critic_loss, "q": quantiles.mean()}

        if due.policy:
            action, log_prob = self.draw(batch.obs)
            policy_loss = (temperature * log_prob - self.q(batch.obs, action)).mean()
            self.policy.minimize(policy_loss)
            entropy = -log_prob.detach().mean()
            if self.learns_temperature:
                excess = entropy - self.target_entropy
                self.log_temperature.minimize(self.log_temperature() * excess)
            metrics |= {"policy_loss": policy_loss, "temperature": temperature, "entropy": entropy}

        if due.targets:
            self.target_critic.follow()
        return rl.Outcome(errors, metrics)

    def q(self, obs: rl.Observation, action: Tensor) -> Tensor:
        return self.critic(obs, action).mean((0, 2))

    def draw(self, obs: rl.Observation) -> tuple[Tensor, Tensor]:
        mean, log_std = self.policy(obs)
        return rl.squashed_gaussian(mean, log_std, self.context.noise_like(mean))
