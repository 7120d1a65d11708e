"""Functions that are a loop over the rows or the segments of an array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tdsl.ir.dtypes import INT64
from tdsl.ir.errors import BoundsError, DTypeError, ShapeError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ZERO
from tdsl.lang.numpy.assembling import as_users_code
from tdsl.lang.numpy.creation import zeros
from tdsl.lang.numpy.elementwise import maximum
from tdsl.lang.numpy.joining import append
from tdsl.lang.numpy.selection import data_extent
from tdsl.lang.numpy.views import moveaxis
from tdsl.lang.tracer import dynamic, nested
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import ArrayLike, as_tensor, cast, fresh, reindex
from tdsl.lang.tracer.shapes import count, normalize_axis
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

    def reduced(part: Tensor) -> Any:
        return FUNCTIONS[reduction](part, 0, **options)

    def step(k: Any, totals: Tensor) -> Tensor:
        start, length = data_extent(starts[k]), data_extent(lengths[k])
        shape = (algebra.minimum(length, x.extents[0]), *x.extents[1:])
        totals[k] = reduced(reindex(x, "slice", shape, lambda i, *at: (start + i, *at)))
        return totals

    blank = zeros((starts.size, *x.shape[1:]), reduced(zeros(2, x.dtype)).dtype)
    return fresh(moveaxis(FUNCTIONS["fori_loop"](0, starts.size, step, blank), 0, axis))


def _for_each(function: Callable[..., Any], arrays: list[Tensor], leading: int) -> Any:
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
    result = _for_each(lambda row: as_tensor(func1d(row, *args, **kwargs)), [rows], leading)
    added = result.ndim - leading
    return fresh(moveaxis(result, range(leading, result.ndim), range(axis, axis + added)))
