"""More of NumPy's conveniences for building and taking apart arrays, reached as `np.*` only."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL, INT64
from tdsl.ir.errors import BoundsError, DTypeError, ShapeError, TraceError
from tdsl.lang.numpy import elementwise, views
from tdsl.lang.numpy.creation import arange, linspace, zeros, zeros_like
from tdsl.lang.numpy.elementwise import where
from tdsl.lang.numpy.indexing import bring_within, take
from tdsl.lang.numpy.joining import along, concat, stack, vstack
from tdsl.lang.numpy.movement import diag, diff
from tdsl.lang.numpy.ufuncs import in_common
from tdsl.lang.tracer.context import DomainError, add_check, current
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import ArrayLike, as_dtype, as_tensor, cast, fresh
from tdsl.lang.tracer.shapes import as_sequence, as_shape, count, describe, normalize_axis
from tdsl.lang.tracer.symbolic import number
from tdsl.lang.tracer.tensor import Tensor

FUNCTIONS["row_stack"] = vstack


def as_users_code(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """So that its operations get their own names and lines."""
    trace = current()
    source, trace.source = trace.source, None
    try:
        return function(*args, **kwargs)
    finally:
        trace.source = source


@library()
def block(arrays: Any) -> Tensor:
    def depth_of(item: Any) -> int:
        if isinstance(item, tuple):
            raise DTypeError("only lists arrange blocks, and this is a tuple")
        if not isinstance(item, list):
            return 0
        if len(depths := set(map(depth_of, item))) != 1:
            raise ShapeError("the lists must not be empty, and must all be nested equally deep")
        return 1 + depths.pop()

    def joined(item: Any, depth: int) -> Tensor:
        if not depth:
            return as_tensor(item)
        parts = [joined(each, depth - 1) for each in item]
        rank = max(depth, *(each.ndim for each in parts))
        return concat([each[(None,) * (rank - each.ndim)] for each in parts], -depth)

    return fresh(joined(arrays, depth_of(arrays)))


@library()
def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Tensor:
    x = views.ravel(arr) if axis is None else as_tensor(arr)
    axis = normalize_axis(axis or 0, x.ndim)
    length, values = x.shape[axis], as_tensor(values, x.element)
    if isinstance(obj, int):
        if not -length <= obj <= length:
            raise BoundsError(f"position {obj} is out of bounds for shape {describe(x.extents)}")
        added = views.moveaxis(values[(None,) * (x.ndim - values.ndim)], 0, axis)
        shape = [added.shape[k] if k == axis else n for k, n in enumerate(x.shape)]
        parts = [along(x, axis, slice(obj)), views.broadcast_to(added, shape)]
        return concat([*parts, along(x, axis, slice(obj, None))], axis)
    places = arange(length)[obj] if isinstance(obj, slice) else as_tensor(obj)
    places = FUNCTIONS["flatnonzero"](places) if places.element is BOOL else places
    if places.ndim > 1 or (places.element.is_inexact and places.size):
        raise DomainError("the positions must be one integer or a vector of them")
    places = cast(places, INT64)
    add_check(
        ((places < -length) | (places > length)).any().node,
        BoundsError,
        "a position is out of bounds",
    )
    places = where(places < 0, places + length, places)
    if places.size == 1:
        values = values[(None,) * (x.ndim - values.ndim)]
        values = values if places.ndim else views.moveaxis(values, 0, axis)
        places = views.broadcast_to(places, (values.shape[axis],))
    order = FUNCTIONS["argsort"](places, stable=True)
    own, ranks = arange(length), zeros_like(places)
    ranks[order] = arange(places.size)
    result = zeros([n + places.size if k == axis else n for k, n in enumerate(x.shape)], x.dtype)
    before = (slice(None),) * axis
    result[(*before, own + FUNCTIONS["searchsorted"](places[order], own, "right"))] = x
    result[(*before, places + ranks)] = values
    return result


@library()
def resize(a: ArrayLike, new_shape: Any) -> Tensor:
    x, shape = views.ravel(a), as_shape(new_shape)
    if x.size == 0:
        return zeros(shape, x.dtype)
    return fresh(take(x, arange(number(count(shape))), mode="wrap").reshape(shape))


@library()
def put(a: ArrayLike, ind: ArrayLike, v: ArrayLike, mode: str = "raise") -> None:
    x, places = as_tensor(a), views.ravel(ind)
    if (values := as_tensor(v, x.element)).size != 0:
        flat = x.flatten()
        flat[bring_within(places, x.size, mode)] = resize(values, places.size)
        x[...] = flat.reshape(x.shape)


@library()
def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Tensor:
    x = as_tensor(a)
    axis, start = normalize_axis(axis, x.ndim), start + x.ndim if start < 0 else start
    return views.moveaxis(x, axis, normalize_axis(start, x.ndim + 1) - (axis < start))


@library()
def diagflat(v: ArrayLike, k: Any = 0) -> Tensor:
    return diag(views.ravel(v), k)


@library()
def ediff1d(ary: ArrayLike, to_end: ArrayLike = None, to_begin: ArrayLike = None) -> Tensor:
    x = views.ravel(ary)
    parts = [views.ravel(each) for each in (to_begin, x[1:] - x[:-1], to_end) if each is not None]
    return concat(parts, dtype=x.dtype)


@library()
def asfortranarray(a: ArrayLike, dtype: Any = None) -> Tensor:
    return views.asarray(views.atleast_1d(views.asarray(a, dtype)), order="F")


@library()
def asarray_chkfinite(a: ArrayLike, dtype: Any = None, order: str | None = None) -> Tensor:
    x = views.asarray(a, dtype, order)
    failed = (~elementwise.isfinite(x)).any()
    add_check(failed.node, DomainError, "array must not contain infs or NaNs")
    return x


@library()
def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Tensor:
    a, b = as_tensor(a1), as_tensor(a2)
    pairs = zip(a.shape[::-1], b.shape[::-1], strict=False)
    return as_tensor(all(m == n or 1 in (m, n) for m, n in pairs) and (a == b).all())


@library()
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    grids = FUNCTIONS["meshgrid"](
        *[arange(n, dtype=dtype) for n in dimensions], indexing="ij", sparse=sparse
    )
    return grids if sparse else stack(grids) if grids else zeros(0, dtype)


@library("mgrid")
def _grid(key: Any, is_sparse: bool) -> Any:
    axes = []
    for item in key if isinstance(key, tuple) else [key]:
        start, step = (
            (0 if item.start is None else item.start),
            1 if item.step is None else item.step,
        )
        if isinstance(step, complex):  # the number of points, with both ends
            points = int(abs(step))
            axes.append(arange(points) * ((item.stop - start) / max(points - 1, 1)) + start)
        elif isinstance(key, tuple):
            is_whole = all(isinstance(each, int) for each in (start, item.stop, step))
            points = (
                -((start - item.stop) // step)
                if is_whole
                else math.ceil((item.stop - start) / step)
            )
            axes.append(arange(points) * (step + 0 * item.stop) + start)
        else:
            axes.append(arange(start, item.stop, step))
    grids = FUNCTIONS["meshgrid"](*in_common(*axes), indexing="ij", sparse=is_sparse)
    return grids[0] if not isinstance(key, tuple) else grids if is_sparse else stack(grids)


@library()
def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: Any = float, **named: Any
) -> Any:
    return as_users_code(function, *indices(shape, dtype), **named)


@library()
def ix_(*args: ArrayLike) -> Any:
    vectors = [as_tensor(each) for each in args]
    if any(each.ndim != 1 for each in vectors):
        raise ShapeError("each index must have one axis")
    vectors = [FUNCTIONS["flatnonzero"](x) if x.element is BOOL else x for x in vectors]
    axes = range(len(vectors))
    return tuple(views.expand_dims(x, (*axes[:k], *axes[k + 1 :])) for k, x in enumerate(vectors))


@library()
def piecewise(
    x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any
) -> Tensor:
    x = as_tensor(x)
    is_several = isinstance(condlist, list | tuple) or as_tensor(condlist).ndim > x.ndim
    conditions = [as_tensor(each, BOOL) for each in (condlist if is_several else [condlist])]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~functools.reduce(operator.or_, conditions))
    if len(funclist) != len(conditions):
        raise ShapeError(f"there are {len(funclist)} functions for {len(conditions)} conditions")
    result = zeros_like(x)
    for condition, piece in zip(conditions, funclist, strict=True):
        is_function = callable(piece)
        result[condition] = (
            as_users_code(piece, x[condition], *args, **kw) if is_function else piece
        )
    return result


@library()
def apply_over_axes(func: Callable[..., Any], a: ArrayLike, axes: Any) -> Tensor:
    x = as_tensor(a)
    for axis in (normalize_axis(each, x.ndim) for each in as_sequence(axes)):
        result = as_tensor(as_users_code(func, x, axis))
        if result.ndim not in (x.ndim, x.ndim - 1):
            raise ShapeError("the function must keep the axis, or remove just that one")
        x = result if result.ndim == x.ndim else views.expand_dims(result, axis)
    return x


@library()
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    if np.ndim(base):
        raise TraceError("the base must be one number; raise it to the powers of linspace instead")
    powers = elementwise.pow(base, linspace(start, stop, num, endpoint, axis=axis))
    return powers if dtype is None else cast(powers, as_dtype(dtype))


@library()
def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: Any = 50,
    endpoint: bool = True,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    first, last, _ = in_common(as_tensor(start), as_tensor(stop), as_tensor(np.float64(0)))
    add_check(((first == 0) | (last == 0)).any().node, DomainError, "an end cannot be zero")
    sign = elementwise.sign(first)
    values = sign * logspace(
        elementwise.log10(first / sign), elementwise.log10(last / sign), num, endpoint
    )
    values[:1] = first
    if endpoint and num > 1:
        values[-1] = last
    return fresh(
        views.moveaxis(as_tensor(values, None if dtype is None else as_dtype(dtype)), 0, axis)
    )


@library()
def unwrap(
    p: ArrayLike, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi
) -> Tensor:
    x = views.moveaxis(p, axis, -1)
    steps = diff(x)
    dtype = (steps + period).element
    half = period // 2 if dtype.is_integer else period / 2
    wrapped = (steps + half) % period - half
    if not dtype.is_integer or period % 2 == 0:
        wrapped = where((wrapped == -half) & (steps > 0), half, wrapped)
    corrections = where(
        abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps
    )
    result = concat([x[..., :1], x[..., 1:] + corrections.cumsum(-1)], -1)
    return fresh(views.moveaxis(cast(result, dtype), -1, axis))
