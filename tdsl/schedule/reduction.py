"""Nests for reductions and scans.

A float sum adds at most `_BLOCK` terms in a row. Those partial sums are then added with their
rounding errors carried along, which is at least as accurate as pairwise summation.
"""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.algebra import cast, ceil_divide, load, minimum, shuffle, substitute, where
from tdsl.ir.expr.combiners import COMBINERS, State
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, axis, constant, lane, variable
from tdsl.ir.expr.index import bounds, coefficient
from tdsl.ir.loops.statements import Assign, For, If, Store
from tdsl.ir.records import record
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.stages import Part, Stage, cost, extent, volume
from tdsl.schedule.vectors import (
    CACHE_LINE,
    Lanes,
    Statements,
    VectorLoop,
    accumulate,
    across_lanes,
    loop,
    loops,
    masked_loop,
    store,
    tail,
)

_BLOCK = 16
_ROWS_AT_ONCE = 8  # as many streams as a hardware prefetcher follows well
_FEW_TERMS = 64
_HEAVY = 16


def plan_reduction(stage: Stage, site: Site) -> Nest:
    along = site.best_axis(stage, [*stage.axes, *stage.serial])
    heavy = cost(stage.values, along) >= _HEAVY
    # Accumulators hide the latency of a light body; a heavy one needs the registers.
    vectors = 2 if heavy or len(stage.values) > 1 else 4
    if along in stage.serial:
        return RowReduction(stage, along, site.width(stage, along, vectors))
    terms, lanes = volume(stage.serial), site.lanes(stage)
    width = lanes * (2 if heavy else 1)
    if bounds(terms)[1] <= _FEW_TERMS:
        width = site.width(stage, along, vectors) if terms.is_constant else width
        return ColumnReduction(stage, along, width, (), site.vector_loop)
    # A row's cache line has to be used up in one visit: rows far apart evict one another.
    line = CACHE_LINE // min((each.dtype.bytes for each in stage.reads), default=CACHE_LINE)
    width = max(width, min(line, 4 * lanes)) if lanes > 1 else 1
    scratch: dict[Expr, Expr] = {}
    padded = ceil_divide(extent(along), width) * width
    totals = tuple(
        tuple(site.declare(scratch, each.dtype, padded) for each in empty_total(part))
        for part in stage.parts
    )
    return ColumnReduction(stage, along, width, totals, site.vector_loop, scratch=scratch)


def identity_of(part: Part) -> State:
    identity = COMBINERS[str(part.combiner)].identity(part.values[0].dtype)
    return tuple(cast(a, value.dtype) for a, value in zip(identity, part.values, strict=True))


def rounds(part: Part) -> bool:
    return part.combiner == "sum" and part.values[0].dtype.is_float


def empty_total(part: Part) -> State:
    """The state that gathers whole blocks: for a float sum, the total and its error."""
    return identity_of(part) * (2 if rounds(part) else 1)


def add_block(part: Part, total: State, block: State) -> State:
    if not rounds(part):
        return COMBINERS[str(part.combiner)].combine(total, block)
    (high, low), (term,) = total, block
    rounded = high + term
    counted = rounded - high
    error = (high - (rounded - counted)) + (term - counted)
    # Once the sum is infinite its error is NaN, which must not reach the result.
    return rounded, low + where(error.equals(error), error, 0)


def total_result(part: Part, total: State) -> State:
    return (total[0] + total[1],) if rounds(part) else total


def state_variables(name: str, like: Sequence[State], width: int) -> list[State]:
    return [
        tuple(
            variable(f"{name}{number}{'abc'[k]}", each.dtype, width) for k, each in enumerate(state)
        )
        for number, state in enumerate(like)
    ]


def assign_states(variables: Sequence[State], values: Sequence[State]) -> Statements:
    flat = [tuple(each for state in states for each in state) for states in (variables, values)]
    return [Assign(*flat)] if flat[0] else []


def store_state(targets: Sequence[Expr], state: State) -> Statements:
    pairs = zip(targets, state[-len(targets) :], strict=True)
    return [
        statement
        for target, value in pairs
        for statement in store(target, cast(value, target.dtype))
    ]


