"""Joining tensors along an axis, and splitting them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.errors import ShapeError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ZERO, Expr, constant, make
from tdsl.ir.graph.nodes import Iota, Scatter, axes_of
from tdsl.ir.records import record
from tdsl.lang.numpy import views
from tdsl.lang.numpy.promotion import require_castable, result_type
from tdsl.lang.tracer.context import DomainError, emit
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, apply, as_dtype, as_tensor, cast, iota, reindex
from tdsl.lang.tracer.shapes import describe, equate, extent, normalize_axis
from tdsl.lang.tracer.tensor import Tensor

Item = TypeVar("Item")

# Selecting fuses with its neighbours but costs every element a look at every piece.
MOST_PIECES_SELECTED = 4
_MOST_TERMS = 12


def with_item(items: Sequence[Item], position: int, item: Item) -> tuple[Item, ...]:
    return (*items[:position], item, *items[position + 1 :])


@record
class Piece:
    """A stretch of an axis, whose k-th element is at `position(k)` in `tensor`."""

    tensor: Tensor
    length: Expr
    position: Callable[[Expr], Expr] = lambda k: k


def join(name: str, pieces: Sequence[Piece], axis: int) -> Tensor:
    """The pieces end to end. Their tensors have one dtype, and differ only along `axis`."""
    first = pieces[0].tensor
    pieces = [piece for piece in pieces if piece.length is not ZERO] or pieces[:1]
    ends = list(accumulate((piece.length for piece in pieces), _end_after, initial=ZERO))
    shape = with_item(first.extents, axis, extent(ends[-1]))
    dtype, zero = first.element, constant(0, first.element)

    # Along an outer axis of one tensor, choosing the row is cheaper than choosing each element.
    if axis < first.ndim - 1 and all(piece.tensor is first for piece in pieces):
        row = axes_of(shape)[axis]
        chosen = pieces[-1].position(row - ends[-2])
        for k in reversed(range(len(pieces) - 1)):
            chosen = algebra.where(row < ends[k + 1], pieces[k].position(row - ends[k]), chosen)
        return reindex(first, name, shape, lambda *at: with_item(at, axis, chosen))
    if len(pieces) > MOST_PIECES_SELECTED:
        blank = emit(Iota, shape=shape, dtype=dtype, value=zero, is_blank=True)
        return _scatter_pieces(Tensor(blank), name, pieces, ends, axis)

    def placed(k: int, others: Tensor | None) -> Tensor:
        def inside(*at: Expr) -> Expr:
            return (ends[k] <= at[axis]) & (at[axis] < ends[k + 1])

        def indices(*at: Expr) -> Sequence[Expr]:
            return with_item(at, axis, pieces[k].position(at[axis] - ends[k]))

        values = reindex(pieces[k].tensor, name, shape, indices, mask=inside, fill=zero)
        if others is None:
            return values
        return apply("where", [iota(shape, inside), values, others], [BOOL, dtype, dtype], dtype)

    result = placed(len(pieces) - 1, None)
    for k in reversed(range(len(pieces) - 1)):
        result = placed(k, result)
    return result


def _end_after(start: Expr, length: Expr) -> Expr:
    """A long sum becomes one term, or the time to simplify all the ends would be quadratic."""
    is_long = start.op == "sum" and len(start.args) > _MOST_TERMS
    return (make("maximum", INDEX, (start, ZERO)) if is_long else start) + length


def _scatter_pieces(
    blank: Tensor, name: str, pieces: Sequence[Piece], starts: Sequence[Expr], axis: int
) -> Tensor:
    node = blank.node
    for piece, start in zip(pieces, starts, strict=False):
        shape = with_item(blank.extents, axis, extent(piece.length))
        at = axes_of(shape)
        read = with_item(at, axis, piece.position(at[axis]))
        values = reindex(piece.tensor, name, shape, lambda *_, read=read: read)
        node = emit(
            Scatter,
            shape=node.shape,
            dtype=node.dtype,
            inputs=(node, values.node),
            indices=with_item(at, axis, at[axis] + start),
        )
    return Tensor(node)


def _tensors(arrays: Any) -> list[Tensor]:
    tensors = [as_tensor(each) for each in arrays]
    if not tensors:
        raise ShapeError("there must be at least one array")
    return tensors


@library("concat", "concatenate")
def concat(
    arrays: Sequence[ArrayLike],
    axis: int | None = 0,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Tensor:
    """Join arrays along an axis that they have; with `axis=None`, flatten them first."""
    tensors = _tensors(arrays)
    if axis is None:
        tensors, axis = [views.ravel(each) for each in tensors], 0
    first = tensors[0]
    if not all(each.ndim for each in tensors):
        raise ShapeError("0-d arrays cannot be concatenated; use stack")
    axis = normalize_axis(axis, first.ndim)
    for other in tensors[1:]:
        pairs = enumerate(zip(first.extents, other.extents, strict=False))
        if other.ndim != first.ndim or not all(k == axis or equate(*pair) for k, pair in pairs):
            raise ShapeError(
                f"shapes {describe(first.extents)} and {describe(other.extents)} "
                f"may differ only along axis {axis}"
            )
    element = result_type(*tensors) if dtype is None else as_dtype(dtype)
    for each in tensors:
        require_castable(each.element, element, casting)
    return join("concat", [Piece(cast(x, element), x.extents[axis]) for x in tensors], axis)


@library()
def stack(arrays: Sequence[ArrayLike], axis: int = 0, *, dtype: Any = None) -> Tensor:
    """Join arrays of one shape along a new axis."""
    first, *others = tensors = _tensors(arrays)
    for other in others:
        if other.ndim != first.ndim or not all(map(equate, first.extents, other.extents)):
            raise ShapeError(
                f"shapes {describe(first.extents)} and {describe(other.extents)} must be equal"
            )
    axis = normalize_axis(axis, first.ndim + 1)
    return concat([views.expand_dims(each, axis) for each in tensors], axis, dtype=dtype)


@library()
def hstack(tup: Sequence[ArrayLike], *, dtype: Any = None) -> Tensor:
    """Join along the second axis, or vectors end to end."""
    tensors = [views.atleast_1d(each) for each in _tensors(tup)]
    return concat(tensors, min(tensors[0].ndim - 1, 1), dtype=dtype)


@library()
def vstack(tup: Sequence[ArrayLike], *, dtype: Any = None) -> Tensor:
    """Join along the first axis, taking vectors as rows."""
    return concat([views.atleast_2d(each) for each in tup], 0, dtype=dtype)


@library()
def dstack(tup: Sequence[ArrayLike]) -> Tensor:
    """Join along the third axis."""
    return concat([views.atleast_3d(each) for each in tup], 2)


@library()
def column_stack(tup: Sequence[ArrayLike]) -> Tensor:
    """Join along the second axis, taking vectors as columns."""
    return concat([x.reshape(x.size, 1) if x.ndim < 2 else x for x in _tensors(tup)], 1)


@library()
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Tensor:
    """`concat` of two arrays, which are flattened unless there is an axis."""
    return concat([arr, values], axis)


def along(x: Tensor, axis: int, key: Any) -> Tensor:
    """`x` indexed along one axis."""
    result: Tensor = x[(*[slice(None)] * axis, key)]
    return result


def _split(ary: ArrayLike, sections: Any, axis: int, evenly: bool) -> list[Tensor]:
    x = as_tensor(ary)
    axis = normalize_axis(axis, x.ndim)
    if isinstance(sections, Sequence) or getattr(sections, "ndim", 0) > 0:
        cuts = [0, *sections, None]
    elif sections <= 0:
        raise DomainError("the number of sections must be positive")
    else:
        length, extra = divmod(x.shape[axis], parts := int(sections))
        if evenly and extra != 0:
            raise ShapeError(
                f"axis {axis} of shape {describe(x.extents)} does not divide into {parts} equal "
                "parts; array_split allows unequal ones"
            )
        cuts = [k * length + (0 if evenly else min(k, extra)) for k in range(parts + 1)]
    return [along(x, axis, slice(start, stop)) for start, stop in pairwise(cuts)]


@library()
def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Views of a number of equal parts, or of the parts between the given positions."""
    return _split(ary, indices_or_sections, axis, evenly=True)


@library()
def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """As `split`, but the first parts may be one longer than the rest."""
    return _split(ary, indices_or_sections, axis, evenly=False)


@library()
def hsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the second axis, or along a vector."""
    return split(ary, indices_or_sections, int(as_tensor(ary).ndim > 1))


@library()
def vsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the first axis."""
    return split(ary, indices_or_sections, 0)


@library()
def unstack(x: ArrayLike, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along an axis."""
    x = as_tensor(x)
    axis = normalize_axis(axis, x.ndim)
    return tuple(along(x, axis, position) for position in range(x.shape[axis]))
