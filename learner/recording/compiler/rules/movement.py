"""Rules for copies, padding, gathers and scatters."""

from functools import partial

from repertory.learner.recording.compiler.expressions import Expr, Operand, UnsupportedError, load
from repertory.learner.recording.compiler.rules.registry import (
    Assignment,
    Assignments,
    procedure,
    rule,
)
from repertory.learner.recording.compiler.views import View

rule("clone", "_to_copy")(lambda x: x)
rule("copy")(lambda target, source, non_blocking=False: source)


@procedure("cat")
def concatenate(outputs: list[Expr], parts: list[Expr], dim: int = 0) -> Assignments:
    (out,), start = outputs, 0
    (axis,) = out.axes(dim)
    for part in parts:
        yield Assignment(out.view.narrow(axis, start, part.shape[axis]), part)
        start += part.shape[axis]


@procedure("stack")
def stack(outputs: list[Expr], parts: list[Expr], dim: int = 0) -> Assignments:
    (axis,) = outputs[0].axes(dim)
    for index, part in enumerate(parts):
        yield Assignment(outputs[0].view.narrow(axis, index, 1), part)


@procedure("select_backward")
def select_backward(
    outputs: list[Expr], grad: Expr, sizes: list[int], dim: int, index: int
) -> Assignments:
    (out,), (axis,) = outputs, outputs[0].axes(dim)
    yield Assignment(out.view, 0)
    yield Assignment(out.view.narrow(axis, index % sizes[axis], 1), grad)


@procedure("slice_backward")
def slice_backward(
    outputs: list[Expr], grad: Expr, sizes: list[int], dim: int, start: int, end: int, step: int
) -> Assignments:
    (out,), (axis,) = outputs, outputs[0].axes(dim)
    part = range(sizes[axis])[start:end:step]
    yield Assignment(out.view, 0)
    yield Assignment(out.view.narrow(axis, part.start, len(part), step), grad)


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


@rule("gather")
def gather(x: Expr, dim: int, index: Expr, sparse_grad: bool = False) -> Expr:
    return load(x.view.looked_up(_axis(x, dim, index), index.view))


@rule("index_select")
def index_select(x: Expr, dim: int, index: Expr) -> Expr:
    return gather(x, dim, _for_slices(index, x, dim))


def scatter(
    combine: str | None, outputs: list[Expr], x: Expr, dim: int, index: Expr, source: Operand
) -> Assignments:
    (out,) = outputs
    if out.view != x.view:
        yield Assignment(out.view, x)
    if isinstance(source, Expr):  # It may be larger than the index.
        source = load(source.view._replace(shape=index.shape))
    yield Assignment(out.view.looked_up(_axis(x, dim, index), index.view), source, combine)


def scatter_slices(
    combine: str | None, outputs: list[Expr], x: Expr, dim: int, index: Expr, source: Expr
) -> Assignments:
    return scatter(combine, outputs, x, dim, _for_slices(index, x, dim), source)


procedure("scatter.src", "scatter.value")(partial(scatter, None))
procedure("scatter_add")(partial(scatter, "add"))
procedure("index_copy")(partial(scatter_slices, None))
procedure("index_add")(partial(scatter_slices, "add"))


def _axis(x: Expr, dim: int, index: Expr) -> int:
    if not x.shape or len(index.shape) != len(x.shape):
        raise UnsupportedError("indexing with a scalar")
    return dim % len(x.shape)


def _for_slices(index: Expr, x: Expr, dim: int) -> Expr:
    """[N] → an index for `gather` that takes whole slices of x."""
    if not x.shape or not index.shape:
        raise UnsupportedError("indexing with a scalar")
    (axis,) = x.axes(dim)
    along = index.view.pick([0 if each == axis else None for each in range(len(x.shape))])
    return load(along.expand((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])))
