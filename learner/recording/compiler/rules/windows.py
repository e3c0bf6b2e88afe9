"""The sliding windows of convolutions and pooling, as strided views."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from repertory.learner.recording.compiler.expressions import (
    Expr,
    load,
)
from repertory.learner.recording.compiler.rules.registry import Assignment
from repertory.learner.recording.compiler.views import Shape, View

Prepared = Generator[Assignment, None, View]


class Windows(NamedTuple):
    """Where a kernel lies on [B, C, *sides], for each axis of `sides`."""

    sides: Shape
    counts: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @classmethod
    def between(cls, inputs: Expr, outputs: Expr, *options: Sequence[int] | int) -> "Windows":
        """Torch takes one number for all sides."""
        sides = inputs.shape[2:]
        lists = ([each] if isinstance(each, int) else list(each) for each in options)
        return cls(
            sides, outputs.shape[2:], *(tuple(each * len(sides))[: len(sides)] for each in lists)
        )

    @property
    def padded_sides(self) -> Shape:
        return tuple(
            max(side + pad, (count - 1) * stride + (kernel - 1) * dilation + 1)
            for side, count, kernel, stride, pad, dilation in zip(*self, strict=True)
        )

    def inside(self, padded: View) -> View:
        for axis, span in enumerate(zip(self.padding, self.sides, strict=True), 2):
            padded = padded.narrow(axis, *span)
        return padded

    def padded(self, x: View, fill: float = 0) -> Prepared:
        if self.padded_sides == self.sides:
            return x
        padded = View.scratch((*x.shape[:2], *self.padded_sides), x.dtype)
        yield Assignment(padded, fill)
        yield Assignment(self.inside(padded), load(x))
        return padded

    def all(self, padded: View) -> View:
        """→ [B, *counts, C, *kernel]."""
        (batch, channels, *_), (image, plane, *steps) = padded.shape, padded.strides
        apart, within = (
            [step * factor for step, factor in zip(steps, factors, strict=True)]
            for factors in (self.stride, self.dilation)
        )
        shape = batch, *self.counts, channels, *self.kernel
        return padded._replace(shape=shape, strides=(image, *apart, plane, *within))

    def taps(self) -> Iterator[Shape]:
        return itertools.product(*map(range, self.kernel))

    def at(self, padded: View, tap: Shape) -> View:
        """One element of every window. → [B, C, *counts]."""
        for axis, place in enumerate(tap):
            start = place * self.dilation[axis]
            padded = padded.narrow(axis + 2, start, self.counts[axis], self.stride[axis])
        return padded
