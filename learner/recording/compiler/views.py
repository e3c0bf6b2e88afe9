"""Memory as the compiler sees it: buffers, strided views of them, and where scratch lies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import torch

Shape = tuple[int, ...]

_LINE_BYTES = 64


@dataclass(eq=False)
class Buffer:
    """One allocation. Scratch is seen by compiled kernels alone, so it may be moved or left out."""

    size_bytes: int
    address: int = 0
    is_scratch: bool = True

    @property
    def is_small(self) -> bool:
        """Whether 32 bits hold any offset into it."""
        return self.size_bytes < 2**31


class Lookup(NamedTuple):
    """Indirect addressing: each element lies `stride` further for each step of its index."""

    indices: "View"
    stride: int
    limit: int


class View(NamedTuple):
    """A tensor's elements. With no buffer, each element's value is its own offset."""

    buffer: Buffer | None
    dtype: torch.dtype
    offset: int
    shape: Shape
    strides: Shape
    lookup: Lookup | None = None

    @staticmethod
    def scratch(shape: Shape, dtype: torch.dtype) -> "View":
        strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(Buffer(prod(shape) * dtype.itemsize), dtype, 0, shape, strides)

    @property
    def start(self) -> "View":
        """Its first element."""
        return View(self.buffer, self.dtype, self.offset, (), ())

    @property
    def is_dense(self) -> bool:
        """Whether its elements follow one another, in the order of its axes."""
        pairs = zip(
            self.shape, self.strides, View.scratch(self.shape, self.dtype).strides, strict=True
        )
        return all(length == 1 or stride == dense for length, stride, dense in pairs)

    def pick(self, axes: Sequence[int | None]) -> "View":
        """These axes in this order, with a new one of length 1 for each None."""
        lookup = self.lookup and self.lookup._replace(indices=self.lookup.indices.pick(axes))
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None else self.strides[axis] for axis in axes)
        return self._replace(shape=shape, strides=strides, lookup=lookup)

    def expand(self, shape: Shape) -> "View":
        """Broadcasts as torch does. An axis that is not of length 1 keeps its stride."""
        own = self.pick([*[None] * (len(shape) - len(self.shape)), *range(len(self.shape))])
        strides = tuple(s * (n != 1) for n, s in zip(own.shape, own.strides, strict=True))
        lookup = own.lookup and own.lookup._replace(indices=own.lookup.indices.expand(shape))
        return own._replace(shape=shape, strides=strides, lookup=lookup)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        stride = self.strides[axis]
        shape, strides = _with(self.shape, axis, length), _with(self.strides, axis, stride * step)
        return self._replace(offset=self.offset + start * stride, shape=shape, strides=strides)

    def split(self, axis: int, length: int) -> "View":
        """Two axes in place of one, the second of this length."""
        twice = self._replace(lookup=None).pick([*range(axis + 1), *range(axis, len(self.shape))])
        both = twice.narrow(axis, 0, self.shape[axis] // length, length).narrow(axis + 1, 0, length)
        lookup = self.lookup
        indirect = lookup and lookup._replace(indices=lookup.indices.split(axis, length))
        return both._replace(lookup=indirect)

    def looked_up(self, axis: int, indices: "View") -> "View":
        """What `gather` reads and `scatter` writes."""
        lookup = Lookup(indices, self.strides[axis], self.shape[axis])
        return self._replace(
            shape=indices.shape, strides=_with(self.strides, axis, 0), lookup=lookup
        )

    def with_indices(self) -> Iterator["View"]:
        yield self
        if self.lookup:
            yield self.lookup.indices

    def overlaps(self, other: "View") -> bool:
        """False only if they surely share no byte."""
        if self.buffer is None or self.buffer is not other.buffer:
            return False
        (start, stop), (other_start, other_stop) = self.extent(), other.extent()
        return start < other_stop and other_start < stop

    def extent(self) -> tuple[int, int]:
        """In bytes."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        if self.lookup:
            last += (self.lookup.limit - 1) * self.lookup.stride
        return self.offset * self.dtype.itemsize, (self.offset + last + 1) * self.dtype.itemsize


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def place_scratch(uses: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Packs scratch into one small block, so that an update's working set stays cached. Returns
    where each buffer starts, and the block's size, in bytes.

    `uses` has each kernel's scratch buffers, in running order. A buffer takes the lowest gap that
    fits, and frees it after its last kernel.
    """
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    spans: dict[Buffer, tuple[int, int]] = {}
    live: list[Buffer] = []
    for step, buffers in enumerate(uses):
        live = [buffer for buffer in live if last_use[buffer] >= step]
        for buffer in buffers:
            if buffer not in spans:
                # An odd number of lines, or equal rows of two buffers would share cache sets.
                size = (-(-buffer.size_bytes // _LINE_BYTES) | 1) * _LINE_BYTES
                start = _lowest_gap(sorted(spans[each] for each in live), size)
                spans[buffer] = start, start + size
                live.append(buffer)
    starts = {buffer: start for buffer, (start, _) in spans.items()}
    return starts, max((stop for _, stop in spans.values()), default=0)


def aligned_zeros(size_bytes: int) -> np.ndarray:
    """A block that starts on a cache line."""
    memory = np.zeros(size_bytes + _LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _LINE_BYTES :]


def _lowest_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for taken_start, taken_stop in taken:
        if taken_start - start >= size:
            break
        start = taken_stop
    return start
