"""The elementwise functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tdsl.ir.dtypes import BOOL, COMPLEX128, FLOAT64, INT16, UINT64
from tdsl.ir.errors import DTypeError
from tdsl.ir.expr.expression import wrap
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.graph.nodes import axes_of
from tdsl.lang.numpy.promotion import Operand, elementwise_types, operand, result_type
from tdsl.lang.numpy.ufuncs import Elementwise, promoted, rounded_once, scalar_op, ufunc
from tdsl.lang.tracer import primitives
from tdsl.lang.tracer.context import DomainError, add_check, current, is_differentiating
from tdsl.lang.tracer.dynamic import lies_within, require
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    apply,
    as_tensor,
    bitcast,
    cast,
    from_parts,
    parts,
)
from tdsl.lang.tracer.symbolic import Symbolic, fits, is_dynamic, is_number, unwrapped
from tdsl.lang.tracer.tensor import Tensor, View


def _define(function: Elementwise, names: Sequence[str], doc: str) -> Elementwise:
    function.__name__ = function.__qualname__ = names[0]
    function.__doc__ = doc
    return ufunc(*names)(function)


def _direct(op: str, *aliases: str) -> Elementwise:
    """The function that is just this scalar operation."""
    forms: list[Any] = [lambda x, /: scalar_op(op, x), lambda x1, x2, /: scalar_op(op, x1, x2)]
    return _define(forms[SCALAR_OPS[op].arity - 1], (op, *aliases), f"Elementwise `{op}`.")


def _rounding(op: str, *aliases: str) -> Elementwise:
    def function(x: Operand, /) -> Tensor:
        (x,) = promoted(op, x)
        return scalar_op(op, x) if x.element.is_inexact else x

    return _define(function, (op, *aliases), f"Elementwise `{op}`; integers are unchanged.")


def _comparison(name: str, op: str, swap: bool = False) -> Elementwise:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        return _compare(op, x2, x1) if swap else _compare(op, x1, x2)

    return _define(function, (name,), f"Elementwise `{name}`; exact for any two integers.")


def _logical(name: str, op: str) -> Elementwise:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        return scalar_op(op, as_tensor(x1, BOOL), as_tensor(x2, BOOL))

    return _define(function, (name,), f"Elementwise `{name}`; whatever is not zero is true.")


multiply, divide = _direct("multiply"), _direct("divide", "true_divide")
floor_divide, remainder, fmod = _direct("floor_divide"), _direct("remainder"), _direct("fmod")
negative, abs = _direct("negative"), _direct("abs", "absolute")
maximum, minimum = _direct("maximum"), _direct("minimum")
copysign, signbit = _direct("copysign"), _direct("signbit")
sqrt, cbrt, hypot, erf = _direct("sqrt"), _direct("cbrt"), _direct("hypot"), _direct("erf")
exp, exp2, expm1 = _direct("exp"), _direct("exp2"), _direct("expm1")
log, log2, log10, log1p = _direct("log"), _direct("log2"), _direct("log10"), _direct("log1p")
logaddexp, sigmoid, silu = _direct("logaddexp"), _direct("sigmoid", "expit"), _direct("silu")
sin, cos, tan = _direct("sin"), _direct("cos"), _direct("tan")
sinh, cosh, tanh = _direct("sinh"), _direct("cosh"), _direct("tanh")
asin, acos = _direct("asin", "arcsin"), _direct("acos", "arccos")
atan, atan2 = _direct("atan", "arctan"), _direct("atan2", "arctan2")
asinh, acosh = _direct("asinh", "arcsinh"), _direct("acosh", "arccosh")
atanh = _direct("atanh", "arctanh")
bitwise_and, bitwise_or = _direct("bitwise_and"), _direct("bitwise_or")
bitwise_xor, invert = _direct("bitwise_xor"), _direct("invert")
left_shift, right_shift = _direct("left_shift"), _direct("right_shift")
floor, ceil = _rounding("floor"), _rounding("ceil")
trunc, rint = _rounding("trunc", "fix"), _rounding("rint")
less, less_equal = _comparison("less", "less"), _comparison("less_equal", "less_equal")
greater = _comparison("greater", "less", swap=True)
greater_equal = _comparison("greater_equal", "less_equal", swap=True)
equal, not_equal = _comparison("equal", "equal"), _comparison("not_equal", "not_equal")
logical_and = _logical("logical_and", "bitwise_and")
logical_or = _logical("logical_or", "bitwise_or")
logical_xor = _logical("logical_xor", "bitwise_xor")


def _compare(op: str, left: Operand, right: Operand) -> Tensor:
    common, pair = result_type(left, right), [left, right]
    if current().promotion != "numpy":
        return scalar_op(op, left, right)
    for side, value in enumerate(pair):
        if common.is_integer and is_dynamic(value) and not isinstance(value, bool):
            if not lies_within(value.expr, common.lowest, common.highest):
                pair[side] = as_tensor(value)
                return _compare(op, *pair)
        elif (
            common.is_integer
            and is_number(value)
            and not fits(value, common.lowest, common.highest)
        ):
            pair[side] = as_tensor(math.inf if value > 0 else -math.inf, FLOAT64)
            return scalar_op(op, *pair)
    kinds = [each.element.kind if isinstance(each, Tensor) else "" for each in pair]
    if not (common.is_float and sorted(kinds) == ["i", "u"]):
        return scalar_op(op, left, right)
    # Neither int64 nor uint64 holds the other, and float64 would round.
    is_negative = pair[kinds.index("i")] < 0
    unsigned = scalar_op(op, cast(left, UINT64), cast(right, UINT64))
    if SCALAR_OPS[op].reference(*[-1 if kind == "i" else 0 for kind in kinds]):
        return bitwise_or(is_negative, unsigned)
    return bitwise_and(~is_negative, unsigned)


def _with_alpha(op: str, x1: Operand, x2: Operand, alpha: ArrayLike) -> Tensor:
    if op == "subtract" and current().promotion == "torch":
        for each in (x1, x2):
            elementwise_types(op, each)
    if type(alpha) is int and alpha == 1:
        return scalar_op(op, x1, x2)
    alpha, common = operand(alpha), elementwise_types(op, x1, x2)[0]
    if result_type(alpha).is_inexact and not common.is_inexact:
        raise DTypeError(f"alpha must be an integer for {common.numpy} operands, not a float")
    scaled = scalar_op("multiply", as_tensor(alpha, common), as_tensor(x2, common))
    return scalar_op(op, as_tensor(x1, common), scaled)


@ufunc()
def add(x1: Operand, x2: Operand, /, *, alpha: ArrayLike = 1) -> Tensor:
    """`x1 + alpha * x2`."""
    return _with_alpha("add", x1, x2, alpha)


@ufunc()
def subtract(x1: Operand, x2: Operand, /, *, alpha: ArrayLike = 1) -> Tensor:
    """`x1 - alpha * x2`."""
    return _with_alpha("subtract", x1, x2, alpha)


@ufunc()
def positive(x: Operand, /) -> Tensor:
    """`+x`."""
    return promoted("positive", x)[0]


@ufunc()
def sign(x: Operand, /) -> Tensor:
    """-1, 0 or 1; NaN for NaN."""
    (value,) = promoted("sign", x)
    return value if value.element is BOOL else scalar_op("sign", value)


@ufunc()
def fabs(x: Operand, /) -> Tensor:
    """The absolute value, as a float."""
    return abs(*promoted("fabs", x))


@ufunc()
def square(x: Operand, /) -> Tensor:
    """`x * x`."""
    (x,) = promoted("square", x)
    return multiply(x, x)


@ufunc()
def reciprocal(x: Operand, /) -> Tensor:
    """`1 / x`, truncated for integers."""
    (x,) = promoted("reciprocal", x)
    if x.element.is_complex:
        return scalar_op("reciprocal", x)
    return divide(1, x) if x.element.is_float else where((x == 1) | (x == -1), x, 0)


@ufunc("pow", "power")
def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ** x2`. A negative power of an integer is an error."""
    dtype = elementwise_types("power", x1, x2)[0]
    if dtype is BOOL:
        return logical_or(x1, logical_not(x2))
    if dtype.is_complex:
        return _complex_power(as_tensor(x1, dtype), x2)
    if dtype.is_integer and current().promotion == "numpy":
        message = "integers to negative integer powers are not allowed; convert to a float first"
        if is_dynamic(x2):
            require(wrap(unwrapped(x2 >= 0), BOOL), DomainError, message)
        elif is_number(x2) and x2 < 0:
            raise DomainError(message)
        if isinstance(x2, Tensor) and x2.element.kind == "i":
            failed = primitives.reduce("max", [x2 < 0], range(x2.ndim), BOOL, BOOL)
            add_check(failed.node, DomainError, message)
    # Up to the fourth power, multiplying is well within the error allowed to `pow`.
    if type(x2) in (int, float) and (x2 in range(5) or (dtype.is_float and x2 in (0.5, -1))):
        return rounded_once("where", lambda x: _constant_power(x, x2), as_tensor(x1, dtype))
    if isinstance(x2, Symbolic) and dtype.is_float:
        exponents = (2, 1, -1, 0.5) if isinstance(x2, float) else (2, 1, -1)
        operands = as_tensor(x1, dtype), as_tensor(x2, dtype)
        return rounded_once("where", lambda x, p: _run_time_power(x, p, exponents), *operands)
    return scalar_op("power", x1, x2)


