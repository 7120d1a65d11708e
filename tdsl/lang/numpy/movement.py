"""Moving elements about: reversal, rotation, repetition, diagonals and windows."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant
from tdsl.lang.numpy import views
from tdsl.lang.numpy.joining import MOST_PIECES_SELECTED, Piece, along, concat, join, with_item
from tdsl.lang.tracer.context import DomainError, decide
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import ArrayLike, as_tensor, broadcast, fresh, reindex, view
from tdsl.lang.tracer.shapes import (
    as_sequence,
    describe,
    distance,
    equate,
    extent,
    hint,
    integer,
    normalize_axes,
    normalize_axis,
)
from tdsl.lang.tracer.tensor import Tensor


@library()
def flip(m: ArrayLike, axis: Any = None) -> Tensor:
    """A view with the given axes, or all of them, reversed."""
    x = as_tensor(m)
    axes = normalize_axes(axis, x.ndim)

    def indices(*at: Expr) -> list[Expr]:
        return [x.extents[k] - 1 - i if k in axes else i for k, i in enumerate(at)]

    return view(x, "flip", x.extents, indices)


@library()
def flipud(m: ArrayLike) -> Tensor:
    """A view with the first axis reversed."""
    return flip(m, 0)


@library()
def fliplr(m: ArrayLike) -> Tensor:
    """A view with the second axis reversed."""
    return flip(m, 1)


@library()
def rot90(m: ArrayLike, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    """A view turned by `k` right angles, from the first of `axes` towards the second."""
    x = as_tensor(m)
    first, second = normalize_axes(axes, x.ndim)
    turns = int(k) % 4
    x = flip(x, ((), second, (first, second), first)[turns])
    return views.swapaxes(x, first, second) if turns % 2 else x


@library()
def roll(a: ArrayLike, shift: Any, axis: Any = None) -> Tensor:
    """Shift along axes, or in row-major order; what leaves at one end comes back at the other."""
    x = fresh(as_tensor(a))
    if axis is None:
        return fresh(views.reshape(roll(views.ravel(x), shift, 0), x.shape))
    shifts, axes = as_sequence(shift), as_sequence(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"{len(shifts)} shifts do not go with {len(axes)} axes")
    for k in range(len(axes) if len(shifts) == 1 else len(shifts)):
        x = _roll(x, integer(shifts[k % len(shifts)]), normalize_axis(axes[k % len(axes)], x.ndim))
    return x


def _roll(x: Tensor, shift: Expr, axis: int) -> Tensor:
    n = x.extents[axis]
    if n is ZERO or n is ONE:
        return x
    if shift.is_constant and decide(abs(shift) <= n):
        shift = shift + n if shift.value < 0 else shift
    else:
        shift %= n
    return join("roll", [Piece(x, shift, lambda k: k + n - shift), Piece(x, n - shift)], axis)


@library()
def tile(A: ArrayLike, reps: Any) -> Tensor:
    """`A`, laid end to end a number of times along each axis."""
    x, counts = as_tensor(A), [extent(each) for each in as_sequence(reps)]
    x = fresh(x[(None,) * (len(counts) - x.ndim)])
    for axis, times in enumerate(counts, x.ndim - len(counts)):
        x = x if times is ONE else _tile(x, times, axis)
    return x


def _tile(x: Tensor, times: Expr, axis: int) -> Tensor:
    n = x.extents[axis]
    # On the last axis a remainder would turn contiguous loads into a gather.
    is_few = times.is_constant and 0 < times.value <= MOST_PIECES_SELECTED
    if axis == x.ndim - 1 and is_few and n is not ONE:
        return join("tile", [Piece(x, n)] * times.value, axis)
    shape = with_item(x.extents, axis, extent(n * times))
    return reindex(x, "tile", shape, lambda *at: with_item(at, axis, at[axis] % n))


@library()
def repeat(a: ArrayLike, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element along an axis, or of the flattened array, several times in a row."""
    x = as_tensor(a)
    if axis is None or not x.ndim:
        x = views.ravel(x)
    position = normalize_axis(axis or 0, x.ndim)
    if isinstance(repeats, Tensor) and repeats.ndim:
        return FUNCTIONS["repeat_by_counts"](x, repeats, position)
    counts, n = as_sequence(repeats), x.extents[position]
    if len(counts) == 1:
        times = extent(counts[0])
        shape = with_item(x.extents, position, extent(n * times))
        return reindex(
            x, "repeat", shape, lambda *at: with_item(at, position, at[position] // times)
        )
    if not equate(n, constant(len(counts))):
        raise ShapeError(f"there are {len(counts)} repeats for an axis of {hint(n)}")
    numbers = np.array([hint(extent(operator.index(each))) for each in counts], np.int64)
    return along(x, position, np.repeat(np.arange(len(counts)), numbers))


@library()
def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Tensor:
    """The n-th difference of neighbours along an axis."""
    x = as_tensor(a)
    if n < 0:
        raise DomainError(f"the order cannot be negative, and this is {n}")
    if n == 0:
        return x
    axis = normalize_axis(axis, x.ndim)
    if prepend is not None or append is not None:
        slab = with_item(x.extents, axis, ONE)
        parts = [as_tensor(part) for part in (prepend, x, append) if part is not None]
        x = concat([part if part.ndim else broadcast(part, slab) for part in parts], axis)
    for _ in range(n):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(None, -1))
        x = later != earlier if x.element is BOOL else later - earlier
    return x


