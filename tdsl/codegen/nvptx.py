"""Loop functions as kernels for NVIDIA's GPUs: only what differs from a CPU is here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tdsl.codegen import nvptx_library, nvptx_memory
from tdsl.codegen.builder import Builder, Module, Parts, Value, linker_name
from tdsl.codegen.functions import StatementEmitter
from tdsl.codegen.instructions import conversion
from tdsl.codegen.memory import address, advance
from tdsl.codegen.services import numbered
from tdsl.codegen.vectors import memory_type, regroup
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import BOOL, FLOAT16, INT32
from tdsl.ir.expr.algebra import cast
from tdsl.ir.expr.expression import Expr
from tdsl.ir.loops.statements import (
    BLOCK,
    THREAD,
    WARP,
    Barrier,
    Call,
    Exchange,
    Fail,
    For,
    Function,
    MultiplyTiles,
    Statement,
    Store,
    Tile,
)
from tdsl.ir.loops.walk import changed_by

# The first version of PTX that has each architecture. Drivers compile it for any later one too.
_PTX_VERSIONS = {80: 70, 90: 78}
OLDEST_ARCHITECTURE = min(_PTX_VERSIONS)
_SHARED = "addrspacecast (ptr addrspace(3) @shared to ptr)"


def gpu_processor(architecture: int = 90) -> Processor:
    """The record for GPUs of a compute capability, given as 10 * major + minor."""
    chosen = max(each for each in _PTX_VERSIONS if each <= max(architecture, OLDEST_ARCHITECTURE))
    return Processor(
        "nvptx64-nvidia-cuda",
        f"sm_{chosen}",
        f"+ptx{_PTX_VERSIONS[chosen]}",
        vector_bytes=16,
        vector_registers=63,
        has_fma=True,
        has_masked_memory=False,
    )


def emit_kernels(functions: Iterable[Function], processor: Processor) -> str:
    """LLVM text with a kernel for each function, under the `linker_name` of its name."""
    module = Module(processor)
    module.declare("@shared = external addrspace(3) global [0 x i8], align 64")
    functions = list(functions)
    numbers = numbered(function.body for function in functions)
    for function in functions:
        _emit_kernel(module, function, numbers)
    return nvptx_library.with_math_library(module.text(), processor)


def _emit_kernel(module: Module, function: Function, numbers: Mapping[Fail | Call, int]) -> None:
    builder = Builder(module)
    emitter = _KernelEmitter(builder, numbers, function.unit)
    written, parameters = changed_by(function.body), []
    for each in function.parameters:
        value = Value("ptr" if each.op == "buffer" else memory_type(each.dtype), builder.fresh())
        # What a kernel only reads may come through the read-only cache.
        promise = " noalias readonly" if each.op == "buffer" and each not in written else ""
        parameters.append(f"{value.type}{promise} {value.text}")
        emitter.bind_word(each, value)
    if numbered([function.body]):
        parameters.append("ptr %failure")
    for name, register in ((THREAD, "tid"), (function.unit, "ctaid")):
        number = builder.instruction("i32", 1, f"call i32 @llvm.nvvm.read.ptx.sreg.{register}.x()")
        emitter.bind(name, conversion(builder, "zext", number, "i64"))
    for local in function.locals:
        offset = emitter.scalar(local.offset)
        emitter.bind(local.buffer, advance(builder, Value("ptr", _SHARED), "i8", offset))
    emitter.block(function.body)
    builder.line("ret void")
    head = f"ptx_kernel void @{linker_name(function.name)}({', '.join(parameters)})"
    # Left to itself, the assembler spills such a kernel in order to fit two blocks on a core.
    alone = ' "nvvm.minctasm"="1"' * _sums_between_barriers(function.body)
    builder.define(f'{head} "nvvm.reqntid"="{BLOCK}"{alone}')


def _sums_between_barriers(body: Sequence[Statement], in_loop: bool = False) -> bool:
    """Whether a loop fills shared memory and uses it up in each turn, as a contraction's does."""
    barriers = [each for each in body if isinstance(each, Barrier)]
    return (in_loop and len(barriers) > 1 and isinstance(body[-1], Barrier)) or any(
        _sums_between_barriers(each.body, True) for each in body if isinstance(each, For)
    )


