"""Functions that keep, drop or repeat elements as the data says."""

from __future__ import annotations

from typing import Any

from tdsl.ir.dtypes import BOOL, INT64
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.ir.expr.expression import ZERO
from tdsl.lang.numpy.assembling import resize
from tdsl.lang.numpy.creation import arange, zeros
from tdsl.lang.numpy.elementwise import where
from tdsl.lang.numpy.indexing import mask_indices, setitem, take
from tdsl.lang.numpy.joining import along, stack
from tdsl.lang.numpy.selection import data_extent, true_positions
from tdsl.lang.numpy.views import broadcast_to, ravel
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import DomainError
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, as_number, as_tensor, cast, fresh
from tdsl.lang.tracer.shapes import describe, normalize_axes, normalize_axis
from tdsl.lang.tracer.symbolic import number
from tdsl.lang.tracer.tensor import Tensor


@library()
def nonzero(a: ArrayLike) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not zero."""
    mask = as_tensor(a, BOOL)
    if not mask.ndim:
        raise ShapeError("a 0-d array has no positions; use atleast_1d first")
    return tuple(mask_indices(mask))


@library()
def flatnonzero(a: ArrayLike) -> Tensor:
    """The row-major numbers of the elements that are not zero."""
    return true_positions(as_tensor(a, BOOL))


@library()
def argwhere(a: ArrayLike) -> Tensor:
    """A row with the position of each element that is not zero."""
    mask = as_tensor(a, BOOL)
    return stack(nonzero(mask), 1) if mask.ndim else zeros((flatnonzero(mask).size, 0), INT64)


@library()
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = None) -> Tensor:
    if (mask := as_tensor(condition, BOOL)).ndim != 1:
        raise ShapeError(f"the condition must have one axis, not shape {describe(mask.extents)}")
    x = ravel(a) if axis is None else as_tensor(a)
    axis = normalize_axis(axis or 0, x.ndim)
    is_whole = mask.extents[0] is x.extents[axis]
    return along(x, axis, mask) if is_whole else take(x, true_positions(mask), axis)


@library()
def extract(condition: ArrayLike, arr: ArrayLike) -> Tensor:
    return compress(ravel(condition), arr)


@library()
def place(arr: ArrayLike, mask: ArrayLike, vals: ArrayLike) -> None:
    x, values = as_tensor(arr), as_tensor(vals)
    chosen = as_tensor(mask, BOOL).reshape(x.shape)
    if values.size == 0:
        dynamic.fail_if(chosen.any().node, DomainError, "there are no values to insert")
    else:
        x[chosen] = resize(values, true_positions(chosen).size)


@library()
def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Any = None) -> Tensor:
    x, trim = as_tensor(filt), trim.lower()
    if trim not in ("fb", "bf", "f", "b"):
        raise DomainError(f"trim must be 'f', 'b' or 'fb', not {trim!r}")
    kept, is_set = [slice(None)] * x.ndim, x != 0
    for k in normalize_axes(axis, x.ndim):
        is_used = is_set.any(tuple(other for other in range(x.ndim) if other != k))
        places = arange(x.shape[k])
        first = where(is_used, places, x.shape[k]).min(initial=x.shape[k])
        stop = where(is_used, places + 1, 0).max(initial=0)
        kept[k] = slice(
            *[as_number(n) if end in trim else None for n, end in ((first, "f"), (stop, "b"))]
        )
    return as_tensor(x[tuple(kept)])


@library("repeat_by_counts")
def repeat_by_counts(x: Tensor, counts: Tensor, axis: int) -> Tensor:
    if counts.element.is_inexact or counts.ndim > 1:
        raise DTypeError("the repeats must be one integer or a vector of them")
    counts = broadcast_to(cast(counts, INT64), (x.shape[axis],))
    dynamic.fail_if((counts < 0).any().node, DomainError, "a count of repeats is negative")
    if x.extents[axis] is ZERO:
        return fresh(x)
    # An output comes from the element whose number is that of the runs that have ended by then.
    is_vast = counts.sum(dtype="float64") > dynamic.FARTHEST / 2  # the exact sum might wrap
    total = number(data_extent(where(is_vast, dynamic.FARTHEST // 2, counts.sum())))
    endings = zeros(total + 1, INT64)
    setitem(endings, counts.cumsum().clip(0, total), 1, "sum")
    return along(x, axis, endings[:total].cumsum())
