"""DDPG (Lillicrap et al., 2016). With n-step returns it is D3PG, and with a categorical critic
as well, D4PG (Barth-Maron et al., 2018)."""

from torch import Tensor

from learner.algorithm import Algorithm, Batch, Context, Due, Outcome
from learner.networks import DeterministicPolicy, critics
from learner.networks.layers import Observation
from learner.settings import DDPGSettings
from learner.trainable import Follower, Trainable
from learner.values import make_values


class DDPG(Algorithm):
    Settings = DDPGSettings
    Policy = DeterministicPolicy
    actions = "continuous"

    def __init__(self, settings: DDPGSettings, context: Context) -> None:
        self.settings = settings
        spec, device = context.spec, context.device
        self.values = make_values(settings, settings.loss, context.reward_scale)
        self.policy = Trainable(DeterministicPolicy(spec, settings), settings, settings.lr, device)
        critic = critics(spec, settings, members=1, outputs=self.values.outputs)
        self.critic = Trainable(critic, settings, settings.critic_lr or settings.lr, device)
        self.target_policy = Follower(self.policy, settings.tau)
        self.target_critic = Follower(self.critic, settings.tau)

    def calibrate(self, reward: Tensor, discount: Tensor) -> None:
        self.values.calibrate(reward, discount)

    def update(self, batch: Batch, due: Due) -> Outcome:
        next_action = self.target_policy(batch.next_obs).tanh()
        next_outputs = self.target_critic(batch.next_obs, next_action).squeeze(0)
        outputs = self.critic(batch.obs, batch.action).squeeze(0)
        errors, metrics = self.values.loss(outputs, next_outputs, batch)
        critic_loss = (batch.weight * errors).mean()
        self.critic.minimize(critic_loss)

        raw = self.policy(batch.obs)
        q = self.values.mean(self.critic(batch.obs, raw.tanh())).mean()
        policy_loss = self.settings.saturation_penalty * raw.square().mean() - q
        self.policy.minimize(policy_loss)

        if due.targets:
            self.target_policy.follow()
            self.target_critic.follow()
        metrics |= {"critic_loss": critic_loss, "policy_loss": policy_loss, "q": q}
        return Outcome(errors, metrics)

    def q(self, obs: Observation, action: Tensor) -> Tensor:
        return self.values.mean(self.critic(obs, action).squeeze(0))
