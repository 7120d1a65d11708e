"""The nest for terms that are added to the same elements in the order written, as by a loop."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.expr.algebra import minimum, shuffle, where
from tdsl.ir.expr.expression import Expr, axis, variable
from tdsl.ir.loops.statements import Assign
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Kind, Stage, accesses, cost, extent
from tdsl.schedule.accumulators import scan_identity, scan_step
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.cpu.contraction import plan_contraction
from tdsl.schedule.cpu.lanes import best_axis, masked_loop, unrolled_width
from tdsl.schedule.cpu.tuning import CpuNest, CpuTuning
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Lanes, Statements, loop, loops, store


def is_accumulation(stage: Stage) -> bool:
    combines = stage.kind is Kind.SCATTER and stage.parts[0].combiner is not None
    return combines and bool(stage.serial) and stage.targets[0].free.isdisjoint(stage.serial)


def plan_accumulation(stage: Stage, site: Site) -> Nest:
    tuning = CpuTuning.of(site.context)
    found = find_contraction(replace(stage, kind=Kind.REDUCE))
    if (
        found
        and not accesses([stage.targets[0].mask])
        and (nest := plan_contraction(stage, found, site))
    ):
        return nest
    if not stage.axes or site.lanes(stage) == 1:
        is_heavy = not stage.axes and cost(stage.values, stage.serial[-1]) >= tuning.heavy_cost
        return Accumulation(stage, tuning, None, site.lanes(stage) if is_heavy else 1)
    along = best_axis(site, stage, stage.axes)
    return Accumulation(stage, tuning, along, unrolled_width(site, stage, along, 4))


@record
class Accumulation(CpuNest):
    """Totals stay in registers. With a single one, costly terms are still computed in lanes."""

    along: Expr | None
    width: int

    @property
    def wishes(self) -> list[Wish]:
        return [] if self.along is None else [Wish(self.along, *self.tuning.sweep_tile, self.width)]

    def describe(self) -> str:
        if self.along is None:
            return "one total, in order"
        return f"{self.width} totals at a time along {self.along}, in order"

    def lower(self) -> Statements:
        if self.along is None:
            return loops(self.stage.axes, self._one_total())
        stage, (part,) = self.stage, self.stage.parts
        *outer, terms = stage.serial
        rows = self.tuning.summed_in_a_row
        term = axis(f"{terms.name}_in", minimum(extent(terms) - terms, rows))
        total = variable(f"{stage.name}_total", stage.values[0].dtype, self.width)

        def body(lanes: Lanes) -> Statements:
            target, value = lanes.of(stage.expressions, {terms: terms + term})
            steps = loop(term, [Assign((total,), (scan_step(part, total, value),))])
            return [Assign((total,), (target,)), *steps, *store(target, total)]

        others = [each for each in stage.axes if each is not self.along]
        return loops(
            [*others, *outer], loop(terms, masked_loop(self.along, self.width, body), rows)
        )

    def _one_total(self) -> Statements:
        stage, (part,), (target, value) = self.stage, self.stage.parts, self.stage.expressions
        *outer, terms = stage.serial
        total = variable(f"{stage.name}_total", value.dtype)
        held = variable(f"{stage.name}_terms", value.dtype, self.width)

        def body(lanes: Lanes) -> Statements:
            vector, running = where(lanes.mask, lanes.of([value])[0], scan_identity(part)), total
            for k in range(self.width):
                running = scan_step(part, running, shuffle([k], held))
            return [Assign((held,), (vector,)), Assign((total,), (running,))]

        steps = loops(outer, masked_loop(terms, self.width, body))
        return [Assign((total,), (target,)), *steps, *store(target, total)]
