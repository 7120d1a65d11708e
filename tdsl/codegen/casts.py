"""Casts between all dtypes, in conversions that need no run-time library on any processor."""

from __future__ import annotations

from tdsl.codegen.primitives import convert
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT32,
    INT64,
    UINT16,
    DType,
)
from tdsl.ir.expr.algebra import bitcast, cast, minimum, where
from tdsl.ir.expr.expression import Expr, constant, make

_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's


def expand_cast(value: Expr, dtype: DType, processor: Processor) -> Expr:
    source = value.dtype
    if source is BOOL and not dtype.is_integer:
        return where(value, constant(1, dtype), constant(0, dtype))
    if source in (FLOAT16, BFLOAT16):
        return cast(_widen(value, processor), dtype)
    if dtype is BOOL:
        return value.differs(0)
    if dtype in (FLOAT16, BFLOAT16):
        return _narrow(value, dtype, processor)
    if source.is_float and dtype.is_float:
        return convert("fpext" if dtype is FLOAT64 else "fptrunc", value, dtype)
    if source.is_float:
        return _to_integer(value, dtype)
    if dtype.is_float:
        if source.bits < 32:
            return convert("sitofp", cast(value, INT32), dtype)
        return convert("sitofp" if source.kind == "i" else "uitofp", value, dtype)
    if dtype.bits < source.bits:
        return convert("trunc", value, dtype)
    return convert("sext" if source.kind == "i" else "zext", value, dtype)


def _to_integer(value: Expr, dtype: DType) -> Expr:
    """Through the signed conversions, so that small negative numbers wrap as in NumPy."""
    signed = INT64 if dtype.bits == 64 else INT32
    if dtype.kind == "i" or dtype.bits < 32:
        return cast(convert("fptosi", value, signed), dtype)
    half_range = -float(signed.lowest)
    is_high = value >= half_range
    low = convert("fptosi", where(is_high, value - half_range, value), signed)
    return bitcast(where(is_high, low ^ signed.lowest, low), dtype)


def _has_float16(processor: Processor) -> bool:
    return processor.has("f16c") or not processor.has("sse2")


def _widen(value: Expr, processor: Processor) -> Expr:
    if value.dtype is FLOAT16 and _has_float16(processor):
        return convert("fpext", value, FLOAT32)
    bits = cast(bitcast(value, UINT16), INT32)
    if value.dtype is BFLOAT16:
        return bitcast(bits << 16, FLOAT32)
    size = bits & 0x7FFF
    subnormal = bitcast(cast(size, FLOAT32) * 2.0**-24, INT32)
    normal = (size << 13) + where(size < 0x7C00, constant(_REBIAS, INT32), 2 * _REBIAS)
    return bitcast(where(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16, FLOAT32)


def _narrow(value: Expr, dtype: DType, processor: Processor) -> Expr:
    # NumPy rounds once, so nothing may be rounded to nearest on the way through float32.
    if dtype is BFLOAT16 and value.dtype.is_integer and value.dtype.bits > 16:
        if value.dtype.bits == 64:
            value = cast(value, INT64) if value.dtype is INDEX else value
            is_exact = abs(cast(value, FLOAT64)) < 2.0**53
            value = where(is_exact, value, _round_to_odd(value, 11))
        value = cast(value, FLOAT64)
    if value.dtype is FLOAT64:
        value = bitcast(_round_to_odd(bitcast(value, INT64), 40), FLOAT64)
    value = cast(value, FLOAT32)
    if dtype is FLOAT16 and _has_float16(processor):
        return convert("fptrunc", value, dtype)
    bits, is_nan = bitcast(value, INT32), value.differs(value)
    sign = bits >> 16 & -0x8000
    if dtype is BFLOAT16:
        rounded = where(is_nan, sign | 0x7FC0, _round_off(bits, 16))
    else:
        size = bits & 0x7FFFFFFF
        normal = minimum(_round_off(size - _REBIAS, 13), 0x7C00)
        subnormal = bitcast(abs(value) + 0.5, INT32) & 0x7FF  # the sum's last bit is 2 ** -24
        rounded = sign | where(is_nan, 0x7E00, where(abs(value) < 2.0**-14, subnormal, normal))
    return make("bitcast", dtype, (cast(rounded, UINT16),))


def _round_off(bits: Expr, count: int) -> Expr:
    """Drop the last `count` bits, rounding to even."""
    return bits + ((1 << count - 1) - 1) + (bits >> count & 1) >> count


def _round_to_odd(bits: Expr, count: int) -> Expr:
    """Clear the last `count` bits, and set the next if any was set."""
    lost = (1 << count) - 1
    return (bits | (bits & lost) + lost) & ~lost
