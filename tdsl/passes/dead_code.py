"""Removing what nothing needs: nodes, checks that cannot fail, and values carried in vain."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tdsl.ir.expr.expression import FALSE
from tdsl.ir.graph.nodes import Assert, Bind, Branch, Call, Graph, Iota, Loop, Node, Output, Region
from tdsl.ir.graph.regions import all_nodes, make_branch, make_loop, regions_of
from tdsl.ir.graph.rewriting import changed, expressions_of, roots_of, with_nodes


def without_dead_code(graph: Graph) -> Graph:
    graph = replace(graph, checks=tuple(c for c in graph.checks if not _is_false(c.failed)))
    nodes = list(all_nodes(graph.nodes))
    raising = [x for x in nodes if isinstance(x, Assert) and not _is_false(x.inputs[0])]
    calls = [x for x in nodes if isinstance(x, Call) and x.callee.has_effects]
    loops = {x for x in calls if x.callee.rows}  # which write all their values
    written = [x for x in nodes if isinstance(x, Output) and x.inputs[0] in loops]
    same = _unchanged(nodes)
    live, positions = _find_live(
        nodes, same, [*graph.arguments, *roots_of(graph), *raising, *calls, *written]
    )
    if not positions:
        return replace(graph, nodes=tuple(node for node in graph.nodes if node in live))
    new: dict[Node, Node] = {}

    def pruned(nodes: Sequence[Node]) -> tuple[Node, ...]:
        kept = [node for node in nodes if node in live]
        for node in kept:
            new[node] = new[same[node]] if node in same else rebuilt(node)
        return tuple(new[node] for node in kept if node not in same)

    def picked(nodes: Sequence[Node], owner: Node) -> tuple[Any, ...]:
        return tuple(new[each] for k, each in enumerate(nodes) if k in positions[owner])

    def rebuilt(node: Node) -> Node:
        regions = []
        for region in regions_of(node):
            inside = pruned(region.nodes)
            regions.append(
                Region(picked(region.parameters, node), inside, picked(region.results, node))
            )
        if isinstance(node, Loop):
            going = None if node.going is None else sorted(positions[node]).index(node.going)
            initial = picked(node.initial, node)
            return make_loop(node.counter, initial, regions[0], going, node.source)
        if isinstance(node, Branch):
            return make_branch(new[node.inputs[0]], regions[0], regions[1], node.source)
        inputs = tuple([new[each] for each in node.inputs])
        if isinstance(node, Output) and node.inputs[0] in positions:
            position = sorted(positions[node.inputs[0]]).index(node.position)
            return changed(node, inputs=inputs, position=position)
        return changed(node, inputs=inputs)

    return with_nodes(graph, pruned(graph.nodes), new)


def _is_false(node: Node) -> bool:
    return isinstance(node, Iota) and node.value is FALSE


def _unchanged(nodes: Sequence[Node]) -> dict[Node, Node]:
    """What is only passed through a loop or a branch, with the value that it always has."""
    same: dict[Node, Node] = {}
    passed: dict[tuple[Node, int], Node] = {}

    def resolved(node: Node) -> Node:
        return resolved(same[node]) if node in same else node

    for node in nodes:
        if isinstance(node, Output) and (key := (node.inputs[0], node.position)) in passed:
            same[node] = passed[key]
        elif isinstance(node, Loop):
            for k, parameter in enumerate(node.body.parameters):
                if resolved(node.body.results[k]) is parameter and k != node.going:
                    same[parameter] = passed[node, k] = node.initial[k]
        elif isinstance(node, Branch):
            for k, pair in enumerate(zip(node.if_true.results, node.if_false.results, strict=True)):
                if resolved(pair[0]) is resolved(pair[1]):
                    passed[node, k] = resolved(pair[0])
    return same


def _find_live(
    nodes: Sequence[Node], same: dict[Node, Node], roots: Iterable[Node]
) -> tuple[set[Node], dict[Node, set[int]]]:
    """The nodes that the roots need, and which values of each loop and branch."""
    positions: dict[Node, set[int]] = {node: set() for node in nodes if regions_of(node)}
    owners = {x: node for node in positions for each in regions_of(node) for x in each.nodes}
    binds = {node.symbol.name: node for node in nodes if isinstance(node, Bind)}
    live: set[Node] = set()
    pending = list(roots)

    def need(owner: Node, position: int) -> None:
        if position not in positions[owner]:
            positions[owner].add(position)
            pending.extend(region.results[position] for region in regions_of(owner))
            if isinstance(owner, Loop):
                pending.extend([owner.initial[position], owner.body.parameters[position]])

    while pending:
        if (node := pending.pop()) in live:
            continue
        live.add(node)
        if node in same:
            pending.append(same[node])
            continue
        pending += (
            node.inputs[: int(isinstance(node, Branch))] if node in positions else node.inputs
        )
        if owner := owners.get(node):
            pending.append(owner)
            if isinstance(owner, Loop) and node in owner.body.parameters:
                need(owner, owner.body.nodes.index(node))
        if isinstance(node, Output) and node.inputs[0] in positions:
            need(node.inputs[0], node.position)
        if isinstance(node, Loop) and node.going is not None:
            need(node, node.going)
        if binds:
            names = {name.name for x in (*node.shape, *expressions_of(node)) for name in x.free}
            pending += [binds[name] for name in names & binds.keys()]
    return live, positions
