"""Type promotion: every conversion that an operation implies becomes a cast of its own."""

from __future__ import annotations

from tdsl.ir.combiners import COMBINERS
from tdsl.ir.dtypes import BOOL, DType
from tdsl.ir.graph import Graph, Map, Matmul, Node, Reduce, Scan, Source
from tdsl.ir.rewriting import changed, rewrite_graph
from tdsl.ir.scalar_ops import SCALAR_OPS, ScalarFunction
from tdsl.ir.sizes import Sizes

Arithmetic = Map | Reduce | Scan | Matmul


def promote_types(graph: Graph, sizes: Sizes) -> Graph:
    """Cast operands to the type that each operation computes in, and its result to its dtype."""
    return rewrite_graph(graph, _promote)


def operand_dtypes(node: Arithmetic) -> tuple[DType, ...]:
    """The dtypes that the operation computes on."""
    if isinstance(node, Map):
        return node.compute
    if isinstance(node, Matmul):
        return node.compute, node.compute
    return tuple(part.dtype for part in COMBINERS[node.combiner].identity(node.compute))


def natural_dtype(node: Arithmetic) -> DType:
    """What the operation gives when no conversion follows it."""
    if isinstance(node, Map):
        if isinstance(node.op, ScalarFunction):
            return node.op.result
        if node.op in ("cast", "bitcast"):
            return node.dtype
        if SCALAR_OPS[node.op].is_predicate:
            return BOOL
    return operand_dtypes(node)[-1]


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