@record
class _Reduction(Nest):
    along: Expr
    width: int

    @property
    def identities(self) -> list[State]:
        return [identity_of(part) for part in self.stage.parts]

    @property
    def accumulators(self) -> list[State]:
        return state_variables(self.stage.written[0].name + "_part", self.identities, self.width)

    def _is_in_order(self, part: Part) -> bool:
        """Whether the positions of an argmax reach each accumulator in rising order."""
        position, serial = part.values[-1], self.stage.serial
        if len(part.values) < 2 or len(serial) > 1 or position.op != "cast":
            return False
        return position.args[0].dtype is INDEX and coefficient(position.args[0], serial[0]) is ONE

    def _step(self, values: Sequence[Expr], mask: Expr = TRUE) -> Statements:
        """Add one value to each accumulator. Lanes outside `mask` keep what they have."""
        remaining, states = iter(values), []
        for part, state in zip(self.stage.parts, self.accumulators, strict=True):
            terms = [next(remaining) for _ in part.values]
            new = accumulate(str(part.combiner), state, terms, self._is_in_order(part))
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
        return [Wish(each, 8, 8) for each in reused if len(reused) > 1]

    def describe(self) -> str:
        return f"{self.width} lanes along {self.along}, then across them"

    def lower(self) -> Statements:
        stage, along, width = self.stage, self.along, self.width
        outer = [each for each in stage.serial if each is not along]
        stop = extent(along) // width * width

        def step(lanes: Lanes) -> Statements:
            return self._step(lanes.of(stage.values), lanes.mask)

        whole = tuple(step(Lanes(along, along, width)))
        body: Statements = [] if stop is ZERO else [For(along, stop, whole, step=width)]
        start, states = assign_states(self.accumulators, self.identities), self.accumulators
        terms = volume(outer) * ceil_divide(extent(along), width)
        sums = [k for k, part in enumerate(stage.parts) if rounds(part)]
        if sums and bounds(terms)[1] > _BLOCK:
            empty = [empty_total(stage.parts[k]) for k in sums]
            totals = state_variables(stage.written[0].name + "_total", empty, width)
            added = [
                add_block(stage.parts[k], t, states[k]) for k, t in zip(sums, totals, strict=True)
            ]
            flush = assign_states(
                [*totals, *(states[k] for k in sums)], [*added, *(self.identities[k] for k in sums)]
            )
            block, size = axis(f"{along.name}_block", extent(along)), _BLOCK * width
            run = For(along, minimum(block + size, stop), whole, start=block, step=width)
            body = loop(block, [*(flush if outer else [If(block > 0, tuple(flush))]), run], size)
            start += assign_states(totals, empty)
            for k, (high, low) in zip(sums, totals, strict=True):
                states[k] = (high + (low + states[k][0]),)
        body = [*start, *loops(outer, body + tail(along, width, step))]
        for part, state in zip(stage.parts, states, strict=True):
            body += store_state(part.targets, across_lanes(str(part.combiner), state))
        return loops(stage.axes, body)


