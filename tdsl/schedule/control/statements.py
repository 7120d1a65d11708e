"""Control flow as statements, for the driver and for a kernel alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, constant
from tdsl.ir.graph.nodes import Shape
from tdsl.ir.loops.statements import Assign, Break, Call, Fail, For, If, Launch, View
from tdsl.ir.stages.steps import Invoke, Let, Raise, Repeat, Step, When
from tdsl.schedule.vectors import Statements

_FOREVER = constant(1 << 62)


def strides_of(element: Expr, shape: Shape) -> list[Expr] | None:
    """Of a load over `axes_of(shape)`, if it is affine in them."""
    names = {each.name: each for each in element.offset.free if each.op == "axis"}
    strides = []
    for position in (names.get(f"i{k}", ZERO) for k in range(len(shape))):
        step = ZERO if position is ZERO else index.coefficient(element.offset, position)
        if step is None or not step.free.isdisjoint(names.values()):
            return None
        strides.append(step)
    return strides


def lower_call(step: Invoke, name: str) -> Call | Launch:
    """`name` is for the function, if the call needs one."""
    views: list[Any] = []
    for element, shape in zip(step.arrays, step.shapes, strict=True):
        if element.op != "load":
            views.append(element)
            continue
        strides, axes = strides_of(element, shape), [x for x in element.free if x.op == "axis"]
        assert strides is not None
        start = substitute(element.offset, dict.fromkeys(axes, ZERO))
        views.append(View(element.buffer, shape, tuple(strides), start))
    inputs, callee = len(views) - len(step.positions), step.callee
    if (rows := callee.rows) and rows.operands + len(step.positions) == len(rows.cores):
        from tdsl.schedule.control.library import launch_rows

        return launch_rows(rows, views[: 1 + rows.operands] + views[inputs:], name)

    def function(*arrays: Any, **out: Any) -> list[Any]:
        values = step.callee.function(*arrays, **out)
        return [values[position] for position in step.positions]

    function.__name__ = callee.name
    return Call(
        function,
        tuple(views[:inputs]),
        tuple(views[inputs:]),
        callee.name,
        callee.is_trusted,
        callee.takes_out,
    )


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
