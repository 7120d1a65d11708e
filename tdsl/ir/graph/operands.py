"""The dtypes and shapes that each node wants of its operands."""

from __future__ import annotations

from tdsl.ir.dtypes import BOOL, DType
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import ONE
from tdsl.ir.expr.scalar_ops import SCALAR_OPS, ScalarFunction
from tdsl.ir.graph.nodes import (
    CONVERSIONS,
    Map,
    Matmul,
    Node,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Shape,
)
from tdsl.ir.graph.rewriting import domain_of, index_tensors_of

Arithmetic = Map | Reduce | Scan | Matmul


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
        if node.op in CONVERSIONS:
            return node.dtype
        if SCALAR_OPS[node.op].is_predicate:
            return BOOL
    return operand_dtypes(node)[-1]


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
