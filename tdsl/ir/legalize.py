"""Broadcast legalization: every operand gets exactly the shape that its operation works over."""

from __future__ import annotations

from tdsl.ir.expr import ONE, ZERO, Expr
from tdsl.ir.graph import Graph, Map, Matmul, Node, Reduce, Reindex, Scan, Scatter, Shape, axes_of
from tdsl.ir.rewriting import changed, domain_of, index_tensors_of, rewrite_graph
from tdsl.ir.sizes import Sizes


def legalize_broadcasts(graph: Graph, sizes: Sizes) -> Graph:
    """Make each broadcast explicit, as an index map and never as a copy."""

    def position(extent: Expr, wanted: Expr, axis: Expr) -> Expr:
        # Extents like `n // 2` can be 1, or equal to each other, by a guard alone.
        repeats = extent is not wanted and sizes.hint(extent) == 1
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


def operand_shapes(node: Node) -> list[Shape]:
    """The shape that each input of `node` has once it is legal."""
    if isinstance(node, Map | Scan):
        return [node.shape] * len(node.inputs)
    if isinstance(node, Reduce):
        shape = list(node.shape)
        rank = len(shape) + len(node.axes)
        for axis in node.axes:
            extents = (x.shape[axis - rank] for x in node.inputs if len(x.shape) >= rank - axis)
            shape.insert(axis, next((extent for extent in extents if extent is not ONE), ONE))
        return [tuple(shape)] * len(node.inputs)
    if isinstance(node, Matmul):
        *batch, rows, columns = node.shape
        inner = node.inputs[0].shape[-1]
        return [(*batch, rows, inner), (*batch, inner, columns)]
    shapes = [each.shape for each in node.inputs]
    if isinstance(node, Reindex | Scatter) and (count := len(index_tensors_of(node))):
        shapes[-count:] = [domain_of(node)] * count
    return shapes
