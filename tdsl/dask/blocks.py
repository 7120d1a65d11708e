"""A part of a graph, narrowed to one block. This is what runs on the workers."""

from __future__ import annotations

import functools
import pickle
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tdsl.dask.axes import Labels, followed_axes
from tdsl.ir.errors import ShapeError
from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.ir.graph.nodes import Check, Node, Reindex, Scatter, axes_of
from tdsl.ir.graph.rewriting import changed, domain_of, substituted
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.shapes import equate, extent, integer
from tdsl.lang.tracer.tensor import Tensor
from tdsl.runtime.calls.recording import Options
from tdsl.runtime.op import Op

_MOST_OPS = 256
_lock = threading.Lock()


@dataclass(frozen=True)
class Part:
    """Its nodes have the whole shapes, so `x.shape` and positions mean what the user meant."""

    name: str
    options: Options
    grid: tuple[int, ...]  # the labels along which there are blocks
    leaves: tuple[Node, ...]  # the nodes whose blocks are passed in
    nodes: tuple[Node, ...]
    results: tuple[Node, ...]
    checks: tuple[Check, ...]
    labels: Mapping[Node, Labels]

    def trace(self, blocks: Sequence[Tensor], spans: Sequence[Any]) -> tuple[Tensor, ...]:
        starts = {label: integer(span[0]) for label, span in zip(self.grid, spans, strict=True)}
        lengths = {label: extent(span[1]) for label, span in zip(self.grid, spans, strict=True)}

        def shape_of(node: Node) -> tuple[Expr, ...]:
            pairs = zip(node.shape, self.labels[node], strict=True)
            return tuple(n if label is None else integer(lengths[label]) for n, label in pairs)

        new = {leaf: block.node for leaf, block in zip(self.leaves, blocks, strict=True)}
        for leaf, block in zip(self.leaves, blocks, strict=True):
            if block.element is not leaf.dtype or not (
                block.ndim == len(leaf.shape) and all(map(equate, block.extents, shape_of(leaf)))
            ):
                raise ShapeError(f"{self.name}: a block is not as its Dask array describes it")
        for node in self.nodes:
            domain = node.inputs[1] if isinstance(node, Scatter) else node
            local = axes_of(shape_of(domain))
            positions = {
                old: position + starts.get(label, 0)  # type: ignore[arg-type]
                for old, position, label in zip(
                    axes_of(domain_of(node)), local, self.labels[domain], strict=True
                )
                if old is not ZERO
            }
            moved = substituted(node, positions)
            if isinstance(node, Reindex | Scatter):
                assert isinstance(moved, Reindex | Scatter)
                walked = {k: local[j] for k, j in followed_axes(node).items()}
                chunked = self.labels[node.inputs[0]]
                indices = [
                    index if chunked[k] is None else walked[k]
                    for k, index in enumerate(moved.indices)
                ]
                moved = changed(moved, indices=tuple(indices))
            inputs = tuple(new[each] for each in node.inputs)
            new[node] = changed(moved, shape=shape_of(node), inputs=inputs)
            current().nodes.append(new[node])
        current().checks += [Check(new[c.failed], c.error, c.message) for c in self.checks]
        return tuple(Tensor(new[node]) for node in self.results)


def run_block(pickled: bytes, *arguments: Any) -> Any:
    """The arguments are a block of each leaf, and then each label's start and length."""
    with _lock:  # so that the threads of a worker share one op, which compiles once
        op, leaf_count = _load(pickled)
    values = list(map(_only, arguments))
    return op(tuple(values[:leaf_count]), tuple(tuple(x[0].tolist()) for x in values[leaf_count:]))


def _only(block: Any) -> Any:
    """Dask wraps a block in a list for each axis that is not an axis of the grid."""
    while isinstance(block, list):
        (block,) = block
    return block


@functools.lru_cache(_MOST_OPS)
def _load(pickled: bytes) -> tuple[Op, int]:
    part = pickle.loads(pickled)

    def block(blocks: Any, spans: Any) -> Any:
        return part.trace(blocks, spans)

    block.__name__ = block.__qualname__ = part.name
    return Op(block, part.options), len(part.leaves)
