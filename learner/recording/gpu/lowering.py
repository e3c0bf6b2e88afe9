"""Lowers operations for a GPU, where one thread computes each element that a statement keeps."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from repertory.learner.recording.compiler import functions as fn
from repertory.learner.recording.compiler.expressions import (
    Expr,
    Statement,
    UnsupportedError,
    load,
)
from repertory.learner.recording.compiler.loops import is_running
from repertory.learner.recording.compiler.lowering import Lowering
from repertory.learner.recording.compiler.views import View
from repertory.learner.recording.operations import Operation, address, addresses

aten = torch.ops.aten

# A thread's loop waits for memory at each step. One beyond the first length is cut in two stages,
# and one that stays beyond the second is left to torch.
SHORT_LOOP, MAX_LOOP = 32, 128


class GpuLowering(Lowering):
    """Leaves matrix products, long reductions and scatters whose threads may collide to torch."""

    device_type = "cuda"

    def lower(self, operation: Operation) -> list[Statement]:
        statements = [_without_powers(each) for each in super().lower(operation)]
        statements = [stage for each in statements for stage in _in_stages(each)]
        for each in statements:
            may_collide = each.target.lookup and not all(each.target.strides)
            if each.factors or may_collide or _loop_length(each) > MAX_LOOP:
                raise UnsupportedError("torch's kernel does it better")
        return statements


def prepared(operations: Sequence[Operation], results: Sequence[Tensor]) -> list[Operation]:
    """In the forms that fuse best, and without those that nothing reads, such as the metrics of
    all but the last update of a launch."""
    read, needed = addresses(results), []
    for operation in reversed(operations):
        is_unread = operation.makes_tensors and read.isdisjoint(addresses(operation.outputs))
        if not (operation.is_pure and is_unread):
            read |= addresses(operation.inputs)
            needed.append(operation)
    return [form for operation in reversed(needed) for form in _forms(operation)]


def _forms(operation: Operation) -> Iterator[Operation]:
    op, args, kwargs, outputs = operation
    if op is aten.baddbmm.default and not kwargs and outputs[0].dtype == torch.float32:
        # Torch would first copy the bias, in a launch of its own. This joins the activation.
        yield Operation(aten.bmm.default, args[1:], {}, outputs)
        yield Operation(aten.add_.Tensor, (outputs[0], args[0]), {}, outputs)
    elif op.overloadpacket in (aten._fused_adam_, aten._fused_adamw_) and _is_chunked(*args):
        *state, extra, steps = args
        wholes = ([each[0].as_strided((sum(map(len, each)),), (1,))] for each in state)
        yield Operation(op, (*wholes, extra, steps[:1]), kwargs, outputs)
    else:
        yield operation


def _is_chunked(*lists: list[Tensor]) -> bool:
    """Whether Adam has one flat network, cut up for torch's kernel."""
    *state, extra, steps = lists
    return (
        not extra
        and len({step.data_ptr() for step in steps}) == 1
        and all(chunk.stride() == (1,) for chunks in state for chunk in chunks)
        and all(
            address(first) == address(then) and first.data_ptr() + first.nbytes == then.data_ptr()
            for chunks in state
            for first, then in pairwise(chunks)
        )
    )


def _loop_length(statement: Statement) -> int:
    return math.prod(statement.shape[axis] for axis in statement.reduced)


def _in_stages(statement: Statement) -> list[Statement]:
    """A long reduction as two short ones. Neighbouring threads read neighbouring elements."""
    length = _loop_length(statement)
    if length <= SHORT_LOOP or is_running(statement):
        return [statement]
    axis = max(statement.reduced, key=statement.shape.__getitem__)
    divisors = (n for n in range(1, MAX_LOOP + 1) if statement.shape[axis] % n == 0)
    parts = min(divisors, key=lambda n: max(n, length // n))
    if parts == 1:
        return [statement]
    reduced = frozenset(each + (each > axis) for each in statement.reduced)
    whole = statement.rearranged(lambda view: view.split(axis, parts), reduced)
    kept = [each for each in range(len(whole.shape)) if each not in reduced]
    shape = tuple(n if each in kept else 1 for each, n in enumerate(whole.shape))
    totals, last = View.scratch(shape, whole.target.dtype), frozenset([kept.index(axis + 1)])
    return [
        Statement(totals.expand(whole.shape), whole.value, whole.combine, reduced),
        Statement(whole.target.pick(kept), load(totals.pick(kept)), whole.combine, last),
    ]


def _without_powers(statement: Statement) -> Statement:
    """PTX has no `pow`. Those of a constant, which Adam takes, are written out."""
    copies: dict[Expr, Expr] = {}
    for node in statement.nodes:
        args = tuple(copies[arg] for arg in node.args)
        copies[node] = Expr(node.op, node.dtype, node.shape, args, node.detail)
        if node.op == "pow":
            base, exponent = args
            if base.op != "constant" or base.detail == 1 or not 0 < base.detail < math.inf:
                raise UnsupportedError("a power of anything but a positive constant")
            power = fn.exp2_of_double(exponent.to(torch.float64) * math.log2(base.detail))
            copies[node] = power.to(node.dtype)
    return Statement(
        statement.target, copies[statement.value], statement.combine, statement.reduced
    )