def _triangle(name: str, m: ArrayLike, offset: Expr, sign: int) -> Tensor:
    x = as_tensor(m)
    if not x.ndim:
        raise DTypeError("a 0-d array has no triangle")
    return reindex(
        x,
        name,
        x.extents * 2 if x.ndim == 1 else x.extents,
        lambda *at: at[-x.ndim :],
        mask=lambda *at: sign * (at[-1] - at[-2]) <= sign * offset,
        fill=constant(0, x.element),
    )


@library()
def tril(m: ArrayLike, k: Any = 0) -> Tensor:
    """Each matrix with zeros above its k-th diagonal."""
    return _triangle("tril", m, distance(k), 1)


@library()
def triu(m: ArrayLike, k: Any = 0) -> Tensor:
    """Each matrix with zeros below its k-th diagonal."""
    return _triangle("triu", m, distance(k), -1)


def _corner(offset: Any) -> tuple[Expr, Expr]:
    """The row and column where a diagonal starts."""
    offset = integer(offset)
    return (-offset, ZERO) if decide(offset < 0) else (ZERO, offset)


@library()
def diagonal(a: ArrayLike, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A read-only view of a diagonal of two axes, as the last axis."""
    x = as_tensor(a)
    if x.ndim < 2:
        raise ShapeError(f"a diagonal needs two axes, and the shape is {describe(x.extents)}")
    starts = dict(zip(normalize_axes((axis1, axis2), x.ndim), _corner(offset), strict=True))
    rows, columns = (x.extents[axis] - start for axis, start in starts.items())
    length = rows if decide(rows <= columns) else columns
    others = [n for axis, n in enumerate(x.extents) if axis not in starts]

    def indices(*at: Expr) -> list[Expr]:
        rest = iter(at)
        return [at[-1] + starts[axis] if axis in starts else next(rest) for axis in range(x.ndim)]

    shape = (*others, extent(length) if decide(length > 0) else ZERO)
    return view(x, "diagonal", shape, indices, writable=False)


@library()
def diag(v: ArrayLike, k: Any = 0) -> Tensor:
    """The k-th diagonal of a matrix, or the matrix that has a vector as its k-th diagonal."""
    x = as_tensor(v)
    if x.ndim not in (1, 2):
        raise ShapeError(f"expected a vector or a matrix, not shape {describe(x.extents)}")
    if x.ndim == 2:
        return diagonal(x, k)
    row, column = _corner(k)
    return reindex(
        x,
        "diag",
        (extent(x.extents[0] + row + column),) * 2,
        lambda i, j: [i - row],
        mask=lambda i, j: (i - row).equals(j - column),
        fill=constant(0, x.element),
    )


@library()
def trace(
    a: ArrayLike, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Tensor:
    """The sum along a diagonal."""
    total: Tensor = diagonal(a, offset, axis1, axis2).sum(axis=-1, dtype=dtype)
    return total


@library("sliding_window_view", "lib.stride_tricks.sliding_window_view")
def sliding_window_view(
    x: ArrayLike, window_shape: Any, axis: Any = None, *, writeable: bool = False
) -> Tensor:
    """A read-only view of every window along the given axes; positions in a window come last."""
    x, lengths = as_tensor(x), [extent(each) for each in as_sequence(window_shape)]
    if writeable:
        raise TraceError("writeable=True is not supported, because windows overlap")
    axes = [normalize_axis(k, x.ndim) for k in as_sequence(range(x.ndim) if axis is None else axis)]
    if len(axes) != len(lengths):
        raise ShapeError(f"a window of shape {describe(lengths)} does not go with {len(axes)} axes")
    shape = list(x.extents)
    for k, length in zip(axes, lengths, strict=True):
        if decide(length > shape[k]):
            raise ShapeError(
                f"a window of shape {describe(lengths)} does not fit in shape {describe(x.extents)}"
            )
        shape[k] = extent(shape[k] - length + 1)

    def indices(*at: Expr) -> list[Expr]:
        positions = list(at[: x.ndim])
        for k, inside in zip(axes, at[x.ndim :], strict=True):
            positions[k] += inside
        return positions

    return view(x, "window", (*shape, *lengths), indices, writable=False)
