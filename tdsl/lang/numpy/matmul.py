"""The matrix product."""

from __future__ import annotations

from tdsl.ir.errors import ShapeError
from tdsl.ir.graph.nodes import Matmul
from tdsl.lang.numpy.promotion import result_type
from tdsl.lang.numpy.ufuncs import converted
from tdsl.lang.numpy.views import squeeze, with_unit_axes
from tdsl.lang.tracer.context import emit
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    arithmetic_dtype,
    as_tensor,
    bilinear,
    cast,
    conformed,
    fresh,
)
from tdsl.lang.tracer.shapes import broadcast_shapes, describe, equate, hint
from tdsl.lang.tracer.tensor import Tensor


@library("matmul", "linalg.matmul")
def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 @ x2`. Leading axes broadcast, and a 1-D operand is a vector."""
    x1, x2 = as_tensor(x1), as_tensor(x2)

    def mismatch(reason: object) -> ShapeError:
        return ShapeError(
            f"cannot multiply {describe(x1.extents)} by {describe(x2.extents)}: {reason}"
        )

    if not (x1.ndim and x2.ndim):
        raise mismatch("an operand has no axis; use * to scale")
    left = with_unit_axes(x1, [0]) if x1.ndim == 1 else x1
    right = with_unit_axes(x2, [1]) if x2.ndim == 1 else x2
    (rows, inner), (depth, columns) = left.extents[-2:], right.extents[-2:]
    if not equate(inner, depth):
        raise mismatch(f"the inner extents {hint(inner)} and {hint(depth)} must be equal")
    try:
        batch = broadcast_shapes(left.extents[:-2], right.extents[:-2])
    except ShapeError as error:
        raise mismatch(f"the batch {error}") from None
    left, right = conformed(left, (*batch, rows, inner)), conformed(right, (*batch, inner, columns))
    dtype = result_type(left, right)
    if dtype.is_complex:
        a, b = (cast(x, dtype if x.element.is_complex else dtype.part) for x in (x1, x2))
        return bilinear(matmul, a, b)
    node = emit(
        Matmul,
        shape=(*batch, rows, columns),
        dtype=dtype,
        inputs=(converted(left, dtype).node, converted(right, dtype).node),
        compute=arithmetic_dtype(dtype),
    )
    added = [axis for axis, x in ((-2, x1), (-1, x2)) if x.ndim == 1]
    return fresh(squeeze(Tensor(node), added)) if added else Tensor(node)
