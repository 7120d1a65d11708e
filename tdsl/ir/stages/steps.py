"""The steps of a program that has control flow: stages, inside loops and branches.

An expression in a step is evaluated where the step stands, against the memory of that moment.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeAlias

from tdsl.ir.expr.algebra import maximum
from tdsl.ir.expr.expression import ONE, TRUE, Expr
from tdsl.ir.expr.ranges import ceiling
from tdsl.ir.expr.sizes import typical
from tdsl.ir.graph.nodes import Callee, Shape, Source
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage

_FEW_TRIPS = 8


@record(eq=False)
class Repeat:
    """Run `body` for each value of `counter`, for as long as `going` holds before a trip."""

    counter: Expr
    body: tuple[Step, ...]
    going: Expr = TRUE
    private: tuple[Expr, ...] = ()  # buffers that each trip fills for itself alone
    source: Source | None = None
    dependence: str | None = None  # why its trips must run in turn, once that has been looked for

    @property
    def trips(self) -> Expr | None:
        return self.counter.args[0] if self.counter.args else None


@record(eq=False)
class When:
    condition: Expr
    body: tuple[Step, ...]
    otherwise: tuple[Step, ...] = ()


@record(eq=False)
class Let:
    """Set a dynamic symbol for the steps that follow."""

    symbol: Expr
    value: Expr


@record(eq=False)
class Raise:
    condition: Expr
    error: type[Exception]
    message: str


@record(eq=False)
class Reserve:
    """Make room for `rows` in a buffer whose first extent is endless, and keep what it holds."""

    buffer: Expr
    rows: Expr


@record(eq=False)
class Invoke:
    """Call out of the compiled code. Each array is an element of it, affine in `axes_of(shape)`."""

    callee: Callee
    arrays: tuple[
        Expr, ...
    ]  # its inputs, which may be numbers, and then the new buffers that get its values
    shapes: tuple[Shape, ...]
    positions: tuple[int, ...]  # of the values that are wanted
    source: Source | None = None

    @property
    def written(self) -> list[Expr]:
        return [each.buffer for each in self.arrays[len(self.arrays) - len(self.positions) :]]


@record(eq=False)
class Routine:
    """A loop that runs inside one kernel, whose grid is `axes`.

    Either the loop's own trips are the grid, or each tile of the grid runs all the trips.
    """

    body: tuple[Step, ...]  # it ends with the loop
    axes: tuple[Expr, ...] = ()
    is_parallel: bool = False  # whether the grid is the trips
    private: tuple[Expr, ...] = ()  # buffers of which each unit of work has its own


Control: TypeAlias = Repeat | When | Let | Raise | Reserve | Invoke | Routine
Step: TypeAlias = Any  # a Control or a Stage; after fusion, a kernel's number for the latter


@record
class Verdict:
    """What one of the user's loops became, and what decided that."""

    source: Source | None
    became: str
    reason: str


def bodies_of(step: Step) -> tuple[tuple[Step, ...], ...]:
    if isinstance(step, When):
        return step.body, step.otherwise
    return (step.body,) if isinstance(step, Repeat | Routine) else ()


def with_bodies(step: Step, change: Callable[[tuple[Step, ...]], Iterable[Step]]) -> Step:
    """The step, with each list of steps that it holds changed."""
    names = ("body", "otherwise")[: len(bodies_of(step))]
    changed: dict[str, Any] = {name: tuple(change(getattr(step, name))) for name in names}
    return replace(step, **changed) if changed else step


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step, each before those inside it."""
    for step in steps:
        yield step
        for body in bodies_of(step):
            yield from walk(body)


def stages_in(steps: Iterable[Step]) -> list[Stage]:
    return [each for each in walk(steps) if isinstance(each, Stage)]


_EXPRESSIONS = {
    Repeat: ("counter", "going"),
    When: ("condition",),
    Let: ("symbol", "value"),
    Raise: ("condition",),
    Reserve: ("buffer", "rows"),
}


def expressions_of(step: Step) -> list[Expr]:
    """Its own, without those of the steps inside it."""
    if isinstance(step, Stage):
        return [*step.axes, *step.serial, *step.expressions]
    if isinstance(step, Invoke):
        return [*step.arrays, *(length for shape in step.shapes for length in shape)]
    return [getattr(step, name) for name in _EXPRESSIONS.get(type(step), ())]


def transformed(steps: Iterable[Step], change: Callable[[list[Expr]], list[Expr]]) -> list[Step]:
    """The steps with every expression changed, at any depth. Axes must stay axes."""

    def one(step: Step) -> Step:
        if isinstance(step, Stage):
            axes, serial = (tuple(change(list(each))) for each in (step.axes, step.serial))
            return replace(step.transform(change), axes=axes, serial=serial)
        if isinstance(step, Invoke):
            arrays, *shapes = (tuple(change(list(each))) for each in (step.arrays, *step.shapes))
            return replace(step, arrays=arrays, shapes=tuple(shapes))
        if not isinstance(step, Control):
            return step
        fields: Any = zip(
            _EXPRESSIONS.get(type(step), ()), change(expressions_of(step)), strict=True
        )
        return with_bodies(type(step)(**vars(step) | dict(fields)), lambda body: map(one, body))

    return list(map(one, steps))


def map_blocks(
    steps: Iterable[Step],
    change: Callable[[list[Any]], Iterable[Step]],
    change_routine: Callable[[Routine], Iterable[Step]] = lambda routine: [routine],
) -> list[Step]:
    """Change each run of steps that has no control flow in it, and is in no routine."""
    result: list[Step] = []
    for is_control, run in groupby(steps, lambda step: isinstance(step, Control)):
        if not is_control:
            result += change(list(run))
            continue
        for step in run:
            if isinstance(step, Routine):
                result += change_routine(step)
            else:
                result.append(with_bodies(step, lambda x: map_blocks(x, change, change_routine)))
    return result


def trips_around(steps: Iterable[Step], times: Expr = ONE) -> dict[Step, Expr]:
    """About how often each stage or kernel runs, if both sides of every branch are taken."""
    found: dict[Step, Expr] = {}
    for step in steps:
        if not isinstance(step, Control):
            found[step] = times
        inside = times
        if isinstance(step, Repeat):
            # A difference of two numbers from data is seldom 0, though that of typical ones is.
            trips = step.counter if step.trips is None else step.trips
            inside *= maximum(typical(trips), _FEW_TRIPS * (ceiling(trips) is None))
        for body in bodies_of(step):
            found |= trips_around(body, inside)
    return found
