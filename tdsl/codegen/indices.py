"""Cheaper forms of index arithmetic, which is 64 bits wide and so costly in vectors."""

from __future__ import annotations

import operator
from functools import reduce

from tdsl.codegen.lanes import fits_32_bits, split, terms_of, threshold
from tdsl.codegen.primitives import instruction, mask_of_bits, pattern
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import FLOAT32, FLOAT64, INDEX, INT32, INT64, DType
from tdsl.ir.expr.algebra import apply, cast, where
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant, make
from tdsl.ir.expr.index import bounds


def expand_comparison(expr: Expr, processor: Processor) -> Expr | None:
    if expr.width == 1:
        return None
    if known := threshold(expr):
        keys, limit, least = known
        if least < min(keys):
            limit = _unproved("maximum", limit, constant(min(keys)))
        if processor.has("avx512bw") and keys == tuple(range(expr.width)):
            # Mask registers are set from integers, which ties up no vector register.
            later = [_unproved("maximum", limit - k, ZERO) for k in range(64, expr.width, 64)]
            return mask_of_bits([(1 << cast(n, INT64)) - 1 for n in (limit, *later)], expr.width)
        limit = _unproved("minimum", limit, constant(max(keys) + 1))
        return pattern(keys, INT32) < cast(limit, INT32)
    if all(map(fits_32_bits, expr.args)):
        return apply(expr.op, *[cast(arg, INT32) for arg in expr.args])
    return None


def expand_division(expr: Expr) -> Expr:
    dividend, divisor = expr.args
    is_quotient = expr.op == "floor_divide"
    if expr.width > 1 and all(map(fits_32_bits, expr.args)) and bounds(divisor)[0] >= 0:
        return cast(apply(expr.op, cast(dividend, INT32), cast(divisor, INT32)), INDEX)
    if expr.width > 1 and divisor.width == 1 and bounds(divisor)[0] >= 0:
        base, steps, rest = split(dividend)
        if rest is ZERO and max(steps) - min(steps) < 1 << 20:
            quotient = _quotient_of_steps(base, steps, _unproved("maximum", divisor, ONE))
            return quotient if is_quotient else dividend - quotient * divisor
    if expr.width == 1 and bounds(divisor)[0] >= 0:
        safe = divisor if divisor.is_constant else _unproved("maximum", divisor, ONE)
        if bounds(dividend)[0] >= 0:
            return instruction("udiv" if is_quotient else "urem", dividend, safe)
        if not divisor.is_constant:
            sign = instruction("ashr", dividend, constant(63))  # a // d is ~(~a // d)
            quotient = instruction("udiv", dividend ^ sign, safe) ^ sign
            return quotient if is_quotient else dividend - quotient * safe
    return cast(apply(expr.op, cast(dividend, INT64), cast(divisor, INT64)), INDEX)


def _quotient_of_steps(base: Expr, steps: tuple[int, ...], divisor: Expr) -> Expr:
    """One scalar division, and then one of numbers small enough for float32."""
    least, span = min(steps), max(steps) - min(steps) + 1
    whole, left = (_unproved(op, base + least, divisor) for op in ("floor_divide", "remainder"))
    # A divisor beyond the span is crossed at most once, and only the distance to it matters.
    small = _unproved("minimum", divisor, constant(span))
    start = _unproved("maximum", left - divisor + small, ZERO)
    lanes = pattern([step - least for step in steps], FLOAT32) + cast(start, FLOAT32)
    return whole + cast(cast(lanes / cast(small, FLOAT32), INT32), INDEX)


def expand_index_cast(index: Expr, dtype: DType, processor: Processor) -> Expr | None:
    """A cast of a vector of indices that never computes them in 64 bits."""
    if dtype is INT32:
        return _low_32_bits(index)
    if dtype.bits < 32 and dtype.is_integer:
        return cast(make("cast", INT32, (index,)), dtype)
    if not dtype.is_float:
        return None
    if fits_32_bits(index):
        return cast(make("cast", INT32, (index,)), dtype)
    base, steps, rest = split(index)
    offset, terms = terms_of(base)
    numbers = [offset, *steps, *[scale for scale, _ in terms]]
    # No loop runs long enough for such a sum to pass 2 ** 53, so float64 holds it exactly.
    is_position = all(term.op == "axis" for _, term in terms) and max(map(abs, numbers)) <= 1024
    if rest is ZERO and is_position and not processor.has("avx512dq"):
        return cast(cast(base, FLOAT64) + pattern(steps, FLOAT64), dtype)
    return None


def _low_32_bits(index: Expr) -> Expr | None:
    if index.op in ("sum", "lane", "pattern"):
        base, steps, rest = split(index)
        terms = [
            cast(term, INT32) if scale == 1 else cast(term, INT32) * scale
            for scale, term in terms_of(rest)[1]
        ]
        if any(steps) or not terms:
            terms.insert(0, pattern([_wrapped(step) for step in steps], INT32))
        if base is not ZERO:
            terms.append(cast(base, INT32))
        return reduce(operator.add, terms)
    if index.op == "cast" and index.args[0].dtype.is_integer:
        return cast(index.args[0], INT32)
    if index.op == "where":
        return where(index.args[0], *[cast(arg, INT32) for arg in index.args[1:]])
    if index.op == "product":
        return reduce(operator.mul, [cast(arg, INT32) for arg in index.args])
    is_order_or_division = index.op in ("minimum", "maximum", "floor_divide", "remainder")
    if is_order_or_division and all(map(fits_32_bits, index.args)):
        return apply(index.op, *[cast(arg, INT32) for arg in index.args])
    return None


def _wrapped(number: int) -> int:
    return (number + (1 << 31)) % (1 << 32) - (1 << 31)


def _unproved(op: str, left: Expr, right: Expr) -> Expr:
    """An operation on indices that skips the simplifier, whose proofs cost time."""
    if left.is_constant and right.is_constant:
        return apply(op, left, right)
    return make(op, INDEX, (left, right))
