"""`x[key]`, `x[key] = value`, and the functions that index along one axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL, INT64
from tdsl.ir.errors import BoundsError, DTypeError, ShapeError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant
from tdsl.ir.graph.nodes import Constant, Scan, Shape, axes_of, operand
from tdsl.ir.records import record
from tdsl.lang.numpy.selection import Selection, true_positions
from tdsl.lang.numpy.views import ravel, reshaped, with_unit_axes
from tdsl.lang.numpy.writing import assign, fitted, write
from tdsl.lang.tracer import dynamic, primitives
from tdsl.lang.tracer.context import DomainError, add_check, current, decide, emit
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, as_tensor, cast, fresh
from tdsl.lang.tracer.shapes import (
    broadcast_shapes,
    describe,
    equate,
    extent,
    hint,
    integer,
    normalize_axis,
)
from tdsl.lang.tracer.symbolic import concrete, is_number, number
from tdsl.lang.tracer.tensor import Tensor, View

_EVERYTHING = slice(None)


@record
class _Region:
    """The elements that a key picks: their shape, and where each lies in the indexed tensor."""

    shape: Shape
    indices: Callable[..., list[Expr]]
    index_tensors: list[Tensor]


@record
class _Checked:
    """A position that is known to be in range."""

    position: Expr


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.element is BOOL


def _parse_item(item: Any) -> Any:
    """None, Ellipsis, a slice, an index expression or a tensor."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return integer(item)
    if isinstance(item, list | tuple) and not item:
        item = np.zeros(0, np.int64)
    is_position = isinstance(item, Tensor) and item.is_scalar and item.element.is_integer
    if is_position and current().scope.is_in_region:
        return integer(item)
    tensor = None if isinstance(item, str | float) else as_tensor(item)
    if tensor is None or tensor.element.is_inexact:
        raise BoundsError(
            "only integers, slices, ..., None, and arrays of integers or bools are valid indices"
        )
    return tensor


