"""What SAC, TD3 and DDPG have in common: a policy, and critics that learn from a target network."""

from torch import Tensor

from repertory.learner.algorithm import Algorithm, Batch, Context, Metrics
from repertory.learner.networks import critics
from repertory.learner.networks.layers import Observation
from repertory.learner.offline import BehaviorPenalty
from repertory.learner.settings import DDPGSettings, SACSettings, TD3Settings
from repertory.learner.trainable import Follower, Trainable
from repertory.learner.values import make_values


class ActorCritic(Algorithm):
    """The base of the actor-critic algorithms. `critic(obs, action)` gives [E, B, K] from its E
    members, which `values` reads."""

    def __init__(
        self, settings: SACSettings | TD3Settings | DDPGSettings, context: Context, members: int
    ) -> None:
        self.context, self.policy_period = context, settings.policy_period
        spec, device = context.spec, context.device
        self.values = make_values(settings, settings.loss, context.reward_scale)
        policy = self.Policy(spec, settings)
        self.policy = Trainable(policy, settings, settings.lr, device)
        critic = critics(spec, settings, members, self.values.outputs)
        critic_lr = settings.critic_lr or settings.lr
        self.critic = Trainable(critic, settings, critic_lr, device, upstream=context.encoder)
        self.target_critic = Follower(self.critic, settings.tau)
        self.behavior = BehaviorPenalty(settings, context) if settings.conservatism else None

    def calibrate(self, reward: Tensor, discount: Tensor) -> None:
        self.values.calibrate(reward, discount)

    def fit_critics(self, batch: Batch, next_outputs: Tensor) -> tuple[Tensor, Metrics]:
        """One step towards reward + discount × `next_outputs` [B, K]. Gives each sample's loss."""
        outputs = self.critic(batch.obs, batch.action)
        errors, metrics = self.values.loss(outputs, next_outputs, batch)
        errors = errors.sum(0)
        loss = (batch.weight * errors).mean()
        self.critic.minimize(loss)
        each = self.values.mean(outputs.detach())
        if len(each) > 1:
            metrics |= {"critic_gap": (each[0] - each[1]).abs().mean()}
        return errors, metrics | {"critic_loss": loss, "q": each.mean()}

    def improve_policy(self, loss: Tensor, batch: Batch, chosen: Tensor) -> Metrics:
        """One step on `loss`, with any behaviour penalty. `chosen` [B, A] are its actions."""
        metrics: Metrics = {}
        if self.behavior:
            penalty, metrics = self.behavior(batch, chosen)
            loss = loss + penalty
        self.policy.minimize(loss)
        return metrics | {"policy_loss": loss}

    def q(self, obs: Observation, action: Tensor) -> Tensor:
        return self.values.mean(self.critic(obs, action)).mean(0)
