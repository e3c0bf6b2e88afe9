"""The rule for torch's fused Adam. Most other optimisers are chains of elementwise operations."""

from functools import partial

import torch

from repertory.learner.recording.compiler import functions as fn
from repertory.learner.recording.compiler.expressions import Expr, Operand, UnsupportedError, load
from repertory.learner.recording.compiler.rules.registry import Assignment, Assignments, procedure
from repertory.learner.recording.compiler.views import View


def adam(
    decoupled: bool,
    outputs: list[Expr],
    *tensors: list[Expr],
    lr: Operand,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
) -> Assignments:
    if amsgrad or maximize:
        raise UnsupportedError("a variant of Adam")
    *state, _, steps = tensors
    for weight, grad, mean, square, step in zip(*state, steps, strict=True):
        count, dtype = step.to(torch.float64), weight.dtype
        rate = lr.to(dtype) if isinstance(lr, Expr) else lr
        # The scalars come first, so that one pass over the arrays can do all the rest.
        step_size, unbias = (load(View.scratch((), dtype)) for _ in range(2))
        yield Assignment(step_size.view, (1 / (1 - beta1**count)).to(dtype) * rate)
        yield Assignment(unbias.view, 1 / fn.sqrt(1 - beta2**count))
        kept = weight * (1 - rate * weight_decay) if decoupled and weight_decay else weight
        if weight_decay and not decoupled:
            grad += weight * weight_decay
        yield Assignment(mean.view, mean + (grad - mean) * (1 - beta1))
        yield Assignment(square.view, square * beta2 + grad * grad * (1 - beta2))
        yield Assignment(weight.view, kept - mean * step_size / (fn.sqrt(square) * unbias + eps))


procedure("_fused_adam")(partial(adam, False))
procedure("_fused_adamw")(partial(adam, True))
