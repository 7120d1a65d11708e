"""Functions that are a loop over the rows or the segments of an array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tdsl.ir.dtypes import INT64
from tdsl.ir.errors import BoundsError, DTypeError, ShapeError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ZERO
from tdsl.lang.numpy.assembling import as_users_code
from tdsl.lang.numpy.creation import full, zeros
from tdsl.lang.numpy.elementwise import maximum
from tdsl.lang.numpy.joining import append
from tdsl.lang.numpy.selection import data_extent
from tdsl.lang.numpy.views import moveaxis, with_unit_axes
from tdsl.lang.tracer import dynamic, nested
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import ArrayLike, as_tensor, cast, fresh, reindex
from tdsl.lang.tracer.shapes import count, normalize_axes, normalize_axis
from tdsl.lang.tracer.symbolic import number
from tdsl.lang.tracer.tensor import Tensor


@library("ufunc.reduceat")
def reduceat(
    reduction: str, array: ArrayLike, indices: ArrayLike, axis: int = 0, dtype: Any = None
) -> Tensor:
    x, starts = moveaxis(array, axis, 0), as_tensor(indices)
    if starts.ndim != 1 or (starts.element.is_inexact and starts.size):
        raise DTypeError("the indices must be a vector of integers")
    starts = cast(starts, INT64)
    is_outside = (starts < 0) | (starts >= x.shape[0])
    dynamic.fail_if(is_outside.any().node, BoundsError, "an index is out of bounds")
    lengths = maximum(append(starts[1:], x.shape[0]) - starts, 1)
    x = x if dtype is None else x.astype(dtype)
    options = {"dtype": dtype} if reduction in ("sum", "prod") else {}
    if reduction in ("max", "min"):  # no segment is empty, but that cannot be proved
        options = {"initial": x.element.lowest if reduction == "max" else x.element.highest}
    return fresh(moveaxis(reduce_segments(reduction, x, starts, lengths, **options), 0, axis))


def reduce_segments(
    reduction: str, x: Tensor, starts: Tensor, lengths: Tensor, **options: Any
) -> Any:
    """Of segments along the first axis that are known to be in range."""

    def reduced(part: Tensor) -> Any:
        return FUNCTIONS[reduction](part, 0, **options)

    def step(k: Any, totals: Tensor) -> Tensor:
        start, length = data_extent(starts[k]), data_extent(lengths[k])
        shape = (algebra.minimum(length, x.extents[0]), *x.extents[1:])
        totals[k] = reduced(reindex(x, "slice", shape, lambda i, *at: (start + i, *at)))
        return totals

    blank = zeros((starts.size, *x.shape[1:]), reduced(zeros(2, x.dtype)).dtype)
    return FUNCTIONS["fori_loop"](0, starts.size, step, blank)


@library("ufunc.fold")
def fold(ufunc: Any, method: str, array: ArrayLike, axis: Any = 0, keepdims: bool = False) -> Any:
    """`reduce` or `accumulate` of a ufunc that has no combiner, one element after another."""
    given = as_tensor(array)
    x = given.ravel() if axis is None else moveaxis(given, normalize_axis(axis, given.ndim), 0)
    dtype = getattr(ufunc, method)(np.ones(2, x.dtype)).dtype
    x = x.astype(dtype)
    if ufunc.identity is not None and method == "reduce":
        start, total = 0, full(x.shape[1:], ufunc.reduce(np.ones(0, dtype)), dtype)
    else:
        start, total = 1, x[0].copy() if method == "reduce" else x

    def step(k: Any, total: Any) -> Any:
        if method == "reduce":
            return ufunc(total, x[k])
        total[k] = ufunc(total[k - 1], total[k])
        return total

    total = FUNCTIONS["fori_loop"](start, x.shape[0], step, total)
    if method == "accumulate":
        return fresh(moveaxis(total, 0, axis))
    return fresh(with_unit_axes(total, normalize_axes(axis, given.ndim)) if keepdims else total)


def for_each(function: Callable[..., Any], arrays: list[Tensor], leading: int) -> Any:
    """`function` of the items along the `leading` axes of arrays, with its results stacked so."""
    shape = arrays[0].shape[:leading]
    if ZERO in arrays[0].extents[:leading]:
        raise ShapeError("there is nothing to apply the function to")
    size = number(count(arrays[0].extents[:leading]))
    items = [each.reshape(size, *each.shape[leading:]) for each in arrays]
    _, results = as_users_code(
        FUNCTIONS["scan"], lambda _, item: (None, function(*item)), None, items
    )
    return nested.map_leaves(lambda y: fresh(y.reshape((*shape, *y.shape[1:]))), results)


@library()
def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any
) -> Tensor:
    x = as_tensor(arr)
    axis, leading = normalize_axis(axis, x.ndim), x.ndim - 1
    rows = moveaxis(x, axis, -1)
    result = for_each(lambda row: as_tensor(func1d(row, *args, **kwargs)), [rows], leading)
    added = result.ndim - leading
    return fresh(moveaxis(result, range(leading, result.ndim), range(axis, axis + added)))
