"""The driver of a loop program as `void driver(ptr frame, ptr run)`, which runs on the host.

`frame` holds the call's addresses and sizes, a word in each slot. `run` leads to the runtime's
services. Once it is marked as stopped the services do nothing, so launches need no test between.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce

from tdsl.codegen.builder import Builder, Module, Parts, Value
from tdsl.codegen.functions import StatementEmitter
from tdsl.codegen.instructions import binary, conversion, select
from tdsl.codegen.memory import Access, address, advance
from tdsl.codegen.polling import with_polls
from tdsl.codegen.services import (
    BLOCK_FIELDS,
    LARGEST_BLOCK,
    numbered,
    run_field,
    service_address,
    word_at,
)
from tdsl.codegen.vectors import memory_type
from tdsl.ir.dtypes import FLOAT64, INDEX, INT64
from tdsl.ir.expr.algebra import cast, maximum, minimum, where
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, constant, postorder
from tdsl.ir.loops.statements import (
    Allocate,
    Assign,
    Call,
    Comment,
    Launch,
    LoopProgram,
    Result,
    Statement,
    Store,
    walk,
)
from tdsl.ir.loops.walk import defined_by, operands

DRIVER = "driver"
_FRAME, _RUN = Value("ptr", "%frame"), Value("ptr", "%run")


def result_words(result: Result) -> list[Expr]:
    """What follows a result's address in the frame: its bytes, extents and strides in bytes."""
    item_bytes = result.buffer.dtype.bytes
    size = reduce(operator.mul, result.shape, constant(item_bytes))
    strides = (stride * item_bytes for stride in result.strides[: result.rank])
    return [size, *result.shape[: result.rank], *strides]


def emit_driver(
    module: Module, program: LoopProgram, slots: Mapping[Expr, int], words: int, is_remote: bool
) -> tuple[range, int]:
    """Gives the slots that own allocated memory, and how many slots there are in all.

    `slots` places the symbols, arguments and results among the frame's first `words`. With
    `is_remote`, the buffers are in memory that only the services can reach.
    """
    builder = Builder(module)
    emitter = _DriverEmitter(builder, program, slots, words, is_remote)
    owned = emitter.start()
    emitter.block(with_polls(program.steps))
    for result in program.results:
        if result.buffer in emitter.defined:
            for slot, word in enumerate([result.buffer, *result_words(result)]):
                emitter.put(slots[result.buffer] + slot, emitter.word(word))
    builder.line("ret void")
    builder.define(f"void @{DRIVER}({_FRAME}, {_RUN})")
    return owned, emitter.words


