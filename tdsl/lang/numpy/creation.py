"""Tensors made from numbers. All are functions of position, so they take no memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tdsl.ir.dtypes import FLOAT64, INT64, DType
from tdsl.ir.errors import DTypeError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant
from tdsl.lang.numpy import elementwise, views
from tdsl.lang.numpy.promotion import result_type
from tdsl.lang.tracer.context import DomainError
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    arithmetic_dtype,
    as_dtype,
    as_tensor,
    broadcast,
    cast,
    default_dtype,
    fresh,
    iota,
    literal,
    reindex,
)
from tdsl.lang.tracer.shapes import as_shape, distance, extent, integer, normalize_axis
from tdsl.lang.tracer.symbolic import is_dynamic, is_number, number
from tdsl.lang.tracer.tensor import Tensor


def _dtype_or_float(dtype: Any) -> DType:
    return default_dtype(0.0) if dtype is None else as_dtype(dtype)


@library()
def full(shape: Any, fill_value: ArrayLike, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor with `fill_value`, which may be an array that broadcasts, everywhere."""
    value = as_tensor(fill_value, None if dtype is None else as_dtype(dtype))
    return fresh(broadcast(value, as_shape(shape)))


@library()
def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, _dtype_or_float(dtype))


@library()
def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, _dtype_or_float(dtype))


@library()
def empty(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor to assign to. Nothing is promised of the elements that are not assigned."""
    return zeros(shape, dtype)


@library(elementwise=True)
def full_like(
    a: ArrayLike, fill_value: ArrayLike, dtype: Any = None, *, shape: Any = None, device: Any = None
) -> Tensor:
    """As `full`, with the shape and dtype of `a` unless others are given."""
    a = as_tensor(a)
    result = full(
        a.extents if shape is None else shape, fill_value, a.dtype if dtype is None else dtype
    )
    result.origin = a.node  # NumPy lays it out like `a`
    return result


@library(elementwise=True)
def zeros_like(a: ArrayLike, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Tensor:
    """As `zeros`, with the shape and dtype of `a` unless others are given."""
    return full_like(a, 0, dtype, shape=shape)


@library(elementwise=True)
def ones_like(a: ArrayLike, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Tensor:
    """As `ones`, with the shape and dtype of `a` unless others are given."""
    return full_like(a, 1, dtype, shape=shape)


@library()
def empty_like(a: ArrayLike, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Tensor:
    """As `empty`, with the shape and dtype of `a` unless others are given."""
    return zeros_like(a, dtype, shape=shape)


def arange(
    start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Tensor:
    """Evenly spaced values from `start` up to, but without, `stop`. `arange(n)` starts at 0."""
    # Outside an op, a NumPy scalar would otherwise be data, which cannot decide a shape.
    start, stop, step = (x.item() if isinstance(x, np.generic) else x for x in (start, stop, step))
    return _arange(start, stop, step, dtype, device=device)  # type: ignore[call-arg]


@library("arange")
def _arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    given: tuple[Any, ...] = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (x.item() if hasattr(x, "dtype") else x for x in given)
    step = 1 if step is None else step
    if not all(is_number(x) and not isinstance(x, complex) for x in (start, stop, step)):
        raise DTypeError("start, stop and step must be real numbers")
    if step == 0:
        raise DomainError("the step must not be zero")
    is_whole = not any(isinstance(each, float) for each in (start, stop, step))
    element = INT64 if is_whole and dtype is None else _dtype_or_float(dtype)
    if element.is_complex:
        return cast(_arange(start, stop, step, element.part), element)
    length = -((start - stop) // step) if is_whole else math.ceil((stop - start) / step)
    if is_dynamic(length):
        shape = (algebra.maximum(length.expr, 0),)
    else:
        shape = (extent(length) if length > 0 else ZERO,)
    if is_whole and element is INT64:
        return iota(shape, lambda i: integer(start) + i * integer(step))
    if shape[0] is ZERO or shape[0] is ONE:
        return full(shape, start if length > 0 else 0, element)
    return iota(
        shape, lambda i: _progression(i, literal(start, element), literal(start + step, element))
    )


def _progression(position: Expr, first: Expr, second: Expr) -> Expr:
    """NumPy rounds the first two elements, and takes their difference as the step."""
    dtype, wide = first.dtype, arithmetic_dtype(first.dtype)
    if first is constant(0, dtype) and second is constant(1, dtype):
        return algebra.cast(algebra.cast(position, wide), dtype)
    if dtype.kind == "b":
        return algebra.where(position < 1, first, second)
    start = algebra.cast(first, wide)
    value = start + algebra.cast(position, wide) * (algebra.cast(second, wide) - start)
    if not dtype.is_float:
        return value
    opening = algebra.where(position < 1, first, second)
    return algebra.where(position < 2, opening, algebra.cast(value, dtype))


@library()
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, along a new axis."""
    natural = result_type(start, stop, 0.0)
    inner = FLOAT64 if is_number(start) and is_number(stop) and natural.is_float else natural
    first, last = as_tensor(start, inner), as_tensor(stop, inner)
    length, span = extent(num), last - first
    intervals = number(length) - bool(endpoint)
    if length.is_dynamic:
        is_spread = as_tensor(intervals) > 0
        step = elementwise.where(is_spread, span / intervals, math.nan)
        scale = elementwise.where(is_spread, step, span)
    else:
        is_spread = intervals > 0
        step = span / intervals if is_spread else as_tensor(math.nan, inner)
        scale = step if is_spread else span
    position = iota((length, *[ONE] * span.ndim), lambda i, *_: i)
    values = cast(position, inner) * scale + first
    if endpoint and is_spread is not False:
        is_last = position >= intervals
        values = elementwise.where(
            is_last if is_spread is True else is_last & is_spread, last, values
        )
    element = natural if dtype is None else as_dtype(dtype)
    values = cast(elementwise.floor(values) if element.is_integer else values, element)
    values = fresh(views.moveaxis(values, 0, normalize_axis(axis, values.ndim)))
    return (values, step) if retstep else values


@library()
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, *, device: Any = None) -> Tensor:
    """An N by M matrix with ones on the k-th diagonal above the main one, and zeros elsewhere."""
    marked = iota(as_shape((N, N if M is None else M)), lambda i, j: (j - i).equals(integer(k)))
    return cast(marked, _dtype_or_float(dtype))


@library()
def identity(n: Any, dtype: Any = None) -> Tensor:
    """The n by n identity matrix."""
    return eye(n, dtype=dtype)


@library()
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Tensor:
    """An N by M matrix with ones on and below the k-th diagonal, and zeros elsewhere."""
    marked = iota(as_shape((N, N if M is None else M)), lambda i, j: j - i <= distance(k))
    return cast(marked, _dtype_or_float(dtype))


@library()
def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Tensor, ...]:
    """Each vector, repeated along the axes of the others. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise DomainError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    vectors = [views.ravel(as_tensor(each)) for each in xi]
    order = list(range(len(vectors)))
    if indexing == "xy":
        order[:2] = order[1::-1]

    def spread(vector: Tensor, axis: int) -> Tensor:
        lengths = [vectors[each].extents[0] for each in order]
        shape = tuple(ONE if sparse and k != axis else n for k, n in enumerate(lengths))
        grid = reindex(vector, "broadcast", shape, lambda *at: [at[axis]])
        grid.read_only = None if copy else "it is a meshgrid with copy=False"
        return grid

    return tuple(map(spread, vectors, order))
