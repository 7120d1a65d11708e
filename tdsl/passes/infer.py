"""Shape inference: extents that the program demands to be equal become one expression."""

from __future__ import annotations

from functools import cache

from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Argument, Graph, Node, axes_of
from tdsl.ir.graph.rewriting import changed, domain_of, expressions_of, rewrite_graph, substituted


def infer_shapes(graph: Graph, sizes: Sizes) -> Graph:
    """Apply the equalities that tracing found to every shape, stride and expression."""
    resolve = cache(sizes.resolve)

    def rule(node: Node) -> Node:
        node = changed(node, shape=tuple(map(resolve, node.shape)))
        if isinstance(node, Argument):
            return changed(node, strides=tuple(map(resolve, node.strides)))
        names = {name for expr in expressions_of(node) for name in expr.free}
        if not names:
            return node
        axes = axes_of(domain_of(node))
        # An axis is known by its number: its extent changes, and it vanishes if that becomes 1.
        values = {n: axes[int(n.name[1:])] if n.op == "axis" else resolve(n) for n in names}
        return substituted(node, {old: new for old, new in values.items() if old is not new})

    return rewrite_graph(graph, rule)
