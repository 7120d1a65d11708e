"""Dot instructions, and the words that they multiply."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from tdsl.codegen.builder import Builder, Value, vector_type
from tdsl.codegen.lanes import conjuncts, split, threshold
from tdsl.codegen.primitives import pattern
from tdsl.codegen.vectors import resize
from tdsl.ir.dtypes import BOOL, INDEX, INT32, UINT8, UINT16
from tdsl.ir.expr.algebra import bitcast, cast, load, rebuild
from tdsl.ir.expr.expression import ZERO, Expr, lane, make


def emit_dot(builder: Builder, expr: Expr, first: Value, second: Value, total: Value) -> Value:
    instruction, lanes = expr.value, max(total.lanes, 4)
    *words, wide = (resize(builder, each, lanes) for each in (first, second, total))
    factors = [reinterpret(builder, each, instruction.first.bits) for each in words]
    args = [wide, *factors] if instruction.accumulates else factors
    text = (
        f"call {wide.type} @llvm.{instruction.intrinsics[4 * lanes]}({', '.join(map(str, args))})"
    )
    result = builder.compute("i32", lanes, text, *args)
    if not instruction.accumulates:
        result = builder.compute("i32", lanes, f"add {wide}, {result.text}", wide, result)
    return resize(builder, result, total.lanes)


def reinterpret(builder: Builder, value: Value, bits: int) -> Value:
    """The same bytes, as integers of another size."""
    lanes = value.lanes * int(value.element[1:]) // bits
    text = f"bitcast {value} to {vector_type(f'i{bits}', lanes)}"
    return builder.compute(f"i{bits}", lanes, text, value)


def expand_word(expr: Expr) -> Expr:
    """Numbers that are neighbours in memory are loaded together. Others are shifted into place."""
    numbers, width = expr.args, expr.width
    whole = _interleaved(numbers, width) if width & width - 1 == 0 else None
    if whole is not None and whole.width == width * len(numbers):
        return make("shuffle", INT32, (make("words", INT32, (whole,)),), tuple(range(width)))
    unsigned = UINT8 if numbers[0].dtype.bytes == 1 else UINT16
    widened = [cast(bitcast(each, unsigned), INT32) for each in numbers]
    shifted = [each << k * unsigned.bits if k else each for k, each in enumerate(widened)]
    return reduce(operator.or_, shifted)


def _interleaved(vectors: Sequence[Expr], width: int) -> Expr | None:
    """One vector with their lanes in turn, if they do the same to neighbouring elements."""
    first, count = vectors[0], len(vectors)
    if first.width == 1 and len(set(vectors)) == 1:
        return first
    if first.dtype is INDEX or len({(each.op, each.dtype, each.value) for each in vectors}) > 1:
        return None
    if first.op == "load":
        base, steps, rest = split(first.offset)
        follow = all(
            each is load(first.buffer, first.offset + k, first.mask)
            for k, each in enumerate(vectors)
        )
        if not follow or rest is not ZERO or steps != tuple(range(0, count * width, count)):
            return None
        mask, others = conjuncts(first.mask)
        for known in map(threshold, others):
            if known is None:
                return None
            keys = pattern(key for key in known.keys for _ in vectors)
            mask &= make("less", BOOL, (keys, known.limit))
        return load(first.buffer, base + lane(count * width), mask)
    if not first.args or first.op == "shuffle":
        return None
    args = [_interleaved(row, width) for row in zip(*(each.args for each in vectors), strict=True)]
    found = [each for each in args if each is not None]
    return rebuild(first, found) if len(found) == len(args) else None
