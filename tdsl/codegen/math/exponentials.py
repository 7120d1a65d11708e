"""Functions that write x as n * log(2) + r, so that exp(x) = 2**n * exp(r) with r small."""

from __future__ import annotations

from tdsl.codegen.math.floats import (
    LN2,
    Floats,
    at_least,
    at_most,
    clamp,
    copysign,
    fma,
    horner,
    split,
)
from tdsl.ir.expr.expression import Expr

# The first piece is short, so that its product with an exponent is exact.
LN2_PIECES = {32: split(LN2, 15), 64: split(LN2, 41)}
LOG2_E = float(1 / LN2)


def saturation(floats: Floats) -> float:
    """Beyond this, exp is zero or infinite, with room for a modest factor."""
    return floats.pick(120, 800)


def reduce(floats: Floats, x: Expr, low: Expr | None = None) -> tuple[Expr, Expr]:
    """n and r for `x`, or for `x + low`."""
    n = floats.nearest(x, LOG2_E)
    first, second = LN2_PIECES[floats.dtype.bits]
    r = fma(n, -first, x)
    return n, fma(n, -second, r) if low is None else r + fma(n, -second, low)


def small_expm1(floats: Floats, r: Expr) -> Expr:
    return fma(r * r, floats.polynomial("expm1", r), r)


def _small_exp(floats: Floats, r: Expr) -> Expr:
    return horner(r, (1, *floats.coefficients("exp")))


def exp(floats: Floats, x: Expr) -> Expr:
    n, r = reduce(floats, clamp(x, saturation(floats)))
    return floats.scale(_small_exp(floats, r), n)


def exp2(floats: Floats, x: Expr) -> Expr:
    x = clamp(x, saturation(floats) * 1.5)
    n = floats.nearest(x)
    return floats.scale(_small_exp(floats, (x - n) * float(LN2)), n)


def expm1(floats: Floats, x: Expr) -> Expr:
    n, r = reduce(floats, at_most(at_least(x, -50), saturation(floats)))
    unscaled = small_expm1(floats, r) + (1 - floats.two_to(-at_most(n, 100)))
    return copysign(floats.scale(unscaled, n), x)


def _hyperbolic(floats: Floats, x: Expr, sign: int) -> Expr:
    """(exp(|x|) + sign * exp(-|x|)) / 2 by the addition theorem, which does not cancel."""
    n, r = reduce(floats, at_most(abs(x), saturation(floats)))
    square, terms = r * r, floats.coefficients("expm1")
    cosh_less_one = square * horner(square, terms[0::2])
    sinh = fma(r * square, horner(square, terms[1::2]), r)
    inverse = floats.two_to(at_most(n, 50) * -2)
    same, other = (1 + inverse, 1 - inverse)[::sign]
    return floats.scale(same + fma(other, sinh, same * cosh_less_one), n - 1)


def sinh(floats: Floats, x: Expr) -> Expr:
    return copysign(_hyperbolic(floats, x, -1), x)


def cosh(floats: Floats, x: Expr) -> Expr:
    return _hyperbolic(floats, x, 1)


def tanh(floats: Floats, x: Expr) -> Expr:
    """The addition theorem on x = n * log(2) / 2 + r, whose first part gives (2**n-1) / (2**n+1).

    One rational function of x would be two instructions shorter, but loses over 4 ULP near 1.
    """
    x = clamp(x, 20)
    n = floats.nearest(x, 2 * LOG2_E, biases=1)
    r = fma(n, float(-LN2 / 2), x)  # one piece will do: tanh flattens faster than its error grows
    small = r * horner(r * r, (1, *floats.coefficients("tanh")))
    power = floats.two_to(n)
    above, below = 1 + power, 1 - power
    return fma(above, small, -below) / fma(-below, small, above)
