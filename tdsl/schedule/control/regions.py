"""Staging loops and branches. Each value that they pass on has a home: one buffer that holds it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap

from tdsl.ir.dtypes import BOOL, INDEX, INT64
from tdsl.ir.expr.algebra import cast, where
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, axis
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.graph.nodes import (
    ENDLESS,
    Assert,
    Bind,
    Branch,
    Call,
    Carried,
    Graph,
    Iota,
    Loop,
    Map,
    Node,
    Output,
    Region,
    Reindex,
    Scatter,
    Stack,
)
from tdsl.ir.graph.regions import all_nodes, bases_of, chain_of, regions_of
from tdsl.ir.stages.program import Staged
from tdsl.ir.stages.stage import Stage, accesses, cost, live_axes
from tdsl.ir.stages.steps import Invoke, Let, Raise, Repeat, Reserve, Step, When, walk
from tdsl.schedule.conflicts import guarded
from tdsl.schedule.context import Context
from tdsl.schedule.control.carrying import hand_on
from tdsl.schedule.control.statements import strides_of
from tdsl.schedule.options import cut_nodes
from tdsl.schedule.staging import Builder


def build_stages(graph: Graph, context: Context) -> Staged:
    builder = _RegionBuilder(graph, context)
    builder.build(graph)
    for step in walk(builder.stages):
        if isinstance(step, Invoke):
            builder.storage.pinned.update(each.buffer for each in accesses(step.arrays))
    return Staged(graph.name, builder.stages, builder.storage)


def _without_spare_rows(stage: Stage, node: Node) -> Stage:
    """An array that has shrunk keeps its room, and only its own rows are written."""
    if not (isinstance(node, Reindex) and node.is_spare and node.mask.op == "less"):
        return stage
    rows, length = node.mask.args
    return stage.renamed({rows: axis(rows.name, length)}) if rows in stage.axes else stage


class _RegionBuilder(Builder):
    first_own = 0  # the number of the first buffer that the region in hand declared
    taken = TRUE  # whether the side in hand is the one taken, of a branch that runs both
    guard = TRUE  # under which such a side reads memory

    def __init__(self, graph: Graph, context: Context) -> None:
        super().__init__(context, cut_nodes(graph, context.schedule))
        self.outputs: dict[Node, list[tuple[Expr, bool]]] = {}  # each value, and if it is a home
        self.output_nodes = {
            (x.inputs[0], x.position): x for x in all_nodes(graph.nodes) if isinstance(x, Output)
        }

    def add(self, node: Node) -> None:
        if isinstance(node, Loop):
            self._add_loop(node)
        elif isinstance(node, Branch):
            self._add_branch(node)
        elif isinstance(node, Call):
            self._add_call(node)
        elif isinstance(node, Output):
            value, is_home = self.outputs[node.inputs[0]][node.position]
            self.define(node, value, is_home)
        elif isinstance(node, Bind):
            self.stages.append(Let(node.symbol, cast(self.values[node.inputs[0]], INDEX)))
        elif isinstance(node, Assert):
            fails = self.taken & self.values[node.inputs[0]]
            self.stages.append(Raise(fails, node.error, node.message))
        elif isinstance(node, Stack) and ZERO not in node.shape:
            self.define(node, self._new_home(node), is_owner=True)
            self.stages.append(Reserve(self.values[node].buffer, ONE))
        elif not isinstance(node, Carried):
            if isinstance(node, Scatter) and ENDLESS in node.shape and ZERO not in node.shape:
                self.in_place.add(node)
                row = node.indices[0]  # or an axis, where the rows of another list move in
                rows = row.args[0] if row.op == "axis" else row + 1
                self.stages.append(Reserve(self.values[node.inputs[0]].buffer, rows))
            super().add(node)
            if isinstance(node, Reindex):
                (self.values[node],) = guarded(
                    [self.values[node]], self.guard, self.storage, self.context.sizes
                )

    def copy_of(self, node: Node) -> Expr:
        target = super().copy_of(node)
        self.stages[-1] = _without_spare_rows(self.stages[-1], node)
        return target

    def assign(self, pairs: Sequence[tuple[Expr, Node]]) -> None:
        first, sources = len(self.stages), dict(pairs)
        super().assign(pairs)
        for number, stage in enumerate(self.stages[first:], first):
            if (node := sources.get(stage.targets[0])) is not None:
                self.stages[number] = _without_spare_rows(stage, node)

    def _add_call(self, node: Call) -> None:
        def declared(like: Node) -> Expr:
            axes = [] if ZERO in like.shape else list(live_axes(like.shape))
            return self.storage.new_target(like.dtype, axes)

        def in_memory(number: int, given: Node) -> Expr:
            if ZERO in given.shape:
                return declared(given)
            (flat,) = self.storage.flatten([value := self.values[given]])
            if rows and not given.shape and not accesses([flat]):
                return value  # a number, which needs no kernel to store it
            is_direct = flat.op == "load" and flat.mask is TRUE and not accesses([flat.offset])
            strides = strides_of(flat, given.shape) if is_direct else None
            if strides and rows and rows.needs_dense(number, len(strides)):
                strides = strides if strides[-1] is ONE else None
            return self.copy_of(given) if strides is None else value

        rows = node.callee.rows
        wanted = {k: x for (owner, k), x in self.output_nodes.items() if owner is node}
        arrays = (*starmap(in_memory, enumerate(node.inputs)), *map(declared, wanted.values()))
        shapes = tuple(each.shape for each in (*node.inputs, *wanted.values()))
        self.stages.append(Invoke(node.callee, arrays, shapes, tuple(wanted), node.source))
        self.outputs[node] = [(ZERO, False)] * (max(wanted, default=0) + 1)
        for (k, output), array in zip(wanted.items(), arrays[len(node.inputs) :], strict=True):
            is_empty = ZERO in output.shape
            self.outputs[node][k] = (cast(ZERO, output.dtype), False) if is_empty else (array, True)

    def _new_home(self, node: Node) -> Expr:
        home = self.storage.new_target(node.dtype, list(live_axes(node.shape)))
        self.storage.pinned.add(home.buffer)
        return home

    def _take_home(
        self, node: Node, owner: Node, position: int, last: Sequence[Node]
    ) -> Expr | None:
        """The buffer of `node`, if a value of a loop or a branch may have it.

        Whatever else reads the buffer moves out, unless the uses in `last` are its only ones.
        """
        value = self.values[node]
        own = [each for each in value.indices if each is not ZERO] if value.op == "read" else None
        if own != list(live_axes(node.shape)):
            return None
        output = self.output_nodes.get((owner, position))
        must_stay = ENDLESS in node.shape or output in self.in_place
        if not must_stay and not self.is_disposable(node, last.count(node)):
            return None
        self.evict(value.buffer, last)
        return value

    @contextmanager
    def _inside(self, region: Region, homes: Iterable[Expr]) -> Iterator[list[Step]]:
        """Collect a region's steps. It writes no buffer from outside but `homes`."""
        outer = self.stages, self.frozen, dict(self.values), dict(self.sources), set(self.owners)
        first_own, self.first_own, self.stages = self.first_own, len(self.storage.layouts), []
        self.frozen = self.storage.layouts.keys() - {x.buffer for x in homes if x.op == "read"}
        self.count_uses(region.nodes, region.results)
        yield self.stages
        for each in region.results:
            self.release(each)
        self.stages, self.frozen, self.values, self.sources, self.owners = outer
        self.first_own = first_own

    def _add_loop(self, node: Loop) -> None:
        body, storage = node.body, self.storage
        for each in node.inputs[len(node.initial) :]:
            flat = storage.flatten([self.values[each]])
            if self.values[each].op != "read" and cost(flat) > self.tuning.recompute_cost:
                self.store(each)  # once, and not on every trip
        homes = []
        for position, parameter in enumerate(body.parameters):
            initial = node.initial[position]
            home = self.values[initial]
            if ZERO not in initial.shape:
                taken = self._take_home(initial, node, position, [initial])
                home = self.copy_of(initial) if taken is None else taken
                if home.buffer not in storage.arguments and parameter.name:
                    storage.labels[home.buffer] = parameter.name
            homes.append(home)
            self.release(initial)
            chain = chain_of(body.results[position], body.nodes)
            if chain[-1] is parameter:
                self.in_place.update(chain[:-1])
        declared = len(storage.layouts)
        with self._inside(body, homes) as steps:
            for parameter, home in zip(body.parameters, homes, strict=True):
                self.define(parameter, home, is_owner=True)
            self.run(body.nodes, {each for each in body.results if each.shape})
            pairs = [p for p in zip(homes, body.results, strict=True) if ZERO not in p[1].shape]
            arrays = self._in_own_buffers([p for p in pairs if live_axes(p[1].shape)], declared)
            self.assign([pair for pair in pairs if not live_axes(pair[1].shape)])
        going = TRUE if node.going is None else homes[node.going]
        private = tuple(storage.layouts)[declared:]
        loop = Repeat(node.counter, tuple(steps), going, private, node.source)
        movable = set(list(storage.layouts)[self.first_own :]) - storage.visible
        steps, moved = hand_on(loop, arrays, storage, movable, self.context)
        self.stages += steps
        self.outputs[node] = [(moved.get(home, home), True) for home in homes]
        for each in node.inputs[len(node.initial) :]:
            self.release(each)

    def _in_own_buffers(
        self, pairs: Sequence[tuple[Expr, Node]], declared: int
    ) -> dict[Expr, Expr]:
        """For each home whose array a trip replaces, the whole buffer that holds the new one."""
        storage, homes = self.storage, [home for home, _ in pairs]
        taken = {home for home, result in pairs if self.values[result] is home}
        fresh = set(list(storage.layouts)[declared:]) - storage.aliases.keys()
        following = {}
        for home, result in pairs:
            if (value := self.values[result]) is home:
                continue
            is_whole = value.op == "read" and value.buffer in fresh and result in self.owners
            is_whole = is_whole and list(value.indices) == list(live_axes(result.shape))
            if value in taken or not (is_whole or value in homes):
                value = self.copy_of(result)
            taken.add(value)
            following[home] = value
        return following

    def _add_branch(self, node: Branch) -> None:
        condition, sides = self.values[node.inputs[0]], regions_of(node)
        if self._is_cheap(node):
            return self._add_both_sides(node, condition)
        homes, moved_out = [], dict[Node, Expr]()
        for position, base in enumerate(bases_of(node)):
            home, like = None, node.if_true.results[position]
            if ZERO in like.shape:
                home = cast(ZERO, like.dtype)
            elif base is not None:
                home = self._take_home(base, node, position, node.inputs)
            if home is not None and base is not None:
                if ZERO not in like.shape and self.values[base] is not home:
                    moved_out.setdefault(base, home)
                for chain in (chain_of(side.results[position], side.nodes) for side in sides):
                    self.in_place.update(chain[:-1] if chain[-1] is base else ())
            homes.append(self._new_home(like) if home is None else home)
        bodies = []
        for side in sides:
            uses = self.uses.copy()
            with self._inside(side, homes) as steps:
                # What only the branch uses is dead once this side is done with it.
                for each in node.inputs:
                    self.uses[each] -= 1
                # A copy serves what comes after the branch, so the side updates the home itself.
                for base, home in moved_out.items():
                    self.define(base, home, is_owner=True)
                    self.uses[base] -= uses[base] - node.inputs.count(base)
                self.run(side.nodes, set())
                pairs = zip(homes, side.results, strict=True)
                self.assign([pair for pair in pairs if ZERO not in pair[1].shape])
            self.uses = uses
            bodies.append(tuple(steps))
        self.stages.append(When(condition, *bodies))
        self.outputs[node] = [(home, True) for home in homes]
        for each in node.inputs:
            self.release(each)
        return None

    def _is_cheap(self, node: Branch) -> bool:
        """Whether both sides are a little arithmetic on numbers, so that it pays to run both."""
        inside = [x for side in regions_of(node) for x in all_nodes(side.nodes)]
        maps = [each for each in inside if isinstance(each, Map)]
        # A check may be what makes a read safe, so a side has either of them and not both.
        either = Assert if any(isinstance(each, Assert) for each in inside) else Reindex
        return (
            all(isinstance(each, (Iota, Map, Branch, Output, either)) for each in inside)
            and not any(each.shape for each in (*inside, *node.if_true.results))
            and all(isinstance(each.op, str) for each in maps)
            and sum(map(_cost, maps)) <= self.tuning.speculated_cost
        )

    def _add_both_sides(self, node: Branch, condition: Expr) -> None:
        is_about_indices = _is_about_indices(node.inputs[0])
        outer, taken, values = self.guard, self.taken, []
        for side, holds in zip(regions_of(node), (condition, ~condition), strict=True):
            self.guard, self.taken = outer & holds if is_about_indices else outer, taken & holds
            self.count_uses(side.nodes, side.results)
            self.run(side.nodes, set())
            values.append([self.values[each] for each in side.results])
            for each in side.results:
                self.release(each)
        self.guard, self.taken = outer, taken
        self.outputs[node] = [
            (where(condition, *pair), False) for pair in zip(*values, strict=True)
        ]
        for each in node.inputs:
            self.release(each)


def _is_about_indices(condition: Node) -> bool:
    """An index may be in range just because of what such a condition says of it."""
    pending, seen = [condition], set()
    while pending:
        if (node := pending.pop()).dtype is INT64 or isinstance(node, Iota):
            return True
        if isinstance(node, Map) and node.dtype is BOOL and node not in seen:
            seen.add(node)
            pending += (x for x in node.inputs if x.dtype in (BOOL, INT64))
    return False


def _cost(node: Map) -> int:
    """An integer is divided by a constant with a shift or a product."""
    last = node.inputs[-1]
    is_simple = node.dtype.is_integer and isinstance(last, Iota) and last.value.is_constant
    return 1 if is_simple or node.op not in SCALAR_OPS else SCALAR_OPS[str(node.op)].cost
