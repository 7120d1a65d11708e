"""Cutting a graph into Dask layers.

A layer runs one compiled op on each block. The graph is cut only where blocks have to meet: at a
reduction over a chunked axis, and where one position is picked from such an axis.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import dask.array as da
import numpy as np

from tdsl.dask.axes import Labels, label_axes
from tdsl.dask.blocks import Part, run_block
from tdsl.ir.expr.expression import ONE, ZERO
from tdsl.ir.graph.nodes import Argument, Check, Constant, Graph, Node, Reduce, Reindex
from tdsl.runtime.calls.recording import Options


def lazy_results(graph: Graph, arrays: Sequence[Any], options: Options) -> list[Any]:
    return _Stages(graph, dict(zip(graph.arguments, arrays, strict=True)), options).results()


class _Stages:
    def __init__(self, graph: Graph, given: dict[Node, Any], options: Options) -> None:
        self.graph, self.options = graph, options
        lazy = {node: x.chunks for node, x in given.items() if isinstance(x, da.Array)}
        self.labels, self.chunks = label_axes(graph, lazy)
        self.arrays: dict[Node, Any] = {}  # the nodes that layers start from
        self.picks: dict[Node, Reindex] = {}  # each with the same elements, read from a slice
        for node in graph.nodes:
            if isinstance(node, Argument | Constant):
                array = node.array if isinstance(node, Constant) else given[node]
                convert = da.rechunk if isinstance(array, da.Array) else da.from_array
                self.arrays[node] = convert(array, self.chunks_of(node))
            elif isinstance(node, Reduce) and self.grid_of(node.inputs[0]) != self.grid_of(node):
                self.arrays[node] = self.reduce(node)
            elif isinstance(node, Reindex) and any(self.picked_axes(node)):
                self.picks[node] = self.pick(node)

    def results(self) -> list[Any]:
        found: dict[Node, Any] = {}
        for grid in dict.fromkeys(map(self.grid_of, self.graph.results)):
            nodes = [node for node in self.graph.results if self.grid_of(node) == grid]
            found.update(zip(nodes, self.layer(nodes, grid, self.graph.checks), strict=True))
        return [found[node].copy() for node in self.graph.results]

    def grid_of(self, node: Node) -> frozenset[int]:
        return frozenset(label for label in self.labels[node] if label is not None)

    def chunks_of(self, node: Node) -> tuple[tuple[int, ...], ...]:
        pairs = zip(node.shape, self.labels[node], strict=True)
        return tuple((n.value,) if label is None else self.chunks[label] for n, label in pairs)

    def reduce(self, node: Reduce) -> Any:
        """Each block is reduced, and Dask combines the partial results in a tree."""
        source, combiner = node.inputs[0], node.combiner.removeprefix("arg")
        parts = [replace(node, combiner=combiner, inputs=(source,), dtype=node.compute)]
        parts += [replace(node)] if combiner != node.combiner else []
        self.labels |= dict.fromkeys(parts, self.labels[node])
        values, *positions = self.layer(parts, self.grid_of(source))
        axes = tuple(range(len(node.shape), values.ndim))
        if combiner in ("sum", "prod"):
            return getattr(values, combiner)(axes, dtype=values.dtype)
        best = getattr(values, combiner)(axes, keepdims=bool(positions))
        if not positions:
            return best
        is_best = (values == best) | (values != values)
        return da.where(is_best, positions[0], np.iinfo(np.int64).max).min(axes)

    def picked_axes(self, node: Reindex) -> list[bool]:
        pairs = zip(node.indices, self.labels[node.inputs[0]], strict=True)
        return [index.is_constant and label is not None for index, label in pairs]

    def pick(self, node: Reindex) -> Reindex:
        source, picked = node.inputs[0], self.picked_axes(node)
        # Under a mask that never holds, an index may be out of range.
        key = [
            slice(index.value % n.value, index.value % n.value + 1) if is_picked else slice(None)
            for index, n, is_picked in zip(node.indices, source.shape, picked, strict=True)
        ]

        def narrowed(items: Sequence[Any], replacement: Any) -> tuple[Any, ...]:
            return tuple(replacement if p else item for item, p in zip(items, picked, strict=True))

        leaf = Node(shape=narrowed(source.shape, ONE), dtype=source.dtype)
        self.arrays[leaf] = self.layer([source], self.grid_of(source))[0][tuple(key)]
        self.labels[leaf] = narrowed(self.labels[source], None)
        return replace(node, inputs=(leaf, *node.inputs[1:]), indices=narrowed(node.indices, ZERO))

    def layer(
        self, roots: Sequence[Node], grid: frozenset[int], checks: Sequence[Check] = ()
    ) -> list[Any]:
        """A Dask array for each root, with a last axis for each label that it reduces away."""
        part, arrays = self.part(roots, grid, checks)
        whole = itertools.count(len(self.chunks))

        def index_of(labels: Labels) -> list[int]:
            return [next(whole) if label is None else label for label in labels]

        inputs = [(array, index_of(part.labels[node])) for node, array in arrays.items()]
        inputs += [(_spans(self.chunks[label]), [label, next(whole)]) for label in part.grid]
        task = functools.partial(run_block, cloudpickle.dumps(part))
        tuples = _blockwise(task, part.grid, inputs, {}, np.dtype(object), self.graph.name)
        found = []
        for number, root in enumerate(roots):
            extra = sorted(grid - self.grid_of(root))
            chunks = dict(zip(index_of(self.labels[root]), self.chunks_of(root), strict=True))
            chunks |= {label: (1,) * len(self.chunks[label]) for label in extra}
            task = functools.partial(_result, number, len(extra))
            inputs = [(tuples, list(part.grid))]
            found.append(_blockwise(task, [*chunks], inputs, chunks, root.dtype.numpy, "result"))
        return found

    def part(
        self, roots: Sequence[Node], grid: frozenset[int], checks: Sequence[Check]
    ) -> tuple[Part, dict[Node, Any]]:
        """All that the roots need up to the nodes that are Dask arrays, and those arrays."""
        # A block checks its own indices where it can, so that it does not wait for the others.
        flags = [check.failed for check in checks]
        searches = [n for n in flags if isinstance(n, Reduce) and n.combiner == "max"]
        local: set[Node] = {n for n in searches if self.grid_of(n.inputs[0]) <= grid}
        local.difference_update(roots, *[node.inputs for node in self.graph.nodes])
        copies: dict[Node, Node] = {}
        leaves: dict[Node, Any] = {}
        nodes: list[Node] = []
        pending = [*roots, *flags]
        while pending:
            node = pending.pop()
            if node in copies:
                continue
            own = self.picks.get(node, node)
            if node in self.arrays and node not in local:
                copies[node] = Node(shape=node.shape, dtype=node.dtype)
                leaves[copies[node]] = self.arrays[node]
            elif missing := [each for each in own.inputs if each not in copies]:
                pending += [node, *missing]
            else:
                copies[node] = replace(own, inputs=tuple(copies[each] for each in own.inputs))
                nodes.append(copies[node])
        labels = {copy: self.labels[node] for node, copy in copies.items()}
        part = Part(
            self.graph.name,
            self.options,
            tuple(sorted(grid)),
            tuple(leaves),
            tuple(nodes),
            tuple(copies[node] for node in roots),
            tuple(replace(check, failed=copies[check.failed]) for check in checks),
            labels,
        )
        return part, leaves


def _spans(chunks: Sequence[int]) -> Any:
    """A row for each chunk: its start and its length."""
    return da.from_array(np.column_stack([np.cumsum(chunks) - chunks, chunks]), chunks=(1, 2))


def _result(number: int, extra_axes: int, results: Sequence[Any]) -> Any:
    return np.asarray(results[number])[(..., *[None] * extra_axes)]


def _blockwise(
    task: Any,
    index: Sequence[int],
    inputs: Sequence[tuple[Any, list[int]]],
    chunks: dict[int, tuple[int, ...]],
    dtype: np.dtype[Any],
    name: str,
) -> Any:
    known = {label for _, labels in inputs for label in labels}
    return da.blockwise(
        task,
        tuple(index),
        *[item for array, labels in inputs for item in (array, tuple(labels))],
        new_axes={label: lengths for label, lengths in chunks.items() if label not in known},
        adjust_chunks={label: lengths for label, lengths in chunks.items() if label in known},
        align_arrays=False,
        meta=np.empty((0,) * len(index), dtype),
        token=name,
    )
