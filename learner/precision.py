"""Wide matrix products and convolutions in bfloat16, for a GPU's tensor cores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# A thinner layer costs little. It is also where values come out, and with 8 bits a value of 100
# would move in steps of half a reward.
MIN_WIDTH = 64
# Where each product takes its weight.
_WEIGHT_AT: dict[Callable[..., Tensor], int] = {F.linear: 1, torch.baddbmm: 2}


class Bfloat16Products(TorchFunctionMode):
    """A context that runs wide layers and convolutions in bfloat16. While it is entered, those
    layers round their operands, and so do their backward passes.

    Results come back as float32. Unlike autocast, it thus leaves losses, targets and optimisers
    as they are, and an algorithm needs no care.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        at = _WEIGHT_AT.get(func, len(args))
        is_wide = at < len(args) and min(args[at].shape[-2:]) >= MIN_WIDTH
        if kwargs or not (is_wide or func is F.conv2d):
            return func(*args, **(kwargs or {}))
        return func(*(a.bfloat16() if isinstance(a, Tensor) else a for a in args)).float()
