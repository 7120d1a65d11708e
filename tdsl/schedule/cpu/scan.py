"""The nest for scans on a CPU."""

from __future__ import annotations

from tdsl.ir.expr.algebra import load, shuffle, substitute, where
from tdsl.ir.expr.expression import TRUE, Expr, variable
from tdsl.ir.loops.statements import Assign
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, extent
from tdsl.schedule.accumulators import scan_identity, scan_lanes, scan_step
from tdsl.schedule.cpu.lanes import VectorLoop, best_axis, fitted_width, masked_loop, usual_loop
from tdsl.schedule.cpu.tuning import CpuNest, CpuTuning
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Lanes, Statements, loops, store


def plan_scan(stage: Stage, site: Site) -> Nest:
    along = best_axis(site, stage, [*stage.axes, *stage.serial])
    tuning, lanes = CpuTuning.of(site.context), site.lanes(stage)
    if along in stage.serial:
        width = 1 if stage.parts[0].is_ordered else lanes
        return Scan(stage, tuning, along, width, usual_loop(site))
    # What part of a vector has just stored is slow to load again.
    fits = site.whole(extent(along)) <= 2 * lanes
    if fits is TRUE or site.matters(fits):
        return Scan(stage, tuning, along, fitted_width(site, along, lanes), masked_loop, True)
    return Scan(stage, tuning, along, lanes, usual_loop(site))


@record
class Scan(CpuNest):
    along: Expr
    width: int
    vector_loop: VectorLoop
    is_narrow: bool = False  # whether each vector goes through all the rows before the next

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(self.along, *self.tuning.scan_tile, self.width)]

    def describe(self) -> str:
        return f"{self.width} lanes along {self.along}"

    def lower(self) -> Statements:
        stage, along = self.stage, self.along
        if along in stage.serial:
            return loops(stage.axes, self._within_vectors())
        others = [each for each in stage.axes if each is not along]
        if self.is_narrow:
            return loops(others, self.vector_loop(along, self.width, self._down_columns))
        (scanned,), (target, value) = stage.serial, stage.expressions
        previous = load(
            target.buffer, substitute(target.offset, {scanned: scanned - 1}), scanned > 0
        )
        running = where(scanned > 0, scan_step(stage.parts[0], previous, value), value)
        body = self.vector_loop(
            along, self.width, lambda lanes: store(*lanes.of([target, running]))
        )
        return loops([*others, scanned], body)

    def _down_columns(self, lanes: Lanes) -> Statements:
        (part,), (target, value) = self.stage.parts, lanes.of(self.stage.expressions)
        running = variable(f"{self.stage.name}_running", value.dtype, self.width)
        step = [Assign((running,), (scan_step(part, running, value),)), *store(target, running)]
        return [Assign((running,), (scan_identity(part),)), *loops(self.stage.serial, step)]

    def _within_vectors(self) -> Statements:
        (part,), width = self.stage.parts, self.width
        dtype = part.values[0].dtype
        carry = variable(self.stage.name + "_carry", dtype, width)
        # Through a variable, which is a whole vector even if the terms are all alike.
        terms, running = (
            variable(f"{self.stage.name}_{a}", dtype, width) for a in ("terms", "running")
        )
        prefix = scan_lanes(part, terms)
        total = scan_step(part, carry, shuffle([width - 1] * width, prefix))
        step = Assign((running, carry), (scan_step(part, carry, prefix), total))

        def body(lanes: Lanes) -> Statements:
            target, value = lanes.of(self.stage.expressions)
            return [Assign((terms,), (value,)), step, *store(target, running)]

        return [
            Assign((carry,), (scan_identity(part),)),
            *self.vector_loop(self.along, width, body),
        ]
