"""Sums of products in a gradient, written so that the scheduler sees contractions in them.

A large matrix that is made by thin products, as attention's scores are, is never stored if its
readers all go by rows. Its gradient also sums down the columns. For those readers it is computed
once more, transposed, so that they too have it just for a tile.
"""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import all_of, substitute_all
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr
from tdsl.ir.graph.nodes import (
    Argument,
    Constant,
    Cut,
    Iota,
    Map,
    Matmul,
    Node,
    Reduce,
    Reindex,
    Shape,
    axes_of,
)
from tdsl.ir.graph.rewriting import changed
from tdsl.passes.transforms.builder import Builder
from tdsl.passes.transforms.copying import Copier
from tdsl.passes.transforms.inversion import Inverse
from tdsl.passes.transforms.markers import Variable

LARGE_MATRIX = 1 << 20  # elements; a smaller one stays in the caches
_THIN = 256  # terms; a deeper product costs more to repeat than to store

View = tuple[Node, Sequence[Expr]]  # a node, and where it is read


def matmul_factors(builder: Builder, node: Matmul) -> tuple[Shape, list[View]]:
    """The domain [..., m, n, k], and the operands over it."""
    domain = (*builder.shape(node), builder.shape(node.inputs[0])[-1])
    row, column, inner = axes_of(domain)[-3:]
    return domain, [
        (x, (*builder.positions(builder.shape(x)[:-2], domain[:-3]), *last))
        for x, last in zip(node.inputs, [(row, inner), (inner, column)], strict=True)
    ]


def product(builder: Builder, node: Matmul, domain: Shape, views: Sequence[View]) -> Node:
    factors = [
        builder.reindex(builder.cast(x, node.compute), "broadcast", domain, at) for x, at in views
    ]
    return builder.map("multiply", *factors)


def is_product(node: Node) -> bool:
    is_multiply = type(node) is Map and node.op == "multiply"
    return is_multiply and all(each.dtype is node.dtype for each in node.inputs)


def _composed(builder: Builder, x: Node, indices: Sequence[Expr]) -> View:
    """`x[indices]`, as a read of what is behind any plain views."""
    while type(x) is Reindex and x.mask is TRUE and len(x.inputs) == 1:
        at = zip(axes_of(builder.shape(x)), indices, strict=True)
        own = Copier(builder).rebound(x).indices
        x, indices = x.inputs[0], substitute_all(own, {a: i for a, i in at if a is not ZERO})
    return x, indices


def _operands(builder: Builder, node: Node, indices: Sequence[Expr]) -> list[View]:
    """Those of a Map that is read at `indices`."""
    shape, views = builder.shape(node), []
    for x in node.inputs:
        own = builder.positions(builder.shape(x), shape)
        at = zip(own, indices[len(shape) - len(own) :], strict=True)
        views.append(_composed(builder, x, [ZERO if a is ZERO else i for a, i in at]))
    return views


def varying_axes(builder: Builder, node: Node) -> list[set[int]]:
    """For each operand of a Map, the axes along which it is not a mere repetition."""
    return [
        {int(name.name[1:]) for each in at for name in each.free if name.op == "axis"}
        for _, at in _operands(builder, node, axes_of(builder.shape(node)))
    ]


def summed_after(builder: Builder, terms: Node, kept: int) -> Node:
    """The sum over all axes but the first few."""
    axes = range(kept, len(terms.shape))
    return builder.reduce("sum", terms, axes, bool(axes) and is_contraction(builder, terms))


def is_contraction(builder: Builder, terms: Node) -> bool:
    """Whether it is a product in which each factor repeats along an axis of the other."""
    first, second = varying_axes(builder, terms) if is_product(terms) else (set(), set())
    return not (first <= second or second <= first)


def read_factors(builder: Builder, node: Node, inverse: Inverse, kept: int) -> Node:
    """A product under an inverse map, whose axes after the first `kept` will be summed.

    Each factor is read by itself, and only one that needs the mask gets it.
    """
    views, summed = _operands(builder, node, inverse.indices), set(axes_of(inverse.shape)[kept:])
    if any(twins := [_has_twin(builder, *view, summed) for view in views]):
        views = [
            (_twin(builder, x), [*at[:-2], at[-1], at[-2]]) if twin else (_apart(builder, x), at)
            for (x, at), twin in zip(views, twins, strict=True)
        ]
    masked = [not each.isdisjoint(inverse.bounded) for each in varying_axes(builder, node)]
    masked[0] |= not any(masked)
    factors = [
        builder.reindex(x, "inverse", inverse.shape, at, inverse.mask if is_masked else TRUE)
        for (x, at), is_masked in zip(views, masked, strict=True)
    ]
    return builder.map("multiply", *factors)


