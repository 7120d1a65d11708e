"""Look-up in sorted tables, counting, polynomials, finite differences and covariance."""

from __future__ import annotations

import math
from typing import Any

from tdsl.ir.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, UINT64
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ZERO, Expr, constant
from tdsl.ir.graph.nodes import axes_of, operand
from tdsl.lang.numpy import elementwise as ufuncs
from tdsl.lang.numpy.creation import zeros
from tdsl.lang.numpy.joining import concat
from tdsl.lang.numpy.linalg import outer
from tdsl.lang.numpy.movement import diagonal
from tdsl.lang.numpy.selection import data_extent
from tdsl.lang.numpy.views import atleast_2d, moveaxis, ravel, squeeze
from tdsl.lang.numpy.writing import fitted, write
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import DomainError, add_check, current, decide
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    as_tensor,
    cast,
    fresh,
    from_parts,
    parts,
    reindex,
)
from tdsl.lang.tracer.shapes import describe, equate, extent, normalize_axes
from tdsl.lang.tracer.symbolic import is_number, number
from tdsl.lang.tracer.tensor import Tensor

_DEEPEST = 48  # of a search; no address space holds a longer table
_CHUNK, _MOST_CHUNKS = 1 << 14, 32  # of the elements that are counted into bins
_MOST_COMPARED = 64  # by `isin`, before a sort and a search cost less


def _vector(value: ArrayLike, name: str) -> Tensor:
    x = as_tensor(value)
    if x.ndim != 1:
        raise ShapeError(f"{name} must have one axis, not shape {describe(x.extents)}")
    return x


def nearest(table: Tensor, places: Tensor) -> Tensor:
    """`table[places]`, where a place beyond either end stands for that end."""
    place = algebra.maximum(algebra.minimum(operand(0), table.extents[0] - 1), 0)
    length, zero = table.extents[0], constant(0, table.element)
    masked: dict[str, Any] = (
        {"mask": lambda *_: length > 0, "fill": zero} if length.is_dynamic else {}
    )
    return reindex(
        table, "gather", places.extents, lambda *_: [place], index_tensors=[places], **masked
    )


def _is_below(length: Expr, limit: int) -> bool:
    return dynamic.is_certain(length < limit) if length.is_dynamic else decide(length < limit)


def _precedes(a: Tensor, b: Tensor) -> Any:
    """In the order of a sort, where NaN is last, and a NaN real part is after an imaginary one."""
    if not (a.element.is_complex or b.element.is_complex):
        return (a < b) | (ufuncs.isnan(b) & ~ufuncs.isnan(a))
    keys = [(2 * ufuncs.isnan(z.real) + ufuncs.isnan(z.imag), z.real, z.imag) for z in (a, b)]
    is_before = as_tensor(False)
    for own, other in reversed(list(zip(*keys, strict=True))):
        is_before = _precedes(own, other) | (is_before & ~_precedes(other, own))
    return is_before


def _as_float(value: ArrayLike) -> Tensor:
    x = as_tensor(value)
    return x if x.element.is_inexact else cast(x, FLOAT64)


@library()
def searchsorted(
    a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike = None
) -> Tensor:
    """Where each of `v` would go in the vector `a`, which is sorted, or which `sorter` sorts."""
    if side not in ("left", "right"):
        raise DomainError(f"side must be 'left' or 'right', not {side!r}")
    table, values = _vector(a, "a"), as_tensor(v)
    table = table if sorter is None else table[sorter]
    # The search is unrolled, with few enough depths that new sizes seldom compile again.
    depth = next(n for n in range(0, 64, 4) if _is_below(table.extents[0], 1 << n) or n == _DEEPEST)
    place = zeros(values.shape, INT64)
    for bit in reversed(range(depth)):
        further = place + (1 << bit)
        entry = nearest(table, further - 1)
        is_before = _precedes(entry, values) if side == "left" else ~_precedes(values, entry)
        place = ufuncs.where(is_before & (further <= table.shape[0]), further, place)
    return place