@record
class ColumnReduction(_Reduction):
    """Each lane has a result of its own. Long columns keep their totals in scratch."""

    totals: tuple[tuple[Expr, ...], ...]
    vector_loop: VectorLoop

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(self.along, 8192, 256, self.width)]

    def describe(self) -> str:
        return f"{self.width} results at a time along {self.along}"

    def lower(self) -> Statements:
        stage = self.stage
        outer = [each for each in stage.axes if each is not self.along]
        return loops(outer, self._through_scratch() if self.totals else self._in_registers())

    def _finish(self, lanes: Lanes, states: Sequence[State]) -> Statements:
        pairs = zip(self.stage.parts, states, strict=True)
        return [
            each for part, state in pairs for each in store_state(lanes.of(part.targets), state)
        ]

    def _in_registers(self) -> Statements:
        stage, lanes = self.stage, Lanes.clipped(self.along, self.width)
        start, results = assign_states(self.accumulators, self.identities), self.accumulators
        *outer, rows = stage.serial
        if bounds(volume(stage.serial))[1] > _BLOCK and any(map(rounds, stage.parts)):
            row = axis(f"{rows.name}_in", minimum(extent(rows) - rows, _BLOCK))
            block = loop(row, self._step(lanes.of(stage.values, {rows: rows + row})))
            empty = [empty_total(part) for part in stage.parts]
            totals = state_variables(stage.written[0].name + "_total", empty, self.width)
            added = list(map(add_block, stage.parts, totals, self.accumulators))
            steps = loop(rows, [*start, *block, *assign_states(totals, added)], _BLOCK)
            start, results = (
                assign_states(totals, empty),
                list(map(total_result, stage.parts, totals)),
            )
        else:
            steps = loop(rows, self._step(lanes.of(stage.values)))
        body = [*start, *loops(outer, steps), *self._finish(lanes, results)]
        return loop(self.along, body, self.width)

    def _through_scratch(self) -> Statements:
        stage, along, width = self.stage, self.along, self.width
        *outer, rows = stage.serial
        row = axis(f"{rows.name}_in", minimum(extent(rows) - rows, _ROWS_AT_ONCE))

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
            if cost(stage.values, along) >= _HEAVY or lanes.start is not along:
                steps = loop(row, self._step(lanes.of(stage.values, {rows: rows + row})))
            else:
                # With a load instruction of its own, each row is prefetched as a stream.
                steps = self._step(lanes.of(stage.values))
                for k in range(1, _ROWS_AT_ONCE):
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
            *loops(outer, loop(rows, self.vector_loop(along, width, add_rows), _ROWS_AT_ONCE)),
            *masked_loop(along, width, finish),
        ]


def plan_scan(stage: Stage, site: Site) -> Nest:
    along = site.best_axis(stage, [*stage.axes, *stage.serial])
    (part,) = stage.parts
    # A float product taken in another order can overflow where the running one does not.
    ordered = part.combiner == "prod" and part.values[0].dtype.is_float
    width = 1 if ordered and along in stage.serial else site.lanes(stage)
    return Scan(stage, along, width, site.vector_loop)


@record
class Scan(Nest):
    along: Expr
    width: int
    vector_loop: VectorLoop

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(self.along, 2048, 256, self.width)]

    def describe(self) -> str:
        return f"{self.width} lanes along {self.along}"

    def _combine(self, earlier: Expr, later: Expr) -> Expr:
        return COMBINERS[str(self.stage.parts[0].combiner)].combine((earlier,), (later,))[0]

    def lower(self) -> Statements:
        stage, along = self.stage, self.along
        if along in stage.serial:
            return loops(stage.axes, self._within_vectors())
        (scanned,), (target, value) = stage.serial, stage.expressions
        previous = load(
            target.args[0], substitute(target.args[2], {scanned: scanned - 1}), scanned > 0
        )
        running = where(scanned > 0, self._combine(previous, value), value)
        body = self.vector_loop(
            along, self.width, lambda lanes: store(*lanes.of([target, running]))
        )
        return loops([*(each for each in stage.axes if each is not along), scanned], body)

    def _within_vectors(self) -> Statements:
        (part,), width = self.stage.parts, self.width
        dtype = part.values[0].dtype
        nothing = constant(-0.0, dtype) if rounds(part) else identity_of(part)[0]
        carry = variable(self.stage.name + "_carry", dtype, width)
        # Through a variable, which is a whole vector even if the terms are all alike.
        terms, running = (
            variable(f"{self.stage.name}_{a}", dtype, width) for a in ("terms", "running")
        )
        prefix, distance = terms, 1
        while distance < width:
            earlier = shuffle(range(width - distance, 2 * width - distance), nothing, prefix)
            prefix, distance = self._combine(earlier, prefix), 2 * distance
        total = self._combine(carry, shuffle([width - 1] * width, prefix))
        step = Assign((running, carry), (self._combine(carry, prefix), total))

        def body(lanes: Lanes) -> Statements:
            target, value = lanes.of(self.stage.expressions)
            return [Assign((terms,), (value,)), step, *store(target, running)]

        return [Assign((carry,), (nothing,)), *self.vector_loop(self.along, width, body)]
