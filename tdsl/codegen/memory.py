"""Loads and stores: scalar, contiguous or scattered, at any address and with masks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tdsl.codegen.accesses import contiguous_base, expand_store
from tdsl.codegen.builder import Builder, Parts, Value, vector_type
from tdsl.codegen.instructions import binary, conversion, select
from tdsl.codegen.lanes import all_on, any_on, fits_32_bits, run_of, split, terms_of
from tdsl.codegen.vectors import assemble, lanes_of, memory_type, part_lanes, resize, splat
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import BOOL, INT32, UINT8, DType
from tdsl.ir.expr.algebra import cast, substitute
from tdsl.ir.expr.expression import FALSE, TRUE, ZERO, Expr, constant, lane
from tdsl.ir.expr.index import coefficient
from tdsl.ir.loops.statements import Store

if TYPE_CHECKING:
    from tdsl.codegen.expressions import ExpressionEmitter

_ZERO_BYTES = 1024
_SMALLEST_PAGE = 4096


def address(emitter: ExpressionEmitter, source: Expr, offset: Expr) -> tuple[Value, int]:
    """A pointer, and the constant that is left to add. Terms are added from the outermost loop
    inwards, so that each loop adds only its own."""
    left, terms = terms_of(offset)
    pointer = emitter.scalar(source)
    steps = [emitter.scaled(scale, term)[0] for scale, term in terms]
    for step in sorted(steps, key=lambda step: step.depth):
        pointer = advance(emitter.builder, pointer, memory_type(source.dtype), step)
    return pointer, left


def advance(builder: Builder, pointer: Value, element: str, step: Value | int) -> Value:
    if isinstance(step, int):
        if not step:
            return pointer
        step = Value("i64", str(step))
    text = f"getelementptr {element}, {pointer}, {step}"
    return builder.compute("ptr", step.lanes, text, pointer, step)


def emit_load(emitter: ExpressionEmitter, expr: Expr) -> Parts:
    source, mask, offset = expr.args
    access = Access(emitter, source.dtype, expr.width)
    base = contiguous_base(offset)
    if base is None:
        parts = access.gather(source, offset, mask)
    else:
        parts = access.load(*address(emitter, source, base), mask)
    return access.from_memory(parts)


def emit_store(emitter: ExpressionEmitter, store: Store) -> None:
    if store.mask is FALSE:
        return
    store = expand_store(store, emitter.builder.processor)
    width = max(store.offset.width, store.value.width, store.mask.width)
    access = Access(emitter, store.buffer.dtype, width)
    values = access.to_memory(store.value)
    base = contiguous_base(store.offset) if store.offset.width == width else None

    def write(mask: Expr) -> None:
        if base is None:
            access.scatter(store.buffer, store.offset, values, mask)
        else:
            access.store(*address(emitter, store.buffer, base), values, mask)

    if store.mask is TRUE or store.mask.width > 1:
        write(store.mask)
    else:
        with emitter.builder.branch(emitter.scalar(store.mask)):
            write(TRUE)


def _has_masks(processor: Processor, dtype: DType) -> bool:
    return processor.has_masked_memory and (dtype.bytes >= 4 or processor.has("avx512bw"))


class Access:
    """Moves `width` elements of one dtype. Its parts have no spare lanes."""

    def __init__(self, emitter: ExpressionEmitter, dtype: DType, width: int) -> None:
        self.emitter, self.builder = emitter, emitter.builder
        self.processor = emitter.builder.processor
        self.dtype, self.width, self.element = dtype, width, memory_type(dtype)
        self.lanes = part_lanes(self.builder, width, dtype.bytes)
        self.starts = range(0, width, self.lanes)

    def exact(self, expr: Expr) -> Parts:
        *whole, last = self.emitter.parts(expr, self.width, self.lanes)
        return [*whole, resize(self.builder, last, self.width - self.starts[-1])]

    def to_memory(self, expr: Expr) -> Parts:
        # Before a scalar is repeated, which LLVM does lane by lane for bools.
        return self.exact(cast(expr, UINT8) if expr.dtype is BOOL else expr)

    def from_memory(self, parts: Parts) -> Parts:
        parts = [resize(self.builder, part, self.lanes) for part in parts]
        if self.dtype is not BOOL:
            return parts
        zero = splat(self.builder, Value("i8", "0"), self.lanes)
        return [binary(self.builder, "icmp ne", part, zero) for part in parts]

    def slot(self) -> Value:
        return self.builder.stack_slot(self.width * self.dtype.bytes)

    def spill(self, parts: Parts) -> Value:
        slot = self.slot()
        self.store(slot, 0, parts, TRUE)
        return slot

    def load(self, pointer: Value, offset: int, mask: Expr) -> Parts:
        if mask is TRUE:
            return [self._plain_load(pointer, offset, start) for start in self.starts]
        first, fits_zeros = self._at(pointer, offset), self.width * self.dtype.bytes <= _ZERO_BYTES
        if mask.width == 1 and fits_zeros:
            return self.load(self._or_zeros(first, mask), 0, TRUE)
        # A piece of a concatenation is idle far past its array, and even a masked load from an
        # unmapped page takes hundreds of cycles.
        if _has_masks(self.processor, self.dtype):
            first = self._or_zeros(first, any_on(mask))
            pointers = [self._at(first, start) for start in self.starts]
            return self._masked_reads("load", pointers, self.exact(mask))
        # Arm can tag memory in pieces of 16 bytes, but x86 faults only on whole pages.
        if self.processor.has("sse2") and fits_zeros:
            return self._load_past(self._or_zeros(first, any_on(mask)), mask)
        return self._load_through_slot(first, mask, self.emitter.scalar(~all_on(mask)))

    def _or_zeros(self, pointer: Value, is_used: Expr) -> Value:
        if is_used is TRUE:
            return pointer
        return select(self.builder, self.emitter.scalar(is_used), pointer, self._zeros())

    def _load_past(self, first: Value, mask: Expr) -> Parts:
        """Read the lanes that are off too, if they lie in the same page, and then clear them."""
        builder, size = self.builder, self.width * self.dtype.bytes
        is_partial = self.emitter.scalar(~all_on(mask))
        may_fault = binary(builder, "and", is_partial, self._crosses_pages(first, size))
        parts = self._load_through_slot(first, mask, may_fault)
        kept = zip(self.exact(mask), parts, self.to_memory(constant(0, self.dtype)), strict=True)
        return [select(builder, on, resize(builder, x, on.lanes), zero) for on, x, zero in kept]

    def _load_through_slot(self, first: Value, mask: Expr, may_fault: Value) -> Parts:
        """A whole vector: from memory, or if that may fault from a copy of the lanes in use."""
        slot, zeros = self.slot(), self.to_memory(constant(0, self.dtype))
        with self.builder.branch(may_fault, is_rare=True) as branch:
            self.store(slot, 0, zeros, TRUE)
            self._copy_lanes(slot, first, mask)
        return self.load(self.builder.merge(branch, first, slot), 0, TRUE)

    def _crosses_pages(self, first: Value, size: int) -> Value:
        address = conversion(self.builder, "ptrtoint", first, "i64")
        within = binary(self.builder, "and", address, Value("i64", str(_SMALLEST_PAGE - 1)))
        return binary(self.builder, "icmp ugt", within, Value("i64", str(_SMALLEST_PAGE - size)))

    def store(self, pointer: Value, offset: int, values: Parts, mask: Expr) -> None:
        builder = self.builder
        if mask is TRUE:
            for start, value in zip(self.starts, values, strict=True):
                target = self._at(pointer, offset + start)
                builder.line(f"store {value}, {target}, align 1")
            return
        if self.processor.has("avx512bw"):
            self._masked_store(pointer, offset, values, mask)
            return
        # Masked stores are slow or missing here, so they are left to the vectors that need them.
        first, slot, is_whole = self._at(pointer, offset), self.slot(), all_on(mask)
        self.store(select(builder, self.emitter.scalar(is_whole), first, slot), 0, values, TRUE)
        with builder.branch(self.emitter.scalar(~is_whole), is_rare=True):
            if _has_masks(self.processor, self.dtype):
                self._masked_store(pointer, offset, values, mask)
            else:
                self._copy_lanes(first, slot, mask)

    def gather(self, source: Expr, offset: Expr, mask: Expr) -> Parts:
        step = coefficient(offset, lane(self.width)) if mask is TRUE else None
        if step is not None and not self._has_instruction("gather", "avx2"):
            first = substitute(offset, {lane(self.width): ZERO})
            if first.width == step.width == 1:
                return self._strided(self._at(*address(self.emitter, source, first)), step)
        pointers = self._pointers(source, offset)
        if mask is not TRUE and not self._has_instruction("gather", "avx2"):
            pointers, mask = self._redirect(pointers, mask, self._zeros()), TRUE
        return self._masked_reads("gather", pointers, self.exact(mask))

    def _strided(self, pointer: Value, step: Expr) -> Parts:
        """One load at a time. LLVM would compute a vector of addresses, and take it apart again."""
        builder, stride, parts = self.builder, self.emitter.scalar(step), []
        for start in self.starts:
            lanes = min(self.lanes, self.width - start)
            part = Value(self.element, "poison", lanes)
            for k in range(lanes):
                loaded = self._plain_scalar(pointer)
                text = f"insertelement {part}, {loaded}, i64 {k}"
                part = builder.instruction(self.element, lanes, text) if lanes > 1 else loaded
                pointer = advance(builder, pointer, self.element, stride)
            parts.append(part)
        return parts

    def scatter(self, target: Expr, offset: Expr, values: Parts, mask: Expr) -> None:
        pointers = self._pointers(target, offset)
        if mask is not TRUE and not self._has_instruction("scatter", "avx512f"):
            pointers, mask = self._redirect(pointers, mask, self.builder.stack_slot(8)), TRUE
        self._masked_writes("scatter", values, pointers, self.exact(mask))

    def _has_instruction(self, name: str, feature: str) -> bool:
        has = self.processor.has
        return self.dtype.bytes >= 4 and has(feature) and not has(f"prefer-no-{name}")

    def _at(self, pointer: Value, offset: int) -> Value:
        return advance(self.builder, pointer, self.element, offset)

    def _zeros(self) -> Value:
        text = f"@tdsl.zeros = private constant [{_ZERO_BYTES} x i8] zeroinitializer, align 64"
        self.builder.module.declare(text)
        return Value("ptr", "@tdsl.zeros")

    def _plain_load(self, pointer: Value, offset: int, start: int) -> Value:
        # A short last part is read as a whole one that ends where it does.
        lanes = min(self.lanes, self.width)
        overlap = max(start + lanes - self.width, 0)
        source = self._at(pointer, offset + start - overlap)
        text = f"load {vector_type(self.element, lanes)}, {source}, align 1"
        part = self.builder.instruction(self.element, lanes, text)
        return assemble(self.builder, lanes_of([part])[overlap:], lanes)[0] if overlap else part

    def _masked_store(self, pointer: Value, offset: int, values: Parts, mask: Expr) -> None:
        pointers = [self._at(pointer, offset + start) for start in self.starts]
        self._masked_writes("store", values, pointers, self.exact(mask))

    def _masked_reads(self, how: str, pointers: Parts, masks: Parts) -> Parts:
        parts = []
        for pointer, mask in zip(pointers, masks, strict=True):
            if mask.lanes == 1:  # LLVM's masked accesses are only for vectors
                parts.append(self._plain_scalar(select(self.builder, mask, pointer, self._zeros())))
                continue
            kind = vector_type(self.element, mask.lanes)
            args = f"{self._unaligned(pointer)}, {mask}, {kind} zeroinitializer"
            text = f"call {kind} @llvm.masked.{how}({args})"
            parts.append(self.builder.instruction(self.element, mask.lanes, text))
        return parts

    def _plain_scalar(self, pointer: Value) -> Value:
        return self.builder.instruction(self.element, 1, f"load {self.element}, {pointer}, align 1")

    def _masked_writes(self, how: str, values: Parts, pointers: Parts, masks: Parts) -> None:
        for value, pointer, mask in zip(values, pointers, masks, strict=True):
            if mask.lanes == 1:
                target = select(self.builder, mask, pointer, self.builder.stack_slot(8))
                self.builder.line(f"store {value}, {target}, align 1")
            else:
                args = f"{value}, {self._unaligned(pointer)}, {mask}"
                self.builder.line(f"call void @llvm.masked.{how}({args})")

    def _unaligned(self, pointer: Value) -> str:
        return f"{pointer.type} align 1 {pointer.text}"

    def _pointers(self, source: Expr, offset: Expr) -> Parts:
        base = split(offset).base
        pointer = self._at(*address(self.emitter, source, base))
        rest = offset - base
        steps = self.exact(cast(rest, INT32) if fits_32_bits(rest) else rest)
        return [advance(self.builder, pointer, self.element, step) for step in steps]

    def _redirect(self, pointers: Parts, mask: Expr, harmless: Value) -> Parts:
        """Point the lanes that are off somewhere harmless, which saves a branch for each."""
        return [
            select(self.builder, on, pointer, splat(self.builder, harmless, on.lanes))
            for pointer, on in zip(pointers, self.exact(mask), strict=True)
        ]

    def _copy_lanes(self, target: Value, source: Value, mask: Expr) -> None:
        """Copy the lanes that are on in a shared loop, which keeps the rare case small."""
        if (run := run_of(mask)) is not None:  # as at the end of a short row, or of a piece
            start, size = (self.emitter.scalar(each * self.dtype.bytes) for each in run)
            target, source = (advance(self.builder, x, "i8", start) for x in (target, source))
            self.builder.module.declare(_COPY_BYTES)
            self.builder.line(f"call void @tdsl.copy_bytes({target}, {source}, {size})")
            return
        kind = f"i{self.dtype.bits}"
        self.builder.module.declare(_COPY_LANES.replace("TYPE", kind))
        flags = self.spill([conversion(self.builder, "sext", on, kind) for on in self.exact(mask)])
        args = f"{target}, {source}, {flags}, i64 {self.width}"
        self.builder.line(f"call void @tdsl.copy_lanes.{kind}({args})")


# Pieces of the greatest size that fits; the last one ends with the bytes, and overlaps.
_COPY_PIECES = """\
  %fits.N = icmp uge i64 %size, N
  br i1 %fits.N, label %piece.N, label %below.N
