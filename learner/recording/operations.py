"""One recorded call to torch's dispatcher, and the cheapest way to repeat it through torch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

Call = Callable[[], Any]

_TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory"}
_ARITHMETIC = {"add", "sub", "mul", "div"}
_READS_ONLY_SHAPES = {"ones_like", "zeros_like", "full_like", "new_zeros", "new_ones", "new_full"}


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
    def mutated(self) -> list[Tensor]:
        """The inputs that it changes."""
        if not self.mutates:
            return []
        arguments = self.op._schema.arguments
        given = dict(zip((each.name for each in arguments), self.args, strict=False)) | self.kwargs
        names = (a.name for a in arguments if a.is_write or a.name.startswith("running_"))
        return tensors([given.get(name) for name in names])

    @property
    def written(self) -> list[Tensor]:
        """All that it may change."""
        return tensors(self.outputs) + self.mutated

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
        # One that returns nothing is a check, such as that a matrix could be inverted.
        return self.mutates or self.makes_tensors or not op._schema.returns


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


def torch_steps(operations: Sequence[Operation]) -> list[Call]:
    """A call for each operation, but for those that compute constants, such as gradient seeds."""
    operations = [operation for operation in operations if operation.computes]
    changing = addresses([each.written for each in operations if not each.is_pure])
    constant: set[int] = set()
    calls = []
    for operation in operations:
        is_blind = operation.op.overloadpacket.__name__ in _READS_ONLY_SHAPES
        reads, writes = (
            addresses(() if is_blind else operation.inputs),
            addresses(operation.written),
        )
        if operation.is_pure and reads <= constant and not writes & changing:
            constant |= writes
        else:
            calls.append(repeat_in_torch(operation))
    return calls


def in_sequence(calls: list[Call]) -> Call:
    """One call that makes them all, without autograd's bookkeeping."""

    def run() -> None:
        with torch.inference_mode():
            for call in calls:
                call()

    return run


def repeat_in_torch(operation: Operation) -> Call:
    op, args, kwargs, outputs = operation
    call = partial(op._op, *args, **kwargs)
    if not operation.makes_tensors:
        return call
    # A loss resizes the tensor that it is handed, and kernels hold that tensor's address.
    is_loss = any(argument.name == "reduction" for argument in op._schema.arguments)
    can_be_handed = not is_loss and all(isinstance(output, Tensor) for output in outputs)
    if can_be_handed and (direct := _binding(operation) or _out_variant(operation)):
        return direct

    def compute_and_copy() -> None:
        for output, fresh in zip(tensors(outputs), tensors(call()), strict=True):
            output.copy_(fresh)

    return compute_and_copy


def _binding(operation: Operation) -> Call | None:
    """The `torch` function of that name, if it gives the same. It costs half a call by schema."""
    op, args, kwargs, outputs = operation
    name = op.overloadpacket.__name__
    function = getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None)
    if function is None or not operation.is_pure or len(outputs) > 1 or op.namespace != "aten":
        return None
    (output,) = outputs
    if name in _ARITHMETIC and output.dtype == torch.float32 and not isinstance(args[1], Tensor):
        # Every call would wrap the number in a tensor, and convert that.
        args = args[0], torch.tensor(args[1], dtype=output.dtype), *args[2:]
    with suppress(TypeError, RuntimeError, IndexError):
        function(*args, **kwargs, out=(trial := torch.empty_like(output)))
        if torch.equal(trial, op(*operation.args, **kwargs)):
            return partial(function, *args, **kwargs, out=output)
    return None


def _out_variant(operation: Operation) -> Call | None:
    """The overload that computes the same into tensors that it is handed."""
    op, args, kwargs, outputs = operation

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        return [
            (argument.name, str(argument.type))
            for argument in overload._schema.arguments
            if not argument.is_out and argument.name not in _TENSOR_OPTIONS
        ]

    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        accepted = {argument.name: argument.is_out for argument in other._schema.arguments}
        names = [name for name, is_out in accepted.items() if is_out]
        if len(names) == len(outputs) and inputs(other) == inputs(op):
            kept = {name: value for name, value in kwargs.items() if name in accepted}
            return partial(other._op, *args, **kept, **dict(zip(names, outputs, strict=True)))
    return None
