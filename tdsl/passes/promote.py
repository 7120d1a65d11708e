"""Type promotion: every conversion that an operation implies becomes a cast of its own."""

from __future__ import annotations

from tdsl.ir.dtypes import DType
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Graph, Map, Node, Source
from tdsl.ir.graph.operands import Arithmetic, natural_dtype, operand_dtypes
from tdsl.ir.graph.rewriting import changed, rewrite_graph


def promote_types(graph: Graph, sizes: Sizes) -> Graph:
    """Cast operands to the type that each operation computes in, and its result to its dtype."""
    return rewrite_graph(graph, _promote)


def _promote(node: Node) -> Node:
    if not isinstance(node, Arithmetic):
        return node
    wanted = zip(node.inputs, operand_dtypes(node), strict=True)
    inputs = tuple([_cast(each, dtype, node.source) for each, dtype in wanted])
    return _cast(changed(node, inputs=inputs, dtype=natural_dtype(node)), node.dtype, node.source)


def _cast(node: Node, dtype: DType, source: Source | None) -> Node:
    if node.dtype is dtype:
        return node
    return Map(
        op="cast",
        compute=(node.dtype,),
        inputs=(node,),
        shape=node.shape,
        dtype=dtype,
        source=source,
    )
