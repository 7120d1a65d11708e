"""Broadcast legalization: every operand gets exactly the shape that its operation works over."""

from __future__ import annotations

from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import (
    Graph,
    Node,
    Reindex,
    Shape,
    axes_of,
)
from tdsl.ir.graph.operands import operand_shapes
from tdsl.ir.graph.rewriting import changed, rewrite_graph


def legalize_broadcasts(graph: Graph, sizes: Sizes) -> Graph:
    """Make each broadcast explicit, as an index map and never as a copy."""

    def position(extent: Expr, wanted: Expr, axis: Expr) -> Expr:
        # Extents like `n // 2` can be 1, or equal to each other, by a guard alone.
        repeats = extent is not wanted and not extent.is_dynamic and sizes.hint(extent) == 1
        return ZERO if repeats and sizes.decide(extent.equals(1)) else axis

    def broadcast(each: Node, shape: Shape, user: Node) -> Node:
        if each.shape == shape:
            return each
        first = len(shape) - len(each.shape)
        return Reindex(
            name="broadcast",
            indices=tuple(map(position, each.shape, shape[first:], axes_of(shape)[first:])),
            inputs=(each,),
            shape=shape,
            dtype=each.dtype,
            source=user.source,
        )

    def rule(node: Node) -> Node:
        wanted = zip(node.inputs, operand_shapes(node), strict=True)
        return changed(node, inputs=tuple([broadcast(each, shape, node) for each, shape in wanted]))

    return rewrite_graph(graph, rule)
