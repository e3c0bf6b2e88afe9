"""One recorded call to torch's dispatcher."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload


class Operation(NamedTuple):
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Any]

    @property
    def inputs(self) -> list[Tensor]:
        return tensors((self.args, self.kwargs))

    @property
    def mutates(self) -> bool:
        # BatchNorm's schema does not own up to its running statistics.
        return self.op._schema.is_mutable or "batch_norm.default" in self.op.__name__

    @property
    def written(self) -> list[Tensor]:
        """All that it may change."""
        return tensors(self.outputs) + (self.inputs if self.mutates else [])

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @property
    def is_pure(self) -> bool:
        """Whether it gives the same for the same inputs, and changes none of them."""
        return not (self.mutates or self.is_random)

    @property
    def makes_tensors(self) -> bool:
        return not addresses(self.outputs) <= addresses(self.inputs)

    @property
    def computes(self) -> bool:
        """False for views and bare allocations, which need not be repeated."""
        op = self.op
        if op.namespace == "profiler" or torch.Tag.inplace_view in op.tags or "empty" in op.name():
            return False
        return self.mutates or self.makes_tensors


def tensors(values: Any) -> list[Tensor]:
    """Those in any nesting of tuples, lists and dicts."""
    if isinstance(values, tuple | list | dict):
        items = values.values() if isinstance(values, dict) else values
        return [tensor for item in items for tensor in tensors(item)]
    return [values] if isinstance(values, Tensor) else []


def address(tensor: Tensor) -> int:
    """Of its storage, which its views share."""
    return tensor.untyped_storage().data_ptr()


def addresses(values: Any) -> set[int]:
    return set(map(address, tensors(values)))
