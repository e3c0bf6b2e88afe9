"""Brings rewards to a size that networks learn well from, and takes off their constant part."""

import numpy as np
import torch
from torch import Tensor

from repertory.learner.horizon import Horizon
from repertory.learner.scaling import OUTLIER_RATIO
from repertory.learner.settings import AlgorithmSettings
from repertory.protos.spec import MAX_TASKS
from repertory.protos.support.errors import warn_once

MAX_SCALED_REWARD = 10.0
# A reward is no outlier once it has come more often than this.
RARE_REWARDS = 2
# Rewards that stray from their mean by a smaller share than this differ only in rounding.
CONSTANT_SHARE = 1e-5


class RewardStatistics:
    """Running statistics [K] of the rewards of K tasks, and the scale and offset that follow.

    `scale` brings rewards to a root mean square of 1, or less where a few are far larger.

    Reward centring (Naik et al., 2024) first takes `offset` × (1 − discount) off each. That lowers
    every value by `offset`, so the best policy stays, even where episodes terminate. The offset is
    fitted by least squares. Without terminations, it removes the mean reward. With them a constant
    has meaning, and the offset comes out near 0.
    """

    def __init__(self, tasks: int, centers: bool, device: torch.device) -> None:
        self.scale, self.offset = (
            torch.ones(tasks, device=device),
            torch.zeros(tasks, device=device),
        )
        sums = torch.zeros(6, tasks, dtype=torch.float64, device=device)
        self.count, self.mean_square, self.peak = sums[:3]
        # With u = 1 − discount: the means of reward × u and of u², and the peak once centred.
        self._product, self._square, self._centered_peak = sums[3:]
        self._centers = centers

    def add(self, rewards: Tensor, discounts: Tensor, is_in: Tensor, count: int) -> None:
        """A sample [N] of `count` stored transitions, and which task [N, K] each is in."""
        rewards, losses = rewards.double()[:, None], 1 - discounts.double()[:, None]
        members = is_in.sum(0)
        self.count += members * (count / len(rewards))
        share = members * (count / len(rewards)) / self.count.clamp(min=1)

        def follow(statistic: Tensor, values: Tensor) -> Tensor:
            return statistic.lerp_((values * is_in).sum(0) / members.clamp(min=1), share)

        follow(self.mean_square, rewards.square())
        self.peak.clamp_(min=(rewards * is_in).abs().amax(0))
        size = self.mean_square.sqrt().maximum(self.peak / MAX_SCALED_REWARD)
        if self._centers:
            goes_on = is_in & (losses < 1)
            product = follow(self._product, rewards * losses * goes_on)
            offset = product / follow(self._square, losses.square()).clamp(min=1e-30)
            variance = (self.mean_square - offset * product).clamp(min=0)
            peak = self._centered_peak.clamp_(max=2 * self.peak)  # An outlier may have set it.
            peak.clamp_(min=((rewards - offset * losses) * goes_on).abs().amax(0))
            peak.clamp_(min=self.peak - offset.abs() * (losses * goes_on).amax(0))
            # Rewards that have never varied say nothing of their size, and are left as they come.
            has_varied = variance > CONSTANT_SHARE**2 * self.mean_square
            self.offset.copy_(offset * has_varied)
            size = variance.sqrt().maximum(peak / MAX_SCALED_REWARD).where(has_varied, size)
        self.scale.copy_(torch.where(size > 1e-30, 1 / size, 1))

    def tensors(self) -> dict[str, Tensor]:
        names = ["scale", "count", "mean_square", "peak"]
        names += ["offset", "_product", "_square", "_centered_peak"] * self._centers
        return {name.lstrip("_"): getattr(self, name).squeeze() for name in names}


