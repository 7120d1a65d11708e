"""Block floats, coded by expressions that kernels compile and `to_device` evaluates."""

from __future__ import annotations

from tdsl.ir.dtypes import FLOAT32, UINT32
from tdsl.ir.expr.algebra import bitcast, cast, minimum, where
from tdsl.ir.expr.expression import Expr


def exponent_of(value: Expr) -> Expr:
    """The biased exponent of a float32."""
    return (bitcast(value, UINT32) >> 23) & 255


def encode(value: Expr, shared: Expr, bits: int) -> Expr:
    """The sign and magnitude of a float32, given the largest exponent in its face row."""
    word, exponent = bitcast(value, UINT32), exponent_of(value)
    significand = where(exponent > 0, (word & 0x7FFFFF) | 0x800000, 0)
    shift = minimum(shared - exponent + (25 - bits), 31)
    to_even = (1 << (shift - 1)) - 1 + ((significand >> shift) & 1)
    magnitude = minimum((significand + to_even) >> shift, (1 << bits - 1) - 1)
    return where(magnitude > 0, (word >> 31) << (bits - 1) | magnitude, 0)


def decode(code: Expr, shared: Expr, bits: int) -> Expr:
    """The float32 that a sign and magnitude stand for."""
    value = cast(code & ((1 << bits - 1) - 1), FLOAT32) * 2.0 ** (2 - bits)
    # In two steps, because 2 ** (E - 127) is not a normal number at either end of E's range.
    half = shared >> 1
    for biased in (half + 64, shared - half + 63):
        value *= bitcast(biased << 23, FLOAT32)
    return bitcast(bitcast(value, UINT32) | (code >> (bits - 1)) << 31, FLOAT32)
