"""Rules for elementwise arithmetic, comparisons and constants."""

from functools import partial

import torch

from repertory.learner.recording.compiler import functions as fn
from repertory.learner.recording.compiler.expressions import (
    COMPARISONS,
    Expr,
    Operand,
    UnsupportedError,
    apply,
    iota,
    where,
)
from repertory.learner.recording.compiler.rules.registry import (
    Assignment,
    Assignments,
    procedure,
    promoting,
    rule,
)

promoting("add")(lambda x, y, alpha=1: x + y * alpha)
promoting("sub")(lambda x, y, alpha=1: x - y * alpha)
promoting("rsub")(lambda x, y, alpha=1: y - x * alpha)
promoting("mul")(lambda x, y: x * y)
promoting("addcmul")(lambda x, y, z, value=1: x + y * value * z)
promoting("addcdiv")(lambda x, y, z, value=1: x + y * value / z)
promoting("neg")(lambda x: -x)
promoting("reciprocal")(lambda x: 1 / x)
promoting("rsqrt")(lambda x: 1 / fn.sqrt(x))
promoting("sign", "sgn")(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
promoting("abs")(fn.absolute)
promoting("clamp", "clamp_min")(fn.clamp)
promoting("clamp_max")(lambda x, high: fn.clamp(x, high=high))
promoting("maximum")(partial(apply, "max"))
promoting("minimum")(partial(apply, "min"))
promoting("bitwise_and")(lambda x, y: x & y)
promoting("bitwise_or")(lambda x, y: x | y)
promoting("bitwise_xor")(lambda x, y: x ^ y)
promoting("bitwise_not")(lambda x: x ^ -1)
rule("logical_and")(lambda x, y: x.ne(0) & y.ne(0))
rule("logical_or")(lambda x, y: x.ne(0) | y.ne(0))
rule("logical_not")(lambda x: x.eq(0))
rule("isnan")(lambda x: x.ne(x))

for _name in "sqrt", "floor", "ceil", "copysign":
    promoting(_name)(partial(apply, _name))
for _function in fn.exp, fn.log, fn.log1p, fn.tanh, fn.sigmoid, fn.erf:
    promoting(_function.__name__)(_function)

rule("zeros", "zeros_like", "new_zeros", "zero")(lambda *_: 0)
rule("ones", "ones_like", "new_ones")(lambda *_: 1)
rule("full", "full_like", "new_full", "fill", "scalar_tensor")(lambda *args: args[-1])


@promoting("div")
def divide(x: Expr, y: Operand, rounding_mode: str | None = None) -> Expr:
    if rounding_mode:
        raise UnsupportedError(rounding_mode)
    return x / y


@promoting("remainder.Tensor", "remainder.Scalar")
def remainder(x: Expr, y: Operand) -> Expr:
    """Of integers. It has the divisor's sign, where the instruction gives the dividend's."""
    rest = apply("rem", x, y)
    return where(rest.ne(0) & ((rest ^ y) < 0), rest + y, rest)


@promoting("pow")
def power(x: Operand, exponent: Operand) -> Operand:
    if isinstance(x, Expr) and not isinstance(exponent, Expr):
        root = fn.sqrt(x)
        quick = {1: x, 2: x * x, 3: x * x * x, 0.5: root, -0.5: 1 / root, -1: 1 / x}
        if exponent in quick:
            return quick[exponent]
    return apply("pow", x, exponent)


@promoting("lerp")
def lerp(start: Expr, end: Expr, weight: Operand) -> Expr:
    """From the nearer end, so that a weight of 1 copies exactly."""
    forwards, backwards = start + (end - start) * weight, end - (end - start) * (1 - weight)
    if isinstance(weight, Expr):
        return where(fn.absolute(weight) < 0.5, forwards, backwards)
    return forwards if abs(weight) < 0.5 else backwards


def compare(op: str, x: Expr, y: Operand) -> Expr:
    def stand_in(operand: Operand) -> torch.Tensor | float:
        if not isinstance(operand, Expr):
            return operand
        return torch.empty([1] * len(operand.shape), dtype=operand.dtype)

    dtype = torch.result_type(stand_in(x), stand_in(y))
    return apply(op, x.to(dtype), y.to(dtype) if isinstance(y, Expr) else y)


for _name in COMPARISONS:
    rule(_name)(partial(compare, _name))


@procedure("where.self", "where.self_out")
def choose(outputs: list[Expr], condition: Expr, x: Expr, y: Expr) -> Assignments:
    (out,) = outputs
    yield Assignment(out.view, where(condition.to(torch.bool), x.to(out.dtype), y.to(out.dtype)))


@rule("masked_fill")
def masked_fill(x: Expr, mask: Expr, value: Operand) -> Expr:
    return where(mask, value.to(x.dtype) if isinstance(value, Expr) else value, x)


@procedure("arange.default")
def arange(outputs: list[Expr], end: float) -> Assignments:
    yield Assignment(outputs[0].view, iota(outputs[0].shape, 0))
