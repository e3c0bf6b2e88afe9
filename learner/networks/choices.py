"""Arithmetic on the options of P discrete actions, which lie side by side on one axis of S."""

from itertools import accumulate, groupby

import torch
from torch import Tensor, nn

from repertory.protos.actions import Actions, DiscreteActions

# Finite, so that a discrete action with no legal option still gives numbers.
_ILLEGAL = torch.finfo(torch.float32).min


class Choices(nn.Module):
    """The discrete actions of a space. Neighbouring ones of one size are handled together, and none
    is padded to another's."""

    offsets: Tensor

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        self.options = sum(actions.choices)
        self.amounts = actions.amounts
        self._is_one_choice = isinstance(actions, DiscreteActions)
        self._runs = [(len(list(run)), size) for size, run in groupby(actions.choices)]
        offsets = torch.tensor([*accumulate(actions.choices, initial=0)][:-1])
        self.register_buffer("offsets", offsets, persistent=False)

    def by_choice(self, values: Tensor) -> list[Tensor]:
        """[B, S, ...] → [B, actions, options, ...] for each run of actions of one size."""
        widths = [count * size for count, size in self._runs]
        runs = values.split(widths, dim=1) if len(widths) > 1 else [values]
        return [run.unflatten(1, shape) for run, shape in zip(runs, self._runs, strict=True)]

    def dueling(self, value: Tensor, advantages: Tensor) -> Tensor:
        """[B, 1, K] and [B, S, K] → [B, S, K]. The options of a lone action average to `value`.

        Several discrete actions are not centred. Each has a small share in a transition's error, so
        an error common to all transitions would drive their rare options down, and the targets up,
        without end.
        """
        if len(self.offsets) > 1:
            return value + advantages
        return advantages + (value - advantages.mean(1, keepdim=True))

    def best(self, values: Tensor, mask: Tensor | None) -> Tensor:
        """[B, S] → [B, P]: each discrete action's legal option with the highest value."""
        return _joined([run.argmax(2) for run in self.by_choice(_masked(values, mask))])

    def joint(self, values: Tensor, chosen: Tensor) -> Tensor:
        """[B, S, K] and [B, P] → [B, K]: the mean over the discrete actions of what was chosen."""
        index = chosen + self.offsets if len(self.offsets) > 1 else chosen
        picked = values.gather(1, index.unsqueeze(2).expand(-1, -1, values.shape[2]))
        return picked.mean(1) if len(self.offsets) > 1 else picked.squeeze(1)

    def one_hot(self, chosen: Tensor) -> Tensor:
        """[B, P] → [B, S]."""
        blank = chosen.new_zeros(chosen.shape[0], self.options, dtype=torch.float32)
        return blank.scatter(1, chosen + self.offsets, 1.0)

    def entropy(self, logits: Tensor, mask: Tensor | None) -> Tensor:
        """[B, S] → [B]: of the softmax over each discrete action's legal options, summed."""
        runs = self.by_choice(_masked(logits, mask))
        terms = [(run.softmax(2) * run.log_softmax(2).clamp(min=-100)).flatten(1) for run in runs]
        return -_joined(terms).sum(1)

    def log_softmax(self, logits: Tensor, mask: Tensor | None) -> Tensor:
        """[B, S] → [B, S], over each discrete action's legal options."""
        runs = self.by_choice(_masked(logits, mask))
        return _joined([run.log_softmax(2).flatten(1) for run in runs])

    def to_action(self, chosen: Tensor, amounts: Tensor | None = None) -> Tensor:
        """[B, P] and [B, A] → an internal action, as protos/actions.py has it."""
        if amounts is not None and self.amounts:
            return torch.cat([amounts, chosen.to(amounts.dtype)], dim=1)
        return chosen.squeeze(1) if self._is_one_choice else chosen

    def of_action(self, action: Tensor) -> Tensor:
        """An internal action → [B, P]."""
        return action.unsqueeze(1) if self._is_one_choice else action[:, self.amounts :].long()


def _masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values.masked_fill(mask == 0, _ILLEGAL)


def _joined(runs: list[Tensor]) -> Tensor:
    return runs[0] if len(runs) == 1 else torch.cat(runs, dim=1)
