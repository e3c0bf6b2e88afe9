"""DDPG (Lillicrap et al., 2016). With n-step returns it is D3PG, and with a categorical critic
as well, D4PG (Barth-Maron et al., 2018)."""

from repertory.learner.algorithm import Batch, Context, Due, Outcome
from repertory.learner.algorithms.actor_critic import ActorCritic
from repertory.learner.networks import DeterministicPolicy
from repertory.learner.settings import DDPGSettings
from repertory.learner.trainable import Follower


class DDPG(ActorCritic):
    Settings = DDPGSettings
    Policy = DeterministicPolicy
    actions = "continuous"

    def __init__(self, settings: DDPGSettings, context: Context) -> None:
        super().__init__(settings, context, members=1)
        self.settings = settings
        self.target_policy = Follower(self.policy, settings.tau)

    def update(self, batch: Batch, due: Due) -> Outcome:
        next_action = self.target_policy(batch.next_obs).tanh()
        next_outputs = self.target_critic(batch.next_obs, next_action).squeeze(0)
        errors, metrics = self.fit_critics(batch, next_outputs)

        if due.policy:
            raw = self.policy(batch.obs)
            action = raw.tanh()
            q = self.values.mean(self.critic(batch.obs, action)).mean()
            policy_loss = self.settings.saturation_penalty * raw.square().mean() - q
            metrics |= self.improve_policy(policy_loss, batch, action)

        if due.targets:
            self.target_policy.follow()
            self.target_critic.follow()
        return Outcome(errors, metrics)
