"""The layout and memory of each tensor in a graph whose arguments are stored on a device."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.dtypes import BFLOAT16
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Argument, Graph, Map, Matmul, Node, Reindex, axes_of
from tdsl.ir.graph.rewriting import changed, rewrite_graph
from tdsl.ir.specs import BlockFloat, TensorSpec

# A format is a TensorSpec whose shape means nothing, nor its dtype unless that is a block float.
Formats = dict[Node, TensorSpec]


def is_stored(graph: Graph) -> bool:
    return any(each.stored for each in graph.arguments)


def _format_of(node: Node, known: Formats) -> TensorSpec | None:
    if isinstance(node, Argument):
        return node.stored or (TensorSpec((), node.dtype.numpy) if node.shape else None)
    operands = [known[each] for each in node.inputs if each in known]
    if not operands:
        return None
    first = operands[0]
    memory = next((each.memory for each in operands if each.memory.is_sharded), first.memory)
    layout = "tile" if any(each.layout == "tile" for each in operands) else "row_major"
    floats = [each.dtype for each in operands if _is_float(each)]
    dtype = floats[0] if len(set(floats)) == 1 else node.dtype.numpy
    return TensorSpec((), dtype, layout, memory)


def _is_float(spec: TensorSpec) -> bool:
    return isinstance(spec.dtype, BlockFloat) or spec.dtype.kind not in "biu"


def result_formats(graph: Graph) -> tuple[TensorSpec, ...]:
    """How each result is stored, if any argument is.

    A tensor has tile layout if an operand has, the memory of its first sharded operand or else of
    its first, and a block-float dtype if all its floating-point operands have that one.
    """
    if not is_stored(graph):
        return ()
    known: Formats = {}
    for node in graph.nodes:
        if found := _format_of(node, known):
            known[node] = found
    default = next(each.stored for each in graph.arguments if each.stored)
    formats = []
    for node in graph.results:
        found = known.get(node, default)
        keeps_dtype = node.dtype is BFLOAT16 and isinstance(found.dtype, BlockFloat)
        formats.append(
            replace(found, shape=(), dtype=found.dtype if keeps_dtype else node.dtype.numpy)
        )
    return tuple(formats)


def insert_conversions(graph: Graph, sizes: Sizes) -> Graph:
    """Bring each operand of an elementwise operation or a product to the format of its result."""
    if not is_stored(graph):
        return graph
    known: Formats = {}

    def converted(operand: Node, user: Node, wanted: TensorSpec) -> Node:
        has = known.get(operand, wanted)
        # A product's operands are sent to the cores that need them wherever they lie.
        moves = isinstance(user, Map) and wanted.memory.is_sharded and has.memory != wanted.memory
        for name, needed in (("layout", has.layout != wanted.layout), ("sharding", moves)):
            if needed:
                operand = Reindex(
                    name=f"convert_{name}",
                    indices=axes_of(operand.shape),
                    inputs=(operand,),
                    shape=operand.shape,
                    dtype=operand.dtype,
                    source=user.source,
                )
        return operand

    def rule(node: Node) -> Node:
        if (wanted := _format_of(node, known)) is None:
            return node
        if isinstance(node, Map | Matmul):
            node = changed(node, inputs=tuple(converted(x, node, wanted) for x in node.inputs))
        known[node] = wanted
        return node

    return rewrite_graph(graph, rule)
