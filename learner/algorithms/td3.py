"""Twin delayed DDPG (Fujimoto et al., 2018)."""

import torch
from torch import Tensor

from learner.algorithm import Algorithm, Batch, Context, Due, Outcome
from learner.losses import td_loss
from learner.networks import DeterministicPolicy, critics
from learner.networks.layers import Observation
from learner.settings import TD3Settings
from learner.trainable import Follower, Trainable


class TD3(Algorithm):
    Settings = TD3Settings
    Policy = DeterministicPolicy
    actions = "continuous"

    def __init__(self, settings: TD3Settings, context: Context) -> None:
        self.settings, self.context = settings, context
        self.policy_period = settings.policy_period
        spec, device = context.spec, context.device
        self.policy = Trainable(DeterministicPolicy(spec, settings), settings, settings.lr, device)
        critic_lr = settings.critic_lr or settings.lr
        self.critic = Trainable(critics(spec, settings, members=2), settings, critic_lr, device)
        self.target_policy = Follower(self.policy, settings.tau)
        self.target_critic = Follower(self.critic, settings.tau)

    def update(self, batch: Batch, due: Due) -> Outcome:
        settings = self.settings
        noise = self.context.noise_like(batch.action) * settings.target_noise
        noise = noise.clamp(-settings.target_noise_clip, settings.target_noise_clip)
        next_action = (self.target_policy(batch.next_obs).tanh() + noise).clamp(-1, 1)
        next_q = self.target_critic(batch.next_obs, next_action).squeeze(2).amin(0)
        target = torch.addcmul(batch.reward, batch.discount, next_q)

        q = self.critic(batch.obs, batch.action).squeeze(2)
        errors = td_loss(q, target, settings.loss).sum(0)
        critic_loss = (batch.weight * errors).mean()
        self.critic.minimize(critic_loss)
        metrics = {"critic_loss": critic_loss, "q": q.detach().mean()}

        if due.policy:
            raw = self.policy(batch.obs)
            first_q = self.critic(batch.obs, raw.tanh(), members=1)
            policy_loss = settings.saturation_penalty * raw.square().mean() - first_q.mean()
            self.policy.minimize(policy_loss)
            metrics["policy_loss"] = policy_loss

        if due.targets:
            self.target_policy.follow()
            self.target_critic.follow()
        return Outcome(errors, metrics)

    def q(self, obs: Observation, action: Tensor) -> Tensor:
        return self.critic(obs, action).squeeze(2).mean(0)
