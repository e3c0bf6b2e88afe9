"""Matrix products and convolutions in TF32 or bfloat16, for a GPU's tensor cores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


@contextmanager
def tf32_products(device: torch.device) -> Iterator[None]:
    """On a GPU, float32 products round their operands to 10 bits, as convolutions do by default.
    The switch is the whole process's, so it goes back for a user's own code."""
    matmul = torch.backends.cuda.matmul
    if device.type != "cuda" or (before := matmul.fp32_precision) == "tf32":
        yield
        return
    # The older switch sets both of torch's, which raises where it finds that they disagree.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before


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
