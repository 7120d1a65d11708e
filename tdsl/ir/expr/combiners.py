"""What reductions and scans combine with. Each is associative and commutative."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tdsl.ir.dtypes import INT64, DType
from tdsl.ir.expr.algebra import apply, where
from tdsl.ir.expr.expression import Expr, constant
from tdsl.ir.records import record

State: TypeAlias = tuple[Expr, ...]


@record
class Combiner:
    """The last part of the state is the result."""

    name: str
    identity: Callable[[DType], State]
    combine: Callable[[State, State], State]
    follow: Callable[[State, State], State]  # the same, if the right side comes after the left


def _of_scalar_op(name: str, op: str, identity: Callable[[DType], float]) -> Combiner:
    def combine(left: State, right: State) -> State:
        return (apply(op, left[0], right[0]),)

    return Combiner(name, lambda dtype: (constant(identity(dtype), dtype),), combine, combine)


def _position_of(name: str, largest: bool) -> Combiner:
    """The state is (value, position). NaN beats every number, and the first of equals wins."""

    def identity(dtype: DType) -> State:
        worst = dtype.lowest if largest else dtype.highest
        return constant(worst, dtype), constant(0, INT64)  # right too if every value is the worst

    def combine(left: State, right: State) -> State:
        (old, old_position), (new, new_position) = left, right
        better, tied = (new > old if largest else new < old), new.equals(old)
        if old.dtype.is_float:
            better |= new.differs(new) & old.equals(old)
            tied |= new.differs(new)
        take = better | (tied & (new_position < old_position))
        return where(take, new, old), where(take, new_position, old_position)

    def follow(left: State, right: State) -> State:
        (old, old_position), (new, new_position) = left, right
        take = ~(new <= old if largest else new >= old)
        if old.dtype.is_float:
            take &= old.equals(old)
        return where(take, new, old), where(take, new_position, old_position)

    return Combiner(name, identity, combine, follow)


# On bools, "max" is `any` and "min" is `all`.
COMBINERS = {
    combiner.name: combiner
    for combiner in (
        _of_scalar_op("sum", "add", lambda dtype: 0),
        _of_scalar_op("prod", "multiply", lambda dtype: 1),
        _of_scalar_op("max", "maximum", lambda dtype: dtype.lowest),
        _of_scalar_op("min", "minimum", lambda dtype: dtype.highest),
        _position_of("argmax", largest=True),
        _position_of("argmin", largest=False),
    )
}
