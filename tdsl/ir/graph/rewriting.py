"""What the passes over the graph have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from tdsl.ir.expr.algebra import substitute_all
from tdsl.ir.expr.expression import Expr
from tdsl.ir.graph.nodes import (
    Bind,
    Branch,
    Graph,
    Iota,
    Loop,
    Node,
    Region,
    Reindex,
    Scatter,
    Shape,
    Update,
)
from tdsl.ir.graph.regions import make_branch, make_loop, regions_of

AnyNode = TypeVar("AnyNode", bound=Node)


def changed(node: AnyNode, **fields: Any) -> AnyNode:
    """`node` with other fields; `node` itself if they are the same."""
    if all(getattr(node, name) == value for name, value in fields.items()):
        return node
    return type(node)(**{**vars(node), **fields})


def rewrite_graph(
    graph: Graph,
    rule: Callable[[Node], Node],
    scope: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Graph:
    """Replace each node, its inputs and regions already replaced, by what `rule` returns for it.

    Nodes that the rule builds on the way take their place just before the one that it returns.
    Each region is rewritten within a `scope()`.
    """
    new: dict[Node, Any] = {}
    placed: set[Node] = set()

    def rewrite_region(region: Region) -> Region:
        with scope():
            nodes = rewrite_nodes(region.nodes)
        parameters, results = (
            tuple(map(new.__getitem__, x)) for x in (region.parameters, region.results)
        )
        return Region(parameters, nodes, results)

    def with_new_inputs(node: Node) -> Node:
        inputs = tuple([new[each] for each in node.inputs])
        if isinstance(node, Loop):
            body, initial = rewrite_region(node.body), inputs[: len(node.initial)]
            return make_loop(node.counter, initial, body, node.going, node.source)
        if isinstance(node, Branch):
            if_true, if_false = (rewrite_region(each) for each in regions_of(node))
            return make_branch(inputs[0], if_true, if_false, node.source)
        return changed(node, inputs=inputs)

    def rewrite_nodes(nodes: Iterable[Node]) -> tuple[Node, ...]:
        order = []
        for node in nodes:
            new[node] = rule(with_new_inputs(node))
            pending = [new[node]]
            while pending:
                if missing := [each for each in pending[-1].inputs if each not in placed]:
                    pending.append(missing[0])
                elif (ready := pending.pop()) not in placed:
                    placed.add(ready)
                    order.append(ready)
        return tuple(order)

    return with_nodes(graph, rewrite_nodes(graph.nodes), new)


def with_nodes(graph: Graph, nodes: tuple[Node, ...], new: Mapping[Node, Any]) -> Graph:
    """The graph over other nodes, of which `new` gives the one that stands for each of its own."""
    return Graph(
        graph.name,
        tuple(new[argument] for argument in graph.arguments),
        nodes,
        tuple(new[result] for result in graph.results),
        tuple(Update(new[update.argument], new[update.value]) for update in graph.updates),
        tuple(replace(check, failed=new[check.failed]) for check in graph.checks),
        graph.any_order,
    )


def roots_of(graph: Graph) -> list[Node]:
    """The nodes whose values the caller sees."""
    updated = [update.value for update in graph.updates]
    return [*graph.results, *updated, *(check.failed for check in graph.checks)]


def domain_of(node: Node) -> Shape:
    """The shape whose axes the node's expressions are written in."""
    return node.inputs[1].shape if isinstance(node, Scatter) else node.shape


def index_tensors_of(node: Reindex | Scatter) -> tuple[Node, ...]:
    return node.inputs[2 if isinstance(node, Scatter) else 1 :]


def expressions_of(node: Node) -> tuple[Expr, ...]:
    if isinstance(node, Iota):
        return (node.value,)
    if isinstance(node, Loop | Bind):
        return (node.counter if isinstance(node, Loop) else node.symbol,)
    if isinstance(node, Reindex) and node.fill is not None:
        return (node.mask, *node.indices, node.fill)
    return (node.mask, *node.indices) if isinstance(node, Reindex | Scatter) else ()


def substituted(node: AnyNode, values: Mapping[Expr, Expr]) -> AnyNode:
    """`node` with names replaced in its expressions."""
    new = substitute_all(expressions_of(node), values)
    if isinstance(node, Iota):
        return changed(node, value=new[0])
    if isinstance(node, Loop | Bind):
        return changed(node, **{"counter" if isinstance(node, Loop) else "symbol": new[0]})
    if isinstance(node, Reindex) and node.fill is not None:
        return changed(node, mask=new[0], indices=tuple(new[1:-1]), fill=new[-1])
    return changed(node, mask=new[0], indices=tuple(new[1:])) if new else node
