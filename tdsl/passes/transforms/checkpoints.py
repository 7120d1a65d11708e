"""Running a loop backwards: what to keep of each trip, and when to compute it again instead.

A trip can be repeated from what it reads of the carried values. That goes on a tape, a row for
each trip. If the tape would be large, the loop is cut into about sqrt(trips) segments. The way
forward then keeps only a checkpoint of the state at the start of each, and the way back makes the
tape of one segment at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from tdsl.ir.dtypes import FLOAT64, INDEX, INT64
from tdsl.ir.expr.algebra import apply, cast, ceil_divide, maximum, minimum
from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.ir.graph.nodes import Loop, Node
from tdsl.passes.transforms.sweeps import Kept, Primal
from tdsl.passes.transforms.tapes import Entry, Taping, bytes_of, entries_for

WHOLE_TAPE_BYTES = 4 << 20  # below this, computing a trip once more would save nothing of note

# Takes the counter, the values that were kept of that trip, and the carried cotangents.
Trip: TypeAlias = Callable[[Expr, Kept, Sequence[Node]], Sequence[Node]]


class Checkpoints:
    """Making one runs the loop forwards, and gives `primal` its outputs."""

    def __init__(self, primal: Primal, loop: Loop) -> None:
        self.primal, self.builder, self.loop = primal, primal.builder, loop
        self.initial = [primal[each] for each in loop.initial]
        self.trips = self._count_trips()
        entries = [entries_for(primal, loop, each) for each in loop.body.parameters]
        self.entries = list({each.node: each for own in entries for each in own}.values())
        # The checkpoints of what no trip reads are dead code.
        self.state = [Entry(x, (), primal.extents(x.shape)) for x in loop.body.parameters]
        row = bytes_of(self.entries)
        state = bytes_of([each for each, own in zip(self.state, entries, strict=True) if own])
        # A tape that is hardly larger than the state is worth having whole.
        is_small = self.trips * row <= maximum(4 * state, WHOLE_TAPE_BYTES)
        self.span: Expr | None = None
        if row is ZERO or self._always(is_small):
            outputs, self.tapes = self._run(ZERO, self.trips, self.initial, self.trips)
        else:
            self.span = self._span(row, state)
            outputs, self.tapes = self._run_segments(self.span)
        primal.set_outputs(loop, outputs)

    def _always(self, condition: Expr) -> bool:
        sizes = self.builder.sizes
        return sizes.always(condition) if condition.is_dynamic else sizes.decide(condition)

    def _count_trips(self) -> Expr:
        """A `while` loop is run once just for this."""
        loop, builder, trips = self.loop, self.builder, self.primal.trips(self.loop)
        if loop.going is None:
            assert trips is not None
            return maximum(trips, 0)

        def trip(counter: Expr, *carried: Node) -> list[Node]:
            results = self.primal.on_trip(loop, counter, carried).results(loop.body)
            return [*results, builder.map("add", carried[-1], 1)]

        outputs = builder.loop(trips, [*self.initial, builder.full((), INT64)], trip, loop.going)
        return builder.bind(outputs[-1], 0, None if trips is None else maximum(trips, 0) + 1)

    def _span(self, row: Expr, state: Expr) -> Expr:
        """The length of a segment at which the checkpoints and the tape take the same room."""
        trips, row, state = (cast(maximum(x, 1), FLOAT64) for x in (self.trips, row, state))
        span = cast(
            apply("minimum", apply("ceil", apply("sqrt", trips * state / row)), trips), INT64
        )
        if span.is_dynamic:
            return self.builder.bind(self.builder.iota((), span), 1)
        return maximum(cast(span, INDEX), 1)

    def _rows(self, count: Expr, entries: Sequence[Entry]) -> list[Node]:
        return [self.builder.full((maximum(count, 2), *x.shape), x.node.dtype) for x in entries]

    def _run(
        self, start: Expr, length: Expr, state: Sequence[Node], rows: Expr | None = None
    ) -> tuple[list[Node], list[Node]]:
        """The state after some trips, and if `rows` is given, their tapes."""
        body, count = self.loop.body, len(state)
        entries, empty = (
            ([], []) if rows is None else (self.entries, self._rows(rows, self.entries))
        )

        def trip(counter: Expr, *carried: Node) -> list[Node]:
            inner = Taping.of(self.primal).on_trip(self.loop, start + counter, carried)
            inner.entries, inner.row = {each.node: each for each in entries}, counter
            inner.threads = dict(zip(inner.entries, carried[count:], strict=True))
            for parameter in body.parameters:
                inner.after(parameter)
            return inner.results_and_threads(body, list(inner.threads))

        outputs = self.builder.loop(length, [*state, *empty], trip)
        return outputs[:count], outputs[count:]

    def _segment(self, number: Expr, span: Expr) -> tuple[Expr, Expr]:
        return number * span, minimum(span, self.trips - number * span)

    def _run_segments(self, span: Expr) -> tuple[list[Node], list[Node]]:
        builder, count, segments = self.builder, len(self.initial), ceil_divide(self.trips, span)

        def segment(number: Expr, *carried: Node) -> list[Node]:
            pairs = zip(carried[count:], carried[:count], strict=True)
            checkpoints = [builder.with_row(rows, number, value) for rows, value in pairs]
            return [*self._run(*self._segment(number, span), carried[:count])[0], *checkpoints]

        empty = self._rows(segments, self.state)
        outputs = builder.loop(segments, [*self.initial, *empty], segment)
        return outputs[:count], outputs[count:]

    def run_backwards(self, cotangents: Sequence[Node], trip: Trip) -> list[Node]:
        builder, span = self.builder, self.span

        def back(start: Expr, length: Expr, tapes: list[Node], given: Sequence[Node]) -> list[Node]:
            def body(counter: Expr, *carried: Node) -> Sequence[Node]:
                at = length - 1 - counter
                pairs = zip(self.entries, tapes, strict=True)
                kept: Kept = {x.node: partial(x.read, tape, at) for x, tape in pairs}
                return trip(start + at, kept, carried)

            return builder.loop(length, given, body)

        if span is None:
            return back(ZERO, self.trips, self.tapes, cotangents)
        segments = ceil_divide(self.trips, span)

        def segment(counter: Expr, *carried: Node) -> list[Node]:
            number = segments - 1 - counter
            state = [builder.row(rows, number) for rows in self.tapes]
            start, length = self._segment(number, span)
            return back(start, length, self._run(start, length, state, span)[1], carried)

        return builder.loop(segments, cotangents, segment)
