"""Generates the code of a matrix product with a fused epilogue.

The right operand is copied one panel of columns at a time into a dense block, which stays in the
cache. Each tile of the result is summed in registers, as broadcast elements of the left operand
times rows of the panel, and goes through the epilogue before it is stored.
"""

import math
from dataclasses import replace

import torch

from repertory.learner.recording.compiler.fusion import Kernel
from repertory.learner.recording.compiler.ir import (
    MAX_PARTS,
    PART,
    Function,
    Index,
    Vector,
    parts_for,
    splat,
)
from repertory.learner.recording.compiler.lanes import Lanes, is_scattered
from repertory.learner.recording.compiler.loops import is_divisible
from repertory.learner.recording.compiler.targets import Target
from repertory.learner.recording.compiler.views import View

_MAX_TILE_ROWS = 16
# Steps along the inner axis: in one pass of the loop, and ahead of it for a prefetch.
_UNROLL, _PREFETCH_DISTANCE = 2, 8


def generate_product(kernel: Kernel, target: Target) -> Function:
    left, right = kernel.statements[0].factors
    swap = [*range(len(left.shape) - 2), -1, -2]
    statements = [s.rearranged(lambda view: view.pick(swap), s.reduced) for s in kernel.statements]
    flipped = replace(kernel, statements=statements, stored={v.pick(swap) for v in kernel.stored})
    # A narrow result wastes lanes, which its transpose would fill.
    ways = (kernel, left, right), (flipped, right.pick(swap), left.pick(swap))
    return _Product(*min(ways, key=lambda way: _cost(target.lanes, *way)), target).generate()


def _cost(lanes: int, kernel: Kernel, left: View, right: View) -> float:
    """Roughly, in multiply-adds of one vector."""
    (rows, inner), vectors = left.shape[-2:], math.ceil(right.shape[-1] / lanes)
    packing = 2 if right.strides[-1] == 1 else 12 if right.strides[-2] == 1 else 2 * lanes
    views = {view for statement in kernel.statements for view in statement.loads}
    views = views - {*kernel.writes} | kernel.stored
    epilogue = sum(3 * lanes if is_scattered(view, -1) else 2 for view in views)
    return vectors * (rows * inner + packing * inner + epilogue * rows)


class _Product:
    def __init__(self, kernel: Kernel, left: View, right: View, target: Target) -> None:
        self._kernel, self._left, self._right, self._target = kernel, left, right, target
        self._function = Function()
        self._width = target.lanes

    def generate(self) -> Function:
        function, width, target = self._function, self._width, self._target
        *batch, rows, inner = self._left.shape
        columns = self._right.shape[-1]
        members, panel_width = math.prod(batch), target.tile_vectors * width
        work = members * _cost(width, self._kernel, self._left, self._right)
        work *= is_divisible(self._kernel)
        # Threads that share out the rows must each copy the same panels, so that is second best.
        panels = members * math.ceil(columns / panel_width)
        by_panel = panels >= 2 * MAX_PARTS or (panels % 4 == 0 and columns % panel_width == 0)
        # Each part has a panel of its own.
        storage = View.scratch((parts_for(work, MAX_PARTS), inner * panel_width), torch.float32)
        for member in function.loop(members):
            leading = [member] * len(batch)
            shared = function.shared_blocks(columns, panel_width, work, member, members)
            for column, count in shared if by_panel else function.blocks(columns, panel_width):
                vectors = math.ceil(count / width)
                strides = storage.strides[0], vectors * width, 1
                panel = storage._replace(shape=(storage.shape[0], inner, count), strides=strides)
                self._pack(leading, column, panel)
                tiles = rows, min(_MAX_TILE_ROWS, target.accumulators // vectors)
                own_rows = function.shared_blocks(*tiles, work, member, members)
                for row, height in function.blocks(*tiles) if by_panel else own_rows:
                    sums = self._multiply(leading, row, height, panel)
                    self._finish([*leading, row, column], count, sums)
        return function

    def _lanes(self, position: list[Index], count: int | None = None, axis: int = -1) -> Lanes:
        return Lanes(self._function, position, axis, count or self._width, self._width)

    def _pack(self, leading: list[Index], column: Index, panel: View) -> None:
        """Fills this part's panel [K, count] from `column` on, with zeros up to whole vectors."""
        function, right, width = self._function, self._right, self._width
        _, inner, count = panel.shape
        if right.strides[-1] == 1 or right.strides[-2] != 1:
            for k in function.loop(inner):
                for start in range(0, count, width):
                    source = self._lanes(
                        [*leading, k, column.plus(start)], min(width, count - start)
                    )
                    self._lanes([PART, k, Index((), start)]).store(panel, source.load(right))
            return
        for first, used in function.blocks(count, width):
            for k, depth in function.blocks(inner, width):
                block = [
                    self._lanes([*leading, k, column.plus(first).plus(n)], depth, -2).load(right)
                    if n < used
                    else splat(0, torch.float32, width)
                    for n in range(width)
                ]
                for step, vector in enumerate(self._transposed(block)[:depth]):
                    self._lanes([PART, k.plus(step), first]).store(panel, vector)

    def _transposed(self, block: list[Vector]) -> list[Vector]:
        """Swaps the off-diagonal quarters of ever smaller squares."""
        function, width, block = self._function, self._width, list(block)
        for size in (width >> level for level in range(1, width.bit_length())):
            low = [lane - size + width if lane & size else lane for lane in range(width)]
            high = [lane + width if lane & size else lane + size for lane in range(width)]
            for row in (row for row in range(width) if not row & size):
                pair = block[row], block[row + size]
                block[row], block[row + size] = (function.shuffle(*pair, m) for m in (low, high))
        return block

    def _multiply(
        self, leading: list[Index], row: Index, height: int, panel: View
    ) -> list[list[Vector]]:
        """One tile of the product, by row and vector."""
        function, width = self._function, self._width
        starts, zero = range(0, panel.shape[2], width), splat(0, torch.float32, width)
        sums = [[function.variable(zero) for _ in starts] for _ in range(height)]
        for first, depth in function.blocks(panel.shape[1], _UNROLL):
            for k in map(first.plus, range(depth)):
                vectors = [self._lanes([PART, k, Index((), start)]).load(panel) for start in starts]
                if self._left.strides[-1] > width:  # Each step is in a new cache line.
                    ahead = [*leading, row.plus(height - 1), k.plus(_PREFETCH_DISTANCE)]
                    self._lanes(ahead).prefetch(self._left)
                for step, row_sums in enumerate(sums):
                    single = Lanes(function, [*leading, row.plus(step), k], -1, 1, 1)
                    element = function.broadcast(single.load(self._left), width)
                    for total, vector in zip(row_sums, vectors, strict=True):
                        function.set(
                            total, function.apply("fmuladd", element, vector, function.get(total))
                        )
        return [[function.get(total) for total in row_sums] for row_sums in sums]

    def _finish(self, corner: list[Index], count: int, sums: list[list[Vector]]) -> None:
        *leading, row, column = corner
        for step, row_sums in enumerate(sums):
            for start, total in zip(range(0, count, self._width), row_sums, strict=True):
                position = [*leading, row.plus(step), column.plus(start)]
                lanes = self._lanes(position, min(self._width, count - start))
                for statement in self._kernel.statements:
                    lanes.assign(statement.target, lanes.evaluate(statement, total))
                lanes.flush(self._kernel.stored)
