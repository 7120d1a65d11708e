"""Functions that write x as m * 2**e, so that log(x) = log(m) + e * log(2) with m near 1."""

from __future__ import annotations

import math
from fractions import Fraction

from tdsl.codegen.math import exponentials
from tdsl.codegen.math.floats import (
    LN2,
    Floats,
    copysign,
    exact_sum,
    fma,
    horner,
    split,
    sqrt,
)
from tdsl.ir.expr.algebra import cast, where
from tdsl.ir.expr.expression import Expr

LN10 = Fraction("2.302585092994045684017991454684364207601")


def log_by_atanh(f: Expr, coefficients: tuple[float, ...]) -> Expr:
    """log(1 + f) = 2 * atanh(s) with s = f / (2 + f). As 2s = f - s * f, it leads with f itself."""
    s = f / (2 + f)
    square = s * s
    return fma(s, fma(square, horner(square, [2 * each for each in coefficients]), -f), f)


def _parts(floats: Floats, x: Expr) -> tuple[Expr, Expr]:
    """log(m) and e."""
    m, e = floats.decompose(x)
    f = m - 1
    if floats.is_single:
        return fma(f * f, floats.polynomial("log", f), f), e
    return log_by_atanh(f, floats.coefficients("atanh")), e


def log(floats: Floats, x: Expr) -> Expr:
    small, e = _parts(floats, x)
    return fma(e, float(LN2), small)


def log2(floats: Floats, x: Expr) -> Expr:
    small, e = _parts(floats, x)
    return fma(small, exponentials.LOG2_E, e)


def log10(floats: Floats, x: Expr) -> Expr:
    small, e = _parts(floats, x)
    # With only one large rounding, powers of ten give whole numbers.
    first, second = split(LN2 / LN10, floats.fraction_bits - 11)
    return fma(e, first, fma(small, float(1 / LN10), e * second))


def log1p(floats: Floats, x: Expr) -> Expr:
    total, lost = exact_sum(1, x)
    small, e = _parts(floats, total)
    correction = where(abs(lost) > 0, lost / total, 0)  # not 0 / 0 at -1, nor NaN at infinity
    return copysign(fma(e, float(LN2), small + correction), x)


def logaddexp(floats: Floats, x: Expr, y: Expr) -> Expr:
    if floats.is_single:
        # The last sum cancels when the result is near zero, so it gets all the bits there are.
        wide = floats.widened()
        return cast(logaddexp(wide, cast(x, wide.dtype), cast(y, wide.dtype)), floats.dtype)
    larger, smaller = where(x < y, y, x), where(x < y, x, y)
    gap = where(x.equals(y), 0, smaller - larger)  # equal infinities have no difference
    ratio = exponentials.exp(floats, gap)
    # exp magnifies the gap's rounding error, which shows when `larger` is near zero.
    lost = where((abs(larger) < 1) & (ratio > 0), (smaller - gap) - larger, 0)
    return larger + log1p(floats, fma(ratio, lost, ratio))


def _log1p_or_doubled(floats: Floats, x: Expr, argument: Expr) -> Expr:
    """log1p(argument), or log(2 * x) where `x` is so large that `argument` may overflow."""
    is_large = x > 2.0 ** (floats.fraction_bits + 2)
    return log1p(floats, where(is_large, x, argument)) + where(is_large, floats.number(LN2), 0)


def asinh(floats: Floats, x: Expr) -> Expr:
    a = abs(x)
    return copysign(_log1p_or_doubled(floats, a, a + a * a / (1 + sqrt(fma(a, a, 1)))), x)


def acosh(floats: Floats, x: Expr) -> Expr:
    t = where(x < 1, math.nan, x - 1)
    return _log1p_or_doubled(floats, x, t + sqrt(fma(t, t, t + t)))


def atanh(floats: Floats, x: Expr) -> Expr:
    a = abs(x)
    ratio = a / (1 - a)
    # Below a half 1 - a is rounded; this form keeps that error out of the leading term.
    ratio = where(a < 0.5, fma(a, ratio, a), ratio)
    return copysign(log1p(floats, ratio + ratio) * 0.5, x)
