"""Which axes of a graph can stay in chunks.

Axes that an operation walks in step share a label. A label is kept whole if some operation reads
across it. A reduction does not count as such, unless a result that it feeds still has the
axis, as in softmax.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TypeAlias

from tdsl.ir.expr.expression import ZERO
from tdsl.ir.graph.nodes import Graph, Node, Reduce, Reindex, Scan, Scatter, axes_of
from tdsl.ir.graph.rewriting import domain_of

Axis: TypeAlias = tuple[Node, int]
Chunks: TypeAlias = tuple[int, ...]
Labels: TypeAlias = tuple[int | None, ...]  # for each axis; None where it is whole


def label_axes(
    graph: Graph, given: Mapping[Node, tuple[Chunks, ...]]
) -> tuple[dict[Node, Labels], list[Chunks]]:
    """The labels of each node, and the chunks of each label, given the chunks of some arguments."""
    classes = _Classes()
    whole: list[Axis] = []
    for node in graph.nodes:
        for axis, other in _links(node):
            if other is None:
                whole.append(axis)
            else:
                classes.join(axis, other)
    broken = set(map(classes.find, whole))
    returned = {node: set(classes.of(node)) for node in graph.results}  # by what a node feeds
    for node in reversed(graph.nodes):
        own, later = classes.of(node), returned.get(node, set())
        broken.update(each for each in own if own.count(each) > 1)  # as in x + x.T
        if isinstance(node, Reduce):
            broken |= later.intersection(classes.of(node.inputs[0])).difference(own)
        for source in node.inputs:
            returned.setdefault(source, set()).update(later)

    finest: dict[Axis, Chunks] = {}
    for node, chunks in given.items():
        for each, lengths in zip(classes.of(node), chunks, strict=True):
            lengths = tuple(filter(None, lengths))
            if each not in broken and len(lengths) > max(len(finest.get(each, ())), 1):
                finest[each] = lengths
    numbers = {each: number for number, each in enumerate(finest)}
    labels = {node: tuple(map(numbers.get, classes.of(node))) for node in graph.nodes}
    return labels, list(finest.values())


def followed_axes(node: Reindex | Scatter) -> dict[int, int]:
    """For each axis of `inputs[0]` that is simply walked, the axis of the domain that walks it."""
    domain, indexed = domain_of(node), node.inputs[0].shape
    return {
        k: j
        for j, position in enumerate(axes_of(domain))
        for k, index in enumerate(node.indices)
        if index is position and position is not ZERO and domain[j] is indexed[k]
    }


def _links(node: Node) -> Iterator[tuple[Axis, Axis | None]]:
    """Pairs of axes that go in step, and with None, the axes that are needed whole."""
    rank = len(node.shape)
    if isinstance(node, Reduce):
        first, *others = node.inputs
        kept = [k for k in range(len(first.shape)) if k not in node.axes]
        yield from (((first, k), (node, j)) for j, k in enumerate(kept))
        yield from (((first, k), (each, k)) for each in others for k in range(len(first.shape)))
    elif isinstance(node, Reindex):
        source, followed = node.inputs[0], followed_axes(node)
        for k, index in enumerate(node.indices):
            if not index.is_constant:  # Dask itself can pick one position
                yield (source, k), (node, followed[k]) if k in followed else None
        yield from (((each, k), (node, k)) for each in node.inputs[1:] for k in range(rank))
    elif isinstance(node, Scatter):
        (base, update, *index_tensors), followed = node.inputs, followed_axes(node)
        for k in range(rank):
            yield (base, k), (node, k)
            yield (node, k), (update, followed[k]) if k in followed else None
        for j in range(len(update.shape)):
            yield from (((each, j), (update, j)) for each in index_tensors)
            if j not in followed.values():
                yield (update, j), None
    else:
        yield from (((each, k), (node, k)) for each in node.inputs for k in range(rank))
        if isinstance(node, Scan):
            yield (node, node.axis), None


class _Classes:
    """Disjoint sets of axes."""

    def __init__(self) -> None:
        self._parents: dict[Axis, Axis] = {}

    def find(self, axis: Axis) -> Axis:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = self._parents.get(parent, parent)
            axis = parent
        return axis

    def join(self, first: Axis, second: Axis) -> None:
        self._parents[self.find(second)] = self.find(first)

    def of(self, node: Node) -> list[Axis]:
        return [self.find((node, k)) for k in range(len(node.shape))]
