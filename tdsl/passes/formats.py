"""The layout and memory of each tensor in a graph whose arguments are stored on a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.dtypes import BFLOAT16, FLOAT32
from tdsl.ir.expr.expression import ONE
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import (
    Argument,
    Assert,
    Bind,
    Branch,
    Cut,
    Graph,
    Loop,
    Map,
    Matmul,
    Node,
    Reindex,
    Scatter,
    axes_of,
)
from tdsl.ir.graph.regions import all_nodes
from tdsl.ir.graph.rewriting import changed, rewrite_graph
from tdsl.ir.specs import BlockFloat, TensorSpec
from tdsl.passes.dead_code import without_dead_code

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


def _blocks(node: Node) -> BlockFloat | None:
    return node.home.blocks if isinstance(node, Cut) and node.home else None


def _is_float(spec: TensorSpec) -> bool:
    return isinstance(spec.dtype, BlockFloat) or spec.dtype.kind not in "biu"


def result_formats(graph: Graph) -> tuple[TensorSpec, ...]:
    """How each result is stored, if any argument is.

    A tensor has tile layout if an operand has, the memory of its first sharded operand or else of
    its first, and a block-float dtype if all its floating-point operands have that one. A result
    of `astype` has the block float that was asked for.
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
        dtype = found.dtype if keeps_dtype else node.dtype.numpy
        if blocks := _blocks(node):
            dtype, found = blocks, replace(found, layout="tile")
        formats.append(replace(found, shape=(), dtype=dtype))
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


def round_when_stored(graph: Graph, formats: Sequence[TensorSpec]) -> Graph:
    """A device rounds to a block float as it writes one, so the arithmetic for that can go.

    It stays where the tensor cannot be pages of its own: in a program with control flow, if it is
    updated in place, or if it has a single column. That tensor is then stored as bfloat16.
    """
    if not any(isinstance(node, Cut) for node in all_nodes(graph.nodes)):
        return graph
    has_control = any(isinstance(node, Loop | Branch | Bind | Assert) for node in graph.nodes)
    updated = {node.inputs[0] for node in graph.nodes if isinstance(node, Scatter)}
    originals = iter(graph.nodes)

    def rule(node: Node) -> Node:
        is_free = not has_control and next(originals) not in updated
        if not isinstance(node, Cut) or node.home is None:
            return node
        home = node.home
        if home.split is not None:  # a buffer leaves out the axes of length 1
            later = sum(length is not ONE for length in node.shape[home.split :])
            home = replace(home, split=None if node.shape[home.split] is ONE else -later)
        value = _unrounded(node) if home.blocks and is_free else None
        if value is None or (ONE, *node.shape)[-1] is ONE:
            return changed(node, home=replace(home, blocks=None))
        cut = changed(node, inputs=(value,), dtype=value.dtype, home=home)
        if value.dtype is BFLOAT16:
            return cut
        like = {"shape": node.shape, "dtype": BFLOAT16, "source": node.source}
        return Map(op="cast", compute=(FLOAT32,), inputs=(cut,), **like)  # type: ignore[arg-type]

    new = rewrite_graph(graph, rule)
    # A result in that very format needs no copy.
    results = [
        node.inputs[0] if _is_cast(node) and _blocks(node.inputs[0]) is spec.dtype else node
        for node, spec in zip(new.results, formats, strict=False)
    ]
    return without_dead_code(replace(new, results=tuple(results) or new.results))


def _is_cast(node: Node) -> bool:
    return isinstance(node, Map) and node.op == "cast"


def _unrounded(node: Node) -> Node | None:
    """What `astype` was given, unless folding has changed the nodes that it made."""
    (node,) = node.inputs
    for op, operand in (("cast", 0), ("where", 1), ("add", 0)):
        if not isinstance(node, Map) or node.op != op:
            return None
        node = node.inputs[operand]
    return node.inputs[0] if _is_cast(node) and node.inputs[0].dtype is BFLOAT16 else node
