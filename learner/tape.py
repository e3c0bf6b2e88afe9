"""The CPU's counterpart of a CUDA graph.

A tape records the kernels that a function runs, those of its backward passes and optimiser
steps included, and runs them again on the same memory. That leaves out the Python of the
modules, autograd, views and allocation, which is most of an update of small networks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


class HostSyncError(RuntimeError):
    """The function made Python wait for a tensor's value, so it cannot be replayed."""


class Tape(TorchDispatchMode):
    """Records while it is entered. Calling it replays."""

    def __init__(self) -> None:
        super().__init__()
        self._kernels: list[Callable[[], Any]] = []

    def __call__(self) -> None:
        with torch.inference_mode():
            for kernel in self._kernels:
                kernel()

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if _READS_VALUES.intersection(op.tags):
            raise HostSyncError(f"{op} depends on the values in a tensor")
        # Aliases, because a later operation may change a tensor's own shape in place.
        inputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        result = op(*args, **(kwargs or {}))
        outputs = tree_leaves(tree_map_only(Tensor, Tensor.detach, result))
        if kernel := _kernel(op, *inputs, outputs):
            self._kernels.append(kernel)
        return result


def _kernel(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: list[Any]
) -> Callable[[], Any] | None:
    """What must run to refresh `outputs`, if anything."""
    if op.namespace == "profiler" or torch.Tag.inplace_view in op.tags or "empty" in op.name():
        return None
    call = partial(op._op, *args, **kwargs)
    if op._schema.is_mutable and _memory(outputs) <= _memory((args, kwargs)):
        return call
    if _memory(outputs) <= _memory((args, kwargs)):
        return None  # A view.
    if all(isinstance(output, Tensor) for output in outputs) and (variant := _out_variant(op)):
        accepted = {argument.name: argument.is_out for argument in variant._schema.arguments}
        names = [name for name, is_out in accepted.items() if is_out]
        if len(names) == len(outputs):
            kept = {name: value for name, value in kwargs.items() if name in accepted}
            return partial(variant._op, *args, **kept, **dict(zip(names, outputs, strict=True)))

    def compute_and_copy() -> None:
        for output, fresh in zip(outputs, tree_leaves(call()), strict=True):
            if isinstance(output, Tensor):
                output.copy_(fresh)

    return compute_and_copy


def _memory(values: Any) -> set[int]:
    return {t.untyped_storage().data_ptr() for t in tree_leaves(values) if isinstance(t, Tensor)}


def _out_variant(op: OpOverload) -> OpOverload | None:
    """The overload that computes the same into tensors that it is handed."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        return [
            (argument.name, str(argument.type))
            for argument in overload._schema.arguments
            if not argument.is_out and argument.name not in _TENSOR_OPTIONS
        ]

    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        if any(a.is_out for a in other._schema.arguments) and inputs(other) == inputs(op):
            return other
    return None
