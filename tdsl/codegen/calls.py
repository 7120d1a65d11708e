"""Calls of users' scalar functions, which are linked in and inlined, and of libraries' loops."""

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
        function, data = map(emitter.scalar, expr.args[:2])
        steps = [Value("i64", str(each.dtype.bytes)) for each in (*expr.args[2:], expr)]
        lists = [*slots[2:], results], [Value("i64", str(expr.width))], steps
        call_address(builder, function, [*(word_array(builder, each) for each in lists), data])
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


def word_array(builder: Builder, words: list[Value]) -> Value:
    array = builder.stack_slot(8 * len(words))
    for slot, word in enumerate(words):
        builder.line(f"store {word}, {advance(builder, array, 'i64', slot)}")
    return array


def call_address(
    builder: Builder, address: Value, words: list[Value], gives: bool = False
) -> Value:
    """Call a C function, which `gives` an int or nothing."""
    function = conversion(builder, "inttoptr", address, "ptr")
    text = f"{function.text}({', '.join(map(str, words))})"
    if gives:
        return builder.instruction("i32", 1, f"call i32 {text}")
    builder.line(f"call void {text}")
    return Value("i32", "0")


def _call(builder: Builder, function: ScalarFunction, args: list[Value]) -> Value:
    result = element_type(function.result)
    callee = f"{result} @{function.symbol}"
    builder.module.declare(f"declare {callee}({', '.join(arg.type for arg in args)})")
    builder.module.link(function.llvm)
    return builder.instruction(result, 1, f"call {callee}({', '.join(map(str, args))})")
