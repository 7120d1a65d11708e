"""`vmap`: each node that differs between examples gets a leading axis for them.

If the examples may take different paths, or have different extents on the way, the whole function
becomes the body of a loop over them instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tdsl.ir.errors import TraceError
from tdsl.ir.expr.expression import ONE, ZERO, Expr
from tdsl.ir.graph.nodes import (
    ENDLESS,
    Assert,
    Bind,
    Branch,
    Call,
    Carried,
    Loop,
    Map,
    Matmul,
    Node,
    Output,
    Reduce,
    Region,
    Reindex,
    Scan,
    Scatter,
    axes_of,
    operand,
)
from tdsl.ir.graph.regions import all_nodes, regions_of
from tdsl.ir.graph.rewriting import (
    changed,
    domain_of,
    expressions_of,
    index_tensors_of,
    substituted,
)
from tdsl.passes.transforms.activity import links_of, reached, users_of
from tdsl.passes.transforms.builder import Builder
from tdsl.passes.transforms.copying import Copier, Key, key_of
from tdsl.passes.transforms.markers import Custom, CustomResult, make_custom, runs_once


def map_over(
    builder: Builder,
    example: Region,
    batches: Sequence[Node],
    size: Expr,
    shared: Sequence[int] = (),
) -> list[Node]:
    """The results of `example`, stacked, with its parameters at each row of `batches`.

    Those at the positions `shared` are the same for all rows, and are not stacked.
    """
    example = _without_dead_code(example)
    nodes = list(_every_node(example.nodes))
    binds = {each.symbol.name: each for each in nodes if isinstance(each, Bind)}
    batched = reached(
        example.parameters, users_of(x for each in nodes for x in _links(each, binds))
    )
    if any(key_of(example.results[k]) in batched for k in shared):
        raise TraceError("vmap: out_axes is None for a result that differs between examples")
    varying = {name: bind for name, bind in binds.items() if bind in batched}
    if not all(_has_rule(node, batched, varying) for node in nodes):
        stacks = _one_by_one(builder, example, batches, size)
        return [builder.row(x, ZERO) if k in shared else x for k, x in enumerate(stacks)]
    sweep = _Batching(builder, batched, varying, size).inside(example, batches)
    sweep.run(example.nodes)
    return [sweep[x] if k in shared else sweep.batch_of(x) for k, x in enumerate(example.results)]


def _without_dead_code(region: Region) -> Region:
    """Which might otherwise be the only reason for a loop."""
    needed, kept = {*region.parameters, *region.results}, []
    names = _names(n for x in region.results for n in x.shape)
    for node in reversed(region.nodes):
        inside = list(_every_node([node]))
        is_bound = isinstance(node, Bind) and node.symbol.name in names
        if node in needed or is_bound or any(isinstance(each, Assert | Call) for each in inside):
            kept.append(node)
            needed.update(node.inputs)
            names |= _names(x for each in inside for x in (*each.shape, *expressions_of(each)))
    return Region(region.parameters, tuple(kept[::-1]), region.results)


def _every_node(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in all_nodes(nodes):
        yield node
        if isinstance(node, Custom):
            yield from _every_node(node.pullback.nodes)


def _names(exprs: Iterable[Expr]) -> set[str]:
    return {name.name for each in exprs for name in each.free if name.op == "symbol"}


def _links(node: Node, binds: dict[str, Bind]) -> Iterator[tuple[Key, list[Key]]]:
    yield from links_of(node, node.inputs)
    used = _names([*node.shape, *expressions_of(node)]) if binds else set()
    yield key_of(node), [binds[name] for name in used if name in binds]
    # What runs only for some examples differs between them, whatever it is made of.
    if isinstance(node, Branch | Loop):
        region = regions_of(node)[0]
        deciding = node.inputs[:1] if isinstance(node, Branch) else ()
        if isinstance(node, Loop) and node.going is not None:
            deciding = (region.parameters[node.going],)
        yield from (((node, k), list(map(key_of, deciding))) for k in range(len(region.results)))
    if isinstance(node, CustomResult):
        yield node.inputs[1], [node]
    if isinstance(node, Custom):
        for parameter in node.pullback.parameters:
            yield parameter, [node]


def _has_rule(node: Node, batched: set[Key], varying: dict[str, Bind]) -> bool:
    """An index that differs between examples becomes an index tensor, and can be nothing else."""
    if runs_once(node):
        return False
    if isinstance(node, Bind) and node in batched:
        return True
    others = () if isinstance(node, Reindex | Scatter) else expressions_of(node)
    if varying and not _names([*node.shape, *others]).isdisjoint(varying):
        return False
    if isinstance(node, Loop):
        return node.going is None or node.body.parameters[node.going] not in batched
    if isinstance(node, Branch):
        return key_of(node.inputs[0]) not in batched
    if key_of(node) not in batched:
        return True
    known = Map | Reindex | Reduce | Scan | Scatter | Matmul | Assert | Custom | CustomResult
    return isinstance(node, known | Carried | Output) and ENDLESS not in node.shape


def _one_by_one(
    builder: Builder, example: Region, batches: Sequence[Node], size: Expr
) -> list[Node]:
    bound = {each.symbol.name for each in example.nodes if isinstance(each, Bind)}
    if not bound.isdisjoint(_names(n for each in example.results for n in each.shape)):
        raise TraceError("vmap: the shape of a result depends on data, so it cannot be stacked")
    copier = Copier(builder)
    copier.keeps_effects = True

    def trip(counter: Expr, *stacks: Node) -> list[Node]:
        rows = copier.inside(example, [builder.row(x, counter) for x in batches]).results(example)
        return [builder.with_row(x, counter, row) for x, row in zip(stacks, rows, strict=True)]

    empty = [builder.full((size, *builder.shape(x)), x.dtype) for x in example.results]
    return builder.loop(size, empty, trip) if size is not ZERO else empty


class _Batching(Copier):
    keeps_effects = True

    def __init__(
        self, builder: Builder, batched: set[Key], varying: dict[str, Bind], size: Expr
    ) -> None:
        super().__init__(builder)
        self.batched, self.varying, self.size = batched, varying, size

    def batch_of(self, node: Node) -> Node:
        if key_of(node) in self.batched:
            return self[node]
        return self.builder.broadcast(self[node], (self.size, *self.extents(node.shape)))

    def _as(self, node: Node, like: Key) -> Node:
        return self.batch_of(node) if like in self.batched else self[node]

    def _aligned(self, node: Node, rank: int) -> Node:
        """An operand that broadcasts to `rank` axes, and now to the batch as well."""
        missing = rank - len(node.shape)
        if key_of(node) not in self.batched or not missing:
            return self[node]
        shape = (self.size, *[ONE] * missing, *self.extents(node.shape))
        return self.builder.spread(self[node], shape, range(1, 1 + missing))

    def visit(self, node: Node) -> None:
        builder = self.builder
        if isinstance(node, Loop):
            parameters = node.body.parameters

            def trip(counter: Expr, *carried: Node) -> list[Node]:
                inner = self.on_trip(node, counter, carried)
                inner.run(node.body.nodes)
                return list(map(inner._as, node.body.results, parameters))

            initial = list(map(self._as, node.initial, parameters))
            self.set_outputs(node, builder.loop(self.trips(node), initial, trip, node.going))
        elif isinstance(node, Branch):

            def side(region: Region) -> list[Node]:
                inner = self.inside(region)
                inner.run(region.nodes)
                return [inner._as(each, (node, k)) for k, each in enumerate(region.results)]

            self.set_outputs(node, builder.branch(self[node.inputs[0]], regions_of(node), side))
        elif node not in self.batched:
            super().visit(node)
        elif isinstance(node, Assert):
            failed = builder.reduce("max", self[node.inputs[0]], [0])
            builder.place(changed(node, inputs=(failed,)))
        elif isinstance(node, Custom):
            self.values[node] = self._batched_rule(node)
        elif not isinstance(node, Bind):
            self.values[node] = builder.place(self._batched_node(node))

    def _batched_node(self, node: Node) -> Node:
        first, rank = node.inputs[0], len(domain_of(node))
        if isinstance(node, Scatter):
            inputs = [self.batch_of(x) for x in node.inputs[:2]]
        elif isinstance(node, CustomResult):
            inputs = [self.batch_of(first), self[node.inputs[1]]]
        else:
            inputs = [self[first]] if isinstance(node, Reindex | Reduce) else []
        inputs += [
            self._aligned(x, rank + len(getattr(node, "axes", ())))
            for x in node.inputs[len(inputs) :]
        ]
        fields: dict[str, object] = {"shape": (self.size, *self.extents(node.shape))}
        if isinstance(node, Reduce):
            fields["axes"] = tuple(k + 1 for k in node.axes)
        if isinstance(node, Scan):
            fields["axis"] = node.axis + 1
        node = changed(node, inputs=tuple(inputs), **fields)
        if not isinstance(node, Reindex | Scatter):
            return node
        example, *axes = axes_of(tuple(map(self.builder.sizes.resolve, domain_of(node))))
        renaming, tensors = self.renaming(node, axes), list(index_tensors_of(node))
        names = {name for each in expressions_of(node) for name in each.free}
        for name in sorted(names, key=lambda name: name.name):
            if name.name in self.varying:
                renaming[name] = operand(len(tensors))
                tensors.append(self._aligned(self.varying[name.name].inputs[0], rank))
        kept = node.inputs[: 1 + isinstance(node, Scatter)]
        node = changed(substituted(node, renaming), inputs=(*kept, *tensors))
        has_batch = isinstance(node, Scatter) or key_of(first) in self.batched
        return changed(node, indices=(example, *node.indices)) if has_batch else node

    def _batched_rule(self, node: Custom) -> Node:
        builder, rule = self.builder, node.pullback

        def pullback(*given: Node) -> Iterator[Node]:
            inner = self.inside(rule, given)
            inner.run(rule.nodes)
            for argument, gradient in zip(node.arguments, rule.results, strict=True):
                is_shared = argument not in self.batched
                yield builder.reduce("sum", inner.batch_of(gradient), [0] if is_shared else [])

        like = [builder.full((self.size, *self.extents(x.shape)), x.dtype) for x in rule.parameters]
        arguments = [self[each] for each in node.arguments]
        return builder.place(make_custom(arguments, builder.region(pullback, like), node.source))
