"""The transposes of the linear primitives."""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir.dtypes import INT64
from tdsl.ir.expr.algebra import substitute_all
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, postorder
from tdsl.ir.graph.nodes import Map, Matmul, Node, Scan, Scatter, Shape, axes_of
from tdsl.passes.transforms import products
from tdsl.passes.transforms.builder import Builder, widened
from tdsl.passes.transforms.inversion import Inverse, invert

# Where a read covers less than one element in this many, its transpose is an update in place:
# an inverse would be evaluated at every element.
_SPARSE = 8


def add_reads(
    builder: Builder,
    total: Node | None,
    cotangent: Node,
    source: Shape,
    indices: Sequence[Expr],
    mask: Expr = TRUE,
    tensors: Sequence[Node] = (),
) -> tuple[Node | None, bool]:
    """Add each element of `cotangent` to `total`, at the place of the source that it was read from.

    Also says whether some elements may have got nothing.
    """
    domain, dtype = builder.shape(cotangent), cotangent.dtype
    if ZERO in domain or ZERO in source:
        return total, False
    inverse = _dense_inverse(builder, domain, source, indices, mask)
    if inverse and _is_strided(inverse):
        # Most points of the inverse would be masked, and the rest gathered one at a time.
        names = {name for each in (*indices, mask) for name in each.free}
        used = [each for each in axes_of(domain) if each in names]
        shape = tuple(each.args[0] for each in used)
        terms = add_reads(builder, None, cotangent, shape, used)[0]
        assert terms is not None
        mask, *indices = substitute_all(
            [mask, *indices], dict(zip(used, axes_of(shape), strict=True))
        )
        if len(inverse.shape) == len(source):  # no place is read twice
            spread = builder.scatter(builder.full(source, dtype), terms, indices, None, mask)
            return builder.total([total, spread]), True
        cotangent = terms
    elif inverse:
        if len(inverse.shape) > len(source) and products.is_product(cotangent):
            terms = products.read_factors(builder, cotangent, inverse, len(source))
        else:
            terms = (
                None
                if inverse.indices == axes_of(source)
                else products.rearranged(builder, cotangent, inverse)
            )
        terms = terms or builder.reindex(
            cotangent, "inverse", inverse.shape, inverse.indices, inverse.mask
        )
        return builder.total(
            [total, products.summed_after(builder, terms, len(source))]
        ), inverse.mask is not TRUE
    wide = widened(dtype)
    start = builder.cast(total, wide) if total else builder.full(source, wide)
    added = builder.scatter(start, builder.cast(cotangent, wide), indices, "sum", mask, tensors)
    return builder.cast(added, dtype), True


def _is_strided(inverse: Inverse) -> bool:
    """Whether it divides a position, and not just as a reshape does, which needs no mask."""
    parts = postorder(inverse.indices, lambda each: each.op == "axis")
    quotients = (each for each in parts if each.op == "floor_divide")
    return inverse.mask is not TRUE and any(x.op == "axis" for q in quotients for x in q.free)


def _dense_inverse(
    builder: Builder, domain: Shape, source: Shape, indices: Sequence[Expr], mask: Expr
) -> Inverse | None:
    if domain == source and tuple(indices) == axes_of(source):
        return Inverse(source, tuple(indices), mask, frozenset(range(len(source))))
    if any(each.is_dynamic for each in (*indices, *domain)):
        used = {name for each in indices for name in each.free}
        if sum(each in used for each in axes_of(domain)) < sum(n is not ONE for n in source):
            return None
    inverse = invert(builder, domain, source, indices, mask)
    if inverse and inverse.mask is not TRUE:
        points = builder.size(inverse.shape)
        if points > _SPARSE * builder.size(domain) and len(inverse.shape) == len(source):
            return None
    return inverse


def matmul_terms(
    builder: Builder, node: Matmul, position: int, cotangent: Node
) -> tuple[Node, Sequence[Expr]]:
    """Products over [..., m, n, k], and where in one operand's cotangent each of them goes."""
    domain, views = products.matmul_factors(builder, node)
    factors = [(cotangent, axes_of(domain)[:-1]), views[1 - position]]
    return products.product(builder, node, domain, factors), views[position][1]


def of_part(builder: Builder, node: Map, position: int, cotangent: Node) -> Node:
    """As in JAX, a cotangent `c` stands for the linear map `t -> real(c * t)`."""
    if node.op == "complex":
        part = builder.part(cotangent, "imag" if position else "real")
        return builder.map("negative", part) if position else part
    zeros = builder.zeros_like(cotangent)
    if node.op == "real":
        return builder.complex(cotangent, zeros)
    return builder.complex(zeros, builder.map("negative", cotangent))


def reversed_sums(builder: Builder, node: Scan, cotangent: Node) -> Node:
    at = list(axes_of(node.shape))
    at[node.axis] = node.shape[node.axis] - 1 - at[node.axis]
    sums = builder.scan("sum", builder.reindex(cotangent, "flip", node.shape, at), node.axis)
    return builder.reindex(sums, "flip", node.shape, at)


def of_update(builder: Builder, node: Scatter, cotangent: Node) -> Node:
    """Of several writes to one place, only the last one counts."""
    domain, tensors = builder.shape(node.inputs[1]), node.inputs[2:]

    def gathered(x: Node) -> Node:
        return builder.reindex(x, "gather", domain, node.indices, node.mask, tensors)

    if node.combiner or not tensors:
        return gathered(cotangent)
    numbers, nobody = builder.numbering(domain), builder.full(node.shape, INT64, -1)
    writers = builder.scatter(nobody, numbers, node.indices, None, node.mask, tensors)
    return builder.map(
        "where", builder.map("equal", gathered(writers), numbers), gathered(cotangent), 0
    )


def of_base(builder: Builder, node: Scatter, cotangent: Node) -> Node:
    if node.combiner:
        return cotangent
    domain = builder.shape(node.inputs[1])
    inverse = _dense_inverse(builder, domain, node.shape, node.indices, node.mask)
    if inverse and inverse.shape == node.shape and len(node.inputs) == 2:
        return builder.map("where", builder.iota(node.shape, inverse.mask), 0, cotangent)
    zeros = builder.full(domain, cotangent.dtype)
    return builder.scatter(cotangent, zeros, node.indices, None, node.mask, node.inputs[2:])
