"""Generates the code of a kernel of elementwise statements, reductions, gathers and scatters."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from repertory.learner.recording.compiler.expressions import Statement
from repertory.learner.recording.compiler.fusion import Kernel
from repertory.learner.recording.compiler.ir import MAX_PARTS, Function, Index, Vector, splat
from repertory.learner.recording.compiler.lanes import Lanes, is_every_other, is_scattered
from repertory.learner.recording.compiler.targets import Target
from repertory.learner.recording.compiler.transposing import generate_tiles, transposed_axes
from repertory.learner.recording.compiler.views import View

# A body as short as this waits on its accumulator, so it takes several vectors at a time.
_SHORT_BODY, _VECTORS_AT_ONCE = 6, 4


def generate_loops(kernel: Kernel, target: Target) -> Function:
    flat = flattened(kernel)
    if axes := transposed_axes(flat, target.lanes):
        return generate_tiles(flat, *axes, target.lanes, is_divisible(flat))
    write_loops(function := Function(), kernel, target)
    return function


def write_loops(
    function: Function, kernel: Kernel, target: Target, given: Sequence[Index] = ()
) -> None:
    """The kept axes are the outer loops and the reduced axes the inner ones. One of them, the
    cheapest, goes in vectors. The first axes may be `given` by loops of the caller's."""
    kernel = flattened(kernel, len(given))
    shape, reduced = kernel.statements[0].shape, sorted(kernel.reduced)
    free = (axis for axis in _vector_axes(kernel) if axis >= len(given))
    axis = min(free, key=lambda axis: _cost(kernel, axis, target.lanes))
    width = _width(kernel, axis, target.lanes)
    kept = [each for each in range(len(given), len(shape)) if each not in reduced]
    position = [*given, *[Index()] * (len(shape) - len(given))]
    # Threads share out the outermost loop, or the two outermost if that is short.
    loops = [each for each in sorted(kept, key=lambda each: each == axis) if shape[each] > 1]
    outer = loops[0] if len(loops) > 1 and shape[loops[0]] < MAX_PARTS else None
    shared = next((each for each in loops if each != outer and not given), None)
    work = math.prod(shape) * _cost(kernel, axis, target.lanes) * is_divisible(kernel)

    def nest(axes: list[int], count: int) -> Iterator[int]:
        """Sets `position`, and yields the number of lanes in use, for each version of the body."""
        if not axes:
            yield count
            return
        first, *rest = sorted(axes, key=lambda each: each == axis)
        extent = shape[first], width if first == axis else 1
        rounds = (Index(), 1) if outer is None else (position[outer], shape[outer])
        blocks = function.shared_blocks(*extent, work, *rounds) if first == shared else None
        for start, size in blocks or function.blocks(*extent):
            position[first] = start
            yield from nest(rest, size if first == axis else count)
        position[first] = Index()

    for outer_count in nest(kept, 1):
        totals = {
            statement: function.variable(identity(statement, width))
            for statement in kernel.statements
            if statement.reduced
        }
        for count in nest(reduced, outer_count):
            lanes = Lanes(function, position, axis, count, width)
            for statement in kernel.statements:
                run_statement(statement, function, lanes, totals.get(statement))
            lanes.flush(kernel.stored)
        lanes = Lanes(function, position, axis, outer_count, 1 if axis in reduced else width)
        for statement, total in totals.items():
            if not is_running(statement):
                value = function.get(total)
                value = function.fold(str(statement.combine), value) if axis in reduced else value
                lanes.assign(statement.target, value)
        lanes.flush(kernel.stored)


def run_statement(
    statement: Statement, function: Function, lanes: Lanes, total: Vector | None
) -> None:
    value, combine = lanes.evaluate(statement), statement.combine
    if combine and total:
        value = function.apply("select", lanes.active, value, identity(statement, lanes.width))
        function.set(total, value := function.apply(combine, function.get(total), value))
        if not is_running(statement):
            return
    elif combine:
        value = function.apply(combine, lanes.load(statement.target), value)
    lanes.assign(statement.target, value)