class RewardScaler:
    """Applies `RewardStatistics`. A positive factor leaves the best policy as it is.

    While there are outliers, rewards are clipped to ±`limit` first. One reward is in up to
    `rows_per_reward` transitions. With `has_tasks`, each task's rewards are brought to one size,
    and that stands for the environment's units from then on.
    """

    def __init__(
        self,
        settings: AlgorithmSettings,
        horizon: Horizon,
        rows_per_reward: int,
        device: torch.device,
        has_tasks: bool = False,
    ) -> None:
        self._enabled, self._centers = settings.scale_rewards, settings.center_rewards
        self._horizon, self._rare_rows = horizon, RARE_REWARDS * rows_per_reward
        # The user's support is in the environment's units.
        self._is_by_task = has_tasks and self._enabled and not settings.has_own_support
        tasks = 1 + MAX_TASKS * self._is_by_task
        self._statistics = own = RewardStatistics(tasks, self._centers, device)
        # The code of the task in each place. The first place is for all that have no other.
        self._codes = torch.zeros(tasks, device=device)
        self.scale = torch.ones((), device=device) if self._is_by_task else own.scale[0]
        self.limit = torch.full((), torch.inf, device=device)

    def __call__(self, rewards: Tensor, discounts: Tensor, tasks: Tensor | None = None) -> Tensor:
        """Takes the discounts that will be learned with, and each transition's task."""
        scaled = self.unscaled(rewards, discounts, tasks) * self.scale
        # A constant, or another task, hides a rare reward until a sample has shown it.
        may_be_hidden = self._centers or self._is_by_task
        return scaled.clamp_(-OUTLIER_RATIO, OUTLIER_RATIO) if may_be_hidden else scaled

    def unscaled(self, rewards: Tensor, discounts: Tensor, tasks: Tensor | None = None) -> Tensor:
        own, rewards = self._statistics, rewards.minimum(self.limit).maximum(-self.limit)
        is_in = self._membership(tasks) if self._is_by_task else None
        if self._centers:
            offset = own.offset[0] if is_in is None else (is_in * own.offset).sum(-1)
            rewards = rewards - offset / self._horizon.shortening * (1 - discounts)
        return rewards if is_in is None else rewards * (is_in * own.scale).sum(-1)

    @property
    def has_task_units(self) -> bool:
        """Whether `in_task_units` can give them."""
        return not self._is_by_task

    def in_task_units(self, values: Tensor) -> Tensor:
        """From values that were learned on these rewards."""
        if self._is_by_task:
            return values
        return values / self.scale + self._statistics.offset[0] / self._horizon.shortening

    def observe(
        self,
        rewards: Tensor,
        discounts: Tensor,
        count: int,
        largest: np.ndarray,
        tasks: Tensor | None = None,
    ) -> None:
        """Adds stored transitions [N] as a sample of `count` of them. `largest` has the sizes of
        the largest rewards in replay, in falling order."""
        if not self._enabled:
            return
        peak = float(largest[0]) if len(largest) else 0.0
        usual = float(largest[: self._rare_rows + 1][-1]) if len(largest) else 0.0
        self.limit.fill_(torch.inf)
        if peak > OUTLIER_RATIO * usual:
            outlier, peak = peak, float(largest[largest <= OUTLIER_RATIO * usual][0])
            self._set_aside(outlier, peak)
            rewards = rewards.clamp(-peak, peak)
        if self._is_by_task and tasks is not None:
            self._admit(tasks)
            is_in = self._membership(tasks) > 0
        else:
            self._statistics.peak.clamp_(min=peak)
            is_in = torch.ones_like(rewards, dtype=torch.bool)[:, None]
        self._statistics.add(rewards, discounts, is_in, count)

    def tensors(self) -> dict[str, Tensor]:
        return self._statistics.tensors() | ({"tasks": self._codes} if self._is_by_task else {})

    def _admit(self, tasks: Tensor) -> None:
        """Gives each new task a place, while there are any. Waits for the device."""
        known = [code for code in self._codes.tolist() if code]
        new = [code for code in tasks.unique().tolist() if code and code not in known]
        if codes := (known + new)[:MAX_TASKS] if new else []:
            self._codes[1 : 1 + len(codes)] = torch.tensor(codes)

    def _membership(self, tasks: Tensor | None) -> Tensor:
        """[...] → [..., K], with a 1 at each one's place."""
        assert tasks is not None
        codes = self._codes[1:]
        is_in = ((tasks[..., None] == codes) & (codes != 0)).float()
        return torch.cat([1 - is_in.sum(-1, keepdim=True), is_in], -1)

    def _set_aside(self, outlier: float, peak: float) -> None:
        limit, own = MAX_SCALED_REWARD * peak, self._statistics
        self.limit.fill_(limit)
        # It may have come before any other reward, and so have set the scale.
        is_sound = own.peak <= OUTLIER_RATIO * peak
        for statistic in own.count, own.peak:
            statistic.mul_(is_sound)
        warn_once(
            f"A reward of size {outlier:g} is an outlier, over {OUTLIER_RATIO:g} times any usual "
            f"one. It is learned from as {limit:g}, until such rewards have come "
            f"{RARE_REWARDS + 1} times",
            topic="reward outlier",
        )
