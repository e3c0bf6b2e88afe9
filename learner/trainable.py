"""A network with its optimiser and target, each working on one flat tensor."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repertory.learner.optimizers import make_optimizer
from repertory.learner.settings import AlgorithmSettings
from repertory.protos.support.errors import InputError


def _flatten(module: nn.Module) -> Tensor:
    """Makes the module's trainable parameters views of one tensor, and returns it."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    for parameter, part in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.data = part.view_as(parameter)
    return flat


class Follower:
    """A frozen copy of a network that trails it: a target, or the published average."""

    def __init__(self, leader: "Trainable", rate: float) -> None:
        self.module = copy.deepcopy(leader.module).eval()
        self._flat = _flatten(self.module)
        self.module.requires_grad_(False)
        self._leader_flat = leader.flat
        self._rate = rate
        own, theirs = self.module.state_dict(), leader.module.state_dict()
        buffers = [name for name, _ in self.module.named_buffers() if name in own]
        self._buffers = [(own[name], theirs[name]) for name in buffers]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def follow(self) -> None:
        self._flat.lerp_(self._leader_flat, self._rate)
        for own, theirs in self._buffers:
            own.copy_(theirs)

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.module.state_dict())


class Trainable:
    """A network and its optimiser, which never touches a frozen parameter.

    Its losses also train `upstream`, a network that has made a part of its input.
    """

    # The learning rate's schedule, if it has one.
    lr_factor: Tensor | None = None

    def __init__(
        self,
        module: nn.Module,
        settings: AlgorithmSettings,
        lr: float,
        device: torch.device,
        upstream: "Trainable | None" = None,
    ) -> None:
        self._upstream = upstream
        self.module = module.to(device)
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise InputError(f"the network {type(module).__name__} has nothing to train")
        self.flat = _flatten(module)
        self._parameters = [p for p in module.parameters() if p.requires_grad]
        self._max_grad_norm = settings.max_grad_norm
        self._grad = torch.zeros_like(self.flat)
        parts = self._grad.split([p.numel() for p in self._parameters])
        self._grads = [part.view_as(p) for p, part in zip(self._parameters, parts, strict=True)]
        self.flat.grad = self._grad
        self._optimizer = make_optimizer(self.flat, lr, settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def minimize(self, loss: Tensor) -> None:
        """One optimiser step. No gradient is computed for any other network's weights."""
        own, upstream = self._parameters, self._upstream
        parameters = own + upstream._parameters if upstream else own
        grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
        self._descend(grads[: len(own)])
        if upstream:
            upstream._descend(grads[len(own) :])

    def _descend(self, grads: tuple[Tensor, ...]) -> None:
        torch._foreach_copy_(self._grads, grads)
        if self._max_grad_norm is not None:
            norm = torch.linalg.vector_norm(self._grad)
            self._grad.mul_((self._max_grad_norm / (norm + 1e-6)).clamp(max=1))
        self._optimizer.step(self.lr_factor)

    def tensors(self) -> dict[str, Tensor]:
        moments = {f"optimizer.{name}": t for name, t in self._optimizer.state.items()}
        return {**self.module.state_dict(), **moments}

    def without_frozen(self, moment: np.ndarray) -> np.ndarray:
        """An optimiser's stored moment. Format 1 has elements for frozen parameters too."""
        parameters = list(self.module.parameters())
        is_trained = np.repeat(
            [p.requires_grad for p in parameters], [p.numel() for p in parameters]
        )
        return moment[is_trained] if moment.shape == is_trained.shape else moment
