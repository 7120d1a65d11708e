"""Counting elements into bins."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, UINT8
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.ir.expr.expression import ZERO
from tdsl.ir.graph.nodes import operand
from tdsl.lang.numpy.creation import linspace
from tdsl.lang.numpy.elementwise import isfinite, where
from tdsl.lang.numpy.library_calls import call_library
from tdsl.lang.numpy.movement import diff
from tdsl.lang.numpy.numerics import searchsorted, totals_by_bin
from tdsl.lang.numpy.promotion import operand as as_operand
from tdsl.lang.numpy.promotion import result_type
from tdsl.lang.numpy.selection import data_extent
from tdsl.lang.numpy.views import atleast_2d, ravel
from tdsl.lang.tracer.context import DomainError, add_check
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    as_number,
    as_tensor,
    cast,
    fresh,
    reindex,
)
from tdsl.lang.tracer.shapes import describe, equate, extent
from tdsl.lang.tracer.symbolic import number
from tdsl.lang.tracer.tensor import Tensor


def _samples(a: ArrayLike) -> Tensor:
    x = as_tensor(a)
    if x.element.is_complex:
        raise DTypeError("not defined for complex numbers; take the real part or abs first")
    return cast(x, UINT8) if x.element is BOOL else x


def _ends(x: Tensor, given: Any) -> tuple[Any, Any]:
    if given is not None:
        first, last = map(as_operand, given)
    elif ZERO in x.extents:
        first, last = 0, 1
    elif x.extents[0].is_dynamic:
        is_empty = as_tensor(x.size) == 0
        first = where(is_empty, 0, x.min(initial=x.element.highest))
        last = where(is_empty, 1, x.max(initial=x.element.lowest))
    else:
        first, last = x.min(), x.max()
    is_wrong = ~(isfinite(first) & isfinite(last)) | (as_tensor(first) > last)
    add_check(is_wrong.node, DomainError, "the range is not finite, or ends before it starts")
    if isinstance(first, Tensor) or isinstance(last, Tensor):
        return where(first == last, first - 0.5, first), where(first == last, last + 0.5, last)
    return (first - 0.5, last + 0.5) if first == last else (first, last)


def _estimated_bins(x: Any, *ends: Any, rule: str) -> int:
    return len(np.histogram_bin_edges(x, rule, tuple(each[()] for each in ends) or None)) - 1


def _edges(x: Tensor, bins: Any, given: Any, dtype: Any = None) -> tuple[Tensor, bool]:
    """The edges, and whether they are evenly spaced."""
    if isinstance(bins, str):
        inputs = [x, *map(as_tensor, () if given is None else given)]
        name = "numpy.histogram_bin_edges"
        (found,) = call_library(name, _estimated_bins, inputs, [((), INT64)], rule=bins)
        bins = number(data_extent(found))
    elif not isinstance(bins, int | np.integer) and (edges := as_tensor(bins)).ndim:
        if edges.ndim > 1:
            raise ShapeError(f"the edges must have one axis, not shape {describe(edges.extents)}")
        add_check((edges[:-1] > edges[1:]).any().node, DomainError, "the edges must increase")
        return fresh(edges), False
    else:
        bins = as_number(as_tensor(bins)) if not isinstance(bins, int) else bins
        add_check((as_tensor(bins) < 1).node, DomainError, "there must be at least one bin")
    first, last = _ends(x, given)
    if dtype is None:
        dtype = (
            common
            if x.element.is_float and (common := result_type(first, last, x))
            else result_type(first, last)
        )
        dtype = dtype if dtype.is_float else FLOAT64
    edges = linspace(first, last, bins + 1, dtype=dtype)
    return edges, True


def _at(table: Tensor, places: Tensor) -> Tensor:
    return reindex(table, "gather", places.extents, lambda *_: [operand(0)], index_tensors=[places])


def _bins_of(x: Tensor, edges: Tensor, is_even: bool) -> Tensor:
    """The number of bins, for an element that is in none. The last bin holds its upper edge."""
    bins, first, last = edges.size - 1, edges[0], edges[-1]
    is_inside = (x >= first) & (x <= last)
    if not is_even:
        return where(is_inside, (searchsorted(edges, x, "right") - 1).clip(max=bins - 1), bins)
    # The estimate may be off by one, which the edges themselves put right.
    x = cast(x, edges.element)
    scale = bins / (cast(last, FLOAT64) - first)
    near = cast(where(is_inside, (cast(x, FLOAT64) - first) * scale, 0), INT64).clip(0, bins - 1)
    exact = near - (x < _at(edges, near)) + ((x >= _at(edges, near + 1)) & (near < bins - 1))
    return where(is_inside, exact, bins)


def _totals(places: Tensor, bins: Any, weights: Tensor | None) -> Tensor:
    """With a spare bin, so that the loop has no branch."""
    dtype = INT64 if weights is None else COMPLEX128 if weights.element.is_complex else FLOAT64
    terms = as_tensor(1 if weights is None else weights, dtype)
    return fresh(totals_by_bin(places, terms, extent(bins + 1))[:bins])


def _weights(weights: ArrayLike, shape: Any) -> Tensor | None:
    if weights is None:
        return None
    given = as_tensor(weights)
    if given.ndim != len(shape) or not all(map(equate, given.extents, shape)):
        raise ShapeError(f"weights of shape {describe(given.extents)} must have {describe(shape)}")
    return ravel(given)


@library()
def histogram_bin_edges(
    a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike = None
) -> Tensor:
    return _edges(ravel(_samples(a)), bins, range)[0]


@library()
def histogram(
    a: ArrayLike, bins: Any = 10, range: Any = None, density: Any = None, weights: ArrayLike = None
) -> tuple[Tensor, Tensor]:
    """The counts and the edges. `bins` is their number, the edges, or the name of a rule."""
    x = _samples(a)
    terms = _weights(weights, x.extents)
    if terms is not None and isinstance(bins, str):
        raise DTypeError("the number of bins cannot be estimated with weights")
    edges, is_even = _edges(x := ravel(x), bins, range)
    if is_even:
        add_check((edges[:-1] >= edges[1:]).any().node, DomainError, "too many bins for the range")
    totals = _totals(_bins_of(x, edges, is_even), edges.size - 1, terms)
    totals = totals if terms is None else cast(totals, terms.element)
    return totals / cast(diff(edges), FLOAT64) / totals.sum() if density else totals, edges


@library()
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: ArrayLike = None
) -> tuple[Tensor, list[Tensor]]:
    """As `histogram`, of points that are rows, or of a list of their coordinates."""
    points = atleast_2d(_samples(sample))
    columns = list(points.T if getattr(sample, "ndim", 1) == 2 else points)
    each_bins = (
        list(bins) if isinstance(bins, list | tuple) or np.ndim(bins) else [bins] * len(columns)
    )
    ranges = [None] * len(columns) if range is None else list(range)
    if not len(columns) == len(each_bins) == len(ranges):
        raise ShapeError(f"bins and range need an entry for each of {len(columns)} coordinates")
    places, is_inside, all_edges, size = as_tensor(0), as_tensor(True), [], 1
    for x, own_bins, own_range in zip(columns, each_bins, ranges, strict=True):
        dtype = x.element if own_range is None and x.element.is_float else FLOAT64
        edges, is_even = _edges(x, own_bins, own_range, dtype)
        place, length = _bins_of(x, edges, is_even), edges.size - 1
        places, is_inside, size = (
            places * length + place,
            is_inside & (place < length),
            size * length,
        )
        all_edges.append(edges)
    terms = _weights(weights, places.extents)
    totals = cast(_totals(where(is_inside, places, size), size, terms), FLOAT64)
    result = totals.reshape([edges.size - 1 for edges in all_edges])
    for axis, edges in enumerate(all_edges if density else ()):
        result = result / diff(edges)[(..., *[None] * (len(columns) - 1 - axis))]
    return result / totals.sum() if density else fresh(result), all_edges


@library()
def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: ArrayLike = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `histogram`, of the points `(x, y)`."""
    length = len(bins) if isinstance(bins, list | tuple) else np.size(bins)
    totals, edges = histogramdd([x, y], [bins] * 2 if length > 2 else bins, range, density, weights)
    return totals, edges[0], edges[1]
