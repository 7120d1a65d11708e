"""Loads and stores on a GPU, where a vector access must be whole and aligned to its size.

Whether it is, is asked of each one as it runs, and otherwise it goes lane by lane. So one kernel
serves any extents, strides and addresses, and gives the same bits for all of them.
"""

from __future__ import annotations

from collections.abc import Callable

from tdsl.codegen.accesses import contiguous_base
from tdsl.codegen.builder import Builder, Parts, Value, vector_type
from tdsl.codegen.expressions import ExpressionEmitter
from tdsl.codegen.instructions import binary, conversion
from tdsl.codegen.lanes import all_on, split
from tdsl.codegen.memory import address, advance
from tdsl.codegen.vectors import memory_type, part_lanes, regroup
from tdsl.ir.dtypes import BOOL, DType
from tdsl.ir.expr.expression import FALSE, TRUE, ZERO, Expr
from tdsl.ir.loops.statements import Store

_WIDEST_BYTES = 16


def as_vector(builder: Builder, lanes: Parts) -> Value:
    if len(lanes) == 1:
        return lanes[0]
    vector = Value(lanes[0].element, "poison", len(lanes))
    for number, value in enumerate(lanes):
        text = f"insertelement {vector}, {value}, i64 {number}"
        vector = builder.compute(value.element, len(lanes), text, vector, value)
    return vector


def as_parts(builder: Builder, lanes: Parts, dtype: DType) -> Parts:
    size = part_lanes(builder, len(lanes), 4 if dtype is BOOL else dtype.bytes)
    return [as_vector(builder, lanes[at : at + size]) for at in range(0, len(lanes), size)]


def emit_load(emitter: ExpressionEmitter, expr: Expr) -> Parts:
    builder, (source, mask, offset) = emitter.builder, expr.args
    access = _Access(emitter, source, offset, mask, expr.width)
    element, zero = access.element, Value(access.element, "zeroinitializer")

    def whole() -> Value:
        text = f"load {vector_type(element, expr.width)}, {access.first}, align {access.alignment}"
        return builder.instruction(element, expr.width, text)

    def by_lanes() -> Value:
        def one(pointer: Value) -> Value:
            return builder.instruction(element, 1, f"load {element}, {pointer}")

        lanes = [_where(builder, on, lambda: one(at), zero) for at, on in access.lanes()]  # noqa: B023
        return as_vector(builder, lanes)

    is_whole = access.is_whole()
    value = _where(builder, is_whole, whole, Value(element, "poison", expr.width))
    value = _where(builder, _negated(builder, is_whole), by_lanes, value)
    if expr.dtype is BOOL:
        value = binary(builder, "icmp ne", value, Value("i8", "zeroinitializer", expr.width))
    size = part_lanes(builder, expr.width, 4 if expr.dtype is BOOL else expr.dtype.bytes)
    return regroup(builder, [value], expr.width, size)


def emit_store(emitter: ExpressionEmitter, store: Store) -> None:
    if store.mask is FALSE:
        return
    builder, width = emitter.builder, max(store.offset.width, store.value.width, store.mask.width)
    access = _Access(emitter, store.buffer, store.offset, store.mask, width)
    (value,) = emitter.parts(store.value, width, width)
    value = conversion(builder, "zext", value, access.element)

    def whole() -> None:
        builder.line(f"store {value}, {access.first}, align {access.alignment}")

    def by_lanes() -> None:
        for (at, on), each in zip(access.lanes(), regroup(builder, [value], width, 1), strict=True):
            _when(builder, on, lambda: builder.line(f"store {each}, {at}"))  # noqa: B023

    is_whole = access.is_whole()
    _when(builder, is_whole, whole)
    _when(builder, _negated(builder, is_whole), by_lanes)


def _negated(builder: Builder, condition: Value) -> Value:
    if condition.text in ("true", "false"):
        return Value("i1", "false" if condition.text == "true" else "true")
    return binary(builder, "xor", condition, Value("i1", "true"))


def _when(builder: Builder, condition: Value, write: Callable[[], None]) -> None:
    if condition.text == "true":
        write()
    elif condition.text != "false":
        with builder.branch(condition):
            write()


def _where(builder: Builder, condition: Value, read: Callable[[], Value], other: Value) -> Value:
    if condition.text in ("true", "false"):
        return read() if condition.text == "true" else other
    with builder.branch(condition) as branch:
        value = read()
    return builder.merge(branch, other, value)


class _Access:
    def __init__(
        self, emitter: ExpressionEmitter, memory: Expr, offset: Expr, mask: Expr, width: int
    ) -> None:
        self.emitter, self.builder = emitter, emitter.builder
        self.memory, self.offset, self.mask, self.width = memory, offset, mask, width
        self.element = memory_type(memory.dtype)
        self.alignment = min(width * memory.dtype.bytes, _WIDEST_BYTES)
        pointer, left = address(emitter, memory, split(offset).base)
        self.first = advance(self.builder, pointer, self.element, left)

    def is_whole(self) -> Value:
        """Whether one vector instruction will do."""
        builder, width = self.builder, self.width
        base = contiguous_base(self.offset)
        if width == 1 or self.offset.width == 1 or base is None:
            return Value("i1", "false")
        is_whole = self.emitter.scalar(all_on(self.mask))
        step = self.alignment // self.memory.dtype.bytes
        if self.memory.value[1] == "local" and base % step is ZERO:
            return is_whole
        number = conversion(builder, "ptrtoint", self.first, "i64")
        low = conversion(builder, "trunc", number, "i32")
        excess = binary(builder, "and", low, Value("i32", str(self.alignment - 1)))
        return binary(
            builder, "and", is_whole, binary(builder, "icmp eq", excess, Value("i32", "0"))
        )

    def lanes(self) -> list[tuple[Value, Value]]:
        """The address of each lane, and whether it is on."""
        emitter, builder, width = self.emitter, self.builder, self.width
        _, steps, rest = split(self.offset)
        steps = steps * (width // len(steps))
        pointers = [self.first] * width
        if rest is not ZERO:
            others = emitter.parts(rest, width, 1)
            pointers = [advance(builder, self.first, self.element, each) for each in others]
        pairs = zip(pointers, steps, strict=True)
        pointers = [advance(builder, pointer, self.element, step) for pointer, step in pairs]
        on = (
            [emitter.scalar(TRUE)] * width
            if self.mask is TRUE
            else emitter.parts(self.mask, width, 1)
        )
        return list(zip(pointers, on, strict=True))