piece.N:
  %wanted.N = phi i64 [0, %BEFORE], [%next.N, %piece.N]
  %last.N = sub i64 %size, N
  %more.N = icmp ult i64 %wanted.N, %last.N
  %at.N = select i1 %more.N, i64 %wanted.N, i64 %last.N
  %from.N = getelementptr i8, ptr %from, i64 %at.N
  %to.N = getelementptr i8, ptr %to, i64 %at.N
  %bytes.N = load <N x i8>, ptr %from.N, align 1
  store <N x i8> %bytes.N, ptr %to.N, align 1
  %next.N = add i64 %wanted.N, N
  br i1 %more.N, label %piece.N, label %done
below.N:
"""
_COPY_BYTES = (
    "define internal void @tdsl.copy_bytes(ptr %to, ptr %from, i64 %size) nounwind {\nbelow.32:\n"
    + "".join(
        _COPY_PIECES.replace("N", str(n)).replace("BEFORE", f"below.{2 * n}")
        for n in (16, 8, 4, 2, 1)
    )
    + "  br label %done\ndone:\n  ret void\n}"
)
_COPY_LANES = """\
define internal void @tdsl.copy_lanes.TYPE(ptr %to, ptr %from, ptr %flags, i64 %count) nounwind {
entry:
  br label %test
test:
  %lane = phi i64 [0, %entry], [%next, %step]
  %flag.at = getelementptr TYPE, ptr %flags, i64 %lane
  %flag = load TYPE, ptr %flag.at
  %on = icmp ne TYPE %flag, 0
  br i1 %on, label %copy, label %step
copy:
  %from.at = getelementptr TYPE, ptr %from, i64 %lane
  %to.at = getelementptr TYPE, ptr %to, i64 %lane
  %element = load TYPE, ptr %from.at, align 1
  store TYPE %element, ptr %to.at, align 1
  br label %step
step:
  %next = add i64 %lane, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %test, label %done
done:
  ret void
}"""
