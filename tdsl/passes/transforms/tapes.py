"""What a loop's trip reads of the values that it carries: enough to repeat the trip from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Self

from tdsl.ir.dtypes import INT64
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import maximum, substitute
from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.ir.graph.nodes import (
    ENDLESS,
    Bind,
    Branch,
    Loop,
    Node,
    Region,
    Reindex,
    Scatter,
    Shape,
    Stack,
    axes_of,
)
from tdsl.ir.graph.regions import all_nodes, regions_of
from tdsl.ir.records import record
from tdsl.passes.transforms.activity import links_of, reached
from tdsl.passes.transforms.copying import Copier, Key, key_of
from tdsl.passes.transforms.sweeps import Differentiation, Primal


@record(eq=False)
class Entry:
    """A node that goes on a tape. It has a place for each trip of the inner `loops` around it."""

    node: Node
    loops: tuple[Loop, ...]
    shape: Shape  # of one row of the tape

    def position(self, copier: Copier, row: Expr, shape: Shape) -> list[Expr]:
        return [row, *(copier.symbols[each.counter.name] for each in self.loops), *axes_of(shape)]

    def read(self, tape: Node, row: Expr, copier: Copier) -> Node:
        shape = copier.extents(self.node.shape)
        return copier.builder.reindex(tape, "slice", shape, self.position(copier, row, shape))


def bytes_of(entries: Sequence[Entry]) -> Expr:
    return index.linear((each.node.dtype.bytes, index.product(each.shape)) for each in entries)


def entries_for(copier: Copier, loop: Loop, parameter: Node) -> list[Entry]:
    """The parameter, or if that is less, the parts of it that are read between its updates.

    So a loop that changes an array one element at a time keeps a few elements of each trip.
    """
    whole, places = (
        [Entry(parameter, (), copier.extents(parameter.shape))],
        dict(_places(loop.body)),
    )
    versions: dict[Key, list[Key]] = {}
    for node in places:
        is_update = isinstance(node, Scatter) and node.combiner in (None, "sum")
        for later, earlier in links_of(node, node.inputs[: int(is_update)]):
            for each in earlier:
                versions.setdefault(each, []).append(later)
    holders, entries = reached([parameter], versions), []
    local = {x.symbol.name for x in places if isinstance(x, Bind)}
    local |= {x.counter.name for x in (loop, *places) if isinstance(x, Loop)}
    for node, loops in places.items():
        used = [k for k, each in enumerate(node.inputs) if key_of(each) in holders]
        if (
            isinstance(node, Loop)
            and node.going is not None
            and node.body.parameters[node.going] in holders
        ):
            return whole
        if not used or isinstance(node, Loop) or (used == [0] and node in holders):
            continue
        if isinstance(node, Branch) and used[0]:
            continue
        extents = [*(_most_trips(each, (loop, *loops)) for each in loops), *node.shape]
        if used != [0] or not isinstance(node, Reindex):
            return whole
        if any(n is None or any(name.name in local for name in n.free) for n in extents):
            return whole
        entries.append(Entry(node, loops, copier.extents([n for n in extents if n is not None])))
    hint = copier.builder.sizes.hint
    return entries if hint(bytes_of(entries)) < hint(bytes_of(whole)) else whole


def _places(
    region: Region, loops: tuple[Loop, ...] = ()
) -> Iterator[tuple[Node, tuple[Loop, ...]]]:
    """Each node, and the loops around it."""
    for node in region.nodes:
        yield node, loops
        for inner in regions_of(node):
            yield from _places(inner, (*loops, node) if isinstance(node, Loop) else loops)


def _most_trips(loop: Loop, around: Sequence[Loop]) -> Expr | None:
    """Trips that are affine in the outer counters are most at a corner of their ranges."""
    corners = list(loop.counter.args)
    for outer in reversed(around):
        names = {name for each in corners for name in each.free if name.name == outer.counter.name}
        for name in names:
            if not name.args or any(index.coefficient(each, name) is None for each in corners):
                return None
            corners = [
                substitute(x, {name: end}) for x in corners for end in (ZERO, name.args[0] - 1)
            ]
    return reduce(maximum, corners, ZERO + 2) if corners else None


class _Threading(Primal):
    """Passes a value for each of some nodes through all the loops and branches around that node."""

    threads: dict[Node, Node]

    def update(self, node: Node, thread: Node) -> Node:
        """The next value of the node's thread, once the node itself has been made."""
        raise NotImplementedError

    def after(self, node: Node) -> None:
        if node in self.threads:
            self.threads = self.threads | {node: self.update(node, self.threads[node])}

    def _with(self, nodes: Sequence[Node], values: Sequence[Node]) -> Self:
        self.threads = self.threads | dict(zip(nodes, values, strict=True))
        return self

    def results_and_threads(self, region: Region, nodes: Sequence[Node]) -> list[Node]:
        return [*self.results(region), *(self.threads[each] for each in nodes)]

    def visit(self, node: Node) -> None:
        inside = [each for each in all_nodes([node]) if each in self.threads and each is not node]
        if not inside:
            super().visit(node)
            self.after(node)
            return
        builder, count = self.builder, len(regions_of(node)[0].results)

        def trip(counter: Expr, *carried: Node) -> list[Node]:
            assert isinstance(node, Loop)
            inner = self.on_trip(node, counter, carried)._with(inside, carried[count:])
            return inner.results_and_threads(node.body, inside)

        def side(region: Region) -> list[Node]:
            return self.inside(region).results_and_threads(region, inside)

        if isinstance(node, Loop):
            initial = [*(self[x] for x in node.initial), *(self.threads[x] for x in inside)]
            outputs = builder.loop(self.trips(node), initial, trip, node.going)
        else:
            outputs = builder.branch(self[node.inputs[0]], regions_of(node), side)
        self.set_outputs(node, outputs[:count])
        self._with(inside, outputs[count:])


class Taping(_Threading):
    """Writes each entry as soon as it is known, so that no update in place has to wait for it."""

    entries: dict[Node, Entry]
    row: Expr

    def update(self, node: Node, thread: Node) -> Node:
        at = self.entries[node].position(self, self.row, self.builder.shape(self[node]))
        return self.builder.scatter(thread, self[node], at)


class _Measuring(_Threading):
    def update(self, node: Node, thread: Node) -> Node:
        row = self.rebound(node).indices[0]
        end = substitute(row, {name: name.args[0] for name in row.free if name.op == "axis"}) + 1
        return self.builder.map("maximum", thread, self.builder.iota((), end))


def bound_lists(sweep: Differentiation, nodes: Sequence[Node]) -> None:
    """The derivative of a list starts as zeros, so `nodes` are run once to find how many."""
    if not any(isinstance(each, Stack) for each in all_nodes(nodes)):
        return
    builder = sweep.builder
    measuring, one = _Measuring(builder, sweep.active), builder.full((), INT64, 1)
    appends = [x for x in all_nodes(nodes) if isinstance(x, Scatter) and ENDLESS in x.shape]
    measuring.threads = dict.fromkeys(appends, one)
    measuring.is_inside = True  # a list belongs to one loop
    measuring.run(nodes)
    rows = reduce(partial(builder.map, "maximum"), measuring.threads.values(), one)
    sweep.symbols[ENDLESS.name] = builder.bind(rows, 1)
