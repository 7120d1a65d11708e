"""Control flow as statements, for the driver and for a kernel alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tdsl.ir.expr.expression import TRUE, constant
from tdsl.ir.loops.statements import Assign, Break, Fail, For, If
from tdsl.ir.stages.steps import Let, Raise, Repeat, Step, When
from tdsl.schedule.vectors import Statements

_FOREVER = constant(1 << 62)


def lower_steps(steps: Iterable[Step], lower_leaf: Callable[[Step], Statements]) -> Statements:
    """The steps' expressions are flat already."""
    statements: Statements = []
    for step in steps:
        match step:
            case Repeat(counter, body, going):
                test = [] if going is TRUE else [If(~going, (Break(),))]
                stop = _FOREVER if step.trips is None else step.trips
                statements.append(For(counter, stop, (*test, *lower_steps(body, lower_leaf))))
            case When(condition, body, otherwise):
                sides = (tuple(lower_steps(each, lower_leaf)) for each in (body, otherwise))
                statements.append(If(condition, *sides))
            case Let(name, value):
                statements.append(Assign((name,), (value,)))
            case Raise(condition, error, message):
                statements.append(If(condition, (Fail(error, message),)))
            case _:
                statements += lower_leaf(step)
    return statements
