"""The scalar operations on complex numbers, as formulas of their parts.

Arithmetic takes NumPy's steps. The inverse functions and `tanh` follow Kahan's "Branch Cuts for
Complex Elementary Functions", and zeros, infinities and NaN follow Annex G of C99.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.dtypes import FLOAT64
from tdsl.ir.errors import DTypeError
from tdsl.lang.numpy import elementwise as real
from tdsl.lang.numpy.elementwise import atan2, copysign, hypot, isfinite, isinf, isnan, where
from tdsl.lang.tracer.library import FUNCTIONS
from tdsl.lang.tracer.primitives import apply, as_tensor, cast, from_parts, parts, with_derivative
from tdsl.lang.tracer.tensor import Tensor

Pair: TypeAlias = tuple[Tensor, Tensor]

_LOG_2 = math.log(2)
_SATURATED = 22  # from here on, tanh is 1 and cosh is half of exp, to within rounding
_MOST_MULTIPLIED = 100  # NumPy multiplies for whole exponents below this


def scalar_op(op: str, *operands: Tensor) -> Tensor:
    """The operands have one complex dtype."""
    if op not in _FORMULAS:
        raise DTypeError("not defined for complex numbers; take the real part or abs first")

    def formula(*given: Tensor) -> Tensor:
        result = _FORMULAS[op](*[part for each in given for part in parts(each)])
        return from_parts(*result) if isinstance(result, tuple) else result

    result: Tensor = with_derivative(f"complex {op}", formula, *operands)
    return result


def whole_power(z: Tensor, exponent: int) -> Tensor:
    """By repeated squaring."""
    square, result = parts(z), None
    for bit in range(abs(exponent).bit_length()):
        square = _multiply(*square, *square) if bit else square
        if abs(exponent) >> bit & 1:
            result = square if result is None else _multiply(*result, *square)
    one = as_tensor(1, z.element.part), as_tensor(0, z.element.part)
    if result is None:
        return from_parts(*_choose(isnan(square[0]), one, one))
    if exponent < 0:
        result = _choose(z == 0, (math.nan, math.nan), _divide(*one, *result))
    return from_parts(*result)


def _choose(condition: Tensor, if_true: tuple[Any, Any], if_false: tuple[Any, Any]) -> Pair:
    return where(condition, if_true[0], if_false[0]), where(condition, if_true[1], if_false[1])


def _multiply(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Pair:
    """Fused as NumPy's vector loops are, where the processor can."""
    types = [a.element] * 3, a.element
    return apply("fma", [a, c, -(b * d)], *types), apply("fma", [a, d, b * c], *types)