def _parse(x: Tensor, key: Any) -> list[Any]:
    """The items of a key, with every axis of `x` accounted for."""
    items = [_parse_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = [k for k, item in enumerate(items) if item is Ellipsis]
    used = sum(map(_axes_used, items))
    if used > x.ndim or len(ellipses) > 1:
        raise BoundsError(f"too many indices for an array of shape {describe(x.extents)}")
    # The ellipsis stays: even when it stands for no axis, it separates index arrays.
    place = ellipses[0] if ellipses else len(items)
    items[place:place] = [_EVERYTHING] * (x.ndim - used)
    parsed: list[Any] = []
    axis = 0
    for item in items:
        if _is_mask(item):
            covered = x.extents[axis : axis + item.ndim]
            if not all(map(equate, item.extents, covered)):
                raise BoundsError(
                    f"a mask of shape {describe(item.extents)} does not match {describe(covered)}"
                )
        axis += _axes_used(item)
        if _is_mask(item) and item.ndim and (fixed := _fixed_mask(item)) is not None:
            parsed += map(as_tensor, np.nonzero(fixed))
        else:
            parsed.append(item)
    return parsed


def _fixed_mask(mask: Tensor) -> Any:
    """The elements of a constant or captured mask, which then picks a shape that is known now."""
    if isinstance(node := mask.node, Constant):
        return node.array
    return current().outside.arrays.steady_contents(node)


def _axes_used(item: Any) -> int:
    return item.ndim if _is_mask(item) else item is not None and item is not Ellipsis


def _position(position: Expr, length: Expr, axis: int) -> Expr:
    if position.is_dynamic or length.is_dynamic:
        return _checked_position(position, length, axis)
    is_huge = position.is_constant and abs(position.value) > INT64.highest
    wrapped = position + length if decide(position < 0) else position
    if is_huge or decide(wrapped < 0) or not decide(wrapped < length):
        raise BoundsError(
            f"index {hint(position)} is out of bounds for axis {axis} with size {hint(length)}"
        )
    return wrapped


def _checked_position(position: Expr, length: Expr, axis: int) -> Expr:
    message = f"an index is out of bounds for axis {axis}"
    dynamic.require((position >= -length) & (position < length), BoundsError, message)
    if dynamic.is_certain(position >= 0):
        return position
    if dynamic.is_certain(position < 0):
        return position + length
    return algebra.where(position < 0, position + length, position)


def _clamped_bound(bound: Expr, length: Expr, first: Expr, last: Expr) -> Expr:
    """A dynamic bound of a slice, counted from the end if negative."""
    is_certain, from_end = dynamic.is_certain, bound + length
    if is_certain(bound >= 0):
        return bound if is_certain(~(last < bound)) else algebra.minimum(bound, last)
    if is_certain(bound < 0):
        return from_end if is_certain(from_end >= first) else algebra.maximum(from_end, first)
    wrapped = algebra.maximum(algebra.minimum(bound, 0) + length, first)
    return algebra.where(bound < 0, wrapped, algebra.minimum(bound, last))


def _slice(item: slice, length: Expr) -> tuple[Expr, Expr, Expr]:
    """The start, step and number of elements."""
    if item.start is item.stop is item.step is None:
        return ZERO, ONE, length
    step = ONE if item.step is None else integer(item.step)
    if not step.is_dynamic:
        step = constant(max(min(concrete(number(step)), 1 << 62), -(1 << 62)))
    if decide(step.equals(0)):
        raise DomainError("the step of a slice cannot be zero")
    is_forward = decide(step > 0)
    first, last = (ZERO, length) if is_forward else (constant(-1), length - 1)

    def clamp(given: Any, default: Expr) -> Expr:
        if given is None:
            return default
        bound = integer(given)
        if bound.is_constant and abs(bound.value) >= 1 << 62:
            return first if bound.value < 0 else last
        if bound.is_dynamic or length.is_dynamic:
            return _clamped_bound(bound, length, first, last)
        if bound.value < 0 if bound.is_constant else decide(bound < 0):
            return bound + length if decide(bound + length >= first) else first
        return bound if decide(bound <= last) else last

    start = clamp(item.start, first if is_forward else last)
    stop = clamp(item.stop, last if is_forward else first)
    span = stop - start if is_forward else start - stop
    size = algebra.ceil_divide(span, step if is_forward else -step)
    if size.is_dynamic:
        return start, step, size if dynamic.is_certain(size >= 0) else algebra.maximum(size, 0)
    if decide(size > 1):
        return start, step, size
    return (start, ONE, ONE) if decide(span > 0) else (ZERO, ONE, ZERO)


def _check_bounds(indices: Tensor, length: Expr, axis: int) -> None:
    node = indices.node
    if length is ZERO and not any(each.is_dynamic for each in indices.extents):
        raise BoundsError(f"cannot take elements from axis {axis}, which is empty")
    if isinstance(node, Constant) and not length.is_dynamic:
        for extreme in (node.array.min(), node.array.max()):
            _position(constant(extreme), length, axis)
        return
    wide = cast(indices, INT64)
    outside = (wide < number(-length)) | (wide >= number(length))
    failed = primitives.reduce("max", [outside], range(indices.ndim), BOOL, BOOL)
    report = dynamic.fail_if if _is_checked_first(length) else add_check
    report(failed.node, BoundsError, f"an index is out of bounds for axis {axis}")


def _is_checked_first(length: Expr) -> bool:
    return length.is_dynamic or current().scope.is_in_region


def _joint_shape(arrays: Sequence[Tensor]) -> Shape:
    try:
        return broadcast_shapes(*[each.extents for each in arrays])
    except ShapeError as error:
        raise BoundsError(f"the index arrays do not agree: {error}") from None


def _are_adjacent(items: Sequence[Any]) -> bool:
    places = [k for k, item in enumerate(items) if isinstance(item, Tensor | Expr)]
    return not places or places[-1] - places[0] < len(places)


def _region(x: Tensor, items: Sequence[Any]) -> _Region:
    arrays = [item for item in items if isinstance(item, Tensor)]
    joint = _joint_shape(arrays)
    # The axes of the index arrays replace them if they are adjacent, and otherwise come first.
    shape: list[Expr] = [] if _are_adjacent(items) else list(joint)
    end = len(shape) if shape else None
    terms: list[tuple[Expr, Expr | None, int]] = []  # start, step, axis of the result
    numbers = iter(range(len(arrays)))
    for item in items:
        if item is None or item is Ellipsis:
            shape += [ONE] * (item is None)
            continue
        axis, length = len(terms), integer(x.extents[len(terms)])
        if isinstance(item, slice):
            start, step, size = _slice(item, length)
            terms.append((start, step, len(shape)))
            shape.append(size)
            continue
        if isinstance(item, _Checked):
            terms.append((item.position, None, 0))
            continue
        if end is None:
            shape += joint
            end = len(shape)
        if isinstance(item, Expr):
            terms.append((_position(item, length, axis), None, 0))
            continue
        if ZERO not in joint:
            _check_bounds(item, length, axis)
        terms.append((_clamped(operand(next(numbers)), length), None, 0))

    def indices(*positions: Expr) -> list[Expr]:
        return [at if step is None else at + step * positions[axis] for at, step, axis in terms]

    after = len(shape) - (end or 0)
    arrays = [primitives.conformed(cast(each, INT64), joint) for each in arrays]
    return _Region(tuple(shape), indices, [_followed_by(each, after) for each in arrays])


def _followed_by(x: Tensor, units: int) -> Tensor:
    return with_unit_axes(x, range(x.ndim, x.ndim + units)) if units and x.ndim else x


def mask_indices(mask: Tensor) -> list[Tensor]:
    """For each axis, the positions of the true elements."""
    flat, found = true_positions(mask), []
    for length in mask.shape[:0:-1]:
        flat, position = divmod(flat, length)
        found.append(position)
    return [flat, *found[::-1]]


def _has_lone_mask(items: list[Any]) -> bool:
    tensors = [item for item in items if isinstance(item, Tensor)]
    return len(tensors) == 1 and _is_mask(tensors[0]) and _are_adjacent(items)


def _without_masks(x: Tensor, items: list[Any]) -> tuple[Tensor, list[Any]]:
    """The same key with the positions of its masks. A 0-d mask indexes a new axis."""
    plain: list[Any] = []
    for item in items:
        if _is_mask(item) and not item.ndim:
            x = with_unit_axes(x, [sum(map(_axes_used, plain))])
        plain += mask_indices(item) if _is_mask(item) else [item]
    return x, plain


def _masked(x: Tensor, items: list[Any]) -> Selection:
    """For a key with one mask: its selection from the view that the rest of the key picks."""
    place = next(k for k, item in enumerate(items) if _is_mask(item))
    mask = items[place]
    region = _region(x, [*items[:place], *[_EVERYTHING] * mask.ndim, *items[place + 1 :]])
    if not _covers_all(x, region):
        x = primitives.view(x, "slice", region.shape, region.indices)
    start = sum(item is None or isinstance(item, slice) for item in items[:place])
    axes = range(start, start + mask.ndim)
    return Selection(x, fresh(_followed_by(mask, x.ndim - axes.stop)), axes, true_positions(mask))


def _covers_all(x: Tensor, region: _Region) -> bool:
    positions = axes_of(region.shape)
    return region.shape == x.extents and tuple(region.indices(*positions)) == positions


@library()
def getitem(x: ArrayLike, key: Any) -> Tensor:
    """`x[key]`."""
    x = as_tensor(x)
    items = _parse(x, key)
    if _has_lone_mask(items):
        selection = _masked(x, items)
        return selection.like(selection.values)
    x, items = _without_masks(x, items)
    region = _region(x, items)
    if region.index_tensors or all(isinstance(item, Expr) for item in items):
        name = "gather" if region.index_tensors else "element"
        result = primitives.reindex(
            x, name, region.shape, region.indices, index_tensors=region.index_tensors
        )
        positions = [item for item in items if isinstance(item, Tensor)]
        if region.shape and positions and all(each.is_scalar for each in positions):
            return _row_from_data(x, items, result)
        return result
    return primitives.view(x, "slice", region.shape, region.indices)


def _row_from_data(x: Tensor, items: Sequence[Any], gathered: Tensor) -> Tensor:
    """A scalar picks a view, as an int does. Its position is bound only if either is written to."""
    covered = iter(x.extents)
    plain, binds = [], []
    for item in items:
        length = next(covered) if _axes_used(item) else ONE
        if isinstance(item, Tensor):
            given, bind = dynamic.from_node_if_needed(cast(item, INT64).node)
            binds.append(bind)
            item = _Checked(_clamped(given, length))
        plain.append(item)
    region = _region(x, plain)
    indices = tuple(region.indices(*axes_of(region.shape)))
    link = View(x, "slice", indices, is_shared=lambda: all([bind() for bind in binds]))
    return Tensor(gathered.node, link)


@library()
def setitem(x: Tensor, key: Any, value: ArrayLike, combiner: str | None = None) -> None:
    """`x[key] = value`, or with a combiner, what a ufunc's `at` does."""
    items = _parse(x, key)
    if not combiner and _has_lone_mask(items) and _assign_masked(_masked(x, items), value):
        return
    x, items = _without_masks(x, items)
    region, value = _region(x, items), as_tensor(value, x.element)
    if combiner or not _is_view_of(value, x, region):
        value = fitted(value, region.shape)
        write(x, value, region.indices(*axes_of(value.extents)), region.index_tensors, combiner)


def _is_view_of(value: Tensor, x: Tensor, region: _Region) -> bool:
    """Whether `value` is `x[region]` itself, as in the assignment that ends `x[key] += y`."""
    if value.link is None or value.link.parent is not x:
        return False
    positions = axes_of(region.shape)
    return (
        value.link.name == "slice"
        and value.extents == region.shape
        and value.link.indices == tuple(region.indices(*positions))
        and bool(x.lineage_to_write())
    )


def _assign_masked(selection: Selection, value: ArrayLike) -> bool:
    """Whether it could be done without the positions of the mask."""
    x, mask, axes = selection.values, selection.mask, selection.axes
    if axes.stop == x.ndim and selection.is_better_gathered():
        return False  # whole rows can be skipped as they come, but columns cannot
    value = value if is_number(value) else as_tensor(value)
    aligned = selection.align(value)
    has_rows = aligned is None and axes.start == 0 and value.ndim == x.ndim - len(axes) + 1
    if has_rows and not value.extents[0].is_dynamic:
        aligned = value[0] if value.extents[0] is ONE else _spread(value, mask, axes)
    if aligned is not None:
        assign(x, as_tensor(aligned, x.element), mask)
    return aligned is not None


def _spread(rows: Tensor, mask: Tensor, axes: range) -> Tensor:
    """The k-th of `rows` at the place of the k-th true element of the mask."""
    flat = ravel(mask)
    total = primitives.reduce("sum", [flat], [0], INT64, INT64)
    message = "the number of values differs from the number of true elements in the mask"
    add_check((total != rows.shape[0]).node, ShapeError, message)
    if rows.extents[0] is ZERO:
        return as_tensor(0, rows.element)
    fields = {"shape": flat.extents, "dtype": INT64, "inputs": (flat.node,)}
    ranks = Tensor(emit(Scan, combiner="sum", axis=0, compute=INT64, **fields))
    return take(rows, reshaped(ranks - 1, mask.extents[: len(axes)]), 0, mode="clip")


def _integers(indices: ArrayLike) -> Tensor:
    tensor = as_tensor(_parse_item(indices) if isinstance(indices, list | tuple) else indices)
    if tensor.element.is_inexact:
        raise DTypeError(f"indices must be integers, not {tensor.dtype}")
    return tensor if tensor.element.is_integer else cast(tensor, INT64)


def bring_within(indices: Tensor, length: Any, mode: str) -> Tensor:
    """Wrap or clip to `length`. With "raise", checking the range is left to the caller."""
    if mode == "wrap":
        return cast(indices, INT64) % length
    if mode == "clip":
        return cast(indices, INT64).clip(0, length - 1)
    if mode != "raise":
        raise DomainError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    return indices


@library()
def take(
    a: ArrayLike, indices: ArrayLike, axis: int | None = None, *, mode: str = "raise"
) -> Tensor:
    """The elements at `indices` along an axis. `mode` is "raise", "wrap" or "clip"."""
    a, indices = ravel(a) if axis is None else as_tensor(a), _integers(indices)
    axis = normalize_axis(0 if axis is None else axis, a.ndim)
    return fresh(getitem(a, (*[_EVERYTHING] * axis, bring_within(indices, a.shape[axis], mode))))


def _along_axis(x: Tensor, indices: ArrayLike, axis: int) -> _Region:
    indices, axis = _integers(indices), normalize_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ShapeError(
            f"indices of shape {describe(indices.extents)} need the rank of {describe(x.extents)}"
        )
    others = primitives.iota((*x.extents[:axis], ONE, *x.extents[axis + 1 :]), lambda *_: ZERO)
    shape, length = _joint_shape([indices, others]), x.extents[axis]
    if ZERO not in shape:
        _check_bounds(indices, length, axis)

    def positions(*given: Expr) -> list[Expr]:
        kept = [ZERO if n is ONE else i for n, i in zip(x.extents, given, strict=True)]
        return [*kept[:axis], _clamped(operand(0), length), *kept[axis + 1 :]]

    return _Region(shape, positions, [primitives.conformed(cast(indices, INT64), shape)])


def _clamped(given: Expr, length: Expr) -> Expr:
    """An index from data, counted from the end if negative, and safe to use before its Check."""
    wrapped = algebra.where(given < 0, given + length, given)
    if _is_checked_first(length):
        return wrapped
    return algebra.maximum(algebra.minimum(wrapped, length - 1), 0)


@library()
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Tensor:
    """For each position along the other axes, the elements at its own `indices`."""
    x = ravel(arr) if axis is None else as_tensor(arr)
    region = _along_axis(x, indices, 0 if axis is None else axis)
    return primitives.reindex(
        x, "gather", region.shape, region.indices, index_tensors=region.index_tensors
    )


@library()
def put_along_axis(arr: ArrayLike, indices: ArrayLike, values: ArrayLike, axis: int) -> None:
    """Write `values` where `take_along_axis` would read."""
    x = as_tensor(arr)
    region = _along_axis(x, indices, axis)
    value = fitted(as_tensor(values, x.element), region.shape)
    write(x, value, region.indices(*axes_of(value.extents)), region.index_tensors)


@library()
def fill_diagonal(a: ArrayLike, val: ArrayLike) -> None:
    """Write a number, or one value for each, to the elements whose indices are all equal."""
    x = as_tensor(a)
    if x.ndim < 2 or (x.ndim > 2 and not all(equate(x.extents[0], n) for n in x.extents)):
        raise ShapeError(f"shape {describe(x.extents)} is neither a matrix nor a cube")
    value = fitted(as_tensor(val, x.element), (extent(algebra.minimum(*x.extents[:2])),))
    write(x, value, axes_of(value.extents) * x.ndim)
