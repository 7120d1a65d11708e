"""Calls of users' scalar functions, whose modules are linked in and inlined."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tdsl.codegen.builder import Builder, Parts, Value
from tdsl.codegen.instructions import conversion
from tdsl.codegen.memory import Access, advance
from tdsl.codegen.vectors import element_type
from tdsl.ir.expr.expression import TRUE, Expr
from tdsl.ir.expr.scalar_ops import ScalarFunction

if TYPE_CHECKING:
    from tdsl.codegen.expressions import ExpressionEmitter


def emit_call(emitter: ExpressionEmitter, expr: Expr) -> Parts:
    """Vectors go through the stack and a loop, so that the function is inlined only once."""
    builder = emitter.builder
    if expr.width == 1 and not expr.value.is_foreign:
        return [_call(builder, expr.value, [emitter.scalar(arg) for arg in expr.args])]
    sources = [Access(emitter, arg.dtype, expr.width) for arg in expr.args]
    slots = [each.spill(each.to_memory(arg)) for each, arg in zip(sources, expr.args, strict=True)]
    result = Access(emitter, expr.dtype, expr.width)
    results = result.slot()
    if expr.value.is_foreign:
        callee, pointers = f"void @{expr.value.symbol}", [*slots, results]
        builder.module.declare(f"declare {callee}(i64{', ptr' * len(pointers)})")
        builder.module.link(expr.value.llvm)
        builder.line(f"call {callee}(i64 {expr.width}, {', '.join(map(str, pointers))})")
        return result.from_memory(result.load(results, 0, TRUE))
    with builder.loop("lane", Value("i64", "0"), Value("i64", str(expr.width))) as loop:
        args = []
        for source, slot in zip(sources, slots, strict=True):
            pointer = advance(builder, slot, source.element, loop.position)
            arg = builder.instruction(source.element, 1, f"load {source.element}, {pointer}")
            args.append(conversion(builder, "trunc", arg, element_type(source.dtype)))
        value = conversion(builder, "zext", _call(builder, expr.value, args), result.element)
        builder.line(f"store {value}, {advance(builder, results, result.element, loop.position)}")
    return result.from_memory(result.load(results, 0, TRUE))


def _call(builder: Builder, function: ScalarFunction, args: list[Value]) -> Value:
    result = element_type(function.result)
    callee = f"{result} @{function.symbol}"
    builder.module.declare(f"declare {callee}({', '.join(arg.type for arg in args)})")
    builder.module.link(function.llvm)
    return builder.instruction(result, 1, f"call {callee}({', '.join(map(str, args))})")
