"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math

import torch
from torch import Tensor, nn

from repertory.learner.algorithm import Batch, Context, Due, Outcome
from repertory.learner.algorithms.actor_critic import ActorCritic
from repertory.learner.losses import squashed_gaussian
from repertory.learner.networks import PolicyNetwork, exploration_noise, policy_body
from repertory.learner.networks.layers import Observation, policy_view
from repertory.learner.settings import EntropySettings, SACSettings
from repertory.learner.trainable import Follower, Trainable
from repertory.protos.spec import EnvSpec

LOG_STD_RANGE = (-20.0, 2.0)
LOG_TEMPERATURE_RANGE = (-16.0, 2.0)


class GaussianPolicy(PolicyNetwork):
    """SAC's squashed Gaussian policy. Calling it gives the mean and log deviation before tanh, each
    [B, A]."""

    def __init__(self, spec: EnvSpec, settings: SACSettings) -> None:
        super().__init__()
        self.body = policy_body(spec, settings, 2 * spec.actions.size)

    def forward(self, obs: Observation) -> tuple[Tensor, Tensor]:
        mean, log_std = self.body(policy_view(obs)).chunk(2, dim=1)
        return mean, nn.functional.hardtanh(log_std, *LOG_STD_RANGE)

    def act(self, obs: Observation, noise_scale: float, generator: torch.Generator) -> Tensor:
        mean, log_std = self(obs)
        if noise_scale:
            noise = exploration_noise(obs, mean, noise_scale, generator)
            mean = torch.addcmul(mean, log_std.exp(), noise)
        return mean.tanh()


class LogTemperature(nn.Module):
    def __init__(self, temperature: float | list[float]) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.tensor(temperature, dtype=torch.float64).log().float())

    def forward(self) -> Tensor:
        return self.value


class EntropyTarget:
    """The entropy that a temperature is tuned for, and its range. They are tensors, so that a
    recorded update follows a change."""

    def __init__(self, settings: EntropySettings, actions: int, device: torch.device) -> None:
        self._actions = actions
        self.entropy, self._low, self._high = (torch.zeros((), device=device) for _ in range(3))
        self.follow(settings)

    def follow(self, settings: EntropySettings) -> None:
        (low, high), given = LOG_TEMPERATURE_RANGE, settings.target_entropy
        self.entropy.fill_(-self._actions if given is None else given)
        self._low.fill_(math.log(max(getattr(settings, "min_temperature", 0), math.exp(low))))
        self._high.fill_(math.log(settings.max_temperature) if settings.max_temperature else high)

    def confine(self, log_temperature: Trainable) -> None:
        log_temperature.flat.copy_(log_temperature.flat.minimum(self._high).maximum(self._low))


class SAC(ActorCritic):
    Settings = SACSettings
    Policy = GaussianPolicy
    actions = "continuous"

    def __init__(self, settings: SACSettings, context: Context) -> None:
        super().__init__(settings, context, members=settings.critics)
        self.settings = settings
        self._blends = settings.critics == 2 and settings.pessimism != 1
        self.target_policy = Follower(self.policy, settings.tau) if settings.target_policy else None
        first, lr = LogTemperature(settings.temperature), settings.temperature_lr or settings.lr
        self.log_temperature = Trainable(first, settings, lr, context.device)
        self.target = EntropyTarget(settings, context.spec.actions.size, context.device)

    def follow_settings(self, settings: SACSettings) -> None:
        self.target.follow(settings)

    def reapply_settings(self) -> None:
        if not self.settings.learn_temperature:
            self.log_temperature.flat.fill_(math.log(self.settings.temperature))

    def update(self, batch: Batch, due: Due) -> Outcome:
        with torch.no_grad():
            temperature = self.log_temperature().exp()
            next_policy = self.target_policy or self.policy
            next_action, next_log_prob = self._draw(*next_policy(batch.next_obs))
            next_outputs = self._combine(self.target_critic(batch.next_obs, next_action))
        soft_batch = batch.with_bonus(-temperature * next_log_prob)
        errors, metrics = self.fit_critics(soft_batch, next_outputs)

        if due.policy:
            mean, log_std = self.policy(batch.obs)
            action, log_prob = self._draw(mean, log_std)
            judge = self.target_critic if self.settings.policy_through_target else self.critic
            each = self.values.mean(judge(batch.obs, action))
            q = each.min(0).values
            if self._blends:
                q = torch.lerp(each.mean(0), q, self.context.pessimism)
            policy_loss = (temperature * log_prob - q).mean()
            metrics |= self.improve_policy(policy_loss, batch, mean.tanh())

            entropy = -log_prob.detach().mean()
            if self.settings.learn_temperature:
                excess = entropy - self.target.entropy
                self.log_temperature.minimize(self.log_temperature() * excess)
                self.target.confine(self.log_temperature)
            metrics |= {"temperature": temperature, "entropy": entropy}

        if due.targets:
            self.target_critic.follow()
            if self.target_policy:
                self.target_policy.follow()
        return Outcome(errors, metrics)

    def _combine(self, outputs: Tensor) -> Tensor:
        if self._blends:
            return self.values.blend(outputs, self.context.pessimism)
        return self.values.lowest(outputs)

    def _draw(self, mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        return squashed_gaussian(mean, log_std, self.context.noise_like(mean))
