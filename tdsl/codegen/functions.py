"""From the functions of a loop program to an LLVM module that needs no optimization passes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tdsl.codegen.builder import Builder, Module, Value, linker_name
from tdsl.codegen.expressions import ExpressionEmitter
from tdsl.codegen.instructions import binary
from tdsl.codegen.memory import address, advance, emit_store
from tdsl.codegen.vectors import memory_type
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import BOOL
from tdsl.ir.expr.algebra import shuffle
from tdsl.ir.expr.expression import Expr
from tdsl.ir.loops.statements import (
    Assign,
    Comment,
    Exchange,
    For,
    Function,
    If,
    MultiplyTiles,
    Prefetch,
    Statement,
    Store,
)


def emit_functions(functions: Iterable[Function], processor: Processor) -> str:
    """LLVM text that defines each function under the `linker_name` of its name."""
    module = Module(processor)
    for function in functions:
        emit_function(module, function)
    return module.text()


def emit_function(module: Module, function: Function) -> None:
    builder = Builder(module)
    emitter = StatementEmitter(builder)
    for slot, parameter in enumerate(function.parameters):
        element = "ptr" if parameter.op == "buffer" else memory_type(parameter.dtype)
        pointer = advance(builder, Value("ptr", "%arguments"), "i64", slot)
        value = builder.instruction(element, 1, f"load {element}, {pointer}", parameter.name)
        if parameter.dtype is BOOL and parameter.op != "buffer":
            value = binary(builder, "icmp ne", value, Value("i8", "0"))
        emitter.bind(parameter, value)
    for local in function.locals:
        offset = emitter.scalar(local.offset)
        emitter.bind(local.buffer, advance(builder, Value("ptr", "%scratch"), "i8", offset))
    emitter.loop(function.unit, Value("i64", "%first"), Value("i64", "%stop"), 1, function.body)
    builder.line("ret void")
    parameters = "ptr %arguments, i64 %first, i64 %stop, ptr %scratch"
    builder.define(f"void @{linker_name(function.name)}({parameters})")


def changed_by(body: Sequence[Statement]) -> dict[Expr, None]:
    """The variables that are assigned and the buffers that are stored to, in order."""
    changed: dict[Expr, None] = {}
    for statement in body:
        if isinstance(statement, For | If):
            changed |= changed_by(statement.body)
        elif isinstance(statement, Assign | Exchange | MultiplyTiles):
            changed |= dict.fromkeys(statement.variables)
        elif isinstance(statement, Store):
            changed[statement.buffer] = None
    return changed


class StatementEmitter(ExpressionEmitter):
    """Variables are never in memory: where control flow joins, they get phis."""

    def loop(
        self, position: Expr, start: Value, stop: Value, step: int, body: Sequence[Statement]
    ) -> None:
        changed = changed_by(body)
        variables = self._with_values(changed)
        carried = [(each.name, part) for each in variables for part in self.emit(each)]
        self.forget(changed)
        scope = self.builder.loop(position.name, start, stop, step, carried, frozenset(changed))
        counts = {each: len(self.emit(each)) for each in variables}
        with scope as loop:
            self.bind(position, loop.position)
            self._bind_all(counts, loop.carried)
            self._run(body)
            loop.updated = [part for each in variables for part in self.emit(each)]
        self._bind_all(counts, loop.carried)

    def _branch(self, statement: If) -> None:
        variables = self._with_values(changed_by(statement.body))
        before = {each: self.emit(each) for each in variables}
        with self.builder.branch(self.scalar(statement.condition)) as branch:
            self._run(statement.body)
            after = {each: self.emit(each) for each in variables}
        for each in variables:
            pairs = zip(before[each], after[each], strict=True)
            self.bind(each, *[self.builder.merge(branch, *pair, each.name) for pair in pairs])

    def _run(self, body: Sequence[Statement]) -> None:
        for statement in body:
            self.run(statement)

    def run(self, statement: Statement) -> None:
        match statement:
            case For(position, stop, inner, start, step):
                self.loop(position, self.scalar(start), self.scalar(stop), step, inner)
            case If():
                self._branch(statement)
            case Assign(variables, values):
                pairs = zip(variables, values, strict=True)
                new = {each: self.natural_parts(value, each.width) for each, value in pairs}
                for each, parts in new.items():
                    self.bind(each, *parts)
            case Store():
                emit_store(self, statement)
                self.forget([statement.buffer])
            case Prefetch(source, offset, level):
                pointer, left = address(self, source, shuffle([0], offset))
                pointer = advance(self.builder, pointer, memory_type(source.dtype), left)
                locality = 4 - level  # LLVM's 3 is the nearest cache
                self.builder.line(
                    f"call void @llvm.prefetch({pointer}, i32 0, i32 {locality}, i32 1)"
                )
            case Comment(text):
                self.builder.line("; " + ascii(text)[1:-1])

    def _with_values(self, names: Iterable[Expr]) -> list[Expr]:
        return [name for name in names if name.op == "variable" and name in self.builder.values]

    def _bind_all(self, counts: dict[Expr, int], parts: list[Value]) -> None:
        remaining = iter(parts)
        for variable, count in counts.items():
            self.bind(variable, *[next(remaining) for _ in range(count)])