def _complex_power(z: Tensor, exponent: Operand) -> Tensor:
    if type(exponent) in (int, float) and exponent in range(-99, 100):
        return as_tensor(FUNCTIONS["complex.whole_power"](z, int(exponent)))
    is_root = type(exponent) is float and exponent == 0.5
    return sqrt(z) if is_root else scalar_op("power", z, exponent)


def _run_time_power(x: Tensor, exponent: Tensor, exact: Sequence[float]) -> Tensor:
    """NumPy squares, divides or takes a root for these exponents. Selecting needs no guard."""
    result = scalar_op("power", x, exponent)
    for value in exact:
        result = where(exponent == value, _constant_power(x, value), result)
    return result


def _constant_power(x: Tensor, exponent: float) -> Tensor:
    if exponent == 0:
        return primitives.iota(x.extents, lambda *_: primitives.literal(1, x.element))
    if exponent in (0.5, -1, 1):
        return {0.5: sqrt, -1: reciprocal, 1: positive}[exponent](x)
    squared = multiply(x, x)
    return squared if exponent == 2 else multiply(squared, x if exponent == 3 else squared)


@ufunc()
def float_power(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ** x2` in float64 or complex128."""
    return pow(as_tensor(x1, COMPLEX128 if result_type(x1).is_complex else FLOAT64), x2)


@library(elementwise=True)
def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Tensor, Tensor]:
    """`x1 // x2` and `x1 % x2`."""
    return floor_divide(x1, x2), remainder(x1, x2)


@ufunc()
def fmax(x1: Operand, x2: Operand, /) -> Tensor:
    """The larger of two numbers, ignoring NaN."""
    x1, x2 = promoted("fmax", x1, x2)
    return where((x1 > x2 if is_differentiating() else x1 >= x2) | isnan(x2), x1, x2)


@ufunc()
def fmin(x1: Operand, x2: Operand, /) -> Tensor:
    """The smaller of two numbers, ignoring NaN."""
    x1, x2 = promoted("fmin", x1, x2)
    return where((x1 < x2 if is_differentiating() else x1 <= x2) | isnan(x2), x1, x2)


@ufunc()
def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The next float after `x1` towards `x2`."""
    start, goal = promoted("nextafter", x1, x2)
    if start.itemsize > 2:
        return scalar_op("nextafter", start, goal)
    bits = bitcast(start, INT16)
    stepped = where((start < goal) == (start > 0), bits + 1, bits - 1)
    stepped = where(start == 0, bitcast(goal, INT16) & -0x8000 | 1, stepped)
    moved = where(start == goal, goal, bitcast(stepped, start.element))
    return where(isnan(start) | isnan(goal), math.nan, moved)


@ufunc()
def logical_not(x: Operand, /) -> Tensor:
    """Whether `x` is zero."""
    return invert(as_tensor(x, BOOL))


@ufunc()
def isnan(x: Operand, /) -> Tensor:
    """Whether `x` is NaN."""
    return not_equal(x, x)


@ufunc()
def isinf(x: Operand, /) -> Tensor:
    """Whether `x` is infinite."""
    if result_type(x).is_complex:
        return bitwise_or(*map(isinf, parts(as_tensor(x))))
    return equal(abs(x), math.inf)


def _ordered(x: Operand) -> Operand:
    if result_type(x).is_complex:
        raise DTypeError("not defined for complex numbers, whose infinities have no sign")
    return x


@ufunc()
def isposinf(x: Operand, /) -> Tensor:
    """Whether `x` is positive infinity."""
    return equal(_ordered(x), math.inf)


@ufunc()
def isneginf(x: Operand, /) -> Tensor:
    """Whether `x` is negative infinity."""
    return equal(_ordered(x), -math.inf)


@ufunc()
def isfinite(x: Operand, /) -> Tensor:
    """Whether `x` is neither infinite nor NaN."""
    if result_type(x).is_complex:
        return bitwise_and(*map(isfinite, parts(as_tensor(x))))
    return less(abs(x), math.inf)


@ufunc("same_values")
def unchanged(x: Operand, /) -> Tensor:
    return as_tensor(x)


@ufunc("conj", "conjugate")
def conj(x: Operand, /) -> Tensor:
    """The complex conjugate."""
    z = as_tensor(x)
    if not z.element.is_complex:
        return z
    first, second = parts(z)
    return from_parts(first, -second)


def _part(x: ArrayLike, which: int) -> Tensor:
    z = as_tensor(x)
    if not z.element.is_complex:
        return (
            primitives.iota(z.extents, lambda *_: primitives.literal(0, z.element)) if which else z
        )

    def whole(value: Tensor) -> Tensor:
        return from_parts(parts(z)[0], value) if which else from_parts(value, parts(z)[1])

    link = View(z, "part", axes_of(z.extents), whole, derive=lambda value: parts(value)[which])
    return Tensor(parts(z)[which].node, link if z.ndim else None)


@library(elementwise=True)
def real(x: ArrayLike, /) -> Tensor:
    """A view of the real part."""
    return _part(x, 0)


@library(elementwise=True)
def imag(x: ArrayLike, /) -> Tensor:
    """A view of the imaginary part, or zeros if `x` is real."""
    return _part(x, 1)


@library(elementwise=True)
def angle(z: ArrayLike, deg: bool = False) -> Tensor:
    """The argument of a complex number, in radians or degrees."""
    radians = atan2(imag(z) if result_type(operand(z)).is_complex else 0, real(z))
    return multiply(radians, 180 / math.pi) if deg else radians


@ufunc("deg2rad", "radians")
def deg2rad(x: Operand, /) -> Tensor:
    """Degrees as radians."""
    return rounded_once("deg2rad", lambda x: x * (math.pi / 180), x)


@ufunc("rad2deg", "degrees")
def rad2deg(x: Operand, /) -> Tensor:
    """Radians as degrees."""
    return rounded_once("rad2deg", lambda x: x * (180 / x.dtype.type(math.pi)), x)


@ufunc()
def heaviside(x1: Operand, x2: Operand, /) -> Tensor:
    """0 below zero, `x2` at zero and 1 above."""
    x1, x2 = promoted("heaviside", x1, x2)
    return where(x1 == 0, x2, where(x1 < 0, 0, sign(x1)))


@ufunc()
def rsqrt(x: Operand, /) -> Tensor:
    """`1 / sqrt(x)`."""
    return rounded_once("rsqrt", lambda x: 1 / sqrt(x), x)


@ufunc()
def relu(x: Operand, /) -> Tensor:
    """`maximum(x, 0)`."""
    (x,) = promoted("relu", x)
    if is_differentiating():  # its slope at zero is 0, where that of `maximum` is a half
        return where(x <= 0, as_tensor(0, x.element), x)
    return maximum(x, as_tensor(0, x.element))


@ufunc()
def gelu(x: Operand, /, *, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, or the "tanh" approximation of that."""
    if approximate not in ("none", "tanh"):
        raise DomainError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return scalar_op("gelu" if approximate == "none" else "gelu_tanh", x)


@ufunc("choose_by_mask")
def _where(condition: Operand, x: Operand, y: Operand, /) -> Tensor:
    dtype = result_type(x, y)
    # NumPy wraps a Python integer here, where every other function refuses it.
    wraps = [dtype.is_integer and is_number(each) for each in (x, y)]
    values = [as_tensor(v, None if w else dtype) for v, w in zip((x, y), wraps, strict=True)]
    return apply("where", [as_tensor(condition), *values], [BOOL, dtype, dtype], dtype)


@library(elementwise=True)
def where(condition: ArrayLike, x: ArrayLike = None, y: ArrayLike = None, /) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere. With neither, `nonzero`."""
    if x is None and y is None:
        return FUNCTIONS["nonzero"](condition)
    if x is None or y is None:
        raise DomainError("pass both x and y, or neither")
    return _where(condition, x, y)