@library()
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Tensor:
    """The bin of each value. The edges must increase or decrease."""
    edges, side = _vector(bins, "bins"), "left" if right else "right"
    if edges.shape[0] < 2:
        return searchsorted(edges, x, side)
    # As in NumPy, the first edge that differs tells the direction, and a NaN there means down.
    values = cast(edges, FLOAT64)
    turn = ufuncs.maximum((values != values[0]).argmax(), 1)
    descends = ~(values[0] <= nearest(values, turn))
    edges, values = (ufuncs.where(descends, each[::-1], each) for each in (edges, values))
    # Past a NaN among the numbers, the answer would depend on the order of the search.
    is_gap = ufuncs.isnan(values[1:-1]) & ~ufuncs.isnan(values[2:])
    failed = (values[1:] < values[:-1]).any() | is_gap.any()
    add_check(failed.node, DomainError, "the bins must increase or decrease, with no NaN between")
    places = searchsorted(edges, x, side)
    return ufuncs.where(descends, edges.shape[0] - places, places)


@library()
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: Any = None,
    right: Any = None,
    period: Any = None,
) -> Tensor:
    """Linear interpolation between the points `(xp, fp)`, whose `xp` increase or have a period."""
    if period is not None:
        period = abs(as_tensor(period, FLOAT64))
        add_check((period == 0).node, DomainError, "the period cannot be zero")
        order = FUNCTIONS["argsort"](xp := _vector(xp, "xp") % period)
        xp, fp = xp[order], _vector(fp, "fp")[order]
        xp, fp = concat([xp[-1:] - period, xp, xp[:1] + period]), concat([fp[-1:], fp, fp[:1]])
        return interp(as_tensor(x, FLOAT64) % period, xp, fp)
    if as_tensor(fp).element.is_complex:
        ends = [[getattr(end, name, None) for end in (left, right)] for name in ("real", "imag")]
        pairs = zip(parts(as_tensor(fp)), ends, strict=True)
        return from_parts(*[interp(x, xp, part, *end) for part, end in pairs])
    x, xp, fp = (as_tensor(each, FLOAT64) for each in (x, _vector(xp, "xp"), _vector(fp, "fp")))
    if xp.extents[0] is ZERO or not equate(xp.extents[0], fp.extents[0]):
        raise ShapeError(f"xp {describe(xp.extents)} and fp {describe(fp.extents)} need one length")
    after = searchsorted(xp, x, "right")
    x0, x1, y0, y1 = (nearest(table, at) for table in (xp, fp) for at in (after - 1, after))
    result = ufuncs.where(
        (x == x0) | (y0 == y1) & (x == x), y0, (y1 - y0) / (x1 - x0) * (x - x0) + y0
    )
    result = ufuncs.where(x < xp[0], fp[0] if left is None else left, result)
    return ufuncs.where(x > xp[-1], fp[-1] if right is None else right, result)


@library()
def bincount(x: ArrayLike, weights: ArrayLike = None, minlength: Any = 0) -> Tensor:
    """How often each integer occurs, or the sum of its weights. There are at least `minlength`."""
    x = _vector(x, "x")
    if x.element.is_inexact:
        raise DTypeError(f"x must hold integers, not {x.dtype}")
    length, places = extent(minlength), cast(x, INT64)
    is_bounded = (
        x.element.kind != "i"
        and x.itemsize < 8
        and dynamic.is_certain(length > int(x.element.highest))
    )
    terms = as_tensor(1) if weights is None or x.extents[0] is ZERO else as_tensor(weights, FLOAT64)
    if current().is_modeled() and length is not ZERO:
        outside = ((places < 0) | (places >= minlength)).any()
        add_check(outside.node, DomainError, "a value is negative, or not below minlength")
        places = places.clip(0, minlength - 1)
    elif not is_bounded:
        # As unsigned, a negative value is huge, so one pass finds both.
        largest = cast(x if x.element.kind != "i" else places, UINT64).max(initial=0)
        dynamic.fail_if((largest >= 1 << 59).node, DomainError, "a value is negative, or too large")
        needed = cast(largest, INT64) + (as_tensor(x.size) > 0)
        length = data_extent(ufuncs.maximum(needed, minlength))
    return totals_by_bin(places, terms, length)