class _KernelEmitter(StatementEmitter):
    def run(self, statement: Statement) -> None:
        match statement:
            case Store():
                nvptx_memory.emit_store(self, statement)
                self.forget([statement.buffer])
            case Barrier():
                self.builder.line("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")
                self.forget([each for each in self.builder.values if each.op == "buffer"])
            case Exchange(variables, values, source):
                place = self.scalar(cast(source % WARP, INT32))
                pairs = zip(variables, values, strict=True)
                new = {each: self._exchange(value, each.width, place) for each, value in pairs}
                for each, lanes in new.items():
                    self.bind(each, *nvptx_memory.as_parts(self.builder, lanes, each.dtype))
            case MultiplyTiles():
                self._multiply_tiles(statement)
            case _:
                super().run(statement)

    def fail(self, number: int, values: Sequence[Value]) -> None:
        """The first thread to fail leaves its number, counted from 1, and then its values."""
        builder, failure = self.builder, Value("ptr", "%failure")
        text = f"cmpxchg {failure}, i64 0, i64 {number + 1} monotonic monotonic"
        pair = builder.instruction("{i64, i1}", 1, text)
        with builder.branch(builder.instruction("i1", 1, f"extractvalue {pair}, 1")):
            for slot, value in enumerate(values, 1):
                builder.line(f"store {value}, {advance(builder, failure, 'i64', slot)}")

    def expansion(self, expr: Expr) -> Expr | None:
        # Reading a window and shuffling it pays only with real vector registers.
        return None if expr.op == "load" else super().expansion(expr)

    def load(self, expr: Expr) -> Parts:
        return nvptx_memory.emit_load(self, expr)

    def _exchange(self, expr: Expr, width: int, place: Value) -> Parts:
        builder, lanes = self.builder, []
        for value in self.parts(expr, width, 1):
            bits = 1 if expr.dtype is BOOL else expr.dtype.bits
            word = conversion(builder, "bitcast", value, f"i{bits}")
            if bits == 64:
                halves = builder.compute("i32", 2, f"bitcast {word} to <2 x i32>", word)
                words = [
                    self._shuffle_word(each, place) for each in regroup(builder, [halves], 2, 1)
                ]
                word = nvptx_memory.as_vector(builder, words)
                lanes.append(
                    builder.compute(value.element, 1, f"bitcast {word} to {value.type}", word)
                )
            else:
                word = self._shuffle_word(conversion(builder, "zext", word, "i32"), place)
                word = conversion(builder, "trunc", word, f"i{bits}")
                lanes.append(conversion(builder, "bitcast", word, value.element))
        return lanes

    def _shuffle_word(self, word: Value, place: Value) -> Value:
        text = f"call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, {word}, {place}, i32 {WARP - 1})"
        return self.builder.instruction("i32", 1, text)

    def _fragments(self, tile: Tile, terms_first: bool) -> list[Parts]:
        """For each 16 rows or columns, the registers of their four 8 by 8 quarters, in the order
        that `mma` wants them side by side. Each thread gives the address of one line of one."""
        builder, found = self.builder, []
        line, halves = THREAD % 8, (THREAD // 8 % 2 * 8, THREAD // 16 % 2 * 8)
        across, term = halves[::-1] if terms_first else halves
        name = "llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4" + ("" if tile.along_terms else ".trans")
        for start in range(0, tile.length, 16):
            major, minor = (across + start, term) if tile.along_terms else (term, across + start)
            offset = tile.offset + (major + line) * tile.pitch + minor
            pointer, left = address(self, tile.buffer, offset)
            pointer = conversion(
                builder, "addrspacecast", advance(builder, pointer, "i16", left), "ptr addrspace(3)"
            )
            found.append(self._call_for_four(f"{name}.b16", "i32", [pointer]))
        return found

    def _multiply_tiles(self, statement: MultiplyTiles) -> None:
        builder, is_half = self.builder, statement.left.buffer.dtype is FLOAT16
        name = "llvm.nvvm.mma.m16n8k16.row.col." + ("f32.f32" if is_half else "bf16")
        pairs = self._fragments(statement.right, terms_first=True)
        columns = [half for each in pairs for half in (each[:2], each[2:])]
        for row, left in enumerate(self._fragments(statement.left, terms_first=False)):
            for column, right in enumerate(columns):
                operands = [*left, *right]
                if is_half:
                    operands = [
                        builder.compute("half", 2, f"bitcast {each} to <2 x half>", each)
                        for each in operands
                    ]
                pair = statement.variables[2 * row * len(columns) + column :: len(columns)][:2]
                sums = [lane for each in pair for lane in self.parts(each, 2, 1)]
                sums = self._call_for_four(name, "float", operands + sums)
                for each, lanes in zip(pair, (sums[:2], sums[2:]), strict=True):
                    self.bind(each, nvptx_memory.as_vector(builder, lanes))

    def _call_for_four(self, name: str, element: str, args: Parts) -> Parts:
        kind = "{" + ", ".join([element] * 4) + "}"
        four = self.builder.instruction(
            kind, 1, f"call {kind} @{name}({', '.join(map(str, args))})"
        )
        return [self.builder.instruction(element, 1, f"extractvalue {four}, {k}") for k in range(4)]