def is_running(statement: Statement) -> bool:
    return any(statement.target.strides[axis] for axis in statement.reduced)


def identity(statement: Statement, width: int) -> Vector:
    dtype, is_max = statement.target.dtype, statement.combine == "max"
    if statement.combine == "add":
        return splat(0, dtype, width)
    if dtype == torch.bool:
        return splat(not is_max, dtype, width)
    if dtype.is_floating_point:
        return splat(-math.inf if is_max else math.inf, dtype, width)
    return splat(torch.iinfo(dtype).min if is_max else torch.iinfo(dtype).max, dtype, width)


def _views(kernel: Kernel) -> set[View]:
    """Those that are in memory."""
    views = {*kernel.reads} - {*kernel.writes} | kernel.stored
    return {view for view in views if view.buffer}


def flattened(kernel: Kernel, first: int = 0) -> Kernel:
    """Joins neighbouring axes that are contiguous in every view, from `first` on, and adds a last
    one of length 1, for kernels that cannot use vectors."""
    shape, reduced = list(kernel.statements[0].shape), kernel.reduced
    views = [*kernel.reads, *kernel.writes]
    axes: list[int] = []
    for axis in reversed(range(len(shape))):
        inner = axes[0] if axes else 0
        is_contiguous = all(v.strides[axis] == v.strides[inner] * shape[inner] for v in views)
        if axes and axis >= first and is_contiguous and (axis in reduced) == (inner in reduced):
            shape[inner] *= shape[axis]
        else:
            axes.insert(0, axis)

    def change(view: View) -> View:
        lookup = view.lookup and view.lookup._replace(indices=change(view.lookup.indices))
        joined = view._replace(shape=tuple(shape), lookup=None).pick([*axes, None])
        return joined._replace(lookup=lookup)

    still_reduced = frozenset(place for place, axis in enumerate(axes) if axis in reduced)
    statements = [s.rearranged(change, s.reduced and still_reduced) for s in kernel.statements]
    return replace(kernel, statements=statements, stored=set(map(change, kernel.stored)))


def is_divisible(kernel: Kernel) -> bool:
    """Whether no position writes what another reads or writes."""
    touched = {*kernel.reads, *kernel.writes}
    return not any(
        target.lookup or any(view != target and view.overlaps(target) for view in touched)
        for target in kernel.writes
    )


def _vector_axes(kernel: Kernel) -> Iterator[int]:
    """Lanes must not depend on each other, as running totals and scattered additions may."""
    for axis in reversed(range(len(kernel.statements[0].shape))):
        if not any(_lanes_collide(statement, axis) for statement in kernel.statements):
            yield axis


def _lanes_collide(statement: Statement, axis: int) -> bool:
    if statement.shape[axis] == 1:
        return False
    if statement.target.lookup:
        return statement.target.strides[axis] == 0
    return axis in statement.reduced and is_running(statement)


def _cost(kernel: Kernel, axis: int, lanes: int) -> float:
    """Roughly, instructions for each element."""
    length = kernel.statements[0].shape[axis]
    lanes = min(lanes, length)
    memory = sum(
        min(3, lanes) if is_every_other(view, axis) else lanes if is_scattered(view, axis) else 1
        for view in _views(kernel)
    )
    per_vector = memory + sum(statement.cost for statement in kernel.statements) + 1
    folding = 2 * math.log2(lanes) if axis in kernel.reduced else 0
    return (per_vector * math.ceil(length / lanes) + folding) / length


def _width(kernel: Kernel, axis: int, lanes: int) -> int:
    length, views = kernel.statements[0].shape[axis], _views(kernel)
    is_short = sum(statement.cost for statement in kernel.statements) <= _SHORT_BODY
    waits = kernel.reduced and axis not in kernel.reduced and is_short
    is_bytes = all(view.dtype.itemsize == 1 or not view.strides[axis] for view in views)
    if (waits or is_bytes) and not any(is_scattered(view, axis) for view in views):
        lanes *= _VECTORS_AT_ONCE
    return min(lanes, 1 << (length - 1).bit_length())
