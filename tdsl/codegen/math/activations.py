"""erf and the activation functions.

The activations fall off exponentially as x falls. To keep that tail, they carry the exponent's
rounding error along, and scale by the power of two last, when only one rounding can be subnormal.
"""

from __future__ import annotations

from fractions import Fraction

from tdsl.codegen.math.exponentials import exp, reduce, saturation, small_expm1
from tdsl.codegen.math.floats import Floats, at_least, at_most, copysign, fma, split
from tdsl.ir.expr.algebra import where
from tdsl.ir.expr.expression import Expr

ROOT_2_PI = 2.506628274631000502
ROOT_8_OVER_PI = Fraction("1.595769121605730711759784239737527473903")


def erf(floats: Floats, x: Expr) -> Expr:
    a = at_most(abs(x), floats.pick(4, 6))
    if floats.is_single:
        # The two are in the ratio of erf to erfc, so their rounding errors fade as erf nears 1.
        inside, outside = a * floats.polynomial("erf_divisor", a), floats.polynomial("erf", a)
        return copysign(inside / (inside + outside), x)
    square = a * a
    near = fma(a, floats.polynomial("erf", square), a)
    ratio = floats.polynomial("erfc", a) / floats.polynomial("erfc_divisor", a)
    return copysign(where(a < 1, near, fma(-ratio, exp(floats, -square), 1)), x)


def _times_sigmoid(floats: Floats, factor: Expr, x: Expr, n: Expr, r: Expr) -> Expr:
    """factor * sigmoid(t), where t has the sign of `x` and -|t| reduces to `n` and `r`."""
    rest = small_expm1(floats, r)
    power = floats.two_to(at_least(n, -100))
    divisor = fma(power, rest, power) + 1
    is_negative = x < 0
    dividend = where(is_negative, fma(factor, rest, factor), factor)
    return floats.scale(dividend / divisor, where(is_negative, n, 0))


def sigmoid(floats: Floats, x: Expr) -> Expr:
    n, r = reduce(floats, at_least(-abs(x), -saturation(floats)))
    small = floats.scale(1 + small_expm1(floats, r), n)
    return where(x < 0, small, 1) / (1 + small)


def silu(floats: Floats, x: Expr) -> Expr:
    limit = saturation(floats)
    return _times_sigmoid(
        floats, at_least(x, -limit), x, *reduce(floats, at_least(-abs(x), -limit))
    )


def gelu_tanh(floats: Floats, x: Expr) -> Expr:
    """x * sigmoid(t), with t = x * (linear + cubic * x**2) found to twice the precision."""
    limit = floats.pick(11.5, 22)
    # The first is short, so that subtracting the slope from it is exact.
    linear, linear_low = split(ROOT_8_OVER_PI, floats.fraction_bits - 5)
    cubic, cubic_low = split(ROOT_8_OVER_PI * Fraction("0.044715"), floats.fraction_bits + 1)
    a = at_least(-abs(x), -limit)
    square, square_low = floats.exact_product(a, a)
    slope = fma(square, cubic, linear)
    slope_low = floats.residual(square, floats.number(cubic), linear - slope)
    slope_low += fma(square_low, cubic, fma(square, cubic_low, linear_low))
    t, t_low = floats.exact_product(a, slope)
    n, r = reduce(floats, t, fma(a, slope_low, t_low))
    return _times_sigmoid(floats, at_least(x, -limit), x, n, r)


def gelu(floats: Floats, x: Expr) -> Expr:
    """max(x, 0) less |x| times the normal distribution's tail beyond |x|."""
    a = at_most(abs(x), floats.pick(14.6, 38.8))
    n, r = reduce(floats, *floats.exact_product(a, a * -0.5))
    # The tail is exp(-a**2 / 2) / divisor, and the divisor goes from 2 towards sqrt(2 pi) * a.
    # Fitting only what those two leave out keeps the fit's rounding errors small in the sum.
    rest = floats.polynomial("gelu", a) / floats.polynomial("gelu_divisor", a)
    ratio = a / fma(a, ROOT_2_PI, fma(a, rest, 2))
    tail = floats.scale(fma(ratio, small_expm1(floats, r), ratio), n)
    return copysign(at_least(x, 0) - tail, x)
