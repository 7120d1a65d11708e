"""From the functions of a loop program to an LLVM module that needs no optimization passes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tdsl.codegen.builder import Builder, Loop, Module, Value, linker_name
from tdsl.codegen.calls import call_address, word_array
from tdsl.codegen.expressions import ExpressionEmitter
from tdsl.codegen.instructions import binary
from tdsl.codegen.memory import address, advance, emit_store
from tdsl.codegen.polling import is_users_loop, with_polls
from tdsl.codegen.services import numbered, service_address, word_at
from tdsl.codegen.vectors import memory_type
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr.algebra import cast, shuffle
from tdsl.ir.expr.expression import TRUE, ZERO, Expr
from tdsl.ir.loops.statements import (
    Assign,
    Break,
    Call,
    Comment,
    Fail,
    For,
    Foreign,
    Function,
    If,
    Move,
    Poll,
    Prefetch,
    Statement,
    Store,
    While,
)
from tdsl.ir.loops.walk import changed_by


def emit_functions(functions: Iterable[Function], processor: Processor) -> str:
    """LLVM text that defines each function under the `linker_name` of its name."""
    return function_module(list(functions), processor).text()


def function_module(functions: Sequence[Function], processor: Processor) -> Module:
    module, numbers = Module(processor), numbered(function.body for function in functions)
    for function in functions:
        _emit_function(module, function, numbers)
    return module


def _emit_function(module: Module, function: Function, numbers: Mapping[Fail | Call, int]) -> None:
    name, builder = linker_name(function.name), Builder(module)
    signature = "ptr %arguments, i64 %first, i64 %stop, ptr %scratch"
    values = [
        builder.instruction(element, 1, f"load {element}, {pointer}", each.name)
        for slot, each in enumerate(function.parameters)
        for element in ["ptr" if each.op == "buffer" else memory_type(each.dtype)]
        for pointer in [advance(builder, Value("ptr", "%arguments"), "i64", slot)]
    ]
    if function.optimize:  # only parameters can tell LLVM that buffers do not overlap
        outer = signature
        signature += "".join(f", {v.type}{' noalias' * (v.type == 'ptr')} {v.text}" for v in values)
        builder.line(f"call void @{name}.body({signature})")
        builder.line("ret void")
        builder.define(f"void @{name}({outer})")
        name, builder = f"{name}.body", builder.continued(optimize=True)
    emitter = StatementEmitter(builder, numbers, function.unit)
    for parameter, value in zip(function.parameters, values, strict=True):
        emitter.bind_word(parameter, value)
    for local in function.locals:
        offset = emitter.scalar(local.offset)
        emitter.bind(local.buffer, advance(builder, Value("ptr", "%scratch"), "i8", offset))
    *start, unit = with_polls([For(function.unit, ZERO, function.body)], function.polls)
    emitter.block(start)
    emitter.loop(unit, Value("i64", "%first"), Value("i64", "%stop"))
    builder.line("ret void")
    builder.define(f"{'internal ' * function.optimize}void @{name}({signature})")


class StatementEmitter(ExpressionEmitter):
    """Variables are never in memory: where control flow joins, they get phis."""

    def __init__(self, builder: Builder, numbers: Mapping[Fail | Call, int], unit: Expr) -> None:
        super().__init__(builder)
        self.numbers, self.unit = numbers, unit
        self._loops: list[tuple[Loop, list[Expr]]] = []  # those that are open, and their variables

    def bind_word(self, name: Expr, value: Value) -> None:
        """Bind a name to its value as memory holds it."""
        if name.dtype is BOOL and name.op != "buffer":
            value = binary(self.builder, "icmp ne", value, Value("i8", "0"))
        self.bind(name, value)

    def loop(self, statement: Statement, start: Value, stop: Value | None) -> None:
        if isinstance(statement, While):
            position, step, body = None, 1, statement.body
            if statement.condition is not TRUE:
                body = If(~statement.condition, (Break(),)), *body
        else:
            assert isinstance(statement, For)
            position, step, body = statement.position, statement.step, statement.body
        changed = changed_by(body)
        variables = self._with_values(changed)
        carried = [(each.name, part) for each in variables for part in self.emit(each)]
        self.forget(changed)
        name = "turn" if position is None else position.name
        scope = self.builder.loop(name, start, stop, step, carried, frozenset(changed))
        counts = {each: len(self.emit(each)) for each in variables}
        with scope as loop:
            self.builder.scopes[-1].holds_loads = is_users_loop(statement)
            if position is not None:
                self.bind(position, loop.position)
            self._bind_all(counts, loop.carried)
            self._loops.append((loop, variables))
            self.block(body)
            self._loops.pop()
            loop.updated = [part for each in variables for part in self.emit(each)]
        self._bind_all(counts, loop.carried)

    def branch(self, condition: Value, body: Sequence[Statement]) -> None:
        variables = self._with_values(changed_by(body))
        before = {each: self.emit(each) for each in variables}
        is_rare = any(isinstance(each, Fail | Poll) for each in body)
        with self.builder.branch(condition, is_rare) as branch:
            self.block(body)
            after = {each: self.emit(each) for each in variables}
        for each in variables:
            pairs = zip(before[each], after[each], strict=True)
            self.bind(each, *[self.builder.merge(branch, *pair, each.name) for pair in pairs])

    def service(self, name: str, *words: Value | int) -> Value:
        """Call the runtime. From a kernel, that changes no memory that the kernel can see."""
        run = word_at(self.builder, Value("ptr", "%arguments"), -1, "ptr")
        call = self.call_text(service_address(self.builder, run, name), run, *words)
        return self.builder.instruction("i64", 1, f"{call} cold memory(inaccessiblemem: readwrite)")

    def call_text(self, function: Value, *words: Value | int) -> str:
        listed = ", ".join(f"i64 {each}" if isinstance(each, int) else str(each) for each in words)
        return f"call i64 {function.text}({listed})"

    def fail(self, number: int, values: Sequence[Value]) -> None:
        self.service("fail", self.scalar(self.unit), number, *values)

    def return_if(self, word: Value) -> None:
        with self.builder.branch(binary(self.builder, "icmp ne", word, Value("i64", "0")), True):
            self.builder.leave("ret void")

    def block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            self.run(statement)

    def run(self, statement: Statement) -> None:
        match statement:
            case For():
                self.loop(statement, self.scalar(statement.start), self.scalar(statement.stop))
            case While():
                self.loop(statement, Value("i64", "0"), None)
            case Break():
                loop, carried = self._loops[-1]
                parts = [part for each in carried for part in self.emit(each)]
                loop.breaks.append((self.builder.scopes[-1].label, parts))
                self.builder.leave(f"br label {loop.end}")
            case If(condition, body, otherwise):
                holds = self.scalar(condition)
                self.branch(holds, body)
                if otherwise:
                    self.branch(binary(self.builder, "xor", holds, Value("i1", "true")), otherwise)
            case Fail(values=values):
                words = [self.scalar(cast(each, INDEX)) for each in (*values, ZERO, ZERO, ZERO)[:3]]
                self.fail(self.numbers[statement], words)
                self.builder.leave("ret void")
            case Poll():
                self.return_if(self.service("poll", self.scalar(self.unit)))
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
            case Foreign():
                self._call_foreign(statement)
            case Move():
                self.block(statement.body)
            case Comment(text):
                self.builder.line("; " + ascii(text)[1:-1])

    def _call_foreign(self, call: Foreign) -> None:
        def word(each: Expr | tuple[Expr, ...]) -> Value:
            if isinstance(each, tuple):
                return word_array(self.builder, list(map(word, each)))
            if each.op != "load":
                return self.scalar(each)
            pointer, left = address(self, each.buffer, each.offset)
            return advance(self.builder, pointer, memory_type(each.dtype), left)

        function, words = self.scalar(call.function), list(map(word, call.arguments))
        status = call_address(self.builder, function, words, call.status is not None)
        self.forget(changed_by([call]))
        if call.status is not None:
            self.bind(call.status, status)

    def _with_values(self, names: Iterable[Expr]) -> list[Expr]:
        return [name for name in names if name.op == "variable" and name in self.builder.values]

    def _bind_all(self, counts: dict[Expr, int], parts: list[Value]) -> None:
        remaining = iter(parts)
        for variable, count in counts.items():
            self.bind(variable, *[next(remaining) for _ in range(count)])
