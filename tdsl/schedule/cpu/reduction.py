"""The nests for reductions on a CPU."""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir.expr.algebra import ceil_divide, load, minimum, where
from tdsl.ir.expr.combiners import State
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, axis, lane
from tdsl.ir.expr.index import bounds
from tdsl.ir.loops.statements import For, If, Store
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, cost, extent, volume
from tdsl.schedule.accumulators import (
    accumulate,
    across_lanes,
    add_block,
    assign_states,
    empty_total,
    state_variables,
    store_state,
    total_result,
)
from tdsl.schedule.axes import stride
from tdsl.schedule.cpu.lanes import (
    VectorLoop,
    best_axis,
    fitted_width,
    masked_loop,
    split_loop,
    tail,
    unrolled_width,
    usual_loop,
)
from tdsl.schedule.cpu.prefetch import CACHE_LINE
from tdsl.schedule.cpu.search import is_in_order, plan_search
from tdsl.schedule.cpu.tuning import CpuNest, CpuTuning
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Lanes, Statements, loop, loops


def plan_reduction(stage: Stage, site: Site) -> Nest:
    tuning = CpuTuning.of(site.context)
    along = best_axis(site, stage, [*stage.axes, *stage.serial])
    heavy = cost(stage.values, along) >= tuning.heavy_cost
    # Accumulators hide the latency of a light body; a heavy one needs the registers.
    vectors = 2 if heavy or len(stage.values) > 1 else 4
    if along in stage.serial:
        if along is stage.serial[-1] and (search := plan_search(stage, site)):
            return search
        return RowReduction(stage, tuning, along, unrolled_width(site, stage, along, vectors))
    terms, lanes = volume(stage.serial), site.lanes(stage)
    width = lanes * (2 if heavy else 1)
    # The terms of a sliding window overlap those of its neighbours, so they are in the cache.
    steps = [stride(each, stage.serial[-1]) for each in stage.streamed if along in each.free]
    slides = bool(steps) and all(step is ONE or step is -ONE for step in steps)
    is_few = bounds(terms)[1] <= tuning.few_terms or site.matters(terms <= tuning.rows_at_once)
    if slides or is_few:
        if slides or terms.is_constant:
            width = unrolled_width(site, stage, along, vectors)
        vector_loop = split_loop if site.matters(TRUE) else masked_loop
        return ColumnReduction(stage, tuning, along, width, (), vector_loop)
    # A row's cache line has to be used up in one visit: rows far apart evict one another.
    line = CACHE_LINE // min((each.dtype.bytes for each in stage.reads), default=CACHE_LINE)
    width = max(width, min(line, (4 if len(stage.values) == 1 else 2) * lanes)) if lanes > 1 else 1
    width = fitted_width(site, along, width)
    scratch: dict[Expr, Expr] = {}
    padded = ceil_divide(extent(along), width) * width
    totals = tuple(
        tuple(site.declare(scratch, each.dtype, padded) for each in empty_total(part))
        for part in stage.parts
    )
    return ColumnReduction(stage, tuning, along, width, totals, usual_loop(site), scratch=scratch)


@record
class _Reduction(CpuNest):
    along: Expr
    width: int

    @property
    def identities(self) -> list[State]:
        return [part.identity for part in self.stage.parts]

    @property
    def accumulators(self) -> list[State]:
        return state_variables(self.stage.written[0].name + "_part", self.identities, self.width)

    def _step(self, values: Sequence[Expr], mask: Expr = TRUE) -> Statements:
        """Add one value to each accumulator. Lanes outside `mask` keep what they have."""
        remaining, states = iter(values), []
        for part, state in zip(self.stage.parts, self.accumulators, strict=True):
            terms = [next(remaining) for _ in part.values]
            new = accumulate(part, state, terms, is_in_order(part, self.stage.serial))
            states.append(tuple(where(mask, *pair) for pair in zip(new, state, strict=True)))
        return assign_states(self.accumulators, states)


@record
class RowReduction(_Reduction):
    """The lanes run along a reduced axis, and are combined at the end."""

    @property
    def wishes(self) -> list[Wish]:
        """Rows that meet several others are kept in the cache for all of them."""
        streamed = [each for each in self.stage.reads if self.along in each.free]
        reused = [a for a in self.stage.axes if any(a not in each.free for each in streamed)]
        rows = self.tuning.reused_rows
        return [Wish(each, rows, rows) for each in reused if len(reused) > 1]

    def describe(self) -> str:
        return f"{self.width} lanes along {self.along}, then across them"

    def lower(self) -> Statements:
        masks = {each.mask for each in self.stage.targets}
        if masks == {TRUE} or len(masks) > 1:
            return loops(self.stage.axes, self._row(self.stage))
        (needed,) = masks
        row = self._row(self.stage.swap({needed: TRUE}))
        return loops(self.stage.axes, [If(needed, tuple(row))])

    def _row(self, stage: Stage) -> Statements:
        along, width = self.along, self.width
        outer = [each for each in stage.serial if each is not along]
        stop, in_a_row = extent(along) // width * width, self.tuning.summed_in_a_row

        def step(lanes: Lanes) -> Statements:
            return self._step(lanes.of(stage.values), lanes.mask)

        whole = tuple(step(Lanes(along, along, width)))
        body: Statements = [] if stop is ZERO else [For(along, stop, whole, step=width)]
        start, states = assign_states(self.accumulators, self.identities), self.accumulators
        terms = volume(outer) * ceil_divide(extent(along), width)
        sums = [k for k, part in enumerate(stage.parts) if part.rounds]
        if sums and bounds(terms)[1] > in_a_row:
            empty = [empty_total(stage.parts[k]) for k in sums]
            totals = state_variables(stage.written[0].name + "_total", empty, width)
            added = [
                add_block(stage.parts[k], t, states[k]) for k, t in zip(sums, totals, strict=True)
            ]
            flush = assign_states(
                [*totals, *(states[k] for k in sums)], [*added, *(self.identities[k] for k in sums)]
            )
            block, size = axis(f"{along.name}_block", extent(along)), in_a_row * width
            run = For(along, minimum(block + size, stop), whole, start=block, step=width)
            body = loop(block, [*(flush if outer else [If(block > 0, tuple(flush))]), run], size)
            start += assign_states(totals, empty)
            for k, (high, low) in zip(sums, totals, strict=True):
                states[k] = (high + (low + states[k][0]),)
        body = [*start, *loops(outer, body + tail(along, width, step))]
        for part, state in zip(stage.parts, states, strict=True):
            body += store_state(part.targets, across_lanes(part.combine, state))
        return body


