"""Dot instructions, which multiply several narrow numbers in each 32-bit lane and add them up.

Two operations of the loop IR stand for them:

    word   args: the narrow numbers that fill an int32, the first in its lowest bits
    dot    value: a Dot; args: two words and a total, to which their products are added

None saturates: a total wraps as any int32 does. That rules out x86's `pmaddubsw`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tdsl.ir.device import Processor
from tdsl.ir.dtypes import INT8, INT16, INT32, UINT8, DType
from tdsl.ir.expr.expression import Expr, constant, make


class Dot(NamedTuple):
    name: str
    first: DType
    second: DType
    features: dict[int, str]  # that a processor needs, by the bytes of its vectors
    intrinsics: dict[int, str]  # by the bytes of the operands
    accumulates: bool = True  # if not, an addition follows

    @property
    def terms(self) -> int:
        return 4 // self.first.bytes

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


def _vnni(name: str, first: DType, second: DType) -> Dot:
    intrinsics = {size: f"x86.avx512.{name}.{8 * size}" for size in (16, 32, 64)}
    return Dot(name, first, second, {32: "avxvnni", 64: "avx512vnni"}, intrinsics)


def _neon(name: str, first: DType, second: DType, feature: str) -> Dot:
    return Dot(name, first, second, {16: feature}, {16: f"aarch64.neon.{name}.v4i32.v16i8"})


_PMADDWD = {16: "x86.sse2.pmadd.wd", 32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"}

# The fastest come first.
DOTS = (
    _vnni("vpdpbusd", UINT8, INT8),
    _neon("sdot", INT8, INT8, "dotprod"),
    _neon("udot", UINT8, UINT8, "dotprod"),
    _neon("usdot", UINT8, INT8, "i8mm"),
    _vnni("vpdpwssd", INT16, INT16),
    Dot("pmaddwd", INT16, INT16, {16: "sse2", 32: "avx2", 64: "avx512bw"}, _PMADDWD, False),
)


def dots_of(processor: Processor) -> list[Dot]:
    return [each for each in DOTS if processor.has(each.features.get(processor.vector_bytes, "?"))]


def word(numbers: Sequence[Expr]) -> Expr:
    return make("word", INT32, tuple(numbers))


def dot(instruction: Dot, first: Expr, second: Expr) -> Expr:
    return make("dot", INT32, (first, second, constant(0, INT32)), instruction)
