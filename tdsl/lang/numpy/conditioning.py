"""Elementwise functions with options, which choose, limit, round and compare values."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Sequence
from typing import Any

from tdsl.ir.dtypes import FLOAT64, INT64
from tdsl.ir.errors import ShapeError
from tdsl.lang.numpy.elementwise import (
    abs,
    bitwise_or,
    equal,
    isfinite,
    isnan,
    isneginf,
    isposinf,
    maximum,
    minimum,
    rint,
    subtract,
    unchanged,
    where,
)
from tdsl.lang.numpy.limits import finfo
from tdsl.lang.numpy.promotion import Operand, operand, result_type
from tdsl.lang.numpy.ufuncs import in_common, promoted, ufunc
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, as_number, as_tensor, cast, from_parts, parts
from tdsl.lang.tracer.symbolic import fits, is_dynamic, is_number
from tdsl.lang.tracer.tensor import Tensor


@library(elementwise=True)
def select(condlist: Sequence[ArrayLike], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    """The choice that belongs to the first condition that holds, or else `default`."""
    if len(condlist) != len(choicelist):
        raise ShapeError(f"there are {len(condlist)} conditions for {len(choicelist)} choices")
    *choices, result = in_common(*map(operand, [*choicelist, default]))
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(condition, choice, result)
    return result


@library(elementwise=True)
def clip(
    a: ArrayLike,
    a_min: ArrayLike = None,
    a_max: ArrayLike = None,
    out: Any = None,
    *,
    min: ArrayLike = None,
    max: ArrayLike = None,
) -> Tensor:
    """`a`, raised to `min` and then lowered to `max`. Either may be None."""
    result = as_tensor(a)
    given = (maximum, min if a_min is None else a_min), (minimum, max if a_max is None else a_max)
    steps = [(limit, operand(bound)) for limit, bound in given if bound is not None]
    dtype = result_type(result, *[bound for _, bound in steps])
    for limit, bound in steps:
        if dtype.is_integer and is_number(bound):
            low, high = (dtype.lowest, math.inf) if limit is maximum else (-math.inf, dtype.highest)
            if is_dynamic(bound):
                bound = as_number(as_tensor(bound, INT64).clip(*_within_int64(low, high)))
            elif not fits(bound, low, high):
                continue
        result = limit(result, bound if is_number(bound) else cast(bound, dtype), dtype=dtype)
    return unchanged(result, out=out)


def _within_int64(low: float, high: float) -> tuple[float, float]:
    return max(low, INT64.lowest), min(high, INT64.highest)


@ufunc("round_to_decimals")
def _round(x: Operand, /, *, decimals: int = 0) -> Tensor:
    (x,) = promoted("round", x)
    if x.element.is_complex:
        return from_parts(*[_round(each, decimals=decimals) for each in parts(x)])
    if decimals == 0 or (decimals > 0 and not x.element.is_float):
        return rint(x) if x.element.is_float else as_tensor(x)
    value, scale = (x if x.element.is_float else cast(x, FLOAT64)), 10.0 ** builtins.abs(decimals)
    return cast(
        rint(value * scale) / scale if decimals > 0 else rint(value / scale) * scale, x.element
    )


@library("round", "around", elementwise=True)
def round(a: ArrayLike, decimals: int = 0, out: Any = None) -> Tensor:
    """Round to `decimals` places; halves go to even."""
    return _round(a, decimals=operator.index(decimals), out=out)


@library(elementwise=True)
def nan_to_num(
    x: ArrayLike, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    """Replace NaN and the infinities, by default with 0 and the largest finite numbers."""
    result = x = as_tensor(x)
    if x.element.is_complex:
        result = from_parts(*[nan_to_num(each, True, nan, posinf, neginf) for each in parts(x)])
    elif x.element.is_float:
        largest = float(finfo(x.dtype).max)
        posinf, neginf = (
            largest if posinf is None else posinf,
            -largest if neginf is None else neginf,
        )
        for test, value in ((isnan, nan), (isposinf, posinf), (isneginf, neginf)):
            result = where(test(x), as_tensor(value, x.element), result)
    return unchanged(result, out=None if copy else x)


@library(elementwise=True)
def isclose(
    a: ArrayLike, b: ArrayLike, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`."""
    a, b = operand(a), operand(b) * 1.0
    close = (abs(subtract(a, b)) <= atol + rtol * builtins.abs(b)) & isfinite(b) | equal(a, b)
    return bitwise_or(close, isnan(a) & isnan(b) if equal_nan else False)
