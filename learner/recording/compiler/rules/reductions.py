"""Rules for reductions and matrix products."""

from functools import partial
from math import prod

import torch

from repertory.learner.recording.compiler import functions as fn
from repertory.learner.recording.compiler.expressions import (
    Axes,
    Expr,
    UnsupportedError,
    iota,
    load,
    where,
)
from repertory.learner.recording.compiler.rules.registry import (
    Assignment,
    Assignments,
    procedure,
    promoting,
    rule,
)

# From this many threads and multiplications, a product goes to BLAS. With fewer, one fused kernel
# is as quick, since some CPUs run torch's BLAS at half their speed.
BLAS_THREADS, BLAS_WORK = 3, 2**24
# The kernel does not split the inner axis, so a longer one would not stay in the cache.
MAX_INNER_LENGTH = 4096

promoting("sum")(lambda x, dim=None, keepdim=False: x.sum(dim))
promoting("mean")(lambda x, dim=None, keepdim=False: x.mean(dim))
promoting("amax", "max.default")(lambda x, dim=None, keepdim=False: x.reduce("max", dim))
promoting("amin", "min.default")(lambda x, dim=None, keepdim=False: x.reduce("min", dim))


def extreme(combine: str, x: Expr, dim: Axes = None, keepdim: bool = False) -> tuple[Expr, Expr]:
    """The greatest or least value, and its first index. NaN beats every number."""
    if len(axes := x.axes(dim)) != 1:
        raise UnsupportedError("an index over several axes")
    best, positions = x.reduce(combine, axes), iota(x.shape, axes[0]).to(torch.int32)
    first = where(x.eq(best) | x.ne(x), positions, x.shape[axes[0]] - 1).reduce("min", axes)
    return best, first


for _name in "max", "min":
    rule(f"{_name}.dim")(partial(extreme, _name))
rule("argmax")(lambda *args: extreme("max", *args)[1])
rule("argmin")(lambda *args: extreme("min", *args)[1])


@promoting("linalg_vector_norm")
def norm(x: Expr, order: float = 2, dim: Axes = None, keepdim: bool = False) -> Expr:
    if order != 2:
        raise UnsupportedError(f"the {order}-norm")
    return fn.sqrt((x * x).sum(dim))


@procedure("cumsum")
def cumsum(outputs: list[Expr], x: Expr, dim: int) -> Assignments:
    yield Assignment(outputs[0].view, x, "add", x.axes(dim))


@rule("mm", "bmm")
def product(left: Expr, right: Expr) -> Expr:
    """[..., M, K] and [..., K, N] → [..., M, N]. With a vector among them, it is a reduction."""
    *batch, rows, inner = left.shape
    shape = (*batch, rows, right.shape[-1])
    if 1 in (rows, inner, shape[-1]):
        leading = range(len(batch))
        terms = load(left.view.pick([*leading, -2, None, -1]))
        terms *= load(right.view.pick([*leading, None, -1, -2]))
        return terms.sum(-1)
    is_threaded = torch.get_num_threads() >= BLAS_THREADS and prod(shape) * inner >= BLAS_WORK
    if left.dtype != torch.float32 or is_threaded or inner > MAX_INNER_LENGTH:
        raise UnsupportedError("a product that BLAS does better")
    axes = (0, 1, 2) if prod(batch) > 1 else (-2, -1)
    return Expr("product", left.dtype, shape, detail=(left.view.pick(axes), right.view.pick(axes)))


@rule("addmm", "baddbmm")
def biased_product(bias: Expr, left: Expr, right: Expr, beta: float = 1, alpha: float = 1) -> Expr:
    total = product(left, right)
    if total.op == "reduce":  # It has kept the inner axis.
        bias = load(bias.view.pick([*range(len(bias.shape)), None]))
    return total * alpha + bias * beta if beta else total * alpha


rule("mv", "dot")(lambda left, right: (left * right).sum(-1))
