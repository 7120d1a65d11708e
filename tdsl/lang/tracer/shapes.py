"""Extents, axes and broadcasting."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tdsl.ir.dtypes import FLOAT64
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.ir.expr import algebra, index
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant
from tdsl.ir.graph.nodes import Shape
from tdsl.lang.tracer import arithmetic, dynamic
from tdsl.lang.tracer.context import AxisError, current, decide
from tdsl.lang.tracer.symbolic import Symbolic

_FARTHEST = 1 << 56  # past the end of any array
_UNEQUAL = "two extents differ, and one that comes from data does not broadcast even if it is 1"


def integer(value: Any) -> Expr:
    """An integer of any sort as an index expression. A symbolic one stays symbolic."""
    if isinstance(value, Symbolic) and value.expr.dtype is not FLOAT64:
        value = arithmetic.as_integer(value.expr)
    elif hasattr(type(value), "_as_index"):
        value = value._as_index()
    if isinstance(value, Expr):
        return current().sizes.resolve(value)
    if isinstance(value, float) or not hasattr(value, "__index__"):
        raise DTypeError(f"expected an integer, not a {value.__class__.__name__}")
    return constant(operator.index(value))


def distance(value: Any) -> Expr:
    """An integer that is added to positions. A huge one is cut short, so that no sum wraps."""
    steps = integer(value)
    if steps.is_dynamic and not dynamic.lies_within(steps, -dynamic.FARTHEST, dynamic.FARTHEST):
        return algebra.minimum(algebra.maximum(steps, -_FARTHEST), _FARTHEST)
    if steps.is_dynamic:
        return steps
    if decide(steps < -_FARTHEST):
        return constant(-_FARTHEST)
    return steps if decide(steps < _FARTHEST) else constant(_FARTHEST)


def extent(value: Any) -> Expr:
    """An integer as the length of an axis: the constant 0 or 1, guarded to be more, or dynamic."""
    length = integer(value)
    length = integer(current().synonyms.get(length, length))
    if length.is_dynamic:
        dynamic.require(length >= 0, ShapeError, "an extent cannot be negative")
        return length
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
    if (left - right).is_dynamic:
        if not _become_same(left, right):
            dynamic.require(left.equals(right), ShapeError, _UNEQUAL)
        return True
    for side, other in ((left, right), (right, left)):
        if other is ZERO or other is ONE:
            # A made-up hint must not be bent to a value that the symbol cannot take.
            return decide(side.equals(other))
    if not trace.sizes.equate(left, right):
        # A branch may compile the error in, and that must not serve a call in which they agree.
        return trace.scope.is_in_region and decide(left.equals(right))
    for side, other in ((left, right), (right, left)):
        if side.op == "symbol" and side in other.free:
            trace.synonyms[other] = side
    return True


def _become_same(left: Expr, right: Expr) -> bool:
    """Whether two dynamic extents differ only in a size, as like slices of two arrays do."""
    sizes = current().sizes
    own, others = (
        [name for name in a.free - b.free if not name.is_dynamic]
        for a, b in ((left, right), (right, left))
    )
    if len(own) != 1 or len(others) != 1:
        return False
    return algebra.substitute(left, {own[0]: others[0]}) is right and sizes.equate(*own, *others)


def _may_stretch(length: Expr, other: Expr) -> bool:
    """Whether an extent that follows a counter may be 1 where the other is not."""
    length, other = integer(length), integer(other)
    if not length.is_dynamic or length is other or dynamic.uses_data(length - other):
        return False
    is_same = _become_same(length, other) or dynamic.is_certain(length.equals(other))
    return not (is_same or dynamic.is_certain(length.differs(1) | other.equals(1)))


def _joint_extent(left: Expr, right: Expr) -> Expr | None:
    if left is right:
        return left
    if _may_stretch(left, right) or _may_stretch(right, left):
        dynamic.require(left.equals(right) | left.equals(1) | right.equals(1), ShapeError, _UNEQUAL)
        if left.is_dynamic and right.is_dynamic:
            return algebra.where(left.equals(1), right, left)
    elif not equate(left, right):
        return None
    return right if left.is_dynamic and not right.is_dynamic else left


def stretch(length: Expr, target: Expr, position: Expr) -> Expr:
    """Where to read along an axis that broadcasts to a `target` extent."""
    if length is ONE:
        return ZERO
    return algebra.minimum(position, length - 1) if _may_stretch(length, target) else position


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [ONE] * max(map(len, shapes), default=0)
    for shape in shapes:
        for position, length in enumerate(shape, len(result) - len(shape)):
            if result[position] is ONE:
                result[position] = length
            elif length is ONE:
                continue
            elif (joint := _joint_extent(result[position], length)) is not None:
                result[position] = joint
            else:
                raise ShapeError(
                    f"shapes {' and '.join(map(describe, shapes))} do not broadcast: along axis "
                    f"{position - len(result)}, {hint(result[position])} and {hint(length)} "
                    "must be equal, or one of them 1"
                )
    return tuple(map(current().sizes.resolve, result))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(n is ONE or _reaches(n, m) for n, m in pairs)


def _reaches(length: Expr, target: Expr) -> bool:
    if length is target or not _may_stretch(length, target):
        return equate(length, target)
    dynamic.require(length.equals(target) | length.equals(1), ShapeError, _UNEQUAL)
    return True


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
