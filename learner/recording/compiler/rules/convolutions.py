"""Rules for convolutions and their gradients.

A convolution is a matrix product whose left operand is a strided view of its input's windows, so
no matrix of them is ever made. Its lanes are filters, so it is summed with channels last.
"""

import math

import torch

from repertory.learner.recording.compiler.expressions import (
    Expr,
    UnsupportedError,
    load,
)
from repertory.learner.recording.compiler.rules.registry import Assignment, Assignments, procedure
from repertory.learner.recording.compiler.rules.windows import Windows
from repertory.learner.recording.compiler.views import Shape, View

# A weight's gradient is summed over groups of images with about this many windows, whose part of
# the output's gradient then stays in the cache.
WINDOWS_IN_A_GROUP = 768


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
