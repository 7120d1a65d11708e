"""Activity analysis: the nodes through which a derivative flows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tdsl.ir.dtypes import BOOL
from tdsl.ir.graph.nodes import (
    Branch,
    Loop,
    Map,
    Matmul,
    Node,
    Output,
    Reduce,
    Reindex,
    Scan,
    Scatter,
)
from tdsl.ir.graph.regions import all_nodes, regions_of
from tdsl.passes.transforms.builder import Builder
from tdsl.passes.transforms.copying import Key, key_of
from tdsl.passes.transforms.markers import Custom, Stopped
from tdsl.passes.transforms.shifts import cancelling_shifts

_PIECEWISE_CONSTANT = {"floor", "ceil", "trunc", "rint", "sign", "floor_divide"}
_TENSORS = Map | Reindex | Reduce | Scan | Scatter | Matmul | Output


class Activity:
    """A node is active if it varies with one of `inputs`, and one of `outputs` varies with it."""

    def __init__(
        self,
        builder: Builder,
        nodes: Sequence[Node],
        inputs: Iterable[Node],
        outputs: Sequence[Node],
    ) -> None:
        sources = dict(x for node in all_nodes(nodes) for x in links_of(node, varies_with(node)))
        sources |= {each: [] for each in cancelling_shifts(builder, nodes, outputs)}
        self._active = reached(inputs, users_of(sources.items())) & reached(outputs, sources)
        customs = [each for each in self._active if isinstance(each, Custom)]
        self.unstopped = {argument for each in customs for argument in each.arguments}

    def __contains__(self, node: Node) -> bool:
        if isinstance(node, Loop | Branch):
            return bool(self.positions(node))
        return key_of(node) in self._active

    def positions(self, control: Loop | Branch) -> list[int]:
        """Of the active values that a loop carries, or a branch gives."""
        if isinstance(control, Loop):
            return [k for k, each in enumerate(control.body.parameters) if each in self._active]
        return [k for k in range(len(control.if_true.results)) if (control, k) in self._active]


def varying_nodes(nodes: Sequence[Node], inputs: Iterable[Node]) -> set[Key]:
    """All that varies with one of `inputs`."""
    return reached(
        inputs, users_of(x for node in all_nodes(nodes) for x in links_of(node, varies_with(node)))
    )


def users_of(links: Iterable[tuple[Key, list[Key]]]) -> dict[Key, list[Key]]:
    users: dict[Key, list[Key]] = defaultdict(list)
    for user, sources in links:
        for source in sources:
            users[source].append(user)
    return users


def links_of(node: Node, inputs: Sequence[Node]) -> Iterator[tuple[Key, list[Key]]]:
    """Each value that `node` makes, and those that it comes from: `inputs`, or a region's."""
    if isinstance(node, Loop):
        carried = zip(node.body.parameters, node.initial, node.body.results, strict=True)
        for k, (parameter, initial, result) in enumerate(carried):
            yield (node, k), [parameter]
            yield parameter, [key_of(initial), key_of(result)]
    elif isinstance(node, Branch):
        for k, results in enumerate(zip(*[x.results for x in regions_of(node)], strict=True)):
            yield (node, k), list(map(key_of, results))
    elif not (isinstance(node, Output) and regions_of(node.inputs[0])):
        yield key_of(node), list(map(key_of, inputs))


def varies_with(node: Node) -> Sequence[Node]:
    """An integer is constant between its jumps, unless it is made of a float's bits."""
    if isinstance(node, Custom):
        return [each.inputs[0] for each in node.arguments]
    if isinstance(node, Stopped) or (node.dtype is BOOL and isinstance(node, _TENSORS)):
        return ()
    if isinstance(node, Reindex | Scatter):
        return node.inputs[: 1 + isinstance(node, Scatter)]
    if isinstance(node, Map) and node.op in _PIECEWISE_CONSTANT:
        return ()
    if node.dtype.kind in "iu" and not (isinstance(node, Map) and node.op == "bitcast"):
        return [each for each in node.inputs if each.dtype.kind in "iu"]
    return node.inputs


def reached(roots: Iterable[Node], edges: Mapping[Key, list[Key]]) -> set[Key]:
    found: set[Key] = set()
    pending = list(map(key_of, roots))
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += edges.get(each, ())
    return found
