"""Generates the code of a matrix product with a fused epilogue.

The right operand is copied one panel of columns at a time into a dense block, which stays in the
cache. Each tile of the result is summed in registers, as broadcast elements of the left operand
times rows of the panel, and goes through the epilogue before it is stored. The left operand's rows,
and its inner length, may each be several axes, as in a convolution.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from repertory.learner.recording.compiler.fusion import Kernel, fuse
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
from repertory.learner.recording.compiler.loops import is_divisible, write_loops
from repertory.learner.recording.compiler.targets import Target
from repertory.learner.recording.compiler.transposing import load_transposed
from repertory.learner.recording.compiler.views import Shape, View

_MAX_TILE_ROWS = 16
# Steps along the inner axis: in one pass of the loop, and ahead of it for a prefetch.
_UNROLL, _PREFETCH_DISTANCE = 2, 8
# A last inner axis up to this long, such as a window's side, has no loop.
_SHORT_AXIS = 8
_LINE_FLOATS = 16
# More at once would stall the core, as a miss does.
_MAX_PREFETCHED_LINES = 64
# With fewer sums in a tile, each waits for its last multiply-add.
_LEAST_SUMS = 8

Row = tuple[Index, ...]


class _Tile(NamedTuple):
    """Its rows along each axis of the result but the last, and its vectors along that."""

    heights: Shape
    vectors: int


def generate_product(kernel: Kernel, target: Target) -> Function:
    left, right = kernel.statements[0].factors
    if kernel.statements[0].has_windows:
        return _Product(kernel, left, right, target).generate()
    swap = [*range(len(left.shape) - 2), -1, -2]
    statements = [s.rearranged(lambda view: view.pick(swap), s.reduced) for s in kernel.statements]
    flipped = replace(kernel, statements=statements, stored={v.pick(swap) for v in kernel.stored})
    # A narrow result wastes lanes, which its transpose would fill.
    ways = (kernel, left, right), (flipped, right.pick(swap), left.pick(swap))
    return _Product(
        *min(ways, key=lambda way: _cost(target.lanes, way[0], way[2])), target
    ).generate()


def _cost(lanes: int, kernel: Kernel, right: View) -> float:
    """Of one member of the batch. Roughly, in multiply-adds of one vector."""
    *batch, inner, columns = right.shape
    rows = math.prod(kernel.statements[0].shape[len(batch) : -1])
    packing = 2 if right.strides[-1] == 1 else 12 if right.strides[-2] == 1 else 2 * lanes
    views = {view for statement in kernel.statements for view in statement.loads}
    views = views - {*kernel.writes} | kernel.stored
    epilogue = sum(3 * lanes if is_scattered(view, -1) else 2 for view in views)
    return math.ceil(columns / lanes) * (rows * inner + packing * inner + epilogue * rows)


class _Product:
    def __init__(self, kernel: Kernel, left: View, right: View, target: Target) -> None:
        self._kernel, self._left, self._right, self._target = kernel, left, right, target
        self._function = Function()
        self._width = target.lanes
        self._first = first = kernel.statements[0]
        self._batch_axes = len(right.shape) - 2
        self._inner = left.shape[len(first.shape) - 1 :]
        self._tile = min(self._tiles(), key=self._reading_cost) if first.has_windows else None

    def generate(self) -> Function:
        function, width = self._function, self._width
        *batch, inner, columns = self._right.shape
        members = math.prod(batch)
        panel_width = (self._tile.vectors if self._tile else self._target.tile_vectors) * width
        work = members * _cost(width, self._kernel, self._right) * is_divisible(self._kernel)
        # Threads that share out the rows must each copy the same panels, so that is second best.
        panels = members * math.ceil(columns / panel_width)
        by_panel = panels >= 2 * MAX_PARTS or (panels % 4 == 0 and columns % panel_width == 0)
        by_panel = members > 1 if self._first.has_windows else by_panel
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
                sharing = None if by_panel else (work, member, members)
                height = min(_MAX_TILE_ROWS, self._target.accumulators // vectors)
                heights = self._tile.heights if self._tile else (*[1] * len(batch), height)
                for rows in self._each_tile([[each] for each in leading], heights, sharing):
                    self._finish(rows, column, count, self._multiply(rows, panel))
        return function

    def _tiles(self) -> Iterator[_Tile]:
        """Those for windows, whose axes are short: each is cut evenly, and a tile may span two."""
        *shape, columns = self._first.shape
        has_prologue, target = bool(self._first.prologue), self._target
        most = min(target.tile_vectors, math.ceil(columns / self._width))
        axes = range(max(self._batch_axes, has_prologue), len(shape))[::-1]
        # With a prologue, each further panel would make every item again.
        for vectors in [most] if has_prologue else range(most, 0, -1):
            for chosen in itertools.permutations(axes, min(2, len(axes))):
                heights, room = (
                    [1] * len(shape),
                    min(_MAX_TILE_ROWS, target.accumulators // vectors),
                )
                for axis in chosen:
                    heights[axis] = math.ceil(shape[axis] / math.ceil(shape[axis] / room))
                    room //= heights[axis]
                yield _Tile(tuple(heights), vectors)

    def _reading_cost(self, tile: _Tile) -> float:
        """Loads for each multiply-add. One that brings a new cache line counts thrice."""
        rows, lines = 1.0, 1.0
        for length, height, stride in zip(
            self._first.shape, tile.heights, self._left.strides, strict=False
        ):
            rows *= (mean := length / math.ceil(length / height))
            lines *= 1 + (mean - 1) * min(1, stride / _LINE_FLOATS)
        loads = 3 * tile.vectors + rows + 2 * lines
        return max(loads, _LEAST_SUMS * 2) / (rows * tile.vectors)

    def _each_tile(
        self, outer: list[list[Index]], heights: Shape, sharing: tuple[float, Index, int] | None
    ) -> Iterator[list[Row]]:
        """`outer` has a tile's positions along the first axes. Threads share out the first loop."""
        function, axis = self._function, len(outer)
        if axis == 1 and (prologue := self._first.prologue):
            for kernel in fuse(prologue, seen=[self._left]):
                assert isinstance(kernel, Kernel)
                write_loops(function, kernel, self._target, [PART, *outer[0]])
        if axis == 2 < len(heights):
            self._prefetch_next_item(outer[0][0], outer[1])
        if axis == len(heights):
            yield list(itertools.product(*outer))
            return
        extent = self._first.shape[axis], heights[axis]
        shared = sharing and function.shared_blocks(extent[0], extent[1], *sharing)
        for start, size in shared or function.blocks(*extent):
            yield from self._each_tile([*outer, [*map(start.plus, range(size))]], heights, None)

    def _prefetch_next_item(self, item: Index, rows: list[Index]) -> None:
        """Gathered frames lie anywhere in the replay buffer. Each row of this item's result
        fetches its share of the next one's, so that memory works while the multipliers do."""
        function, (items, shares, *_) = self._function, self._first.shape
        loads = (view for statement in self._first.prologue for view in statement.loads)
        for view in loads:
            if not view.lookup or len(view.shape) != 5:
                continue
            *_, planes, height, width = view.shape
            is_whole = view.strides[3:] == (width, 1) and not any(view.lookup.indices.strides[3:])
            starts = range(0, height // shares * width, 4 * _LINE_FLOATS // view.dtype.itemsize)
            lines = list(itertools.product(range(planes), rows, starts))
            if not (is_whole and item.counters and 0 < len(lines) <= _MAX_PREFETCHED_LINES):
                continue
            bands = view.split(3, height // shares)
            for _ in function.when(function.emit(f"icmp slt i64 {item.counters[0]}, {items - 1}")):
                for plane, row, start in lines:
                    place = [Index((), plane), row, Index(), Index((), start)]
                    Lanes(function, [PART, item.plus(1), *place], -1, 1, 1).prefetch(bands)

    def _lanes(self, position: list[Index], count: int | None = None) -> Lanes:
        return Lanes(self._function, position, -1, count or self._width, self._width)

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
                corner, spans = [*leading, k, column.plus(first)], {-1: used, -2: depth}
                for step, row in enumerate(load_transposed(function, right, corner, spans, width)):
                    self._lanes([PART, k.plus(step), first]).store(panel, row)

    def _inner_steps(self, outer: list[Index]) -> Iterator[list[Index]]:
        length = self._inner[len(outer)]
        if len(outer) < len(self._inner) - 1:
            for start in self._function.loop(length):
                yield from self._inner_steps([*outer, start])
            return
        is_short = length <= _SHORT_AXIS and self._first.has_windows
        for first, depth in self._function.blocks(length, length if is_short else _UNROLL):
            yield from ([*outer, first.plus(step)] for step in range(depth))

    def _multiply(self, rows: list[Row], panel: View) -> list[list[Vector]]:
        """One tile of the product, by row and vector."""
        function, width, left = self._function, self._width, self._left
        starts, zero = range(0, panel.shape[2], width), splat(0, torch.float32, width)
        sums = [[function.variable(zero) for _ in starts] for _ in rows]
        rows = [(PART, *row[1:]) for row in rows] if self._first.prologue else rows
        for length in reversed(self._inner[1:]):
            panel = panel.split(1, length)
        for k in self._inner_steps([]):
            vectors = [self._lanes([PART, *k, Index((), start)]).load(panel) for start in starts]
            if len(k) == 1 and left.strides[-1] > width:  # Each step is in a new cache line.
                self._lanes([*rows[-1], k[0].plus(_PREFETCH_DISTANCE)]).prefetch(left)
            for row, row_sums in zip(rows, sums, strict=True):
                element = function.broadcast(
                    Lanes(function, [*row, *k], -1, 1, 1).load(left), width
                )
                for total, vector in zip(row_sums, vectors, strict=True):
                    function.set(
                        total, function.apply("fmuladd", element, vector, function.get(total))
                    )
        return [[function.get(total) for total in row_sums] for row_sums in sums]

    def _finish(self, rows: list[Row], column: Index, count: int, sums: list[list[Vector]]) -> None:
        for row, row_sums in zip(rows, sums, strict=True):
            for start, total in zip(range(0, count, self._width), row_sums, strict=True):
                lanes = self._lanes([*row, column.plus(start)], min(self._width, count - start))
                for statement in self._kernel.statements:
                    lanes.assign(statement.target, lanes.evaluate(statement, total))
                lanes.flush(self._kernel.stored)
