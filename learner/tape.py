"""The CPU's counterpart of a CUDA graph.

A tape records the kernels that a function runs, those of its backward passes and optimiser
steps included, and runs them again on the same memory. That leaves out the Python of the
modules, autograd, views and allocation, which is most of an update of small networks.
"""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from learner.kernels import Kernel, is_pure, make_kernel, memory

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READS_ONLY_SHAPES = {"ones_like", "zeros_like", "full_like", "new_zeros", "new_ones", "new_full"}


class HostSyncError(RuntimeError):
    """The function made Python wait for a tensor's value, so it cannot be replayed."""


class _Entry(NamedTuple):
    kernel: Kernel
    reads: set[int]
    writes: set[int]
    is_pure: bool


class Tape(TorchDispatchMode):
    """Records while it is entered. Calling it replays."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[_Entry] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and importing the compiler takes seconds.

    def __call__(self) -> None:
        with torch.inference_mode():
            for kernel in self.kernels:
                kernel()

    @cached_property
    def kernels(self) -> list[Kernel]:
        """Without those that compute constants, such as the seeds of gradients."""
        changing = {at for entry in self._entries if not entry.is_pure for at in entry.writes}
        constant: set[int] = set()
        kernels = []
        for entry in self._entries:
            if entry.is_pure and entry.reads <= constant and not entry.writes & changing:
                constant |= entry.writes
            else:
                kernels.append(entry.kernel)
        return kernels

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if _READS_VALUES.intersection(op.tags):
            raise HostSyncError(f"{op} depends on the values in a tensor")
        # Aliases, because a later operation may change a tensor's own shape in place.
        inputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        result = op(*args, **(kwargs or {}))
        outputs = tree_leaves(tree_map_only(Tensor, Tensor.detach, result))
        if kernel := make_kernel(op, inputs[0], inputs[1], outputs):
            reads = set() if op.overloadpacket.__name__ in _READS_ONLY_SHAPES else memory(inputs)
            writes = memory((outputs, inputs) if op._schema.is_mutable else outputs)
            self._entries.append(_Entry(kernel, reads, writes, is_pure(op)))
        return result