def _divide(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Pair:
    """Smith's method, which overflows only if the quotient nearly does."""
    is_wide = abs(c) >= abs(d)
    large, small = _choose(is_wide, (c, d), (d, c))
    ratio = where(large == 0, small, small / large)
    scale = 1 / where((c == 0) & (d == 0), 0, large + small * ratio)
    x, y = _choose(is_wide, (a + b * ratio, b - a * ratio), (a * ratio + b, b * ratio - a))
    x, y = _choose((c == 0) & (d == 0), (a, b), (x, y))
    return x * scale, y * scale


def _reciprocal(x: Tensor, y: Tensor) -> Pair:
    is_wide = abs(y) <= abs(x)
    large, small = _choose(is_wide, (x, y), (y, x))
    ratio = small / large
    divisor = large + small * ratio
    return where(is_wide, 1, ratio) / divisor, -where(is_wide, ratio, 1) / divisor


def _less(a: Tensor, b: Tensor, c: Tensor, d: Tensor, or_equal: bool = False) -> Any:
    """By the real part and then the imaginary one. NaN in either is unordered."""
    return (a < c) & (b == b) & (d == d) | (a == c) & (b <= d if or_equal else b < d)


def _extreme(a: Tensor, b: Tensor, c: Tensor, d: Tensor, largest: bool) -> Pair:
    stays = _less(c, d, a, b, True) if largest else _less(a, b, c, d, True)
    return _choose(stays | isnan(a) | isnan(b), (a, b), (c, d))


def _sign(x: Tensor, y: Tensor) -> Pair:
    length = hypot(x, y)
    on_axis = _choose(isinf(x), (real.sign(x), 0), (0, real.sign(y)))
    on_axis = _choose(isinf(x) & isinf(y), (math.nan, math.nan), on_axis)
    finite = _choose(length == 0, (0, 0), (x / length, y / length))
    return _choose(isinf(x) | isinf(y), on_axis, finite)


def _rescaled(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The parts over 4 ** n, such that their length neither overflows nor is subnormal; and n."""
    limits, size = np.finfo(x.dtype), real.fmax(abs(x), abs(y))
    is_huge, is_tiny = size > float(limits.max) / 4, size < float(limits.tiny) * 4
    scale, n = (
        where(is_huge, huge, where(is_tiny, as_tensor(tiny, x.element), usual))
        for huge, tiny, usual in ((0.25, 4.0**30, 1.0), (1, -30, 0.0))
    )
    return x * scale, y * scale, n


def _sqrt(x: Tensor, y: Tensor) -> Pair:
    a, b, n = _rescaled(x, y)
    root = real.sqrt((abs(a) + hypot(a, b)) * 0.5)
    root = where(n > 0, root * 2, where(n < 0, root * 2.0**-30, root))
    other = where(root == 0, 0, abs(y) / (2 * root))
    first, second = _choose(x < 0, (other, root), (root, other))
    return _choose(isinf(y), (math.inf, y), (first, copysign(second, y)))


def _log_length(x: Tensor, y: Tensor) -> Tensor:
    a, b, n = _rescaled(x, y)
    length = hypot(a, b)
    large, small = real.maximum(abs(x), abs(y)), real.minimum(abs(x), abs(y))
    near_one = 0.5 * real.log1p((large - 1) * (large + 1) + small * small)
    return where((length > 0.7) & (length < 1.5), near_one, real.log(length) + n * (2 * _LOG_2))


def _log(x: Tensor, y: Tensor, scale: float = 1) -> Pair:
    length, angle = _log_length(x, y), atan2(y, x)
    return (length, angle) if scale == 1 else (length * scale, angle * scale)


def _log1p(x: Tensor, y: Tensor) -> Pair:
    small = 0.5 * real.log1p(x * (2 + x) + y * y)
    return where(abs(x) + abs(y) < 0.5, small, _log_length(1 + x, y)), atan2(y, 1 + x)


def _exp(x: Tensor, y: Tensor, function: Any = real.exp) -> Pair:
    # The length alone may overflow where the parts do not, so a large one is applied in halves.
    is_large = x > math.log(np.finfo(x.dtype).max) - 1
    length = function(where(is_large, x * 0.5, x))
    rest = where(is_large, length, 1)
    result = length * real.cos(y) * rest, where(y == 0, y, length * real.sin(y) * rest)
    return _choose(isinf(x) & ~isfinite(y), _choose(x > 0, (x, y - y), (0, copysign(0, y))), result)


def _expm1(x: Tensor, y: Tensor) -> Pair:
    large, imaginary = _exp(x, y)
    small = real.expm1(x) * real.cos(y) - 2 * real.square(real.sin(y * 0.5))
    return where(abs(x) < 1, small, large - 1), imaginary


def _hyperbolic(x: Tensor, y: Tensor, is_odd: bool) -> Pair:
    is_large = abs(x) > _SATURATED
    root = where(is_large, real.exp(abs(x) * 0.5), 1)
    even, odd = _choose(
        is_large, (root * 0.5, copysign(root * 0.5, x)), (real.cosh(x), real.sinh(x))
    )
    a, b = (odd, even) if is_odd else (even, odd)
    first, second = a * real.cos(y) * root, b * real.sin(y) * root
    second = where(y == 0, y if is_odd else y * copysign(1, x), second)
    first = where(~isfinite(y) & (isinf(x) | (x == 0) & is_odd), x if is_odd else abs(x), first)
    return first, (second if is_odd else where(~isfinite(y) & (x == 0), 0, second))


def _tanh(x: Tensor, y: Tensor) -> Pair:
    tangent, sinh = real.tan(y), real.sinh(x)
    secant_squared = 1 + tangent * tangent
    divisor = 1 + secant_squared * sinh * sinh
    first = secant_squared * real.sqrt(1 + sinh * sinh) * sinh / divisor
    near = where(x == 0, x, first), where(y == 0, y, tangent / divisor)
    tail = 4 * tangent / secant_squared * real.exp(-2 * abs(x))
    far = copysign(1, x), where(isinf(x) & ~isfinite(y), copysign(0, y), tail)
    return _choose((abs(x) > _SATURATED) & (isinf(x) | isfinite(y)), far, near)


def _is_huge(x: Tensor, y: Tensor) -> Any:
    """Whether 1 is lost beside it."""
    return real.fmax(abs(x), abs(y)) > 1 / float(np.finfo(x.dtype).eps)


def _arcsine(x: Tensor, y: Tensor, of_cosine: bool = False) -> Pair:
    (a, b), (c, d), huge = _sqrt(1 - x, -y), _sqrt(1 + x, y), _is_huge(x, y)
    height = copysign(where(huge, _log_length(x, y) + _LOG_2, real.asinh(a * d - b * c)), y)
    if not of_cosine:
        return where(x == 0, x, atan2(x, where(huge, abs(y), a * c - b * d))), height
    angle = atan2(*_choose(huge, (abs(y), x), (a, c))) * where(huge, 1, as_tensor(2, x.element))
    return where(x == 0, math.pi / 2, angle), -height


def _acosh(x: Tensor, y: Tensor) -> Pair:
    angle, height = _arcsine(x, y, of_cosine=True)
    return abs(height), copysign(angle, y)


def _atanh(x: Tensor, y: Tensor) -> Pair:
    a, length = abs(x), hypot(x * 0.5, y * 0.5)
    first = 0.25 * real.log1p(4 * a / ((1 - a) * (1 - a) + y * y))
    at_pole = (a == 1) & (abs(y) < float(np.finfo(x.dtype).eps))  # y * y may underflow
    first = where(at_pole, 0.5 * (_LOG_2 - real.log(abs(y))), first)
    near = where(x == 0, 0, first), 0.5 * atan2(2 * y, (1 - a) * (1 + a) - y * y)
    far = where(isinf(length), 0, a * 0.25 / length / length), copysign(math.pi / 2, y)
    first, second = _choose(_is_huge(x, y), far, near)
    return copysign(first, x), where(isnan(x + y) & ~isinf(y), math.nan, second)


def _turned(function: Callable[[Tensor, Tensor], Pair]) -> Callable[[Tensor, Tensor], Pair]:
    """`function(i * z) / i`, which makes a circular function of a hyperbolic one, and back."""

    def turned(x: Tensor, y: Tensor) -> Pair:
        first, second = function(-y, x)
        return second, -first

    return turned


def _power(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Pair:
    # The error of the logarithm is magnified, so complex64 has the spare bits of complex128.
    x, y, u, v = (cast(each, FLOAT64) for each in (a, b, c, d))
    first, second = (cast(each, a.element) for each in _exp(*_multiply(u, v, *_log(x, y))))
    one = as_tensor(1, a.element), as_tensor(0, a.element)
    square, product, rest = (a, b), one, abs(c)
    for bit in range(_MOST_MULTIPLIED.bit_length()):
        square, half = _multiply(*square, *square) if bit else square, real.floor(rest * 0.5)
        more = _choose((product[0] == 1) & (product[1] == 0), square, _multiply(*product, *square))
        product, rest = _choose(rest != half * 2, more, product), half
    product = _choose(c < 0, _divide(*one, *product), product)
    is_whole = (d == 0) & (c == real.floor(c)) & (abs(c) < _MOST_MULTIPLIED)
    of_zero = where(c > 0, one[1], math.nan)
    result = _choose(is_whole, product, (first, second))
    return _choose((a == 0) & (b == 0) & ((c != 0) | (d != 0)), (of_zero, of_zero), result)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, c, d: (a + c, b + d),
    "subtract": lambda a, b, c, d: (a - c, b - d),
    "negative": lambda x, y: (-x, -y),
    "multiply": _multiply,
    "divide": _divide,
    "reciprocal": _reciprocal,
    "power": _power,
    "abs": hypot,
    "sign": _sign,
    "rint": lambda x, y: (real.rint(x), real.rint(y)),
    "equal": lambda a, b, c, d: (a == c) & (b == d),
    "not_equal": lambda a, b, c, d: (a != c) | (b != d),
    "less": _less,
    "less_equal": lambda a, b, c, d: _less(a, b, c, d, or_equal=True),
    "maximum": lambda a, b, c, d: _extreme(a, b, c, d, largest=True),
    "minimum": lambda a, b, c, d: _extreme(a, b, c, d, largest=False),
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda x, y: _exp(x, y * _LOG_2, real.exp2),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda x, y: _log(x, y, 1 / _LOG_2),
    "log10": lambda x, y: _log(x, y, 1 / math.log(10)),
    "log1p": _log1p,
    "sinh": lambda x, y: _hyperbolic(x, y, is_odd=True),
    "cosh": lambda x, y: _hyperbolic(x, y, is_odd=False),
    "tanh": _tanh,
    "sin": _turned(lambda x, y: _hyperbolic(x, y, is_odd=True)),
    "cos": lambda x, y: _hyperbolic(-y, x, is_odd=False),
    "tan": _turned(_tanh),
    "asin": _arcsine,
    "acos": lambda x, y: _arcsine(x, y, of_cosine=True),
    "atan": _turned(_atanh),
    "asinh": _turned(_arcsine),
    "acosh": _acosh,
    "atanh": _atanh,
}

FUNCTIONS.update({"complex.scalar_op": scalar_op, "complex.whole_power": whole_power})
