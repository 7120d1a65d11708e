"""Distinct elements, and the operations of sets on them."""

from __future__ import annotations

from itertools import compress
from typing import Any, NamedTuple

from tdsl.ir.dtypes import INT64, UINT64
from tdsl.ir.expr.algebra import maximum
from tdsl.ir.expr.expression import Expr, constant
from tdsl.ir.graph.nodes import operand
from tdsl.lang.numpy.creation import zeros
from tdsl.lang.numpy.elementwise import isnan, where
from tdsl.lang.numpy.joining import concat
from tdsl.lang.numpy.numerics import isin, totals_by_bin
from tdsl.lang.numpy.ordering import argsort, gather, lexsort, sort
from tdsl.lang.numpy.selection import data_extent, true_positions
from tdsl.lang.numpy.views import moveaxis, ravel
from tdsl.lang.numpy.writing import write
from tdsl.lang.tracer.context import current, decide
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import ArrayLike, as_tensor, cast, fresh, iota, reindex
from tdsl.lang.tracer.shapes import count
from tdsl.lang.tracer.symbolic import number
from tdsl.lang.tracer.tensor import Tensor

_FEWEST_COUNTED = 1 << 14  # integers, which need no sort if they span less than their number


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


def _by_sorting(x: Tensor, equal_nan: bool, needs_order: bool) -> list[Tensor]:
    """All four results of `unique`."""
    if x.ndim > 1:
        order = lexsort(x.reshape(x.shape[0], number(count(x.extents[1:]))).T[::-1])
    else:
        order = argsort(x)
    ordered = _rows_at(x, order) if x.ndim > 1 or needs_order else sort(x)
    is_new = _starts_of_runs(ordered, equal_nan and x.ndim == 1)
    starts, inverse = true_positions(is_new), zeros(x.shape[0], INT64)
    write(inverse, is_new.cumsum() - 1, [operand(0)], [order])
    ends = reindex(
        starts,
        "slice",
        starts.extents,
        lambda i: [i + 1],
        mask=lambda i: i + 1 < starts.extents[0],
        fill=constant(0, INT64),
    )
    counts = where(ends == 0, x.shape[0], ends) - starts
    return [_rows_at(ordered, starts), gather(order, starts), inverse, counts]


def _by_counting(offsets: Tensor, low: Tensor, bins: Expr) -> list[Tensor]:
    """The same, of integers that lie at `offsets` from `low`."""
    counts = totals_by_bin(offsets, as_tensor(1), bins)
    present, first = true_positions(is_present := counts > 0), zeros(number(bins), INT64)
    write(first, iota(offsets.extents, lambda i: i)[::-1], [operand(0)], [offsets[::-1]])
    values, inverse = cast(present, low.element) + low, gather(is_present.cumsum() - 1, offsets)
    return [values, gather(first, present), inverse, gather(counts, present)]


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
    wanted = True, return_index, return_inverse, return_counts

    def by_sorting() -> list[Tensor]:
        return list(compress(_by_sorting(x, equal_nan, return_index or return_inverse), wanted))

    length = x.extents[0]
    is_long = current().is_on_host() and not length.is_dynamic and decide(length >= _FEWEST_COUNTED)
    if x.ndim == 1 and x.element.is_integer and is_long:
        low = x.min()
        offsets = cast(x, UINT64) - cast(low, UINT64)
        span = cast(x.max(), UINT64) - cast(low, UINT64)

        def by_counting() -> list[Tensor]:
            bins = data_extent(cast(span, INT64) + 1, length)
            return list(compress(_by_counting(cast(offsets, INT64), low, bins), wanted))

        results = list(FUNCTIONS["cond"](span < x.shape[0], by_counting, by_sorting))
    else:
        results = by_sorting()
    results[0] = moveaxis(results[0], 0, axis or 0)
    if return_inverse and axis is None:
        results[1 + bool(return_index)] = results[1 + bool(return_index)].reshape(given.shape)
    return tuple(map(fresh, results)) if len(results) > 1 else fresh(results[0])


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
