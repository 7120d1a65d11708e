"""Kernels that hold a loop of the user's: its numbers in registers, and a nest for each stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import (
    cast,
    ceil_divide,
    load,
    maximum,
    minimum,
    rewrite,
    substitute_all,
    where,
)
from tdsl.ir.expr.expression import ONE, ZERO, Expr, axis, buffer, variable
from tdsl.ir.expr.ranges import ceiling
from tdsl.ir.expr.sizes import typical
from tdsl.ir.loops.statements import THREADS, Assign, For, Statement, Store
from tdsl.ir.loops.walk import rewritten
from tdsl.ir.records import record
from tdsl.ir.stages.program import Group
from tdsl.ir.stages.stage import Stage, cost
from tdsl.ir.stages.steps import (
    Repeat,
    Routine,
    stages_in,
    transformed,
    trips_around,
    walk,
    with_bodies,
)
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.axes import stride
from tdsl.schedule.context import Context
from tdsl.schedule.control.statements import lower_steps
from tdsl.schedule.cpu.tiles import choose_tiles
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.grid import GridAxis, count_tiles
from tdsl.schedule.nest import Nest, Site
from tdsl.schedule.plan import Kernel
from tdsl.schedule.vectors import Statements


def plan_routine(
    name: str,
    group: Group,
    storage: Storage,
    context: Context,
    plan_nest: Callable[[Stage, Site], Nest],
) -> Kernel:
    routine = group.routine
    assert routine is not None
    is_across = bool(routine.axes) and not routine.is_parallel
    last = len(routine.axes) - 1
    grid = {each: GridAxis.over(each, slot, slot == last) for slot, each in enumerate(routine.axes)}
    written = dict.fromkeys(storage.block_of(x) for stage in group.members for x in stage.written)
    private = [each for each in written if each in routine.private]
    own = private if routine.axes else [x for x in written if x not in storage.arguments]
    numbers = [each for each in own if not storage.layouts[each].shape]
    local = {x: buffer(x.name, x.dtype, "local") for x in private}
    inside = {a: ZERO if g.count is ONE else axis(a.name, g.count) for a, g in grid.items()}
    untiled: dict[Expr, Expr] = {}
    for each in grid.values():
        untiled |= each.named(each.extent) | {each.start: ZERO}

    def in_tile(step: Any) -> Any:
        if not isinstance(step, Stage):
            return with_bodies(step, lambda body: map(in_tile, body))
        axes = tuple(inside.get(a, a) for a in step.axes if inside.get(a) is not ZERO)
        return step.substitute({a: grid[a].start + inside[a] for a in grid}, axes=axes)

    steps = transformed(routine.body, lambda roots: substitute_all(storage.flatten(roots), local))
    steps = list(map(in_tile, steps)) if is_across else steps
    nests, cycles = {}, []
    for (stage, trips), whole in zip(trips_around(steps).items(), group.members, strict=True):
        site = Site(context, untiled, f"{stage.written[0].name}_scratch", whole.points)
        has_lanes = not _is_scattered(stage, context)
        nest = plan_nest(stage, replace(site, has_lanes=has_lanes, is_repeated=True))
        nests[stage] = replace(nest, scratch={x: _most(n) for x, n in nest.scratch.items()})
        sixteenths = round(16 * nest.cycles(site.lanes(stage) if whole.points is not ONE else 1))
        cycles.append((sixteenths + 1, typical(whole.points) * trips))
    work, axes = index.linear(cycles) // 16, tuple(grid.values())
    if is_across:
        tiles = [
            *[ONE] * last,
            _tile_across(list(nests.values()), inside[routine.axes[-1]], axes, context),
        ]
    else:
        tiles = choose_tiles(axes, (), {}, work, context)
    return RoutineKernel(
        name,
        group,
        axes,
        tuple(tiles),
        tuple(map(count_tiles, axes, tiles)),
        tuple(nests.values()),
        {
            local[x]: index.product(map(_most, storage.layouts[x].shape))
            for x in private
            if x not in numbers
        },
        work,
        replace(routine, body=tuple(steps)),
        {local.get(x, x): variable(x.name, x.dtype) for x in numbers},
    )


def _is_scattered(stage: Stage, context: Context) -> bool:
    """Whether it does little with elements that lie far apart, which is quickest one at a time."""
    if stage.serial or cost(stage.values) >= 2 * CpuTuning.of(context).heavy_cost:
        return False

    def are_mostly_apart(along: Expr) -> bool:
        steps = [step for each in stage.accesses if (step := stride(each, along)) is not ZERO]
        return 2 * sum(step is None or abs(step) is not ONE for step in steps) >= len(steps)

    return all(map(are_mostly_apart, stage.axes))


def _most(size: Expr) -> Expr:
    most = ceiling(size)
    assert most is not None, f"nothing bounds {size}"
    return maximum(most, 0)


def _tile_across(
    nests: Sequence[Nest], along: Expr, grid: Sequence[GridAxis], context: Context
) -> Expr:
    """As many elements as stay in the nearest cache from one trip to the next."""
    tuning, length = CpuTuning.of(context), grid[-1].extent
    lanes = max((w.multiple for nest in nests for w in nest.wishes if w.axis is along), default=1)
    steps = {stride(each, along) for nest in nests for each in nest.stage.accesses}
    if not steps <= {ZERO, ONE}:
        return minimum(length, max(lanes, tuning.rows_across))
    shares = ceil_divide(THREADS, index.product(each.extent for each in grid[:-1]))
    count = ceil_divide(ceil_divide(length, tuning.columns_across), shares) * shares
    return ceil_divide(ceil_divide(length, count), lanes) * lanes


@record(eq=False)
class RoutineKernel(Kernel):
    routine: Routine  # over the stages that the nests were planned for, in the same order
    numbers: dict[Expr, Expr]  # the variable that stands for each buffer of one element

    @property
    def is_scalar(self) -> bool:
        loops = [step for step in walk(self.routine.body) if isinstance(step, Repeat)]
        innermost = [x for x in loops if not any(isinstance(s, Repeat) for s in walk(x.body))]
        return any(stage.points is ONE for stage in stages_in(innermost))

    def particulars(self, buffers: list[Expr]) -> object:
        return self

    def lower_body(self) -> Statements:
        nests = dict(zip(stages_in(self.routine.body), self.nests, strict=True))
        body = lower_steps(self.routine.body, lambda stage: self.lower_described(nests[stage]))
        if self.routine.is_parallel:
            (trips,), (tile,) = body, self.grid
            assert isinstance(trips, For)
            body = [replace(trips, start=tile.start, stop=tile.start + tile.count)]
        kept = {each: held for each, held in self.numbers.items() if not each.is_local}
        first = [load(x, ZERO) if x in kept else cast(ZERO, x.dtype) for x in self.numbers]
        return [
            *([Assign(tuple(self.numbers.values()), tuple(first))] if first else []),
            *rewritten(body, self._in_registers, self._assigning),
            *(Store(each, ZERO, held) for each, held in kept.items()),
        ]

    def _in_registers(self, roots: list[Expr]) -> list[Expr]:
        def rule(expr: Expr) -> Expr:
            is_held = expr.op == "load" and expr.buffer in self.numbers
            return self.numbers[expr.buffer] if is_held else expr

        return rewrite(roots, rule, lambda expr: expr.free.isdisjoint(self.numbers))

    def _assigning(self, statement: Statement) -> Statement:
        if not isinstance(statement, Store) or statement.buffer not in self.numbers:
            return statement
        held = self.numbers[statement.buffer]
        return Assign((held,), (where(statement.mask, statement.value, held),))
