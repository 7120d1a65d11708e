"""Python's operators on dynamic numbers: what Python would raise, the compiled call raises.

An operand is an expression or a Python number. Integer arithmetic is that of indices wherever the
operands' ranges rule out an overflow, and otherwise that of int64, with a check.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from tdsl.ir.dtypes import BOOL, FLOAT64, INDEX, INT64
from tdsl.ir.expr.algebra import apply, cast, minimum
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant
from tdsl.lang.tracer.context import current, needs_value
from tdsl.lang.tracer.dynamic import (
    TOO_WIDE,
    WIDEST,
    Interval,
    as_index,
    interval,
    is_certain,
    is_finite,
    lies_within,
    materialize,
    require,
    select,
)

Operand: TypeAlias = Expr | bool | int | float
Operator: TypeAlias = Callable[..., Any]

# Half of what 64 bits hold: a loop's variable may creep past its interval by small steps.
UNCHECKED = 1 << 62
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_BITWISE = (operator.and_, operator.or_, operator.xor)
_LARGEST_UNROLLED_POWER = 4


def kind_of(value: Operand) -> Any:
    if isinstance(value, Expr):
        return value.dtype
    return BOOL if isinstance(value, bool) else FLOAT64 if isinstance(value, float) else INDEX


def as_integer(value: Operand) -> Expr:
    if isinstance(value, Expr):
        return select(value, ONE, ZERO) if value.dtype is BOOL else value
    if not WIDEST[0] <= value <= WIDEST[1]:
        raise OverflowError(TOO_WIDE)
    return constant(value)


def as_real(value: Operand) -> Expr:
    return cast(value, FLOAT64) if isinstance(value, Expr) else constant(float(value), FLOAT64)


def as_truth(value: Operand) -> Expr:
    if not isinstance(value, Expr):
        return constant(value, BOOL)
    return value if value.dtype is BOOL else binary(operator.ne, value, 0)


def binary(op: Operator, left: Operand, right: Operand) -> Expr:
    kinds = {kind_of(left), kind_of(right)}
    if op in _BITWISE and kinds == {BOOL}:
        return op(as_truth(left), as_truth(right))
    is_huge = any(type(x) is int and not WIDEST[0] <= x <= WIDEST[1] for x in (left, right))
    if op in _COMPARISONS:
        if FLOAT64 in kinds:
            return _compare(op, as_real(left), as_real(right))
        if is_huge:
            return constant(op(*[0 if isinstance(x, Expr) else x for x in (left, right)]), BOOL)
        return _compare(op, as_integer(left), as_integer(right))
    if op is operator.pow:
        return _power(left, right)
    if FLOAT64 not in kinds and op is not operator.truediv:
        return _INTEGER_RULES[op](op, as_integer(left), as_integer(right))
    if op in (*_BITWISE, operator.lshift, operator.rshift):
        raise TypeError(f"unsupported operand type for {op.__name__}: 'float'")
    if op in (operator.truediv, operator.floordiv, operator.mod):
        require(as_truth(right), ZeroDivisionError, "division by zero")
    return op(as_real(left), as_real(right))


def _compare(op: Operator, left: Expr, right: Expr) -> Expr:
    if op in (operator.eq, operator.ne):
        return left.equals(right) if op is operator.eq else ~left.equals(right)
    if left.dtype is INDEX and op in (operator.le, operator.ge):  # `a < b + 1` could overflow
        return ~(left > right if op is operator.le else left < right)
    return op(left, right)


def _is_small(expr: Expr) -> bool:
    return lies_within(expr, -UNCHECKED, UNCHECKED)


def _wide(expr: Expr) -> Expr:
    """Unlike an index, an int64 may wrap, and is not simplified as if it could not."""
    return cast(expr, INT64)


def _checked(result: Expr, overflows: Expr, within: Interval = WIDEST) -> Expr:
    require(~overflows, OverflowError, TOO_WIDE)
    current().overflow_checks.append(materialize(result))
    return as_index(result, within)


def _differs_by_a_wrap(result: Expr, estimate: Expr) -> Expr:
    return ~(abs(estimate - as_real(result)) < float(UNCHECKED))


def _ring(op: Operator, left: Expr, right: Expr) -> Expr:
    result: Expr = op(left, right)
    if _is_small(result):
        return result
    a, b = _wide(left), _wide(right)
    result = op(a, b)
    is_natural = op is not operator.sub and min(interval(left)[0], interval(right)[0]) >= 0
    number, factor = (b, a) if a.is_constant else (a, b)
    if op is operator.mul and factor.is_constant and factor.value > 0:
        overflows = (number > WIDEST[1] // factor.value) | (number < -(-WIDEST[0] // factor.value))
    elif op is operator.mul:
        overflows = _differs_by_a_wrap(result, as_real(a) * as_real(b))
    else:
        overflows = ((a ^ result) & ((b ^ result) if op is operator.add else (a ^ b))) < 0
    return _checked(result, overflows, (0, WIDEST[1]) if is_natural else WIDEST)


def _division(op: Operator, left: Expr, right: Expr) -> Expr:
    require(as_truth(right), ZeroDivisionError, "integer division or modulo by zero")
    low, high = interval(right)
    if _is_small(left) and _is_small(right) and low > 0:
        return op(left, right)
    a, b = _wide(left), _wide(right)
    if op is operator.mod:
        return as_index(a % b, (min(low + 1, 0), max(high - 1, 0)))
    least, most = interval(left)
    if least == WIDEST[0] and low < 0:
        return _checked(a // b, a.equals(WIDEST[0]) & b.equals(-1))
    if low >= 0:
        return as_index(a // b, (min(least // max(low, 1), 0), max(most // max(low, 1), 0)))
    return as_index(a // b, (-max(-least, most), max(-least, most)))


def _bitwise(op: Operator, left: Expr, right: Expr) -> Expr:
    (a, b), (c, d) = interval(left), interval(right)
    limit = 1 << max(b, d, ~a, ~c, 0).bit_length()
    within = (0 if min(a, c) >= 0 else -limit, limit - 1)
    if op is operator.and_ and max(a, c) >= 0:
        within = (0, min(high for low, high in ((a, b), (c, d)) if low >= 0))
    return as_index(op(_wide(left), _wide(right)), within)


def _shift(op: Operator, value: Expr, count: Expr) -> Expr:
    require(binary(operator.ge, count, 0), ValueError, "negative shift count")
    low, high = interval(value)
    if op is operator.rshift:
        least = max(min(interval(count)[0], 63), 0)
        shifted = _wide(value) >> minimum(_wide(count), 63)
        return as_index(shifted, (min(low >> least, 0), max(high >> least, 0)))
    if count.is_constant and count.value < 63:
        return _ring(operator.mul, value, constant(1 << count.value))
    steps = minimum(_wide(count), 63)
    result = _wide(value) << steps
    is_lost = (result >> steps).differs(_wide(value))
    overflows = is_lost | (binary(operator.gt, count, 63) & as_truth(value))
    return _checked(result, overflows, (0, WIDEST[1]) if low >= 0 else WIDEST)


_INTEGER_RULES: dict[Operator, Callable[[Operator, Expr, Expr], Expr]] = {
    **dict.fromkeys((operator.add, operator.sub, operator.mul), _ring),
    **dict.fromkeys((operator.floordiv, operator.mod), _division),
    **dict.fromkeys(_BITWISE, _bitwise),
    **dict.fromkeys((operator.lshift, operator.rshift), _shift),
}


def _power(base: Operand, exponent: Operand) -> Expr:
    if FLOAT64 not in (kind_of(base), kind_of(exponent)):
        base, exponent = as_integer(base), as_integer(exponent)
        if exponent.is_constant and 0 <= exponent.value <= _LARGEST_UNROLLED_POWER:
            result = ONE
            for _ in range(exponent.value):
                result = _ring(operator.mul, result, base)
            return result
        if is_certain(binary(operator.ge, exponent, 0)):
            result = apply("power", _wide(base), _wide(exponent))
            estimate = apply("power", as_real(base), as_real(exponent))
            return _checked(result, _differs_by_a_wrap(result, estimate))
        if not is_certain(binary(operator.lt, exponent, 0)):
            raise needs_value(
                exponent,
                "int ** int is an int or a float by the sign of the exponent, which is not known "
                "while tracing; make the base a float, or use abs() on the exponent",
            )
    x, y = as_real(base), as_real(exponent)
    require(x.differs(0.0) | ~(y < 0.0), ZeroDivisionError, "0.0 raised to a negative power")
    if kind_of(exponent) is FLOAT64:
        is_real = ~(x < 0.0) | ~(apply("floor", y) < y) | ~is_finite(x)
        require(is_real, ValueError, "a fractional power of a negative number is complex")
    result = x * x if y is constant(2.0, FLOAT64) else apply("power", x, y)
    if not (x.is_constant and abs(x.value) == 1):
        require(
            is_finite(result) | ~is_finite(x) | ~is_finite(y), OverflowError, "math range error"
        )
    return result


def absolute(value: Expr) -> Expr:
    if value.dtype is FLOAT64:
        return abs(value)
    value = as_integer(value)
    if _is_small(value):
        return abs(value)
    return _checked(abs(_wide(value)), _wide(value).equals(WIDEST[0]), (0, WIDEST[1]))


def rounded(rounding: str, value: Expr) -> Expr:
    """The int that "floor", "ceil", "trunc" or "rint" gives."""
    if value.dtype is not FLOAT64:
        return as_integer(value)
    require(value.equals(value), ValueError, "cannot convert float NaN to integer")
    fits = (value >= -math.ldexp(1, 63)) & (value < math.ldexp(1, 63))
    return _checked(cast(apply(rounding, value), INT64), ~fits)
