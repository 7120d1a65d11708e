"""Rounding to a block float, written out so that every target and transformation can follow it."""

from __future__ import annotations

from tdsl.ir.dtypes import BFLOAT16, BOOL, FLOAT32, UINT32
from tdsl.ir.errors import DTypeError
from tdsl.ir.expr.block_floats import decode, encode, exponent_of
from tdsl.ir.expr.expression import ONE, Expr, constant, postorder, symbol
from tdsl.ir.specs import FACE, BlockFloat, Home
from tdsl.lang.tracer import primitives
from tdsl.lang.tracer.primitives import apply, cast, reindex
from tdsl.lang.tracer.tensor import Tensor

_VALUE, _SHARED = symbol("value", FLOAT32), symbol("shared", UINT32)


def in_blocks(x: Tensor, dtype: BlockFloat) -> Tensor:
    """The bfloat16 values that `to_device(x, dtype=dtype)` would hold. Derivatives pass through."""
    if x.element.is_complex:
        raise DTypeError(f"{dtype} holds real numbers; convert the two parts")
    wide = cast(x, FLOAT32)
    fixed = primitives.without_derivative(wide)
    shared = _largest_in_block(_elementwise(exponent_of(_VALUE), {_VALUE: fixed}))
    coded = decode(encode(_VALUE, _SHARED, dtype.bits), _SHARED, dtype.bits)
    rounded = _elementwise(coded, {_VALUE: fixed, _SHARED: shared})
    # Both operations are exact. `passes.formats` finds `wide` again by these last three nodes.
    change = apply("subtract", [rounded, fixed], [FLOAT32] * 2, FLOAT32)
    moved = apply("add", [wide, change], [FLOAT32] * 2, FLOAT32)
    is_finite = _elementwise(exponent_of(_VALUE) < 255, {_VALUE: fixed})
    chosen = apply("where", [is_finite, moved, rounded], [BOOL, FLOAT32, FLOAT32], FLOAT32)
    return primitives.stored_copy(cast(chosen, BFLOAT16), Home("tile", blocks=dtype))


def _largest_in_block(exponents: Tensor) -> Tensor:
    *leading, width = exponents.extents or (ONE,)
    if width is ONE:
        return exponents
    blocks = reindex(
        exponents,
        "blocks",
        (*leading, (width + (FACE - 1)) // FACE, constant(FACE)),
        lambda *at: [*at[:-2], at[-2] * FACE + at[-1]],
        mask=lambda *at: at[-2] * FACE + at[-1] < width,
        fill=constant(0, UINT32),
    )
    largest = primitives.reduce("max", [blocks], [exponents.ndim], UINT32, UINT32)
    return reindex(largest, "repeat", exponents.extents, lambda *at: [*at[:-1], at[-1] // FACE])


def _elementwise(root: Expr, tensors: dict[Expr, Tensor]) -> Tensor:
    for expr in postorder([root], tensors.__contains__):
        if expr.is_constant:
            tensors[expr] = primitives.iota((), lambda value=expr: value)
        elif expr not in tensors:
            operands, dtypes = [tensors[x] for x in expr.args], [x.dtype for x in expr.args]
            tensors[expr] = apply(expr.op, operands, dtypes, expr.dtype)
    return tensors[root]
