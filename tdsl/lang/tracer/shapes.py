"""Extents, axes and broadcasting."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tdsl.ir.dtypes import INDEX
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.ir.expr import index
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant
from tdsl.ir.graph.nodes import Shape
from tdsl.lang.tracer.context import AxisError, current, decide
from tdsl.lang.tracer.symbolic import Symbolic

_FARTHEST = 1 << 56  # past the end of any array


def integer(value: Any) -> Expr:
    """An integer of any sort as an index expression. A symbolic one stays symbolic."""
    if isinstance(value, Symbolic) and value.expr.dtype is INDEX:
        value = value.expr
    if isinstance(value, Expr):
        return current().sizes.resolve(value)
    if isinstance(value, float) or not hasattr(value, "__index__"):
        raise DTypeError(f"expected an integer, not a {value.__class__.__name__}")
    return constant(operator.index(value))


def distance(value: Any) -> Expr:
    """An integer that is added to positions. A huge one is cut short, so that no sum wraps."""
    steps = integer(value)
    if decide(steps < -_FARTHEST):
        return constant(-_FARTHEST)
    return steps if decide(steps < _FARTHEST) else constant(_FARTHEST)


def extent(value: Any) -> Expr:
    """An integer as the length of an axis: the constant 0 or 1, or guarded to be more."""
    length = integer(value)
    length = integer(current().synonyms.get(length, length))
    if decide(length > 1):
        return length
    if decide(length < 0):
        raise ShapeError(f"an extent cannot be negative, and this is {hint(length)}")
    return ONE if decide(length > 0) else ZERO


def as_sequence(value: Any) -> tuple[Any, ...]:
    """One integer or several, as a tuple."""
    several = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    return tuple(value) if several else (value,)


def as_shape(shape: Any) -> Shape:
    return tuple(map(extent, as_sequence(shape)))


def count(extents: Iterable[Expr]) -> Expr:
    return index.product(extents)


def hint(value: Expr) -> int:
    """The value in this call, for messages only."""
    return int(current().sizes.hint(value))


def describe(shape: Iterable[Expr]) -> str:
    return str(tuple(map(hint, shape)))


def equate(left: Expr, right: Expr) -> bool:
    """Demand that two extents be equal; False if they are not."""
    if left is right:
        return True
    trace = current()
    left, right = integer(left), integer(right)
    for side, other in ((left, right), (right, left)):
        if other is ZERO or other is ONE:
            # A made-up hint must not be bent to a value that the symbol cannot take.
            return decide(side.equals(other))
    if not trace.sizes.equate(left, right):
        return False
    for side, other in ((left, right), (right, left)):
        if side.op == "symbol" and side in other.free:
            trace.synonyms[other] = side
    return True


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [ONE] * max(map(len, shapes), default=0)
    for shape in shapes:
        for position, length in enumerate(shape, len(result) - len(shape)):
            if result[position] is ONE:
                result[position] = length
            elif length is not ONE and not equate(result[position], length):
                raise ShapeError(
                    f"shapes {' and '.join(map(describe, shapes))} do not broadcast: along axis "
                    f"{position - len(result)}, {hint(result[position])} and {hint(length)} "
                    "must be equal, or one of them 1"
                )
    return tuple(map(current().sizes.resolve, result))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(n is ONE or equate(n, m) for n, m in pairs)


def normalize_axis(axis: Any, rank: int) -> int:
    position = operator.index(axis) if hasattr(axis, "__index__") else None
    if position is None:
        raise DTypeError(f"an axis must be an integer, not {axis!r}")
    if not -rank <= position < rank:
        raise AxisError(f"axis {position} is out of bounds for an array of dimension {rank}")
    return position % rank


def normalize_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """One axis, several, or None for all, in the order given."""
    if axes is None:
        return tuple(range(rank))
    positions = tuple(normalize_axis(axis, rank) for axis in as_sequence(axes))
    if len(set(positions)) < len(positions):
        raise ShapeError(f"an axis is repeated in {positions}")
    return positions


def flat_position(positions: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """The row-major number of an element."""
    total = ZERO
    for position, length in zip(positions, extents, strict=True):
        total = total * length + position
    return total
