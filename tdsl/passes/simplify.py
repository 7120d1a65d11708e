"""Constant folding, common subexpressions and dead code. Every rule keeps a result's exact bits."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr.algebra import cast, substitute, where
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import FALSE, TRUE, Expr, constant
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.folding import fold_map
from tdsl.ir.graph.nodes import (
    Argument,
    Branch,
    Carried,
    Constant,
    Cut,
    Graph,
    Iota,
    Loop,
    Map,
    Matmul,
    Node,
    Reduce,
    Reindex,
    Scatter,
    Stack,
    axes_of,
    operand,
)
from tdsl.ir.graph.rewriting import (
    changed,
    expressions_of,
    index_tensors_of,
    rewrite_graph,
    substituted,
)
from tdsl.passes.dead_code import without_dead_code

Indexed = TypeVar("Indexed", Reindex, Scatter)


def simplify_graph(graph: Graph, sizes: Sizes) -> Graph:
    """Simplify a legalized graph. A result may become an argument, or equal to another result."""
    known: ChainMap[tuple[object, ...], Node] = ChainMap()

    def rule(node: Node) -> Node:
        node = _fold(node)
        # Each Scatter may stand for a write to different memory.
        if isinstance(node, Argument | Scatter | Carried | Stack | Loop | Branch):
            return node
        return known.setdefault(_identity(node), node)

    @contextmanager
    def scope() -> Iterator[None]:
        known.maps.insert(0, {})
        yield
        del known.maps[0]

    return without_dead_code(rewrite_graph(graph, rule, scope))


def expand_composites(graph: Graph, sizes: Sizes) -> Graph:
    """Write each Matmul of a legalized graph as a sum of products over [..., m, n, k]."""
    return rewrite_graph(graph, lambda node: _expand(node) if isinstance(node, Matmul) else node)


def _expand(node: Matmul) -> Node:
    shape = (*node.shape, node.inputs[0].shape[-1])
    *batch, row, column, inner = axes_of(shape)
    dtype, source = node.compute, node.source
    factors = tuple(
        Reindex(name="broadcast", indices=at, inputs=(x,), shape=shape, dtype=dtype, source=source)
        for x, at in zip(node.inputs, [(*batch, row, inner), (*batch, inner, column)], strict=True)
    )
    op, combiner = ("bitwise_and", "max") if dtype is BOOL else ("multiply", "sum")
    products = Map(
        op=op, compute=(dtype, dtype), inputs=factors, shape=shape, dtype=dtype, source=source
    )
    return Reduce(
        combiner=combiner,
        axes=(len(node.shape),),
        compute=dtype,
        is_product=True,
        inputs=(products,),
        shape=node.shape,
        dtype=dtype,
        source=source,
    )


def _identity(node: Node) -> tuple[object, ...]:
    if isinstance(node, Constant):
        return id(node.array), node.shape
    return type(node), *[value for key, value in vars(node).items() if key != "source"]


def _fold(node: Node) -> Node:
    if isinstance(node, Map):
        return _fold_map(node)
    if isinstance(node, Reindex) and not isinstance(node, Cut):
        return _fold_reindex(_inline_index_tensors(node))
    if isinstance(node, Scatter):
        return _inline_index_tensors(node)
    if isinstance(node, Reduce):
        return _fold_reduce(node)
    if isinstance(node, Constant) and node.array.size == 1:
        return _iota(node, constant(node.array.item(), node.dtype))
    return node


def _iota(node: Node, value: Expr) -> Iota:
    return Iota(value=value, shape=node.shape, dtype=node.dtype, source=node.source)


def _fold_map(node: Map) -> Node:
    first = node.inputs[0]
    if node.op in ("cast", "bitcast") and first.dtype is node.dtype:
        return first
    if node.op == "where" and isinstance(first, Iota) and first.value.is_constant:
        return node.inputs[1 if first.value is TRUE else 2]
    values = [each.value for each in node.inputs if isinstance(each, Iota)]
    folded = fold_map(node.op, values, node.dtype) if len(values) == len(node.inputs) else None
    return node if folded is None else _iota(node, folded)


def _fold_reduce(node: Reduce) -> Node:
    last = node.inputs[-1]
    if not node.axes:
        return last
    if isinstance(last, Iota) and (last.value,) == COMBINERS[node.combiner].identity(node.compute):
        return _iota(node, last.value)
    return node


def _inline_index_tensors(node: Indexed) -> Indexed:
    """Put index tensors that are functions of position into the expressions."""
    # A Scatter without index tensors promises that positions do not repeat.
    if isinstance(node, Scatter) and node.combiner is None:
        return node
    tensors: tuple[Node, ...] = index_tensors_of(node)
    if not tensors:
        return node
    used = {name for expr in expressions_of(node) for name in expr.free}
    kept: list[Node] = []
    values = {}
    for number, tensor in enumerate(tensors):
        if isinstance(tensor, Iota):
            values[operand(number)] = cast(tensor.value, INDEX)
        elif operand(number) in used:
            values[operand(number)] = operand(len(kept))
            kept.append(tensor)
    return changed(substituted(node, values), inputs=(*node.inputs[: -len(tensors)], *kept))


def _fold_reindex(node: Reindex) -> Node:
    viewed = node.inputs[0]
    if len(node.inputs) > 1:
        return node
    if node.mask is FALSE and node.fill is not None:
        return _iota(node, node.fill)
    if isinstance(viewed, Iota):
        at = dict(zip(axes_of(viewed.shape), node.indices, strict=True))
        value = substitute(viewed.value, {old: new for old, new in at.items() if old.op == "axis"})
        return _iota(node, value if node.fill is None else where(node.mask, value, node.fill))
    if node.mask is TRUE and node.shape == viewed.shape and node.indices == axes_of(node.shape):
        return viewed
    return node
