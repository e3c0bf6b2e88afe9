"""Brings observations and rewards to a size that networks learn well from."""

import torch
from torch import Tensor, nn

from learner.networks.layers import Observation
from protos.spec import VECTOR, EnvSpec

MAX_DEVIATIONS = 10.0
# An element that hardly moves must not have its rounding errors blown up to unit size.
MIN_DEVIATION, MIN_RELATIVE_DEVIATION = 1e-6, 1e-4
MAX_SCALED_REWARD = 10.0


class ObservationScaler(nn.Module):
    """Standardises the real elements of the vector, and scales images to [0, 1]."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    gain: Tensor
    shift: Tensor
    is_real: Tensor

    def __init__(self, spec: EnvSpec, normalize: bool) -> None:
        super().__init__()
        is_real = [leaf.kind == "real" for leaf in spec.vector_leaves for _ in range(leaf.width)]
        self._normalize = normalize and any(is_real)
        self._peaks = {name: leaf.peak for name, leaf in spec.images.items()}
        width = len(is_real) * spec.frame_stack
        mask = torch.tensor(is_real * spec.frame_stack, dtype=torch.bool)
        self.register_buffer("is_real", mask, persistent=False)
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))

    def forward(self, obs: Observation) -> Observation:
        scaled = {name: obs[name] / peak for name, peak in self._peaks.items()}
        if self._normalize:
            standard = (obs[VECTOR] - self.shift).mul_(self.gain)
            scaled[VECTOR] = standard.clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        return obs | scaled

    def observe(self, obs: Observation, count: int) -> None:
        """Adds observations [N, ...] to the statistics, as a sample of `count` of them."""
        if not self._normalize:
            return
        values = obs[VECTOR].double()
        mean = values.mean(0)
        variance = (values - mean).square_().mean(0)
        self.count += count
        share, delta = count / self.count, mean - self.mean
        self.variance.lerp_(variance, share).add_(delta.square() * share * (1 - share))
        self.mean += share * delta
        floor = MIN_DEVIATION + MIN_RELATIVE_DEVIATION * self.mean.abs()
        self.shift.copy_(self.mean * self.is_real)
        self.gain.copy_(torch.where(self.is_real, 1 / self.variance.sqrt().maximum(floor), 1))

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.state_dict())


class RewardScaler:
    """`scale` brings rewards to a root mean square of 1, or less where a few are far larger.

    A positive factor leaves the best policy as it is.
    """

    def __init__(self, enabled: bool, device: torch.device) -> None:
        self._enabled = enabled
        self.scale = torch.ones((), device=device)
        self._count, self._mean_square, self._peak = torch.zeros(3, dtype=torch.float64).to(device)

    def observe(self, rewards: Tensor, count: int, peak: float) -> None:
        """Adds rewards [N] as a sample of `count` of them, whose largest size is `peak`."""
        if not self._enabled:
            return
        rewards = rewards.double()
        self._count += count
        self._mean_square.lerp_(rewards.square().mean(), count / self._count)
        self._peak.clamp_(min=peak)
        size = self._mean_square.sqrt().maximum(self._peak / MAX_SCALED_REWARD)
        self.scale.copy_(torch.where(size > 1e-30, 1 / size, 1))

    def tensors(self) -> dict[str, Tensor]:
        return {
            "scale": self.scale,
            "count": self._count,
            "mean_square": self._mean_square,
            "peak": self._peak,
        }
