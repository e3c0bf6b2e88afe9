"""Rules for pooling and its gradients."""

import math
from collections.abc import Sequence
from functools import reduce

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
from repertory.learner.recording.compiler.rules.windows import Windows
from repertory.learner.recording.compiler.views import Shape, View

# Pooling writes out each element of its window.
MAX_POOLED = 25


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
