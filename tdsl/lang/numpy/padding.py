"""Extending a tensor past its edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.errors import ShapeError, TraceError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ONE, ZERO, Expr
from tdsl.lang.numpy import elementwise, reductions
from tdsl.lang.numpy.joining import Piece, join, with_item
from tdsl.lang.tracer.context import DomainError, decide
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    as_tensor,
    broadcast,
    cast,
    fresh,
    literal,
    reindex,
)
from tdsl.lang.tracer.shapes import distance, extent, hint, integer, normalize_axis
from tdsl.lang.tracer.symbolic import is_number
from tdsl.lang.tracer.tensor import Tensor

Widths: TypeAlias = Sequence[tuple[Expr, Expr]]

_COPYING = ("edge", "reflect", "symmetric", "wrap")
_STATISTICS: dict[str, Callable[..., Tensor]] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
}


def pad_with(x: Tensor, widths: Widths, fill: Expr) -> Tensor:
    """`x` inside a border of `fill`, given the widths before and after each axis."""
    if all(width is ZERO for pair in widths for width in pair):
        return fresh(x)
    shape = tuple(extent(n + sum(pair)) for n, pair in zip(x.extents, widths, strict=True))

    def indices(*at: Expr) -> list[Expr]:
        return [position - before for position, (before, _) in zip(at, widths, strict=True)]

    def inside(*at: Expr) -> Expr:
        sides = zip(indices(*at), x.extents, strict=True)
        return algebra.all_of((position >= 0) & (position < n) for position, n in sides)

    return reindex(x, "pad", shape, indices, mask=inside, fill=fill)


@library()
def pad(
    array: ArrayLike,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = None,
    reflect_type: str = "even",
) -> Tensor:
    """Extend each axis by `pad_width`: one width, (before, after), or such a pair for each axis.

    The modes are "constant", "edge", "reflect", "symmetric", "wrap", "maximum", "minimum", "mean"
    and "empty".
    """
    x = as_tensor(array)
    modes = ("constant", *_COPYING, *_STATISTICS, "empty")
    if mode not in modes or reflect_type != "even":
        asked = f"mode={mode!r}" if mode not in modes else f"reflect_type={reflect_type!r}"
        raise TraceError(f"{asked} is not supported; the modes are {', '.join(modes)}")
    if constant_values is not None and mode != "constant":
        raise DomainError(f"constant_values does not go with mode={mode!r}")
    if isinstance(pad_width, dict):
        given = {normalize_axis(axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [_pairs(given.get(axis, 0), 1)[0] for axis in range(x.ndim)]
    widths = [(_width(before), _width(after)) for before, after in _pairs(pad_width, x.ndim)]
    values = 0 if constant_values is None else constant_values
    if mode in ("constant", "empty") and is_number(values) and not x.element.is_complex:
        # NumPy casts the value, so that -1 pads unsigned integers with their largest.
        wraps = x.element.is_integer and isinstance(values, int)
        fill = algebra.cast(integer(values), x.element) if wraps else literal(values, x.element)
        return pad_with(x, widths, fill)
    x = fresh(x)
    for axis, (pair, fills) in enumerate(zip(widths, _pairs(values, x.ndim), strict=True)):
        if pair == (ZERO, ZERO):
            continue
        if mode != "constant" and x.extents[axis] is ZERO:
            raise ShapeError(f"axis {axis} is empty, so only mode='constant' can extend it")
        if mode in _STATISTICS:
            value = _STATISTICS[mode](x, axis=axis, keepdims=True)
            fills = (elementwise.rint(value) if value.dtype != x.dtype else value,) * 2
        sides = _copies(x, axis, pair, mode) if mode in _COPYING else _borders(x, axis, pair, fills)
        x = join("pad", [sides[0], Piece(x, x.extents[axis]), sides[1]], axis)
    return x


def _width(value: Any) -> Expr:
    width = distance(value)
    if decide(width < 0):
        raise ShapeError(f"a width cannot be negative, and this is {hint(width)}")
    return width


def _pairs(value: Any, rank: int) -> list[tuple[Any, Any]]:
    """`value`, broadcast to one pair for each axis."""

    def repeated(items: Any, length: int) -> list[Any]:
        items = list(items) if is_several(items) else [items]
        if len(items) not in (1, length):
            raise ShapeError(f"expected a value, a pair, or a pair for each of {rank} axes")
        return items * length if len(items) == 1 else items

    def is_several(items: Any) -> bool:
        return isinstance(items, Sequence) or (
            isinstance(items, np.ndarray | Tensor) and items.ndim > 0
        )

    rows = repeated(value if is_several(value) and any(map(is_several, value)) else [value], rank)
    return [(before, after) for before, after in (repeated(row, 2) for row in rows)]


def _borders(x: Tensor, axis: int, widths: Sequence[Expr], fills: Sequence[Any]) -> list[Piece]:
    shape = with_item(x.extents, axis, ONE)
    slabs = [broadcast(cast(as_tensor(fill), x.element), shape) for fill in fills]
    return [Piece(slab, width, lambda _: ZERO) for slab, width in zip(slabs, widths, strict=True)]


def _copies(x: Tensor, axis: int, widths: Sequence[Expr], mode: str) -> list[Piece]:
    n, (before, after) = x.extents[axis], widths
    repeats_edge = int(mode == "symmetric")
    if mode == "edge" or n is ONE:
        return [Piece(x, before, lambda _: ZERO), Piece(x, after, lambda _: n - 1)]
    # A border narrower than the tensor is one run of it, which needs no remainder.
    is_narrow = decide(before < n) and decide(after < n)

    def source(position: Expr, is_before: bool) -> Expr:
        if mode == "wrap":
            return position + (n if is_before else -n) if is_narrow else position % n
        period = 2 * (n - 1 + repeats_edge)
        if is_narrow:
            return (ZERO if is_before else period) - repeats_edge - position
        return algebra.minimum(position % period, period - repeats_edge - position % period)

    return [
        Piece(x, before, lambda k: source(k - before, True)),
        Piece(x, after, lambda k: source(k + n, False)),
    ]
