"""Forward-mode rules of the primitives. Each is linear in the tangents, where None is zero."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tdsl.ir.dtypes import INDEX, INT64
from tdsl.ir.errors import TraceError
from tdsl.ir.expr.expression import TRUE
from tdsl.ir.graph.nodes import Map, Matmul, Node, Reduce, Reindex, Scan, Scatter, axes_of, operand
from tdsl.ir.graph.operands import natural_dtype
from tdsl.ir.graph.rewriting import changed
from tdsl.passes.transforms.builder import Builder, Term, widened
from tdsl.passes.transforms.copying import failure
from tdsl.passes.transforms.partials import PARTIALS

Tangents: TypeAlias = Sequence[Node | None]
Combine: TypeAlias = Callable[[str, Term], Term]

COMPLEX_PARTS = ("complex", "real", "imag")


def no_rule(node: Node, why: str = "") -> TraceError:
    function = node.source.function if node.source else ""
    name = getattr(getattr(node, "op", None), "name", function) or "this operation"
    advice = "give it one with tdsl.custom_vjp, or cut it off with tdsl.stop_gradient"
    return failure(node, f"{name} has no derivative{why}; {advice}")


def tangent_of(builder: Builder, node: Node, value: Node, tangents: Tangents) -> Node:
    """`node` is on the inputs from which `value` was made."""
    if node.dtype.kind in "iu" or getattr(node, "op", None) == "bitcast":
        raise no_rule(node, ", since it works on the bits of a float")
    if isinstance(node, Map) and node.op in COMPLEX_PARTS:
        given = [t or builder.zeros_like(x) for t, x in zip(tangents, node.inputs, strict=True)]
        result: Node | None = builder.place(changed(node, inputs=tuple(given)))
    elif isinstance(node, Map):
        result = builder.total(
            partial(builder, node, value, k, each) for k, each in enumerate(tangents) if each
        )
    elif isinstance(node, Matmul):
        result = builder.total(
            builder.place(changed(node, inputs=(*node.inputs[:k], t, *node.inputs[k + 1 :])))
            for k, t in enumerate(tangents)
            if t
        )
    elif isinstance(node, Scatter):
        result = _scatter(builder, node, value, tangents)
    elif isinstance(node, Reindex) and tangents[0]:
        fields = node.name, node.shape, node.indices, node.mask, node.inputs[1:]
        result = builder.reindex(tangents[0], *fields)
    elif isinstance(node, Reduce | Scan) and tangents[0]:
        x, t = (Term(builder, builder.cast(x, node.compute)) for x in (node.inputs[0], tangents[0]))
        y = Term(builder, lambda: builder.cast(value, node.compute))
        result = (_reduce(node, x, y, t) if isinstance(node, Reduce) else _scan(node, x, y, t)).node
    else:
        raise no_rule(node)
    assert result is not None
    return builder.broadcast(builder.cast(result, node.dtype), node.shape)


def partial(builder: Builder, node: Map, value: Node, position: int, tangent: Node) -> Node:
    """`tangent` times the derivative by one operand, in the dtype that the node computes in."""
    if not isinstance(node.op, str) or node.op not in PARTIALS:
        raise no_rule(node)

    def term(x: Node, dtype: object) -> Term:
        return Term(builder, lambda: builder.cast(x, dtype))  # type: ignore[arg-type]

    dtype, operands = natural_dtype(node), list(map(term, node.inputs, node.compute))
    # A result that was rounded to 16 bits is too coarse to make a derivative of.
    exact = Term(builder, lambda: builder.place(changed(node, dtype=dtype)))
    y = term(value, dtype) if node.dtype is dtype else exact
    return PARTIALS[node.op][position](term(tangent, dtype), y, *operands).node


def _reduce(node: Reduce, x: Term, y: Term, t: Term) -> Term:
    builder = x.builder

    def combine(combiner: str, terms: Term) -> Term:
        return Term(builder, builder.reduce(combiner, terms.node, node.axes))

    def spread(result: Term) -> Term:
        return Term(builder, builder.spread(result.node, builder.shape(x.node), node.axes))

    if node.combiner == "sum":
        return combine("sum", t)
    if node.combiner == "prod":
        return _product(x, t, combine, spread)[1]
    is_taken = x.equals(spread(y))
    return combine("sum", is_taken("where", t, 0)) / combine("sum", is_taken.like(t))


def _scan(node: Scan, x: Term, y: Term, t: Term) -> Term:
    builder, axes = x.builder, axes_of(node.shape)

    def combine(combiner: str, terms: Term) -> Term:
        return Term(builder, builder.scan(combiner, terms.node, node.axis))

    if node.combiner == "sum":
        return combine("sum", t)
    if node.combiner == "prod":
        return _product(x, t, combine, lambda result: result)[1]
    position = Term(builder, builder.iota(node.shape, axes[node.axis]))
    taken = combine("max", x.equals(y)("where", position, 0)).node
    at = [operand(0) if k == node.axis else each for k, each in enumerate(axes)]
    return Term(builder, builder.reindex(t.node, "gather", node.shape, at, TRUE, [taken]))


def _scatter(builder: Builder, node: Scatter, value: Node, tangents: Tangents) -> Node:
    (base, update, *tensors), dtype = node.inputs, node.dtype
    of_base, of_update = tangents[0] or builder.zeros_like(base), tangents[1]
    if node.combiner == "sum" and not of_update:
        return of_base
    of_update = of_update or builder.zeros_like(update)
    if node.combiner in (None, "sum"):
        return builder.scatter(of_base, of_update, node.indices, node.combiner, node.mask, tensors)
    a, x, y, da, t = (
        Term(builder, builder.cast(each, widened(dtype)))
        for each in (base, update, value, of_base, of_update)
    )

    def combine(combiner: str, terms: Term) -> Term:
        identity = {"sum": 0, "prod": 1, "min": INDEX.highest}[combiner]
        start = builder.full(node.shape, terms.node.dtype, identity)
        return Term(
            builder, builder.scatter(start, terms.node, node.indices, combiner, node.mask, tensors)
        )

    def spread(result: Term) -> Term:
        fields = builder.shape(update), node.indices, node.mask, tensors
        return Term(builder, builder.reindex(result.node, "gather", *fields))

    if node.combiner == "prod":
        product, change = _product(x, t, combine, spread)
        return (da * product + a * change).node
    is_kept, is_taken = a.equals(y), x.equals(spread(y))
    total = is_kept("where", da, 0) + combine("sum", is_taken("where", t, 0))
    return (total / (is_kept.like(t) + combine("sum", is_taken.like(t)))).node


def _product(
    x: Term, t: Term, combine: Combine, spread: Callable[[Term], Term]
) -> tuple[Term, Term]:
    """The products of groups of elements, and their tangents, without dividing by a zero.

    The first zeros of a group become factors of their own. A derivative of order n is zero if
    there are more than n of them, so that many is all it takes.
    """
    builder = x.builder
    numbers = Term(builder, builder.numbering(builder.shape(x.node)))
    remaining = is_zero = x.equals(0)
    factors = []
    for _ in range(builder.order):
        first = combine("min", remaining("where", numbers, INT64.highest))
        is_first = remaining & numbers.equals(spread(first))
        zero, change = (combine("sum", is_first("where", each, 0)) for each in (x, t))
        factors.append((first.equals(INT64.highest)("where", 1, zero), change))
        remaining = remaining & ~is_first
    product = combine("prod", (is_zero & ~remaining)("where", 1, x))
    tangent = product * combine("sum", is_zero("where", 0, t) / is_zero("where", 1, x))
    for factor, change in factors:
        product, tangent = product * factor, tangent * factor + product * change
    return product, tangent