def totals_by_bin(places: Tensor, terms: Tensor, bins: Expr) -> Tensor:
    """The sums of `terms` at a vector of `places`, which are in range.

    If there are many, threads take chunks of them, and each chunk has a table of its own.
    """
    (size,), terms = places.extents, fitted(terms, places.extents)
    is_long = current().is_on_host() and not size.is_dynamic and decide(size >= 4 * _CHUNK)
    if not is_long:
        totals = zeros(number(bins), terms.element)
        write(totals, terms, [operand(0)], [places], "sum")
        return totals
    most = algebra.minimum(size // algebra.maximum(8 * bins, _CHUNK), _MOST_CHUNKS)
    chunks = extent(algebra.maximum(most, 1))
    shape = chunks, extent(algebra.ceil_divide(size, chunks))
    at, values = (
        reindex(
            each,
            "reshape",
            shape,
            lambda k, i: [k * shape[1] + i],
            mask=lambda k, i: k * shape[1] + i < size,
            fill=constant(0, each.element),
        )
        for each in (places, terms)
    )
    # Tables start cache lines apart, so that threads share none.
    tables = zeros((number(chunks), number(bins) + 8), terms.element)
    write(tables, values, [axes_of(shape)[0], operand(0)], [at], "sum")
    return reindex(tables.sum(0), "slice", (bins,), lambda i: [i])


def _is_among(x: Tensor, table: Tensor) -> Any:
    table = FUNCTIONS["sort"](table)
    places = searchsorted(table, x)
    return (nearest(table, places) == x) & (places < table.size)


def _is_flagged(x: Tensor, table: Tensor) -> Any:
    """Integers that lie close together get a flag each. If they do not, all of `x` is searched."""
    room, least = 8 * (x.size + table.size) + 256, cast(table.min(), UINT64)
    places, wanted = (ufuncs.minimum(cast(each, UINT64) - least, room) for each in (table, x))
    last = cast(places.max(), INT64)
    flags = zeros(number(data_extent(last + 2)), BOOL)
    write(flags, fitted(as_tensor(True), table.extents), [operand(0)], [cast(places, INT64)])
    found = nearest(flags, cast(wanted, INT64))
    if x.itemsize > 1:
        searched = number(data_extent((last == room) * x.size, x.extents[0]))
        found[:searched] = _is_among(x[:searched], table)
    return found


@library()
def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Tensor:
    """Whether each element is among `test_elements`, which are sorted and searched if many."""
    x, table = as_tensor(element), ravel(test_elements)
    found: Tensor
    are_integers = x.element.is_integer and x.element is table.element and current().is_on_host()
    most = _MOST_COMPARED // 4 if are_integers else _MOST_COMPARED
    if _is_below(table.extents[0], most + 1) or current().is_modeled():
        found = (x[..., None] == table).any(-1)
    elif are_integers and not any(n is ZERO or n.is_dynamic for n in (*x.extents, *table.extents)):
        found = fresh(_is_flagged(ravel(x), table).reshape(x.shape))
    else:
        found = _is_among(x, table)
    return ~found if invert else found


@library()
def array_equal(a1: ArrayLike, a2: ArrayLike) -> Tensor:
    """Whether two arrays have the same shape and elements."""
    a1, a2 = as_tensor(a1), as_tensor(a2)
    return (a1 == a2).all() if a1.shape == a2.shape else as_tensor(False)


@library()
def polyval(p: ArrayLike, x: ArrayLike) -> Tensor:
    """A polynomial by Horner's rule; the highest coefficient comes first."""
    x = as_tensor(x)
    result = zeros(x.shape, x.element)
    for coefficient in as_tensor(p):
        result = result * x + coefficient
    return result


@library()
def sinc(x: ArrayLike) -> Tensor:
    """`sin(pi * x) / (pi * x)`, and 1 at zero."""
    angle = math.pi * as_tensor(x)
    return ufuncs.where(angle == 0, 1, ufuncs.sin(angle) / angle)


@library()
def trapezoid(y: ArrayLike, x: ArrayLike = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The integral along `axis` by the trapezoidal rule."""
    y = moveaxis(y, axis, -1)
    if x is not None:
        x = as_tensor(x)
        x = x if x.ndim == 1 else moveaxis(x, axis, -1)
        dx = x[..., 1:] - x[..., :-1]
    total: Tensor = (dx * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)
    return total


def _slopes(y: Tensor, step: Any, edge_order: int) -> Tensor:
    """Along the first axis. With uneven steps, those of parabolas through three points."""
    if is_number(step) or not (step := _as_float(step)).ndim:
        before = after = second = last = step
        inside = (y[2:] - y[:-2]) / (2.0 * step)
    elif step.ndim != 1 or not equate(step.extents[0], y.extents[0]):
        raise ShapeError(f"coordinates {describe(step.extents)} do not fit {describe(y.extents)}")
    else:
        steps = (step[1:] - step[:-1])[(..., *[None] * (y.ndim - 1))]
        a, b = steps[:-1], steps[1:]
        inside = (a / b * (y[2:] - y[1:-1]) + b / a * (y[1:-1] - y[:-2])) / (a + b)
        before, second, after, last = steps[:1], steps[1:2], steps[-2:-1], steps[-1:]
    start, end = (y[1:2] - y[:1]) / before, (y[-1:] - y[-2:-1]) / last
    if edge_order == 2:  # a parabola's slope is linear, and a chord has that of its middle
        start = start + (start - (y[2:3] - y[1:2]) / second) * (before / (before + second))
        end = end + (end - (y[-2:-1] - y[-3:-2]) / after) * (last / (after + last))
    return cast(concat([start, inside, end]), y.element)


@library()
def gradient(f: ArrayLike, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """Central differences, one-sided at the ends. A spacing is a number, or the coordinates."""
    f = _as_float(f)
    axes = normalize_axes(axis, f.ndim)
    spacings = spacings * len(axes) if len(spacings) == 1 else spacings or (1.0,) * len(axes)
    if len(spacings) != len(axes):
        raise TraceError("the spacing must be one number, or one for each axis")
    if edge_order not in (1, 2):
        raise DomainError(f"edge_order must be 1 or 2, not {edge_order}")
    slopes = []
    for along, step in zip(axes, spacings, strict=True):
        if f.shape[along] <= edge_order:
            needed = ("two", "three")[edge_order - 1]
            raise ShapeError(f"axis {along} of shape {describe(f.extents)} needs {needed} elements")
        slopes.append(fresh(moveaxis(_slopes(moveaxis(f, along, 0), step, edge_order), 0, along)))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@library()
def cov(
    m: ArrayLike,
    y: ArrayLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: ArrayLike = None,
    aweights: ArrayLike = None,
) -> Tensor:
    """The covariance matrix, in double precision, of variables that are rows, or else columns."""
    given = [as_tensor(each) for each in (m, y) if each is not None]
    given = [cast(each, COMPLEX128 if each.element.is_complex else FLOAT64) for each in given]
    if any(each.ndim > 2 for each in given):
        raise ShapeError("the samples may have at most two axes")
    rows = concat([x.T if x.ndim == 2 and not rowvar else atleast_2d(x) for x in given])
    ddof = int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        centred = weighted = rows - rows.mean(1, keepdims=True)
        freedom = rows.shape[1] - ddof
    else:
        counts, trust = (as_tensor(1 if x is None else x, FLOAT64) for x in (fweights, aweights))
        is_wrong = ((counts < 0) | (counts != ufuncs.rint(counts)) | (trust < 0)).any()
        add_check(is_wrong.node, DomainError, "a weight is negative, or a frequency is not whole")
        weights = fitted(counts * trust, rows.extents[1:])
        centred = rows - FUNCTIONS["average"](rows, 1, weights, keepdims=True)
        weighted, total = centred * weights, weights.sum()
        freedom = total - ddof * (weights * trust).sum() / total
    return fresh(squeeze(centred @ weighted.T.conj() / ufuncs.maximum(freedom, 0)))


@library()
def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True) -> Tensor:
    """Pearson's correlation coefficients."""
    covariance = cov(x, y, rowvar)
    if not covariance.ndim:
        return ufuncs.divide(covariance, covariance)
    spread = ufuncs.sqrt(diagonal(covariance).real)
    ratio = covariance / outer(spread, spread)
    if ratio.element.is_complex:
        return from_parts(*[each.clip(-1, 1) for each in parts(ratio)])
    return as_tensor(ratio.clip(-1, 1))
