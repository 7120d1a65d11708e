"""Vectors of any width as register-sized parts, and moving lanes between them.

LLVM can split a wide vector itself, but it takes one of an odd width apart lane by lane between
blocks, and it packs and unpacks wide masks. Spare lanes of a last part repeat the last real lane.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import TypeAlias

from tdsl.codegen.builder import Builder, Parts, Value, vector_type
from tdsl.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from tdsl.ir.expr.expression import Number

Lane: TypeAlias = tuple[Value, int]

_ELEMENTS = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}


def element_type(dtype: DType) -> str:
    """In registers. A 16-bit float is held as its bits, since it is only moved and cast."""
    return _ELEMENTS.get(dtype) or f"i{dtype.bits}"


def memory_type(dtype: DType) -> str:
    return "i8" if dtype is BOOL else element_type(dtype)


def literal(number: Number, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if number else "false"
    if not dtype.is_float:
        return str(number)
    if dtype.bytes == 2:
        return str(dtype.numpy.type(number).view("int16"))
    if not math.isfinite(number):
        return "0x" + struct.pack(">d", number).hex().upper()
    text = repr(float(number))
    return text if "." in text else text.replace("e", ".0e")


def part_lanes(builder: Builder, width: int, element_bytes: int) -> int:
    """How many lanes each part of a vector has."""
    return min(builder.processor.vector_bytes // element_bytes, _power_of_two(width))


def constant_vector(numbers: Sequence[int], dtype: DType, lanes: int) -> Parts:
    element = element_type(dtype)
    items = [f"{element} {literal(number, dtype)}" for number in numbers]
    items += items[-1:] * (-len(items) % lanes)
    return [
        Value(element, f"<{', '.join(items[start : start + lanes])}>", lanes)
        for start in range(0, len(items), lanes)
    ]


def splat(builder: Builder, scalar: Value, lanes: int) -> Value:
    if lanes == 1:
        return scalar
    if scalar.text[0] not in "%@":
        return Value(scalar.element, f"splat ({scalar})", lanes)
    kind = vector_type(scalar.element, lanes)
    text = f"insertelement {kind} poison, {scalar}, i64 0"
    first = builder.compute(scalar.element, lanes, text, scalar)
    text = f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
    return builder.compute(scalar.element, lanes, text, first)


def regroup(builder: Builder, parts: Parts, width: int, lanes: int) -> Parts:
    """`width` lanes in parts of `lanes`. A scalar is repeated."""
    if parts[0].lanes == 1:
        return [splat(builder, parts[0], lanes)] * -(-width // lanes)
    if parts[0].lanes == lanes:
        return parts
    return assemble(builder, lanes_of(parts)[:width], lanes)


def lanes_of(parts: Parts) -> list[Lane]:
    return [(part, lane) for part in parts for lane in range(part.lanes)]


def assemble(builder: Builder, wanted: list[Lane], lanes: int) -> Parts:
    """Parts that hold the wanted lanes, which come from values of one type."""
    wanted = wanted + wanted[-1:] * (-len(wanted) % lanes)
    return [_pick(builder, wanted[at : at + lanes]) for at in range(0, len(wanted), lanes)]


def resize(builder: Builder, part: Value, lanes: int) -> Value:
    """Drop a part's spare lanes, or add them."""
    if part.lanes == 1:
        return splat(builder, part, lanes)
    if part.lanes == lanes:
        return part
    return assemble(builder, lanes_of([part])[:lanes], lanes)[0]


def _pick(builder: Builder, wanted: list[Lane]) -> Value:
    # A shuffle has two sources, so more are merged in pairs first.
    while len(sources := list(dict.fromkeys(source for source, _ in wanted))) > 2:
        pairs = [sources[at : at + 2] for at in range(0, len(sources), 2)]
        groups = [list(dict.fromkeys(w for w in wanted if w[0] in pair)) for pair in pairs]
        lanes = max(sources[0].lanes, _power_of_two(max(map(len, groups))))
        moved: dict[Lane, Lane] = {}
        for group in groups:
            merged = _shuffle(builder, group, lanes)
            moved.update(zip(group, lanes_of([merged]), strict=False))
        wanted = [moved[lane] for lane in wanted]
    return _shuffle(builder, wanted, len(wanted))


def _shuffle(builder: Builder, wanted: list[Lane], lanes: int) -> Value:
    first = wanted[0][0]
    if lanes == 1:
        text = f"extractelement {first}, i64 {wanted[0][1]}"
        return builder.compute(first.element, 1, text, first)
    second = next((source for source, _ in wanted if source is not first), None)
    numbers = [lane if source is first else lane + first.lanes for source, lane in wanted]
    if lanes == first.lanes and numbers == list(range(lanes)):
        return first
    second = second or Value(first.element, "poison", first.lanes)
    items = ", i32 ".join([*map(str, numbers), *["poison"] * (lanes - len(numbers))])
    text = f"shufflevector {first}, {second}, <{lanes} x i32> <i32 {items}>"
    return builder.compute(first.element, lanes, text, first, second)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
