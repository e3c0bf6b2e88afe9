"""Rules for convolutions, pooling and padding, and for their gradients.

A convolution is a matrix product whose left operand is a strided view of its input's windows, so
no matrix of them is ever made. Its lanes are filters, so it is summed with channels last.
"""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch

from repertory.learner.recording.compiler.expressions import (
    Expr,
    UnsupportedError,
    apply,
    iota,
    load,
    where,
)
from repertory.learner.recording.compiler.rules.registry import Assignment, Assignments, procedure
from repertory.learner.recording.compiler.views import Shape, View

# A weight's gradient is summed over groups of images with about this many windows, whose part of
# the output's gradient then stays in the cache.
WINDOWS_IN_A_GROUP = 768
# Pooling writes out each element of its window.
MAX_POOLED = 25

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


def _channels_last(view: View) -> View:
    return view.pick([0, *range(2, len(view.shape)), 1])


def _scratch_with_channels_last(shape: Shape) -> View:
    """Its axes are still [B, C, *sides]."""
    scratch = View.scratch((shape[0], *shape[2:], shape[1]), torch.float32)
    return scratch.pick([0, -1, *range(1, len(shape) - 1)])


def _contraction(left: View, right: View, inner_axes: int) -> Expr:
    """[*batch, *rows, *inner] and [*batch, K, N] → [*batch, *rows, N], where K is all of inner."""
    batch, kept = len(right.shape) - 2, len(left.shape) - inner_axes
    long = [axis for axis, length in enumerate(left.shape) if length > 1]
    if right.shape[-1] == 1 or not any(batch <= axis < kept for axis in long):
        raise UnsupportedError("a convolution with one filter, or one window")
    inner = [axis for axis in long if axis >= kept] or [kept]
    factors = (
        left.pick([*(axis for axis in long if axis < kept), *inner]),
        right.pick([*(axis for axis in long if axis < batch), -2, -1]),
    )
    return Expr("product", left.dtype, (*left.shape[:kept], right.shape[-1]), detail=factors)


def _require_plain(x: Expr, transposed: bool, groups: int) -> None:
    if transposed or groups > 1 or x.dtype != torch.float32:
        raise UnsupportedError("a transposed, grouped or double convolution")


