"""The emitter's entries for the two operations that only the math functions use."""

from __future__ import annotations

from collections.abc import Callable

from tdsl.codegen.builder import Builder, Value
from tdsl.codegen.math.huge_angles import declare_fold_angle
from tdsl.codegen.vectors import resize
from tdsl.ir.expr.expression import Expr


def _avx512(builder: Builder, expr: Expr, *args: Value) -> Value:
    (instruction, immediate), size = expr.value, expr.dtype.bytes
    lanes = max(args[0].lanes, 16 // size)
    padded = [resize(builder, arg, lanes) for arg in args]
    kind, bits = padded[0].type, 8 * size * lanes
    operands = [*map(str, padded), *([] if immediate is None else [f"i32 {immediate}"])]
    operands += [f"{kind} zeroinitializer", f"i{max(lanes, 8)} -1"]  # no lane is masked off
    if bits == 512:
        operands.append("i32 4")  # round as usual
    name = f"llvm.x86.avx512.mask.{instruction}.p{'s' if size == 4 else 'd'}.{bits}"
    text = f"call {kind} @{name}({', '.join(operands)})"
    return resize(builder, builder.compute(args[0].element, lanes, text, *padded), args[0].lanes)


def _fold_angle(builder: Builder, expr: Expr, x: Value) -> Value:
    padded = resize(builder, x, max(x.lanes, 2))
    name = declare_fold_angle(builder.module, padded)
    text = f"call {padded.type} @{name}({padded}, i32 {expr.value})"
    # Not `compute`, which would hoist the call out of its rare branch.
    return resize(builder, builder.instruction(x.element, padded.lanes, text), x.lanes)


MATH_INSTRUCTIONS: dict[str, Callable[..., Value]] = {"avx512": _avx512, "fold_angle": _fold_angle}