class _DriverEmitter(StatementEmitter):
    def __init__(
        self,
        builder: Builder,
        program: LoopProgram,
        slots: Mapping[Expr, int],
        words: int,
        is_remote: bool,
    ) -> None:
        super().__init__(builder, numbered(program.bodies), ZERO)
        self.program, self.words, self.is_remote = program, words, is_remote
        self.defined = defined_by(program.steps)
        self._slots = dict(slots)
        bound = [*(each.name for each in program.functions), *dict(program.constants)]
        self._bindings = {each: number for number, each in enumerate(bound)}
        self._temporaries: dict[Expr, Value] = {}
        self._blocks: dict[str, int] = {}  # the slot of each function's block, outside loops
        self._held: dict[int, Expr | str] = {}  # what those slots are known to hold
        self._read: set[Expr] = set()  # the buffers that the statement has read
        self._fixed: dict[Expr, bool] = {}
        self._launches, self._may_be_stopped = 0, False

    def start(self) -> range:
        """Reserve what is sized before the first step, so that a refused call writes nothing."""
        program, statements = self.program, list(walk(self.program.steps))
        allocated = dict.fromkeys(s.buffer for s in statements if isinstance(s, Allocate))
        owned = range(self.words, self.words + len(allocated))
        for each in allocated:
            self._slots[each] = self._reserve(1)
            self.put(self._slots[each], Value("i64", "0"))
        launches = [each for each in statements if isinstance(each, Launch)]
        scratch = self._greatest([each.scratch_bytes for each in launches])
        offsets = [constant(0, INT64)]
        for temporary in program.temporaries:
            size = maximum(cast(_without_wrapping(temporary.bytes), INT64), 0)
            offsets.append(minimum(offsets[-1] + ((size + 63) & -64), LARGEST_BLOCK))
        if program.temporaries or not scratch.is_constant or scratch.value:
            work = self._greatest([each.work for each in launches])
            block = self.service("reserve", *map(self.scalar, (offsets[-1], scratch, work)))
            self._return_if_stopped()
            for temporary, offset in zip(program.temporaries, offsets, strict=False):
                start = binary(self.builder, "add", block, self.scalar(offset))
                pointer = conversion(self.builder, "inttoptr", start, "ptr")
                self._temporaries |= dict.fromkeys(temporary.buffers, pointer)
        for each in (name for s in statements if isinstance(s, Assign) for name in s.variables):
            if each.op == "buffer" and each not in self._slots:
                first = self._pointer(each) if each in self._temporaries else Value("i64", "0")
                self._slots[each] = self._reserve(1)
                self.put(self._slots[each], first)
        return owned

    def block(self, body: Sequence[Statement]) -> None:
        super().block(body)
        self._forget_reads()
        if self._may_be_stopped:
            self._return_if_stopped()

    def run(self, statement: Statement) -> None:
        self._forget_reads()
        is_blind = isinstance(statement, Launch | Comment) and not self.builder.depth
        if self._may_be_stopped and not (
            is_blind and all(map(self._is_fixed, operands(statement)))
        ):
            self._return_if_stopped()
        match statement:
            case Launch():
                self._launch(statement)
            case Allocate(target, size, keeps):
                owner = _slot_address(self.builder, self._slots[target])
                self.service("allocate", owner, self.scalar(_without_wrapping(size)), int(keeps))
            case Call():
                given = operands(statement)
                first = self._reserve(len(given))
                for slot, each in enumerate(given, first):
                    self.put(slot, self.word(each))
                self.service("call", self.numbers[statement], _slot_address(self.builder, first))
            case Assign(names, values):
                pairs = dict(zip(names, values, strict=True))
                moved = {b: self._pointer(pairs.pop(b)) for b in names if b.op == "buffer"}
                super().run(Assign(tuple(pairs), tuple(pairs.values())))
                for each, pointer in moved.items():
                    self.put(self._slots[each], pointer)
            case Store(target, offset, value, mask) if self.is_remote:
                word = self.builder.stack_slot(8)
                self.builder.line(f"store {self.word(value)}, {word}")
                self._transfer("write", target, offset, mask, word)
            case _:
                super().run(statement)

    def service(self, name: str, *words: Value | int) -> Value:
        function = service_address(self.builder, _RUN, name)
        self._may_be_stopped = name in ("launch", "allocate", "call", "write")
        return self.builder.instruction("i64", 1, self.call_text(function, _RUN, *words))

    def load(self, expr: Expr) -> Parts:
        if not self.is_remote:
            return super().load(expr)
        access, word = Access(self, expr.dtype, 1), self.builder.stack_slot(8)
        self.builder.line(f"store i64 0, {word}")
        self._transfer("read", expr.buffer, expr.offset, expr.mask, word)
        self._return_if_stopped()
        return access.from_memory(access.load(word, 0, TRUE))

    def word(self, expr: Expr) -> Value:
        """A buffer's address or a number, as a slot holds it."""
        if expr.op == "buffer":
            return self._pointer(expr)
        return conversion(self.builder, "zext", self.scalar(expr), memory_type(expr.dtype))

    def put(self, slot: int, value: Value) -> None:
        self.builder.line(f"store {value}, {_slot_address(self.builder, slot)}")

    def _launch(self, launch: Launch) -> None:
        """A slot is written only if it changes: launches of one function share a block, and
        those in loops have their own, which is filled before the loop as far as can be."""
        builder, name = self.builder, launch.function.name
        sizes = launch.units, launch.work, launch.scratch_bytes
        contents: list[Expr | str] = [name, *sizes, _RUN.text, *launch.arguments]
        if builder.depth:
            first = self._reserve(len(contents))
        elif (first := self._blocks.get(name, 0)) == 0:
            first = self._blocks[name] = self._reserve(len(contents))
        for slot, each in enumerate(contents, first):
            if isinstance(each, Expr) and not self._is_fixed(each):
                self._held.pop(slot, None)
                self.put(slot, self.word(each))
            elif self._held.get(slot) != each:
                self._held[slot] = each
                with builder.hoisted(0):
                    self.put(slot, self.word(each) if isinstance(each, Expr) else self._bound(each))
        block, number = _slot_address(builder, first), self._launches if launch.is_kernel else -1
        self._launches += launch.is_kernel
        is_in_loop = any(scope.is_loop for scope in builder.scopes)
        if self.is_remote or not is_in_loop or not self._is_fixed(launch.scratch_bytes):
            self.service("launch", block, number)
            return
        units, work = self.scalar(launch.units), self.scalar(launch.work)
        is_small = binary(builder, "icmp ult", work, run_field(builder, _RUN, "direct_work"))
        is_direct = binary(builder, "and", is_small, self.scalar(launch.units > 0))
        with builder.branch(is_direct):
            arguments = _slot_address(builder, first + len(BLOCK_FIELDS))
            function, scratch = (
                word_at(builder, block, 0, "ptr"),
                run_field(builder, _RUN, "scratch"),
            )
            builder.line(f"call void {function.text}({arguments}, i64 0, {units}, {scratch})")
        with builder.branch(binary(builder, "xor", is_direct, Value("i1", "true"))):
            self.service("launch", block, number)

    def _transfer(self, way: str, source: Expr, offset: Expr, mask: Expr, word: Value) -> None:
        pointer, left = address(self, source, offset)
        pointer = advance(self.builder, pointer, memory_type(source.dtype), left)
        size, none = Value("i64", str(source.dtype.bytes)), Value("i64", "0")
        self.service(way, pointer, select(self.builder, self.scalar(mask), size, none), word)

    def _emit_one(self, expr: Expr) -> Parts:
        if expr.op == "buffer":
            self._read.add(expr)
            return [self._pointer(expr)]
        if expr.op == "symbol" and expr in self._slots:
            with self.builder.hoisted(0):
                access = Access(self, expr.dtype, 1)
                return access.from_memory(
                    [word_at(self.builder, _FRAME, self._slots[expr], access.element)]
                )
        return super()._emit_one(expr)

    def _least_depth(self, expr: Expr) -> int:
        return super()._least_depth(expr) if _reads_nothing(expr) else self.builder.depth

    def _forget_reads(self) -> None:
        """Buffers share memory and trade it, so each statement reads afresh."""
        if self._read:
            self.forget(self._read)
            while self._read:
                self.builder.values.pop(self._read.pop(), None)

    def _pointer(self, name: Expr) -> Value:
        if name in self._slots:
            return word_at(self.builder, _FRAME, self._slots[name], "ptr")
        return self._temporaries.get(name) or self._bound(name)

    def _bound(self, key: Expr | str) -> Value:
        if key == _RUN.text:
            return _RUN
        table = run_field(self.builder, _RUN, "bindings", "ptr")
        return word_at(self.builder, table, self._bindings[key], "ptr")

    def _reserve(self, words: int) -> int:
        self.words += words
        return self.words - words

    def _is_fixed(self, expr: Expr) -> bool:
        if expr not in self._fixed:
            self._fixed[expr] = self.defined.isdisjoint(expr.free) and _reads_nothing(expr)
        return self._fixed[expr]

    def _greatest(self, sizes: Sequence[Expr]) -> Expr:
        """Of those that are known before the first step. The integer type spares the proofs."""
        known = [cast(each, INT64) for each in dict.fromkeys(sizes) if self._is_fixed(each)]
        return reduce(maximum, known, constant(0, INT64))

    def _return_if_stopped(self) -> None:
        self._may_be_stopped = False
        self.return_if(run_field(self.builder, _RUN, "is_stopped"))


def _slot_address(builder: Builder, slot: int) -> Value:
    """Written beside its use, where LLVM's quick mode folds it into the access."""
    return builder.instruction("ptr", 1, f"getelementptr i64, {_FRAME}, i64 {slot}")


def _reads_nothing(expr: Expr) -> bool:
    return expr.op == "buffer" or all(name.op != "buffer" for name in expr.free)


def _without_wrapping(size: Expr) -> Expr:
    """Broadcasts can make sizes beyond 64 bits, which must fail to allocate and not seem small."""
    rough: dict[Expr, Expr] = {}
    for expr in postorder([size]):
        if expr.dtype is not INDEX or expr.op == "buffer":
            continue
        if expr.op == "sum":
            terms = (
                rough[arg] * float(scale)
                for arg, scale in zip(expr.args, expr.value[1], strict=True)
            )
            rough[expr] = reduce(operator.add, terms)
        elif expr.op in ("product", "maximum"):
            combine = operator.mul if expr.op == "product" else operator.add
            rough[expr] = reduce(combine, [rough[arg] for arg in expr.args])
        else:
            rough[expr] = cast(expr, FLOAT64)
    return where(rough[size] < float(LARGEST_BLOCK), size, LARGEST_BLOCK)