def _has_twin(builder: Builder, x: Node, at: Sequence[Expr], summed: set[Expr]) -> bool:
    """Whether this view sums the columns of a large matrix that is cheap to make again."""
    if len(at) < 2 or at[-2] not in summed or at[-1] in summed or at[-1] is ZERO:
        return False
    rows, columns = builder.shape(x)[-2:]
    if not builder.holds(rows * columns >= LARGE_MATRIX):
        return False
    depths = sorted(_products_behind(builder, x), key=lambda each: each.digest)
    thin = [(4 * n <= rows) & (4 * n <= columns) & (n <= _THIN) for n in depths]
    return bool(thin) and builder.holds(all_of(thin))


def _apart(builder: Builder, x: Node) -> Node:
    """Keeps the kernel that goes by columns from being fused into the one that goes by rows."""
    if isinstance(x.inputs[0] if isinstance(x, Variable) else x, Iota | Argument | Constant):
        return x
    shape = builder.shape(x)
    return builder.add(
        Cut, name="cut", inputs=(x,), shape=shape, dtype=x.dtype, indices=axes_of(shape)
    )


def _depth(builder: Builder, x: Node) -> Expr | None:
    """How many terms each element has, if `x` is a sum of products."""
    if isinstance(x, Matmul):
        return builder.shape(x.inputs[0])[-1]
    if isinstance(x, Reduce) and x.combiner == "sum" and is_product(x.inputs[0]):
        return index.product(builder.shape(x.inputs[0])[k] for k in x.axes)
    return None


def _is_as_large(builder: Builder, x: Node, size: Expr) -> bool:
    return index.product(builder.shape(x)) is size


def _products_behind(builder: Builder, x: Node) -> set[Expr]:
    """The depths of the products that `x` is a map of; none if it needs anything else as large."""
    size, depths, pending, seen = index.product(builder.shape(x)), set(), [x], {x}
    while pending:
        node = pending.pop()
        if not _is_as_large(builder, node, size) or isinstance(node, Iota | Argument):
            continue
        if (depth := _depth(builder, node)) is not None:
            depths.add(depth)
        elif isinstance(node, Map | Reindex):
            pending += [each for each in node.inputs if each not in seen]
            seen.update(node.inputs)
        else:
            return set()
    return depths


def _twin(builder: Builder, x: Node) -> Node:
    """`x` with its last two axes exchanged, and computed that way from its products on."""
    *batch, rows, columns = builder.shape(x)
    shape, size = (*batch, columns, rows), index.product(builder.shape(x))
    done: dict[tuple[Node, tuple[Expr, ...]], Node] = {}

    def twin(node: Node, at: Sequence[Expr]) -> Node:
        if (node, tuple(at)) not in done:
            done[node, tuple(at)] = make(node, at)
        return done[node, tuple(at)]

    def make(node: Node, at: Sequence[Expr]) -> Node:
        if _is_as_large(builder, node, size) and _depth(builder, node) is not None:
            return _product_at(builder, node, shape, at, is_apart=True)
        if _is_as_large(builder, node, size) and isinstance(node, Map):
            inputs = tuple(twin(*view) for view in _operands(builder, node, at))
            return builder.place(changed(node, inputs=inputs, shape=shape))
        used = {name for each in at for name in each.free}
        own = tuple(n if a in used else ONE for n, a in zip(shape, axes_of(shape), strict=True))
        return builder.reindex(_apart(builder, node), "transpose", own, at)

    *leading, column, row = axes_of(shape)
    return twin(x, [*leading, row, column])


def _product_at(
    builder: Builder, node: Node, shape: Shape, at: Sequence[Expr], is_apart: bool = False
) -> Node:
    summed: tuple[int, ...]
    if isinstance(node, Matmul):
        domain, views = matmul_factors(builder, node)
        terms, summed = product(builder, node, domain, views), (len(domain) - 1,)
    else:
        assert isinstance(node, Reduce)
        terms, summed = node.inputs[0], node.axes
    old = builder.shape(terms)
    domain = (*shape, *(old[k] for k in summed))
    kept, added = iter(at), iter(axes_of(domain)[len(shape) :])
    indices = [next(added if k in summed else kept) for k in range(len(old))]
    factors = [
        builder.reindex(_apart(builder, x) if is_apart else x, "broadcast", domain, i)
        for x, i in _operands(builder, terms, indices)
    ]
    total = summed_after(builder, builder.map("multiply", *factors), len(shape))
    return builder.cast(total, node.dtype)


def rearranged(builder: Builder, x: Node, inverse: Inverse) -> Node | None:
    """A sum of products that is only being transposed is computed in the new order instead."""
    axes = set(axes_of(inverse.shape))
    is_permutation = inverse.mask is TRUE and set(inverse.indices) - {ZERO} == axes - {ZERO}
    if is_permutation and type(x) is Reduce and _depth(builder, x) is not None:
        return _product_at(builder, x, inverse.shape, inverse.indices)
    return None
