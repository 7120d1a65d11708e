"""Operations that exist only inside code generation, where expansions are written with them."""

from __future__ import annotations

from collections.abc import Iterable

from tdsl.ir.dtypes import BOOL, INDEX, DType
from tdsl.ir.expr.expression import Expr, constant, lane, make


def rarely(condition: Expr, slow: Expr, fast: Expr) -> Expr:
    """`where(condition, slow, fast)`, with `slow` computed only if some lane needs it."""
    if condition.is_constant:
        return slow if condition.value else fast
    return make("rarely", fast.dtype, (condition, slow, fast))


def pattern(numbers: Iterable[int], dtype: DType = INDEX) -> Expr:
    """A constant vector of whole numbers."""
    value = tuple(numbers)
    if len(value) == 1:
        return constant(value[0], dtype)
    vector = make("pattern", dtype, (lane(len(value)),), value)
    vector.bounds = min(value), max(value)
    return vector


def mask_of_bits(words: Iterable[Expr], width: int) -> Expr:
    """A mask whose lanes are the bits of 64-bit scalars, from the lowest."""
    return make("mask_of_bits", BOOL, (*words, lane(width)))


def instruction(opcode: str, left: Expr, right: Expr) -> Expr:
    """One of LLVM's binary instructions. The caller keeps operands where it is defined."""
    return make("instruction", left.dtype, (left, right), opcode)


def convert(opcode: str, value: Expr, dtype: DType) -> Expr:
    """One of LLVM's conversions."""
    return make("convert", dtype, (value,), opcode)
