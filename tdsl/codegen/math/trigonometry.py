"""The circular functions and their inverses."""

from __future__ import annotations

import math
from functools import cache

from tdsl.codegen.math.floats import PI, Floats, clamp, copysign, fma, split, sqrt
from tdsl.codegen.primitives import rarely
from tdsl.ir.dtypes import FLOAT64
from tdsl.ir.expr.algebra import apply, cast, where
from tdsl.ir.expr.expression import Expr, make


@cache
def _pi_pieces(divisor: int, *widths: int) -> list[float]:
    return split(PI / divisor, *widths)


def _subtract_multiple(floats: Floats, x: Expr, n: Expr, divisor: int) -> Expr:
    """x - n * pi / divisor, to full relative accuracy unless `_is_huge`."""
    widths = [floats.fraction_bits + 1] * 2
    if not floats.has_fma:
        # Each product is rounded, so the pieces must be short enough to make it exact.
        widths = [32] if floats.is_single else [32, 32, 32]
        x, n = cast(x, FLOAT64), cast(n, FLOAT64)
    for piece in _pi_pieces(divisor, *widths):
        x = fma(n, -piece, x)
    return cast(x, floats.dtype)


def _is_huge(floats: Floats, x: Expr) -> Expr:
    return abs(x) > floats.pick(2.0**17, 2.0**36 if floats.has_fma else 2.0**20)


def _fold(x: Expr, quarters: int) -> Expr:
    """The angle within pi / 2 that has the sine of x + quarters * pi / 2, for |x| > 1."""
    return make("fold_angle", x.dtype, (x,), quarters)


def _sine(floats: Floats, x: Expr, quarters: int) -> Expr:
    """sin(x + quarters * pi / 2) = (-1)**n * sin(r), with r within pi / 2."""
    if quarters:
        n = floats.nearest(fma(x, 1 / math.pi, 0.5), biases=0)
        r = _subtract_multiple(floats, x, n - 0.5, 1)
    else:
        n = floats.nearest(x, 1 / math.pi, biases=0)
        r = _subtract_multiple(floats, x, n, 1)
    r = floats.from_bits(floats.bits(r) ^ (floats.low_bits(n, 0) << floats.dtype.bits - 1))
    r = rarely(_is_huge(floats, x), _fold(x, quarters), r)
    square = r * r
    # Adding zero makes the cube of -0 positive, and so its term negative: sin(-0) is -0.
    sine = fma(fma(r, square, 0), floats.polynomial("sin", square), r)
    return clamp(sine, 1)  # rounding may overshoot a peak, and asin would then give NaN


def sin(floats: Floats, x: Expr) -> Expr:
    return _sine(floats, x, 0)


def cos(floats: Floats, x: Expr) -> Expr:
    return _sine(floats, x, 1)


def _tangent(floats: Floats, r: Expr, is_odd: Expr) -> Expr:
    """tan(r) for r within pi / 4, or tan(r + pi / 2) where `is_odd`."""
    square = r * r
    rest = floats.polynomial("tan", square) / floats.polynomial("tan_divisor", square)
    small = fma(r * square, rest, r)
    return where(is_odd, -1 / small, small)


def tan(floats: Floats, x: Expr) -> Expr:
    n = floats.nearest(x, 2 / math.pi, biases=0)
    is_odd = (floats.low_bits(n, 0) & 1).differs(0)
    usual = _tangent(floats, _subtract_multiple(floats, x, n, 2), is_odd)
    # Of the angles that give the sine and the cosine, the smaller is within pi / 4.
    sine, cosine = _fold(x, 0), _fold(x, 1)
    is_steep = abs(cosine) < abs(sine)
    r = copysign(where(is_steep, cosine, sine), sine * cosine)
    rare = _tangent(floats, where(is_steep, -r, r), is_steep)
    return rarely(_is_huge(floats, x), rare, usual)


def _arcsine(floats: Floats, x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| is over a half, and then acos(|x|) / 2, or else asin(|x|)."""
    a = abs(x)
    is_large = a > 0.5
    square = where(is_large, fma(a, -0.5, 0.5), a * a)
    s = where(is_large, sqrt(square), a)
    return is_large, fma(s * square, floats.polynomial("asin", square), s)


def asin(floats: Floats, x: Expr) -> Expr:
    is_large, angle = _arcsine(floats, x)
    return copysign(where(is_large, fma(angle, -2, math.pi / 2), angle), x)


def acos(floats: Floats, x: Expr) -> Expr:
    is_large, angle = _arcsine(floats, x)
    angle = copysign(angle, x)
    near_ends = fma(angle, 2, where(x < 0, floats.number(math.pi), 0))
    return where(is_large, near_ends, math.pi / 2 - angle)


def _arctangent(floats: Floats, t: Expr, is_steep: Expr) -> Expr:
    """atan(t) for t from 0 to 1, or atan(1 / t) where `is_steep`."""
    square = t * t
    angle = fma(t * square, floats.polynomial("atan", square), t)
    return where(is_steep, math.pi / 2 - angle, angle)


def atan(floats: Floats, x: Expr) -> Expr:
    a = abs(x)
    return copysign(_arctangent(floats, where(a > 1, 1 / a, a), a > 1), x)


def atan2(floats: Floats, y: Expr, x: Expr) -> Expr:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    t = where(is_steep, run, rise) / where(is_steep, rise, run)
    # Two zeros lie along the axis, and two infinities on the diagonal.
    t = where(rise.equals(run), where(run > 0, floats.number(1), 0), t)
    angle = _arctangent(floats, t, is_steep)
    return copysign(where(apply("signbit", x), math.pi - angle, angle), y)