@record
class ColumnReduction(_Reduction):
    """Each lane has a result of its own. Long columns keep their totals in scratch."""

    totals: tuple[tuple[Expr, ...], ...]
    vector_loop: VectorLoop

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(self.along, *self.tuning.column_tile, self.width)]

    def describe(self) -> str:
        return f"{self.width} results at a time along {self.along}"

    def lower(self) -> Statements:
        stage = self.stage
        outer = [each for each in stage.axes if each is not self.along]
        if self.totals:
            return loops(outer, self._through_scratch())
        return loops(outer, self.vector_loop(self.along, self.width, self._in_registers))

    def _finish(self, lanes: Lanes, states: Sequence[State]) -> Statements:
        pairs = zip(self.stage.parts, states, strict=True)
        return [
            each for part, state in pairs for each in store_state(lanes.of(part.targets), state)
        ]

    def _in_registers(self, lanes: Lanes) -> Statements:
        stage = self.stage
        start, results = assign_states(self.accumulators, self.identities), self.accumulators
        (*outer, rows), in_a_row = stage.serial, self.tuning.summed_in_a_row
        if bounds(volume(stage.serial))[1] > in_a_row and any(part.rounds for part in stage.parts):
            row = axis(f"{rows.name}_in", minimum(extent(rows) - rows, in_a_row))
            block = loop(row, self._step(lanes.of(stage.values, {rows: rows + row})))
            empty = [empty_total(part) for part in stage.parts]
            totals = state_variables(stage.written[0].name + "_total", empty, self.width)
            added = list(map(add_block, stage.parts, totals, self.accumulators))
            steps = loop(rows, [*start, *block, *assign_states(totals, added)], in_a_row)
            start, results = (
                assign_states(totals, empty),
                list(map(total_result, stage.parts, totals)),
            )
        else:
            steps = loop(rows, self._step(lanes.of(stage.values)))
        return [*start, *loops(outer, steps), *self._finish(lanes, results)]

    def _through_scratch(self) -> Statements:
        stage, along, width = self.stage, self.along, self.width
        (*outer, rows), at_once = stage.serial, self.tuning.rows_at_once
        row = axis(f"{rows.name}_in", minimum(extent(rows) - rows, at_once))

        def totals(lanes: Lanes) -> list[State]:
            place = lanes.start + lane(width)
            return [tuple(load(each, place) for each in buffers) for buffers in self.totals]

        def save(lanes: Lanes, states: Sequence[State]) -> Statements:
            # Through variables, since a store changes what the later loads would give.
            held = state_variables(stage.written[0].name + "_total", states, width)
            pairs = zip(sum(self.totals, ()), sum(held, ()), strict=True)
            return [
                *assign_states(held, states),
                *(Store(each, lanes.start + lane(width), value) for each, value in pairs),
            ]

        def add_rows(lanes: Lanes) -> Statements:
            if cost(stage.values, along) >= self.tuning.heavy_cost or lanes.start is not along:
                steps = loop(row, self._step(lanes.of(stage.values, {rows: rows + row})))
            else:
                # With a load instruction of its own, each row is prefetched as a stream.
                steps = self._step(lanes.of(stage.values))
                for k in range(1, at_once):
                    step = self._step(lanes.of(stage.values, {rows: rows + k}))
                    steps.append(If(rows + k < extent(rows), tuple(step)))
            return [
                *assign_states(self.accumulators, self.identities),
                *steps,
                *save(lanes, list(map(add_block, stage.parts, totals(lanes), self.accumulators))),
            ]

        def finish(lanes: Lanes) -> Statements:
            return self._finish(lanes, list(map(total_result, stage.parts, totals(lanes))))

        empty = [empty_total(part) for part in stage.parts]
        return [
            *masked_loop(along, width, lambda lanes: save(lanes, empty)),
            *loops(outer, loop(rows, self.vector_loop(along, width, add_rows), at_once)),
            *masked_loop(along, width, finish),
        ]
