"""Distinct elements, and the operations of sets on them. All begin with a sort."""

from __future__ import annotations

from typing import Any, NamedTuple

from tdsl.ir.dtypes import INT64
from tdsl.ir.expr.algebra import maximum
from tdsl.lang.numpy.creation import zeros
from tdsl.lang.numpy.elementwise import isnan
from tdsl.lang.numpy.joining import concat
from tdsl.lang.numpy.movement import diff
from tdsl.lang.numpy.numerics import isin
from tdsl.lang.numpy.ordering import argsort, gather, lexsort, sort
from tdsl.lang.numpy.selection import true_positions
from tdsl.lang.numpy.views import moveaxis, ravel
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, as_tensor, fresh, iota, reindex
from tdsl.lang.tracer.shapes import count
from tdsl.lang.tracer.symbolic import number
from tdsl.lang.tracer.tensor import Tensor


class UniqueAllResult(NamedTuple):
    values: Any
    indices: Any
    inverse_indices: Any
    counts: Any


class UniqueCountsResult(NamedTuple):
    values: Any
    counts: Any


class UniqueInverseResult(NamedTuple):
    values: Any
    inverse_indices: Any


def _rows_at(x: Tensor, positions: Tensor) -> Tensor:
    return gather(x, positions[(..., *[None] * (x.ndim - 1))], 0)


def _starts_of_runs(ordered: Tensor, equal_nan: bool) -> Any:
    """Which rows differ from the one before."""
    before = reindex(ordered, "slice", ordered.extents, lambda i, *at: (maximum(i - 1, 0), *at))
    differs = ordered != before
    if equal_nan and ordered.element.is_inexact:
        differs &= ~(isnan(ordered) & isnan(before))
    is_first = iota(ordered.extents[:1], lambda i: i.equals(0))
    return differs.any(tuple(range(1, ordered.ndim))) | is_first


@library()
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements, or slices along `axis`, in order, and whatever else is asked for."""
    given = as_tensor(ar)
    x = ravel(given) if axis is None else moveaxis(given, axis, 0)
    if x.ndim > 1:
        order = lexsort(x.reshape(x.shape[0], number(count(x.extents[1:]))).T[::-1])
    else:
        order = argsort(x)
    ordered = _rows_at(x, order) if x.ndim > 1 or return_index or return_inverse else sort(x)
    is_new = _starts_of_runs(ordered, equal_nan and x.ndim == 1)
    starts = true_positions(is_new)
    results = [fresh(moveaxis(_rows_at(ordered, starts), 0, axis or 0))]
    if return_index:
        results.append(gather(order, starts))
    if return_inverse:
        inverse = zeros(x.shape[0], INT64)
        inverse[order] = is_new.cumsum() - 1
        results.append(fresh(inverse.reshape(given.shape)) if axis is None else inverse)
    if return_counts:
        results.append(diff(starts, append=x.shape[0]))
    return tuple(results) if len(results) > 1 else results[0]


@library()
def unique_values(x: ArrayLike, /) -> Tensor:
    """The distinct elements in order. Each NaN counts as distinct."""
    return as_tensor(unique(x, equal_nan=False))


@library()
def unique_counts(x: ArrayLike, /) -> UniqueCountsResult:
    """`unique_values`, and how often each occurs."""
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


@library()
def unique_inverse(x: ArrayLike, /) -> UniqueInverseResult:
    """`unique_values`, and which of them each element is."""
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


@library()
def unique_all(x: ArrayLike, /) -> UniqueAllResult:
    """`unique_values`, where each first occurs, and the results of the other two."""
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


@library()
def union1d(ar1: ArrayLike, ar2: ArrayLike) -> Any:
    return unique(concat([ar1, ar2], None))


@library()
def setdiff1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Any:
    x = ravel(ar1) if assume_unique else unique(ar1)
    return x[isin(x, ar2, invert=True)]


@library()
def intersect1d(
    ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    if not return_indices:
        both = sort(concat([unique(ar1), unique(ar2)]))
        return both[:-1][both[1:] == both[:-1]]
    (a, in_first), (b, in_second) = (unique(each, return_index=True) for each in (ar1, ar2))
    order = argsort(both := concat([a, b]))
    both, sources = gather(both, order), gather(concat([in_first, in_second]), order)
    pairs = true_positions(both[1:] == both[:-1])
    return gather(both, pairs), gather(sources, pairs), gather(sources, pairs + 1)


@library()
def setxor1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Any:
    both = sort(concat([unique(ar1), unique(ar2)]))
    return both[_starts_of_runs(both, False) & _starts_of_runs(both[::-1], False)[::-1]]
