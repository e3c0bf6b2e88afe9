"""Optimisers of one flat tensor, whose `grad` holds the gradient."""

import inspect
from contextlib import suppress
from typing import Annotated, Protocol

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, ValidationError
from torch import Tensor

from repertory.learner.settings import AlgorithmSettings
from repertory.protos.support.errors import InputError

_TORCH_OPTIMIZERS = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__}
# One launch of the CUDA kernel takes up to 36 tensors, and a block takes 2,048 elements at once.
_MAX_CHUNKS, _CHUNK_UNIT = 36, 2048

Beta = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Protocol):
    state: dict[str, Tensor]

    def step(self, lr_factor: Tensor | None = None) -> None: ...


class AdamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegativeFloat = 1e-8
    weight_decay: NonNegativeFloat | None = None
    decoupled_weight_decay: bool = False


class FusedAdam:
    """Adam or AdamW, as `torch.optim` computes them, by calling its fused kernel directly.

    The class in `torch.optim` imports torch's compiler, which takes seconds. And on a GPU it
    would give a small flat network only two or three multiprocessors, so this cuts it in chunks.
    """

    def __init__(self, flat: Tensor, lr: float, options: AdamOptions, is_adamw: bool) -> None:
        assert flat.grad is not None
        is_decoupled = is_adamw or options.decoupled_weight_decay
        self._kernel = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
        self._lr, self._options = lr, options
        given = options.weight_decay
        self._weight_decay = 0.01 * is_adamw if given is None else given
        moments = {name: torch.zeros_like(flat) for name in ("exp_avg", "exp_avg_sq")}
        self.state = {"step": flat.new_zeros((), dtype=torch.float32), **moments}
        units = -(-len(flat) // (_MAX_CHUNKS * _CHUNK_UNIT))
        size = len(flat) if flat.is_cpu else units * _CHUNK_UNIT
        self._chunks = [tensor.split(size) for tensor in (flat, flat.grad, *moments.values())]

    def step(self, lr_factor: Tensor | None = None) -> None:
        weights, grads, means, squares = self._chunks
        self._kernel(
            weights,
            grads,
            means,
            squares,
            [],
            [self.state["step"].add_(1)] * len(weights),
            lr=self._lr if lr_factor is None else self._lr * lr_factor,
            beta1=self._options.betas[0],
            beta2=self._options.betas[1],
            weight_decay=self._weight_decay,
            eps=self._options.eps,
            amsgrad=False,
            maximize=False,
        )


class TorchOptimizer:
    """An optimiser of any class in `torch.optim`."""

    def __init__(self, flat: Tensor, lr: float, settings: AlgorithmSettings) -> None:
        kind = _TORCH_OPTIMIZERS[settings.optimizer]
        accepted = inspect.signature(kind).parameters
        wanted = {"fused": True, "capturable": flat.is_cuda}
        speed = {name: value for name, value in wanted.items() if name in accepted}
        self._flat, before = flat, flat.clone()
        try:
            self._optimizer = kind([flat], lr=lr, **speed, **settings.optimizer_kwargs)
            # Optimisers make their state in their first step, but graphs and checkpoints need it
            # now. All of those on offer start from zeros.
            self.step()
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise InputError(f"algo.optimizer_kwargs: {error}") from None
        flat.copy_(before)
        state = self._optimizer.state.get(flat, {})
        self.state = {name: t.zero_() for name, t in state.items() if t is not None}

    def step(self, lr_factor: Tensor | None = None) -> None:
        if lr_factor is None:
            self._optimizer.step()
            return
        # Not all of them take a rate that is a tensor, but every step is in proportion to it.
        before = self._flat.clone()
        self._optimizer.step()
        self._flat.lerp_(before, 1 - lr_factor)


def make_optimizer(flat: Tensor, lr: float, settings: AlgorithmSettings) -> Optimizer:
    if settings.optimizer in ("adam", "adamw"):
        with suppress(ValidationError):  # torch knows more options, and explains bad ones.
            options = AdamOptions.model_validate(settings.optimizer_kwargs)
            return FusedAdam(flat, lr, options, is_adamw=settings.optimizer == "adamw")
    return TorchOptimizer(flat, lr, settings)
