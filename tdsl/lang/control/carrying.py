"""Tracing a loop's body into a region.

What a loop carries is not known until its body has run. So the body is traced with the values from
before the loop, and again with a parameter for whatever changed, until nothing more does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import FALSE, TRUE, ZERO, Expr
from tdsl.ir.graph.nodes import ENDLESS, Carried, Map, Node, Region
from tdsl.ir.graph.regions import all_nodes, make_loop
from tdsl.lang.control import regions
from tdsl.lang.control.joins import CONVERTED, ROUNDED, join
from tdsl.lang.control.lists import GrowingList, Stacked, make_growing
from tdsl.lang.control.mixed import Mixed
from tdsl.lang.control.outlines import (
    ABSENT,
    Leaf,
    Meeting,
    Number,
    Optional,
    Outline,
    is_outside,
    is_usable,
    outline_of,
    shared_among,
)
from tdsl.lang.control.places import Again, Grew, Holder, Place, Snapshot, Variables
from tdsl.lang.control.regions import Pair
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import current, emit, needs_value, user_source
from tdsl.lang.tracer.scopes import Scope
from tdsl.lang.tracer.shapes import extent, integer
from tdsl.lang.tracer.tensor import Doubt, Tensor

_MOST_PASSES = 24
DRAWS_ON_DATA = (
    "{} is drawn before the op runs, so it cannot be under a condition on data, nor in a loop "
    "that ends on one. Draw enough beforehand and index that array, or use tdsl.random"
)


class FirstTripDiffers(Exception):
    """The values before the loop are not of the kind that its trips leave."""


class Progress(Holder):
    """How far a loop has got. Each bool may be symbolic."""

    def __init__(self, going: Any) -> None:
        self.going = going
        self.broke: Any = False
        self.returns: Any = False
        self.value: Any = ABSENT


class _Pass:
    """One trace of the body."""

    def __init__(self, trips: Expr | None, is_first: bool) -> None:
        self.trips, self.is_first = trips, is_first
        self.counter = ZERO
        self.effects: list[Any] = []  # random draws, and inner loops that have some
        self.is_settled = True  # so far, it has found nothing new, and may be kept
        self.entry = self.scope = regions.new_scope(is_region=False)  # has the initial values
        self.starts: dict[Hashable, Leaf] = {}
        self.parameters: dict[Hashable, Leaf] = {}
        self.ends: dict[Hashable, Leaf] = {}
        self.nodes: dict[Hashable, Carried] = {}


class Carrier:
    def __init__(
        self,
        trip: Callable[[Expr], None],
        trips: Expr | None,
        runs: Expr,
        progress: Progress,
        roots: Sequence[Any],
        variables: Variables,
        may_peel: bool,
    ) -> None:
        self.trip, self.trips, self.runs = trip, trips, runs  # `runs`: there is a first trip
        self.roots, self.variables, self.may_peel = roots, variables, may_peel
        self.going: Place = id(progress), "going"
        self.is_conditional = trips is None or progress.going is not True
        self.site = user_source()
        self.snapshot = Snapshot(roots, variables)
        self.outlines: dict[Place, Outline] = {}
        self.written: dict[int, Tensor] = {}
        self.doubted: dict[int, tuple[Tensor, Doubt]] = {}
        self.pairs: dict[Pair, bool] = {}  # arrays that may be the same; False if they may overlap
        self.outer: dict[Hashable, Tensor] = {}
        self.steps: dict[Place, Expr] = {}  # integers to which every trip adds the same
        self.notes: set[str] = set()
        self._reserved: list[GrowingList] = []

    def run(self) -> None:
        original = self.snapshot
        try:
            while True:
                try:
                    return self._settle()
                except Grew as grew:
                    make_growing(grew.items, self.snapshot, self.site)
                except Again as again:
                    again.prepare()
                self.snapshot = Snapshot(self.roots, self.variables)
                self.outlines, self.steps, self.pairs = {}, {}, {}
        except BaseException:
            original.restore()
            raise
        finally:
            self._release()

    def _settle(self) -> None:
        trace = current()
        if self.is_conditional:
            self.outlines[self.going] = Number(BOOL)
        for count in range(_MOST_PASSES):
            copies, checks = len(trace.copies), len(trace.overflow_checks)
            traced = self._trace(_Pass(self.trips, is_first=not count))
            if not count:
                first_trip = _narrow_arithmetic(traced.scope.nodes)
            # An outer loop that is only finding out what it carries will trace this one again.
            exploring = next((each for each in reversed(trace.passes) if each.is_first), None)
            if traced.is_settled or exploring:
                break
            del trace.copies[copies:], trace.overflow_checks[checks:]
        else:
            raise regions.refusal("the types of its variables do not settle", self.site)
        if self.may_peel and not self.runs.is_dynamic:
            is_inexact = CONVERTED in self.notes and first_trip != _narrow_arithmetic(
                traced.scope.nodes
            )
            if is_inexact or ROUNDED in self.notes:
                raise FirstTripDiffers
        if traced.effects:
            self._draw_ahead(traced)
        if traced.is_settled:
            self._close(traced)
        else:
            exploring.is_settled = False  # type: ignore[union-attr]
            trace.scope.nodes += traced.scope.nodes
            self._approximate(traced)

    def _draw_ahead(self, this: _Pass) -> None:
        trace, loop = current(), (self.trips, this.effects)
        if self.going in self.outlines:
            raise needs_value(self.site, DRAWS_ON_DATA.format("a random number"))
        if trace.passes:
            trace.passes[-1].effects.append(loop)
        else:
            trace.outside.draws.commit(loop)

    def _starts(self, scope: Scope) -> dict[Hashable, Leaf]:
        """The leaves before the loop, and then the bools for the arrays that may be the same."""
        self._release()
        lists = [o.owner for o in self.outlines.values() if type(o) is Stacked]
        lists = [each for each in lists if not each.is_reserved]
        for growing in lists:
            step = self.steps.get((id(growing), "count"))
            if self.trips is not None and step is not None and self.going not in self.outlines:
                room = integer(growing.count) + step * algebra.maximum(self.trips, 0)
                growing.plan.room = room if room.is_dynamic else extent(room)
        leaves = self._packed({place: self.snapshot.initial(place) for place in self.outlines})
        self._reserved = lists
        for growing in lists:
            growing.plan.is_reserved = True
        return leaves | self._flags(regions.sharing(leaves, scope, self.outer))

    def _release(self) -> None:
        for growing in self._reserved:
            growing.plan.room, growing.plan.is_reserved = ENDLESS, False
        self._reserved = []

    def _packed(self, values: dict[Place, Any]) -> dict[Hashable, Leaf]:
        return {
            (place, k): leaf
            for place, outline in self.outlines.items()
            for k, leaf in enumerate(outline.pack(values[place]))
        }

    def _flags(self, shared: dict[Pair, Expr | None]) -> dict[Hashable, Any]:
        for pair, same in shared.items():
            self.pairs[pair] = self.pairs.get(pair, True) and same is not None
        return {pair: shared.get(pair, FALSE) for pair, is_exact in self.pairs.items() if is_exact}

    def _install(self, leaves: dict[Hashable, Leaf], arrays: Sequence[Node]) -> None:
        """Give every place and array its value at the start of a trip, or after the loop."""
        regions.overwrite(self.written, arrays, in_branch=False)
        for tensor, doubt in self.doubted.values():
            tensor._set_doubt(doubt)
        tensors: dict[Hashable, Any] = leaves | self.outer
        for pair, is_exact in self.pairs.items():
            same = regions.as_condition(leaves[pair]) if is_exact else None
            regions.link(tensors[pair[0]], tensors[pair[1]], same, self.site)
        values = iter(leaves.values())
        for place, outline in self.outlines.items():
            self.snapshot.set(place, outline.unpack(values))

    def _trace(self, this: _Pass) -> _Pass:
        trace, snapshot = current(), self.snapshot
        copies, refusals = len(trace.copies), len(trace.refusals)
        trace.passes.append(this)
        try:
            with regions.inside(this.entry):
                this.starts, this.scope = self._starts(this.entry), regions.new_scope()
                with regions.inside(this.scope):
                    self._enter(this)
                    before = snapshot.changes()
                    self.trip(self.counter)
                    trace.raise_swallowed(refusals)
                    regions.require_copies_unchanged(copies)
                    self._learn(this, before, snapshot.changes())
        finally:
            trace.passes.pop()
            snapshot.restore()
        return this

    def _enter(self, this: _Pass) -> None:
        self.counter = this.counter = dynamic.counter(self.trips)
        leaves: dict[Any, Leaf] = dict([*this.starts.items(), *self.written.items()])
        for key, leaf in leaves.items():
            name = self.snapshot.names.get(key, "")
            if isinstance(key, tuple) and key[0] in self.outlines:
                name = self.snapshot.name(key[0])
            dtype = dynamic.stored_dtype(leaf.dtype) if isinstance(leaf, Expr) else leaf.element
            shape = () if isinstance(leaf, Expr) else leaf.extents
            this.nodes[key] = emit(Carried, shape=shape, dtype=dtype, name=name)
        dynamic.assume(self.runs)
        for key, leaf in this.starts.items():
            this.parameters[key] = regions.like(this.nodes[key], leaf)
        for place, step in self.steps.items():
            this.parameters[place, 0] = this.starts[place, 0] + step * self.counter
        self._install(this.parameters, [this.nodes[key] for key in self.written])

    def _learn(self, this: _Pass, before: dict[Place, Any], after: dict[Place, Any]) -> None:
        """Widen what is carried, so that it covers what this trip left."""
        snapshot, scope = self.snapshot, this.scope
        known = (
            dict(self.outlines),
            dict(self.pairs),
            dict(self.steps),
            {*self.written},
            {*self.doubted},
        )
        ends = {p: after[p] if p in after else snapshot.initial(p) for p in self.outlines | after}
        shared = shared_among(ends.values(), snapshot)
        for place, value in ends.items():
            meeting = Meeting(snapshot.name(place), self.site, True, self.notes, shared)
            start = self.outlines.get(place) or outline_of(
                snapshot.initial(place), scope, snapshot, meeting
            )
            joined = join(start, outline_of(value, scope, snapshot, meeting), meeting)
            is_none = type(joined) is Optional and joined.otherwise is None
            is_unfit = not is_usable(joined) or (is_none and not self.runs.is_dynamic)
            if self.may_peel and joined is not start and is_unfit:
                raise FirstTripDiffers
            regions.require_passable(joined, place, snapshot, self.site)
            if place in self.outlines or joined is not start or type(joined) is Stacked:
                self._note_step(
                    place, joined, before.get(place, snapshot.initial(place)), value, scope
                )
                self.outlines[place] = joined
        if self.outlines != known[0]:
            self.pairs = {}
        self.written |= regions.written_in(scope)
        self.doubted |= regions.doubted_in(scope)
        leaves = self._packed(ends)
        this.ends = leaves | self._flags(regions.sharing(leaves, scope, self.outer))
        now = self.outlines, self.pairs, self.steps, {*self.written}, {*self.doubted}
        this.is_settled &= now == known

    def _note_step(
        self, place: Place, outline: Outline, start: Any, end: Any, scope: Scope
    ) -> None:
        """Guess from the first trip that an integer is affine in the counter, until one is not."""
        is_integer = type(outline) is Number and outline.dtype is INDEX
        if is_integer and all(isinstance(x, int) and not isinstance(x, bool) for x in (start, end)):
            step = integer(end) - integer(start)
            expected = self.steps.get(place) if place in self.outlines else step
            if step is expected and is_outside(step, scope):
                last = integer(self.snapshot.initial(place)) + step * self.counter + step
                if dynamic.lies_within(last, -4 * dynamic.FARTHEST, 4 * dynamic.FARTHEST):
                    self.steps[place] = step
                    return
        self.steps.pop(place, None)

    def _close(self, this: _Pass) -> None:
        regions.keep(this.entry)
        initial = [regions.node_of(this.starts[key]) for key in this.starts]
        unread = regions.unreadable(self.written, self.doubted)
        initial += regions.values_of(self.written, unread)
        with regions.inside(this.scope):
            results = [regions.node_of(this.ends[key]) for key in this.starts]
            results += regions.values_of(self.written, unread)
        body = Region(tuple(this.nodes.values()), tuple(this.scope.nodes), tuple(results))
        going = list(this.starts).index((self.going, 0)) if self.going in self.outlines else None
        loop = make_loop(self.counter, initial, body, going, self.site)
        outputs = dict(zip(this.nodes, regions.add(loop), strict=True))
        leaves: dict[Hashable, Leaf] = {}
        for key, start in this.starts.items():
            known = self._closed_form(this, key, going is None)
            leaves[key] = (
                regions.like(outputs[key], start, this.ends[key]) if known is None else known
            )
        self._install(leaves, [self._final(this, key, leaves, outputs) for key in self.written])

    def _closed_form(self, this: _Pass, key: Any, is_counted: bool) -> Expr | None:
        """A number's value after the loop, if that needs none of the loop's outputs."""
        start, end = this.starts[key], this.ends[key]
        if not (isinstance(start, Expr) and isinstance(end, Expr)):
            return None
        if is_counted and self.trips is not None:
            if key[0] in self.steps:
                return start + self.steps[key[0]] * algebra.maximum(self.trips, 0)
            end = algebra.substitute(end, {self.counter: self.trips - 1})
        if not (is_outside(end, this.scope) and regions.cannot_trap(end)):
            return None
        return self._unless_empty(end, start)

    def _unless_empty(self, end: Any, start: Any) -> Expr:
        runs = TRUE if dynamic.is_certain(self.runs, may_guard=False) else self.runs
        return dynamic.select(runs, end, start)

    def _final(
        self, this: _Pass, number: int, leaves: dict[Hashable, Leaf], outputs: dict[Hashable, Node]
    ) -> Node:
        """An array that variables pass among them, as in a swap, is what one of them ends with.

        Its own output is the same, but costs a copy on every trip.
        """
        holders = [pair[0] for pair in self.pairs if pair[1] == number]
        kept = {id(leaf) for leaf in this.ends.values()}
        result = outputs[number]
        if not all(self.pairs[key, number] and id(this.parameters[key]) in kept for key in holders):
            return result
        if not any(this.starts[key, number] is TRUE for key in holders):
            return result
        result = outputs[holders[0]]
        for key in holders[1:]:
            inputs = (regions.node_of(leaves[key, number]), outputs[key], result)
            compute = tuple(each.dtype for each in inputs)
            result = emit(
                Map,
                shape=result.shape,
                dtype=result.dtype,
                inputs=inputs,
                op="where",
                compute=compute,
            )
        return result

    def _approximate(self, this: _Pass) -> None:
        """Leave values of the right kinds, in a trace that will be discarded."""

        def unknown(leaf: Leaf) -> Node:
            node = regions.node_of(leaf)
            return emit(Carried, shape=node.shape, dtype=node.dtype)

        with regions.inside(entry := regions.new_scope(is_region=False)):
            starts = self._starts(entry)
        regions.keep(entry)
        leaves: dict[Hashable, Leaf] = {k: regions.like(unknown(x), x) for k, x in starts.items()}
        for place, step in self.steps.items():
            if self.trips is not None and self.going not in self.outlines:
                leaves[place, 0] = starts[place, 0] + step * algebra.maximum(self.trips, 0)
        for place, outline in self.outlines.items():
            keys = [key for key in leaves if key[0] == place]  # type: ignore[index]
            if type(outline) is Optional:
                leaves[keys[-1]] = TRUE
            elif type(outline) is Mixed:
                for key in keys:
                    if this.ends[key] is TRUE or this.ends[key] is FALSE:
                        leaves[key] = self._unless_empty(this.ends[key], starts[key])
        self._install(leaves, list(map(unknown, self.written.values())))


def _narrow_arithmetic(nodes: Sequence[Node]) -> Counter[Any]:
    """The operations that round or wrap otherwise than on Python's numbers."""
    return Counter(
        (node.op, node.compute)
        for node in all_nodes(nodes)
        if isinstance(node, Map) and node.op not in ("cast", "where")
        if node.compute[-1] is not BOOL and node.compute[-1].bytes < 8
    )
