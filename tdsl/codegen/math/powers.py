"""Powers and roots. `power` and `cbrt` give a result exactly when a float can hold it."""

from __future__ import annotations

import math
from fractions import Fraction

from tdsl.codegen.math import exponentials
from tdsl.codegen.math.floats import (
    LN2,
    Floats,
    clamp,
    copysign,
    exact_sum,
    fma,
    horner,
    split,
    sqrt,
)
from tdsl.codegen.math.logarithms import log_by_atanh
from tdsl.ir.expr.algebra import cast, where
from tdsl.ir.expr.expression import Expr


def _single_power(floats: Floats, a: Expr, y: Expr) -> Expr:
    """exp multiplies the error of y * log(a) by up to 104, so that is found in float64."""
    wide = floats.widened()
    m, e = (cast(part, wide.dtype) for part in floats.decompose(a))
    log2 = fma(log_by_atanh(m - 1, wide.coefficients("atanh")), exponentials.LOG2_E, e)
    exponent = clamp(cast(y, wide.dtype) * log2, 200)
    n = wide.nearest(exponent, biases=1)
    small = horner((exponent - n) * float(LN2), (1, 1, *floats.coefficients("expm1")))
    return cast(small * wide.two_to(n), floats.dtype)


def _long_log(floats: Floats, a: Expr) -> tuple[Expr, Expr]:
    """log(a) to about 63 bits, as the sum of two floats: 2 * (s + s**3 / 3 + ...) + e * log(2)."""
    m, e = floats.decompose(a)
    f = m - 1
    divisor, divisor_low = exact_sum(2, f)
    inverse = 1 / divisor
    s = f * inverse
    s_low = fma(-s, divisor_low, floats.residual(-s, divisor, f)) * inverse
    square, square_low = floats.exact_product(s, s)
    cube, cube_low = floats.exact_product(square, s)
    third, third_low = split(Fraction(1, 3), 53)
    term, low = floats.exact_product(cube, floats.number(third))
    low = fma(fma(square_low, s, cube_low), third, fma(cube, third_low, low))
    low = fma(s_low, horner(square, (1, 1, 1)), low)  # the slope of atanh at s
    low = fma(cube * square, floats.polynomial("atanh_tail", square), low)
    half, half_low = exact_sum(s, term)
    first, second = exponentials.LN2_PIECES[64]
    high, high_low = exact_sum(e * first, half + half)
    total, total_low = exact_sum(high, fma(half_low + low, 2, fma(e, second, high_low)))
    return where(abs(e) < math.inf, total, e), total_low


def _double_power(floats: Floats, a: Expr, y: Expr) -> Expr:
    log, log_low = _long_log(floats, a)
    exponent, low = floats.exact_product(y, log)
    limit = exponentials.saturation(floats)
    low = where(abs(exponent) < limit, fma(y, log_low, low), 0)
    exponent = clamp(exponent, limit)
    n = floats.nearest(exponent, exponentials.LOG2_E)
    first, second = exponentials.LN2_PIECES[64]
    r, r_low = exact_sum(fma(n, -first, exponent), fma(n, -second, low))
    head, head_low = exact_sum(1, r)
    rest = fma(r * r, floats.polynomial("expm1", r), fma(r_low, head, head_low))
    return floats.scale(head + rest, n)


def _is_whole(floats: Floats, a: Expr) -> Expr:
    """For `a` that is not negative. `rint` would be a library call on SSE2."""
    large = 2.0**floats.fraction_bits
    return (a >= large) | (a + large - large).equals(a)


def power(floats: Floats, x: Expr, y: Expr) -> Expr:
    a = abs(x)
    result = (_single_power if floats.is_single else _double_power)(floats, a, y)
    result = where((a.equals(1) & y.equals(y)) | x.equals(1) | y.equals(0), 1, result)
    is_whole = _is_whole(floats, abs(y))
    is_odd = is_whole & ~_is_whole(floats, abs(y) * 0.5)
    result = where(is_odd, copysign(result, x), result)
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)


def cbrt(floats: Floats, x: Expr) -> Expr:
    a = abs(x)
    m, e = floats.decompose(a)
    n = floats.nearest(e, 1 / 3, biases=1)
    w = m * floats.two_to(fma(n, -3, e))
    root = floats.polynomial("cbrt", w)
    if not floats.is_single:
        root = fma(w / (root * root) - root, 1 / 3, root)
    # A root this short has an exact cube, so the series for what it misses is nearly exact too.
    root = floats.leading(root, (floats.fraction_bits + 1) // 3)
    cube = root * root * root
    excess = (w - cube) / cube
    root = fma(root * excess, horner(excess, (1 / 3, -1 / 9, 5 / 81, -10 / 243)), root)
    return where(abs(e) < math.inf, copysign(root * floats.two_to(n), x), x)


def hypot(floats: Floats, x: Expr, y: Expr) -> Expr:
    a, b = abs(x), abs(y)
    size, limit, step = a + b, 2.0 ** floats.pick(50, 500), 2.0 ** floats.pick(90, 600)

    def factor(if_large: float) -> Expr:
        return where(
            size > limit, if_large, where(size < 1 / limit, floats.number(1 / if_large), 1)
        )

    # Scaled by a power of two, the larger square neither overflows nor underflows.
    u, v = a * factor(1 / step), b * factor(1 / step)
    length = sqrt(fma(u, u, v * v)) * factor(step)
    return where(a.equals(math.inf) | b.equals(math.inf), math.inf, length)
