"""Turns recorded torch operations into statements, by the rules in `rules/`."""

from math import prod
from typing import Any

import numpy as np
from torch import Tensor

from repertory.learner.recording.compiler.expressions import (
    Expr,
    Statement,
    UnsupportedError,
    constant,
    load,
)
from repertory.learner.recording.compiler.ir import TYPES, check_instruction
from repertory.learner.recording.compiler.rules import Assignment, find_rule
from repertory.learner.recording.compiler.views import Buffer, View
from repertory.learner.recording.operations import Operation, address

# What these ask for shows in the output.
_IMPLIED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "out"}


class Lowering:
    """Lowers the operations of one tape. Tensors with one storage get one buffer."""

    device_type = "cpu"

    def __init__(self) -> None:
        self._buffers: dict[int, Buffer] = {}

    def buffer(self, tensor: Tensor) -> Buffer:
        start = address(tensor)
        return self._buffers.setdefault(start, Buffer(tensor.untyped_storage().nbytes(), start))

    def view(self, tensor: Tensor) -> View:
        offset = int(tensor.storage_offset())
        return View(self.buffer(tensor), tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def lower(self, operation: Operation) -> list[Statement]:
        """Raises `UnsupportedError` for an operation that only torch can run."""
        rule = find_rule(operation.op)
        outputs = [self._operand(output) for output in operation.outputs]
        args = [self._operand(arg) for arg in operation.args]
        kwargs = {k: self._operand(v) for k, v in operation.kwargs.items() if k not in _IMPLIED}
        statements: list[Statement] = []
        try:
            for assignment in rule(outputs, *args, **kwargs):
                _assign(assignment, statements)
        except (
            TypeError,
            ValueError,
        ) as error:  # The rule does not take this overload or shape.
            raise UnsupportedError(error) from None
        for statement in statements:
            for node in statement.nodes:
                check_instruction(node)
        return statements

    def _operand(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._operand(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if value.dtype not in TYPES or value.device.type != self.device_type or not value.numel():
            raise UnsupportedError("an empty or unusual tensor")
        if value.is_neg():
            raise UnsupportedError("a view whose memory has the other sign")
        return load(self.view(value))


def _assign(assignment: Assignment, statements: list[Statement]) -> None:
    target, combine, reduced = assignment.target, assignment.combine, assignment.along
    value = constant(assignment.value, target.dtype).to(target.dtype)
    if value.op == "reduce":
        target = _with_axes_of(target, value.shape)
        (combine, reduced), (value,) = value.detail, value.args
    elif prod(value.shape) == prod(target.shape) and value.shape != target.shape:
        target = _with_axes_of(target, value.shape)
    shape = np.broadcast_shapes(target.shape, value.shape)
    _store_parts(value, prod(shape), statements)
    whole = Statement(target, value, combine).rearranged(lambda v: v.expand(shape), frozenset())
    axes = _loop_order(whole)
    reduced_axes = frozenset(place for place, axis in enumerate(axes) if axis in reduced)
    statement = whole.rearranged(lambda view: view.pick(axes), reduced_axes)
    if not reduced_axes and not target.lookup:  # There is one value to combine.
        statement = Statement(statement.target, statement.value)
    statements.append(statement)


def _with_axes_of(view: View, shape: tuple[int, ...]) -> View:
    """Adds and drops axes of length 1, as `keepdim` does."""
    axes = iter(axis for axis, length in enumerate(view.shape) if length != 1)
    fitted = view.pick([None if length == 1 else next(axes, None) for length in shape])
    if fitted.shape != shape:
        raise UnsupportedError(f"shape {shape} into {view.shape}")
    return fitted


def _store_parts(value: Expr, size: int, statements: list[Statement]) -> None:
    """Gives statements of their own to reductions, and to parts that are broadcast and would
    be computed many times over. Their nodes become loads, for whatever else shares them."""
    for node in reversed(value.nodes()):
        is_repeated = bool(node.args) and prod(node.shape) < size
        if (node.op in ("reduce", "stored") or is_repeated) and node in value.nodes():
            scratch = View.scratch(node.shape, node.dtype)
            part = node.args[0] if node.op == "stored" else node
            _assign(Assignment(scratch, part), statements)
            node.op, node.args, node.detail = "load", (), scratch


def _loop_order(statement: Statement) -> list[int]:
    """The axes that are longer than 1, in memory order, so that like statements look alike."""
    axes = [axis for axis, length in enumerate(statement.shape) if length != 1]
    if statement.factors or statement.target.lookup:
        return axes
    views = [statement.target, *statement.loads]
    if statement.value.op == "load":  # A copy into a layout of ours can then join its neighbours.
        views.sort(key=lambda view: not (view.buffer and view.buffer.address))
    for view in views:
        if all(view.strides[axis] for axis in axes):
            return sorted(axes, key=lambda axis: -view.strides[axis])
    return axes
