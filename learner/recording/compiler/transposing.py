"""Transposes in registers, for kernels that read along one axis what they write along another."""

import math
from collections.abc import Iterator, Sequence

import torch

from repertory.learner.recording.compiler.fusion import MAX_EPILOGUE_COST, Kernel
from repertory.learner.recording.compiler.ir import Function, Index, Vector, splat
from repertory.learner.recording.compiler.lanes import Lanes, is_scattered
from repertory.learner.recording.compiler.views import View


def load_transposed(
    function: Function,
    view: View,
    corner: Sequence[Index],
    spans: dict[int, int],
    width: int,
) -> list[Vector]:
    """`spans` has two axes with their lengths: that of the lanes, and then that along which the
    view is contiguous. There is a vector for each step along the second. Spare lanes are 0."""
    (axis, count), (across, depth) = spans.items()
    block = [
        Lanes(function, _moved(corner, axis, lane), across, depth, width).load(view)
        if lane < count
        else splat(0, torch.float32, width)
        for lane in range(width)
    ]
    # It swaps the off-diagonal quarters of ever smaller squares.
    for size in (width >> level for level in range(1, width.bit_length())):
        low = [lane - size + width if lane & size else lane for lane in range(width)]
        high = [lane + width if lane & size else lane + size for lane in range(width)]
        for row in (row for row in range(width) if not row & size):
            pair = block[row], block[row + size]
            block[row], block[row + size] = (function.shuffle(*pair, m) for m in (low, high))
    return block[:depth]


def transposed_axes(kernel: Kernel, width: int) -> tuple[int, int] | None:
    """The axis along which it writes and that along which it reads, if tiles would pay."""
    statements, shape = kernel.statements, kernel.statements[0].shape
    is_plain = not any(each.combine or each.target.lookup for each in statements)
    if not is_plain or sum(each.cost for each in statements) > MAX_EPILOGUE_COST:
        return None
    long = [axis for axis, length in enumerate(shape) if 2 * length >= width]
    for axis in (axis for axis in long if all(v.strides[axis] == 1 for v in kernel.stored)):
        scattered = _scattered(kernel, axis)
        for across in long if scattered else ():
            if all(
                (view.strides[across], view.dtype, view.lookup) == (1, torch.float32, None)
                for view in scattered
            ):
                return axis, across
    return None


def generate_tiles(kernel: Kernel, axis: int, across: int, width: int, is_shared: bool) -> Function:
    function, shape = Function(), kernel.statements[0].shape
    order = [*(each for each in range(len(shape)) if each not in (axis, across)), across, axis]
    order = [each for each in order if shape[each] > 1]
    work = 8 * math.prod(shape) / width * is_shared
    corner, spans = [Index()] * len(shape), {axis: 0, across: 0}

    def nest(axes: list[int]) -> Iterator[None]:
        if not axes:
            yield
            return
        first, *rest = axes
        extent = shape[first], width if first in spans else 1
        shared = function.shared_blocks(*extent, work, Index(), 1) if first == order[0] else None
        for corner[first], size in shared or function.blocks(*extent):
            spans.update({first: size} if first in spans else {})
            yield from nest(rest)

    for _ in nest(order):
        tiles = {
            view: load_transposed(function, view, corner, spans, width)
            for view in _scattered(kernel, axis)
        }
        for step in range(spans[across]):
            lanes = Lanes(function, _moved(corner, across, step), axis, spans[axis], width)
            for view, tile in tiles.items():
                lanes.provide(view, tile[step])
            for statement in kernel.statements:
                lanes.assign(statement.target, lanes.evaluate(statement))
            lanes.flush(kernel.stored)
    return function


def _scattered(kernel: Kernel, axis: int) -> list[View]:
    """Of the views that it only reads."""
    loads = dict.fromkeys(view for each in kernel.statements for view in each.loads)
    return [v for v in loads if v.buffer and is_scattered(v, axis) and v not in kernel.writes]


def _moved(position: Sequence[Index], axis: int, steps: int) -> list[Index]:
    moved = list(position)
    moved[axis] = moved[axis].plus(steps)
    return moved
