"""A network with its optimiser and target, each working on one flat tensor."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repertory.learner.attributes import holding
from repertory.learner.optimizers import make_optimizer
from repertory.learner.settings import AlgorithmSettings
from repertory.protos.support.errors import InputError


class _FlatParameters:
    """A module's trainable parameters, as views of the one tensor `values`."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = [each for each in module.parameters() if each.requires_grad]
        self.values = torch.cat([parameter.detach().flatten() for parameter in self.parameters])
        self._views = self.views_of(self.values)
        for parameter, view in zip(self.parameters, self._views, strict=True):
            parameter.data = view

    def views_of(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([parameter.numel() for parameter in self.parameters])
        return [part.view_as(each) for part, each in zip(parts, self.parameters, strict=True)]

    def gather(self) -> Tensor:
        """`values`, after taking back any that `parameter.data = ...` has moved out of it."""
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.detach())
        return self.values


class Follower:
    """A frozen copy of a network that trails it: a target, or the published average."""

    def __init__(self, leader: "Trainable", rate: float | Tensor) -> None:
        self.module = copy.deepcopy(leader.module).eval()
        self.leader = leader
        self.weights = _FlatParameters(self.module)
        self.module.requires_grad_(False)
        self.rate = rate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def follow(self) -> None:
        self.weights.gather().lerp_(self.leader.weights.gather(), self.rate)
        for own, theirs in zip(self.module.modules(), self.leader.module.modules(), strict=False):
            for name, buffer in theirs._buffers.items():
                if buffer is not None and name not in theirs._non_persistent_buffers_set:
                    own._buffers[name] = holding(own._buffers.get(name), buffer)

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.module.state_dict())


class Trainable:
    """A network and its optimiser, which never touches a frozen parameter.

    Its losses also train `upstream`, a network that has made a part of its input.
    """

    # On the learning rate, which falls over the run and may be changed.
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
        self.weights = _FlatParameters(module)
        self.flat, self._parameters = self.weights.values, self.weights.parameters
        self._max_grad_norm = settings.max_grad_norm
        self._grad, self._unclipped_norm = torch.zeros_like(self.flat), self.flat.new_zeros(())
        self._grads = self.weights.views_of(self._grad)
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

    def grad_norm(self) -> Tensor:
        """Of the latest step, before any clipping."""
        return self._unclipped_norm if self._max_grad_norm else torch.linalg.vector_norm(self._grad)

    def _descend(self, grads: tuple[Tensor, ...]) -> None:
        torch._foreach_copy_(self._grads, grads)
        if self._max_grad_norm is not None:
            norm = self._unclipped_norm.copy_(torch.linalg.vector_norm(self._grad))
            self._grad.mul_((self._max_grad_norm / (norm + 1e-6)).clamp(max=1))
        self.weights.gather()
        self._optimizer.step(self.lr_factor)

    def tensors(self) -> dict[str, Tensor]:
        moments = {f"optimizer.{name}": t for name, t in self._optimizer.state.items()}
        return {**self.module.state_dict(), **moments}

    def trained_elements(self) -> np.ndarray:
        """For each element of the module's parameters, in order, whether it is trained."""
        parameters = list(self.module.parameters())
        return np.repeat([p.requires_grad for p in parameters], [p.numel() for p in parameters])
