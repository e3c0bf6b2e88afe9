"""Elementary functions of float32, from arithmetic that vectorises. LLVM's own would call the C
library once for each element. All pass NaN on."""

import math
from collections.abc import Sequence

import torch

from repertory.learner.recording.compiler.expressions import (
    Expr,
    Operand,
    UnsupportedError,
    apply,
    where,
)

# log 2 in two parts. The first has so few bits that its multiples are exact.
_LOG2_HIGH = 355 / 512
_LOG2_LOW = math.log(2) - _LOG2_HIGH
# Adding this rounds a float32 to an integer, which is then found in its lowest bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
# Abramowitz and Stegun, formula 7.1.26.
_ERF_SCALE = 0.3275911
_ERF_SERIES = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def clamp(x: Expr, low: Operand | None = None, high: Operand | None = None) -> Expr:
    if low is not None:
        x = apply("max", x, low) if isinstance(low, Expr) else where(x < low, low, x)
    if high is not None:
        x = apply("min", x, high) if isinstance(high, Expr) else where(x > high, high, x)
    return x


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def absolute(x: Expr) -> Expr:
    return apply("fabs", x) if x.dtype.is_floating_point else where(x < 0, -x, x)


def exp(x: Expr) -> Expr:
    whole, rest = _split_exponential(clamp(x, -104, 89))
    half = whole >> 1  # One power of two could not reach both 0 and infinity.
    return (rest + 1) * _power_of_two(half) * _power_of_two(whole - half)


def expm1(x: Expr) -> Expr:
    """For x up to 88."""
    whole, rest = _split_exponential(clamp(x, -20, 88))
    scale = _power_of_two(whole)
    return rest * scale + (scale - 1)


def exp2_of_double(x: Expr) -> Expr:
    """2ˣ, in float64."""
    x = clamp(x, -1100, 1100)
    whole = apply("floor", x + 0.5)
    rest = _polynomial((x - whole) * math.log(2), [1 / math.factorial(n) for n in range(14)])
    half = whole.to(torch.int64) >> 1
    for exponent in half, whole.to(torch.int64) - half:
        rest *= ((exponent + 1023) << 52).reinterpret(torch.float64)
    return rest


def log(x: Expr) -> Expr:
    is_tiny = x < 2**-126
    bits = _bits(where(is_tiny, x * 2**23, x))
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    mantissa = (bits - (exponent << 23)).reinterpret(torch.float32)  # from √½ to √2
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    whole = where(is_tiny, exponent - 23, exponent).to(torch.float32)
    unusual = where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), whole * math.log(2) + series, unusual)


def log1p(x: Expr) -> Expr:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + where(lost.eq(lost), lost, 0)


def tanh(x: Expr) -> Expr:
    grown = expm1(clamp(absolute(x), high=10) * 2)
    return apply("copysign", grown / (grown + 2), x)


def sigmoid(x: Expr) -> Expr:
    return 1 / (exp(-x) + 1)


def erf(x: Expr) -> Expr:
    taylor = [
        (-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(7)
    ]
    return where(absolute(x) < 0.6, x * _polynomial(x * x, taylor), rough_erf(x))


def rough_erf(x: Expr) -> Expr:
    """Its error is small against 1, but not against a small result."""
    t = 1 / (absolute(x) * _ERF_SCALE + 1)
    return apply("copysign", 1 - t * _polynomial(t, _ERF_SERIES) * exp(-x * x), x)


def _split_exponential(x: Expr) -> tuple[Expr, Expr]:
    """n and r such that exp(x) = 2ⁿ·(1 + r)."""
    shifted = x * (1 / math.log(2)) + _ROUNDER
    whole = shifted - _ROUNDER
    left = x - whole * _LOG2_HIGH - whole * _LOG2_LOW
    taylor = [1 / math.factorial(n) for n in range(1, 8)]
    return _bits(shifted) - _ROUNDER_BITS, left * _polynomial(left, taylor)


def _power_of_two(exponent: Expr) -> Expr:
    return ((exponent + 127) << 23).reinterpret(torch.float32)


def _bits(x: Expr) -> Expr:
    if x.dtype != torch.float32:
        raise UnsupportedError(f"elementary functions of {x.dtype}")
    return x.reinterpret(torch.int32)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