@procedure("convolution")
def convolution(
    outputs: list[Expr],
    x: Expr,
    weight: Expr,
    bias: Expr | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Assignments:
    _require_plain(x, transposed, groups)
    (out,), filters = outputs, weight.view
    windows = Windows.between(x, out, weight.shape[2:], stride, padding, dilation)
    if not filters.is_dense:
        yield Assignment(filters := View.scratch(weight.shape, weight.dtype), weight)
    size = math.prod(weight.shape[1:])
    columns = filters._replace(shape=(size, weight.shape[0]), strides=(1, size))
    total = _contraction(
        windows.all((yield from windows.padded(x.view))), columns, len(x.shape) - 1
    )
    result = _scratch_with_channels_last(out.shape)
    yield Assignment(_channels_last(result), total if bias is None else total + bias)
    yield Assignment(out.view, load(result))


@procedure("convolution_backward")
def convolution_backward(
    outputs: list[Expr],
    grad: Expr,
    x: Expr,
    weight: Expr,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    is_wanted: list[bool],
) -> Assignments:
    _require_plain(x, transposed, groups)
    windows = Windows.between(x, grad, weight.shape[2:], stride, padding, dilation)
    yield Assignment(copy := _scratch_with_channels_last(grad.shape), grad)
    rows = _channels_last(copy)
    if is_wanted[0]:
        yield from _input_gradient(outputs[0].view, rows, weight.view, windows)
    if is_wanted[1]:
        yield from _weight_gradient(outputs[1].view, rows, x.view, windows)
    if is_wanted[2]:  # Each image first, since one long sum would lose digits.
        yield Assignment(outputs[2].view, load(rows).sum(range(1, len(rows.shape) - 1)).sum(0))


def _input_gradient(target: View, grad: View, weight: View, windows: Windows) -> Assignments:
    """Each tap of the kernel adds its product to the elements that it had read."""
    total = _scratch_with_channels_last((*target.shape[:2], *windows.padded_sides))
    yield Assignment(total, 0)
    for tap in windows.taps():
        part, matrix = _channels_last(windows.at(total, tap)), weight
        for axis, place in enumerate(tap, 2):
            matrix = matrix.narrow(axis, place, 1)
        yield Assignment(part, load(part) + _contraction(grad, matrix.pick([0, 1]), 1))
    yield Assignment(target, load(windows.inside(total)))


def _weight_gradient(target: View, grad: View, x: View, windows: Windows) -> Assignments:
    batch, filters, each, sides = (
        x.shape[0],
        target.shape[0],
        math.prod(windows.counts),
        len(windows.sides),
    )
    # Few enough that large images stay in the cache too.
    most = WINDOWS_IN_A_GROUP // max(each, math.prod(x.shape[1:]) // 64)
    images = max(count for count in range(1, max(1, most) + 1) if batch % count == 0)
    grouped = windows.all((yield from windows.padded(x))).split(0, images)
    left = grouped.pick([0, *range(-1 - sides, 0), *range(1, 2 + sides)])
    shape = batch // images, images * each, filters
    right = grad._replace(shape=shape, strides=(shape[1] * filters, filters, 1))
    total = _contraction(left, right, 1 + sides).stored().sum(0).stored()
    yield Assignment(summed := View.scratch(total.shape, total.dtype), total)
    yield Assignment(target, load(summed.pick([-1, *range(1, 2 + sides)])))


def _pooling(x: Expr, out: Expr, kernel: list[int], stride: list[int], *rest: object) -> Windows:
    if len(x.shape) != 4 or not x.dtype.is_floating_point:
        raise UnsupportedError("pooling of anything but a batch of float images")
    windows = Windows.between(x, out, kernel, stride or kernel, *rest)  # type: ignore[arg-type]
    if math.prod(windows.kernel) > MAX_POOLED or max(windows.dilation) > 1:
        raise UnsupportedError("a large or dilated pooling window")
    return windows


def _places(windows: Windows, shape: Shape, tap: Shape) -> list[Expr]:
    """The row and the column of this tap in each window, which may be in the padding."""
    spans = zip(windows.stride, tap, windows.padding, strict=True)
    return [
        iota(shape, axis).to(torch.int32) * stride + (place - pad)
        for axis, (stride, place, pad) in enumerate(spans, 2)
    ]


@procedure("max_pool2d_with_indices")
def max_pool(
    outputs: list[Expr],
    x: Expr,
    kernel: list[int],
    stride: list[int] = [],  # noqa: B006
    padding: list[int] | int = 0,
    dilation: list[int] | int = 1,
    ceil_mode: bool = False,
) -> Assignments:
    """As in torch, the first of equal values wins, and the last NaN."""
    out, indices = outputs
    windows, width = _pooling(x, out, kernel, stride, padding, dilation), x.shape[3]
    padded = yield from windows.padded(x.view, -math.inf)
    row, column = _places(windows, out.shape, first := (0, 0))
    best, corner = load(windows.at(padded, first)), row * width + column
    index = apply("max", row, 0) * width + apply("max", column, 0)
    for tap in list(windows.taps())[1:]:
        value = load(windows.at(padded, tap))
        wins = (value > best) | value.ne(value)
        best, index = where(wins, value, best), where(wins, corner + tap[0] * width + tap[1], index)
    yield Assignment(out.view, best)
    yield Assignment(indices.view, index)


def _spread(target: View, windows: Windows, shares: Sequence[Expr]) -> Assignments:
    """Adds each tap's share of every window to the element that it stands on."""
    is_exact = windows.padded_sides == windows.sides
    total = View.scratch((*target.shape[:2], *windows.padded_sides), target.dtype)
    yield Assignment(total := target if is_exact else total, 0)
    for tap, share in zip(windows.taps(), shares, strict=True):
        yield Assignment(part := windows.at(total, tap), load(part) + share)
    if not is_exact:
        yield Assignment(target, load(windows.inside(total)))


@procedure("max_pool2d_with_indices_backward")
def max_pool_backward(
    outputs: list[Expr],
    grad: Expr,
    x: Expr,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    indices: Expr,
) -> Assignments:
    windows, shares = _pooling(x, grad, kernel, stride, padding, dilation), []
    for tap in windows.taps():
        row, column = _places(windows, grad.shape, tap)
        shares.append(where(indices.to(torch.int32).eq(row * x.shape[3] + column), grad, 0))
    return _spread(outputs[0].view, windows, shares)


def _window_size(windows: Windows, has_padding: bool, divisor: int | None) -> int:
    """What an average divides by."""
    spans = zip(windows.padded_sides, windows.sides, windows.padding, strict=True)
    if not divisor and any(padded > side + 2 * pad * has_padding for padded, side, pad in spans):
        raise UnsupportedError("an average over windows of several sizes")
    return divisor or math.prod(windows.kernel)


@procedure("avg_pool2d")
def average_pool(
    outputs: list[Expr],
    x: Expr,
    kernel: list[int],
    stride: list[int] = [],  # noqa: B006
    padding: list[int] | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Assignments:
    windows = _pooling(x, outputs[0], kernel, stride, padding, 1)
    size = _window_size(windows, count_include_pad, divisor_override)
    padded = yield from windows.padded(x.view)
    total = reduce(Expr.__add__, (load(windows.at(padded, tap)) for tap in windows.taps()))
    yield Assignment(outputs[0].view, total / size)


@procedure("avg_pool2d_backward")
def average_pool_backward(
    outputs: list[Expr],
    grad: Expr,
    x: Expr,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Assignments:
    windows = _pooling(x, grad, kernel, stride, padding, 1)
    share = grad / _window_size(windows, count_include_pad, divisor_override)
    return _spread(outputs[0].view, windows, [share] * math.prod(windows.kernel))


def _margins(x: Expr, pads: list[int]) -> list[tuple[int, int, int]]:
    """Each padded axis, with its margin before and after. Torch starts from the last axis."""
    if min(pads, default=0) < 0:
        raise UnsupportedError("padding that crops")
    return list(zip(range(len(x.shape))[::-1], pads[::2], pads[1::2], strict=False))


def _middle(out: View, x: Expr, margins: list[tuple[int, int, int]]) -> View:
    for axis, before, _ in margins:
        out = out.narrow(axis, before, x.shape[axis])
    return out


@procedure("constant_pad_nd")
def constant_pad(outputs: list[Expr], x: Expr, pads: list[int], value: float = 0) -> Assignments:
    yield Assignment(outputs[0].view, value)
    yield Assignment(_middle(outputs[0].view, x, _margins(x, pads)), x)


@procedure("replication_pad2d")
def replication_pad(outputs: list[Expr], x: Expr, pads: list[int]) -> Assignments:
    out, margins = outputs[0].view, _margins(x, pads)
    yield Assignment(_middle(out, x, margins), x)
    for done, (axis, before, after) in enumerate(margins, 1):
        filled, end = _middle(out, x, margins[done:]), before + x.shape[axis]
        for start, length, edge in (0, before, before), (end, after, end - 1):
            if length:
                yield Assignment(
                    filled.narrow(axis, start, length), load(filled.narrow(axis, edge, 1))
                )
