"""What a network's outputs say about a return: its mean, or its whole distribution."""

from typing import Literal

import torch
from torch import Tensor

from repertory.learner.algorithm import Batch, Metrics
from repertory.learner.losses import project, td_loss
from repertory.learner.rewards import MAX_SCALED_REWARD
from repertory.learner.settings import CategoricalSettings

# An end moves out by this share of the width in each update that clips this share of the mass.
WIDENING_STEP, WIDENING_THRESHOLD = 0.002, 0.001


class ScalarValues:
    outputs = 1

    def __init__(self, loss: Literal["mse", "huber"]) -> None:
        self._loss = loss

    def mean(self, outputs: Tensor) -> Tensor:
        """[..., 1] → [...]."""
        return outputs.squeeze(-1)

    def lowest(self, outputs: Tensor) -> Tensor:
        """[E, B, 1] → [B, 1]."""
        return outputs.amin(0)

    def blend(self, outputs: Tensor, pessimism: Tensor) -> Tensor:
        """[E, B, 1] → [B, 1], that share of the way from the critics' mean to the lowest."""
        return torch.lerp(outputs.mean(0), outputs.amin(0), pessimism)

    def loss(self, outputs: Tensor, next_outputs: Tensor, batch: Batch) -> tuple[Tensor, Metrics]:
        """[..., B, 1] and [B, 1] → [..., B]."""
        target = torch.addcmul(batch.reward, batch.discount, self.mean(next_outputs))
        return td_loss(self.mean(outputs), target, self._loss), {}

    def calibrate(self, reward: Tensor, discount: Tensor) -> None:
        """A scalar has no range to find."""

    def tensors(self) -> dict[str, Tensor]:
        return {}


class CategoricalValues:
    """Logits over evenly spaced atoms.

    What goes in and out is in scaled rewards. `ends` is in the environment's units, or where
    rewards are centred, in scaled ones too, so that the atoms stay with the values.
    """

    def __init__(self, settings: CategoricalSettings, reward_scale: Tensor) -> None:
        device = reward_scale.device
        self._has_scaled_ends = getattr(settings, "center_rewards", False)
        given = settings.v_min, settings.v_max
        self.outputs = settings.atoms
        self.ends = torch.tensor([end or 0.0 for end in given], device=device)
        self._is_free = torch.tensor([end is None for end in given], device=device)
        self._outwards = torch.tensor([-1.0, 1.0], device=device) * self._is_free
        self._grid = torch.linspace(0, 1, settings.atoms, device=device)
        self._reward_scale = reward_scale
        # Updates are recorded before there are data, and cannot run on a range of no width.
        self.calibrate(*torch.zeros(2, 1, device=device))

    def _atoms(self) -> Tensor:
        low, high = self.ends if self._has_scaled_ends else self.ends * self._reward_scale
        return torch.lerp(low, high, self._grid)

    def mean(self, outputs: Tensor) -> Tensor:
        """[..., K] → [...]."""
        return (outputs.softmax(-1) * self._atoms()).sum(-1)

    def lowest(self, outputs: Tensor) -> Tensor:
        """[E, B, K] → [B, K]: the whole distribution of the critic with the lower mean."""
        if len(outputs) == 1:
            return outputs[0]
        first, second = self.mean(outputs).unsqueeze(2)
        return torch.where(first <= second, outputs[0], outputs[1])

    def blend(self, outputs: Tensor, pessimism: Tensor) -> Tensor:
        """[2, B, K] → [B, K]: a mixture, that share of the way from an even one to the lowest."""
        masses = outputs.softmax(-1)
        first, second = (masses * self._atoms()).sum(-1, keepdim=True)
        weight = (1 + torch.where(first <= second, pessimism, -pessimism)) / 2
        return torch.lerp(masses[1], masses[0], weight).clamp(min=1e-30).log()

    def loss(self, outputs: Tensor, next_outputs: Tensor, batch: Batch) -> tuple[Tensor, Metrics]:
        """[..., B, K] and [B, K] → the cross-entropy [..., B]. Widens the range if need be."""
        atoms, last = self._atoms(), self.outputs - 1
        returns = torch.addcmul(batch.reward[:, None], batch.discount[:, None], atoms)
        positions = (returns - atoms[0]) * (last / (atoms[-1] - atoms[0]))
        masses = next_outputs.softmax(-1)
        # The margin keeps rounding from counting a target on the end atom as clipped.
        outside = torch.stack([positions < -1e-3, positions > last + 1e-3])
        clipped = (masses * outside).sum((1, 2)) / len(masses)
        step = WIDENING_STEP * (self.ends[1] - self.ends[0])
        self.ends += self._outwards * step * (clipped > WIDENING_THRESHOLD)
        loss = -(project(positions, masses) * outputs.log_softmax(-1)).sum(-1)
        return loss, {"clipped_mass": clipped.sum()}

    def calibrate(self, reward: Tensor, discount: Tensor) -> None:
        """Covers 0, every single reward, and twice the value of the behaviour that gave them.
        With no reward at all, it covers a unit one of either sign."""
        blind_end = MAX_SCALED_REWARD if self._has_scaled_ends else 1.0
        reward = reward * self._reward_scale if self._has_scaled_ends else reward
        typical = reward.mean() / (1 - discount.mean()).clamp(min=1e-3)
        seen = torch.stack([torch.zeros_like(typical), 2 * typical, reward.min(), reward.max()])
        extremes = zip((seen.min(), seen.max()), (-blind_end, blind_end), strict=True)
        found = torch.stack([end.where(seen.any(), blind) for end, blind in extremes])
        width = found[1] - found[0]
        self.ends.copy_(torch.where(self._is_free, found, self.ends))
        # The one end that the user gave may lie beyond the other that was found.
        self.ends += self._outwards * (width - (self.ends[1] - self.ends[0])).clamp(min=0)

    def tensors(self) -> dict[str, Tensor]:
        return {"ends": self.ends}


Values = ScalarValues | CategoricalValues


def make_values(
    settings: CategoricalSettings, loss: Literal["mse", "huber"], reward_scale: Tensor
) -> Values:
    return CategoricalValues(settings, reward_scale) if settings.atoms else ScalarValues(loss)
