"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from repertory.learner.algorithm import Batch, Context, Due, Outcome
from repertory.learner.algorithms.actor_critic import ActorCritic
from repertory.learner.networks import DeterministicPolicy
from repertory.learner.settings import TD3Settings
from repertory.learner.trainable import Follower


class TD3(ActorCritic):
    Settings = TD3Settings
    Policy = DeterministicPolicy
    actions = "continuous"

    def __init__(self, settings: TD3Settings, context: Context) -> None:
        super().__init__(settings, context, members=2)
        self.settings = settings
        self.target_policy = Follower(self.policy, settings.tau)

    def update(self, batch: Batch, due: Due) -> Outcome:
        settings = self.settings
        noise = self.context.noise_like(batch.action) * settings.target_noise
        noise = noise.clamp(-settings.target_noise_clip, settings.target_noise_clip)
        next_action = (self.target_policy(batch.next_obs).tanh() + noise).clamp(-1, 1)
        next_outputs = self.values.lowest(self.target_critic(batch.next_obs, next_action))
        errors, metrics = self.fit_critics(batch, next_outputs)

        if due.policy:
            raw = self.policy(batch.obs)
            action = raw.tanh()
            first_q = self.values.mean(self.critic(batch.obs, action, members=1))
            policy_loss = settings.saturation_penalty * raw.square().mean() - first_q.mean()
            metrics |= self.improve_policy(policy_loss, batch, action)

        if due.targets:
            self.target_policy.follow()
            self.target_critic.follow()
        return Outcome(errors, metrics)
