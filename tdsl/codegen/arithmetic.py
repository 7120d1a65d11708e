"""Exact operations that take several instructions, written in terms of simpler ones.

Each gives NumPy's bits on every input, and keeps LLVM's instructions away from the operands for
which they trap or give poison.
"""

from __future__ import annotations

from collections.abc import Callable

from tdsl.codegen.primitives import instruction, rarely
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import FLOAT32, FLOAT64, INTEGERS
from tdsl.ir.expr.algebra import apply, bitcast, cast, minimum, where
from tdsl.ir.expr.expression import Expr, constant, make

_INTEGERS = {(dtype.kind, dtype.bytes): dtype for dtype in INTEGERS}
_PRECISION = {FLOAT32: 24, FLOAT64: 53}


def _as_kind(kind: str, value: Expr) -> Expr:
    return bitcast(value, _INTEGERS[kind, value.dtype.bytes])


def _shift(expr: Expr, processor: Processor) -> Expr:
    value, count = expr.args
    dtype, last = expr.dtype, expr.dtype.bits - 1
    is_signed_right = expr.op == "right_shift" and dtype.kind == "i"
    opcode = "shl" if expr.op == "left_shift" else "ashr" if is_signed_right else "lshr"
    if count.is_constant and 0 <= count.value <= last:
        return instruction(opcode, value, count) if count.value else value
    if is_signed_right:
        return instruction(opcode, value, bitcast(minimum(_as_kind("u", count), last), dtype))
    return where(_as_kind("u", count) <= last, instruction(opcode, value, count & last), 0)


def _truncated_quotient(dividend: Expr, divisor: Expr, processor: Processor) -> Expr:
    """`divisor` is neither 0 nor -1."""
    dtype = dividend.dtype
    direct = instruction("sdiv" if dtype.kind == "i" else "udiv", dividend, divisor)
    if direct.width == 1 or divisor.is_constant:
        return direct
    # There is no vector instruction for this, but a float quotient never rounds up to a whole
    # number if the float holds the dividend exactly.
    real = FLOAT32 if dtype.bits <= 16 else FLOAT64
    if divisor.width == 1 and dtype.bits < 64:
        # Rounded up by a little, the reciprocal leaves no whole quotient short.
        inverse = (1 + 2.0 ** (3 - _PRECISION[real])) / cast(divisor, real)
        return cast(cast(dividend, real) * inverse, dtype)
    through_floats = cast(cast(dividend, real) / cast(divisor, real), dtype)
    if dtype.bits < 64:
        return through_floats
    if not (processor.has("avx512dq") or processor.has("neon")):
        return direct
    return rarely(abs(cast(dividend, real)) >= 2.0**53, direct, through_floats)


def _integer_division(expr: Expr, processor: Processor) -> Expr:
    dividend, divisor = expr.args
    dtype, op = expr.dtype, expr.op
    is_signed = dtype.kind == "i"
    if divisor.is_constant and divisor.value > 0 and op != "fmod":
        if divisor.value.bit_count() == 1:
            shift = divisor.value.bit_length() - 1
            return dividend >> shift if op == "floor_divide" else dividend & (divisor.value - 1)
        sign = dividend >> (dtype.bits - 1)  # a // d is ~(~a // d) for negative a
        flip = (lambda value: value ^ sign) if is_signed else (lambda value: value)
        quotient = flip(instruction("udiv", flip(dividend), divisor))
        return quotient if op == "floor_divide" else dividend - quotient * divisor
    is_zero = divisor.equals(0)
    safe = where(is_zero | divisor.equals(-1) if is_signed else is_zero, 1, divisor)
    quotient = _truncated_quotient(dividend, safe, processor)
    rest = dividend - quotient * safe
    if op == "fmod" or not is_signed:
        return where(is_zero, 0, quotient) if op == "floor_divide" else rest
    overshot = rest.differs(0) & ((rest ^ divisor) < 0)
    if op == "remainder":
        return where(overshot, rest + divisor, rest)
    return where(safe.equals(1), dividend * divisor, where(overshot, quotient - 1, quotient))


def _float_fmod(dividend: Expr, divisor: Expr, processor: Processor) -> Expr:
    """While the quotient is small the remainder is one exact step, then two, and then libm's."""
    dtype, result = dividend.dtype, instruction("frem", dividend, divisor)
    a, b = abs(dividend), abs(divisor)

    def step(a: Expr, b: Expr) -> tuple[Expr, Expr]:
        """The remainder, and whether it is right."""
        whole = apply("trunc", a / b)
        if processor.has_fma:
            rest = apply("fma", -whole, b, a)
        else:
            rest = cast(cast(a, FLOAT64) - cast(whole, FLOAT64) * cast(b, FLOAT64), dtype)
        rest = where(rest < 0, rest + b, rest)  # the quotient was rounded up to a whole number
        return rest, (whole < 2.0 ** (_PRECISION[a.dtype] - 2)) & (b < float("inf"))

    ways = [step(a, b)] if processor.has_fma or dtype is FLOAT32 else []
    if processor.has_fma:
        rest, is_right = step(cast(a, FLOAT64), cast(b, FLOAT64) * 2.0**50)
        ways.append((cast(step(rest, cast(b, FLOAT64))[0], dtype), is_right))
    for rest, is_right in reversed(ways):
        result = rarely(~is_right, result, apply("copysign", rest, dividend))
    return result


def _division(expr: Expr, processor: Processor) -> Expr:
    if not expr.dtype.is_float:
        return _integer_division(expr, processor)
    dividend, divisor = expr.args
    rest = _float_fmod(dividend, divisor, processor)
    if expr.op == "fmod":
        return rest
    has_rest = rest.differs(0)
    overshot = has_rest & ((divisor < 0) ^ (rest < 0))
    if expr.op == "remainder":
        return where(overshot, rest + divisor, where(has_rest, rest, apply("copysign", 0, divisor)))
    near = (dividend - rest) / divisor
    near = where(overshot, near - 1, near)
    whole = apply("floor", near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    plain = dividend / divisor
    whole = where(near.equals(0), apply("copysign", 0, plain), whole)
    return where(divisor.equals(0), plain, whole)


def _integer_power(expr: Expr, processor: Processor) -> Expr:
    base, exponent = expr.args
    if exponent.is_constant and exponent.value >= 0:
        result = base if exponent.value else constant(1, expr.dtype)
        for bit in f"{exponent.value:b}"[1:]:
            result = result * result * base if bit == "1" else result * result
        return result
    if expr.dtype.kind == "u":
        return make("unsigned_power", expr.dtype, expr.args)
    # NumPy refuses negative exponents. The true power is truncated here, as in PyTorch.
    is_negative = exponent < 0
    power = make("unsigned_power", expr.dtype, (base, where(is_negative, exponent & 1, exponent)))
    return where(is_negative & abs(base).differs(1), 0, power)


def _rounding(expr: Expr, processor: Processor) -> Expr | None:
    if processor.has("sse4.1") or not processor.has("sse2"):
        return None
    (value,) = expr.args
    if expr.op == "trunc":
        return apply("copysign", apply("floor", abs(value)), value)
    # From this size on every float is whole, so adding it rounds.
    size, limit = abs(value), 2.0 ** (_PRECISION[expr.dtype] - 1)
    nearest = apply("copysign", where(size < limit, size + limit - limit, size), value)
    if expr.op == "floor":
        return where(nearest > value, nearest - 1, nearest)
    if expr.op == "ceil":
        return apply("copysign", where(nearest < value, nearest + 1, nearest), value)
    return nearest


def _sign(expr: Expr, processor: Processor) -> Expr:
    (value,) = expr.args
    if expr.dtype.is_float:
        return where(value > 0, 1, where(value < 0, -1, abs(value)))
    capped = minimum(value, 1)
    return capped if expr.dtype.kind == "u" else apply("maximum", capped, -1)


def _nextafter(expr: Expr, processor: Processor) -> Expr:
    start, goal = expr.args
    bits, goal_bits = _as_kind("i", start), _as_kind("i", goal)
    moved = where((start < goal) ^ (bits < 0), bits + 1, bits - 1)
    moved = where(start.equals(0), goal_bits & bits.dtype.lowest | 1, moved)
    result = where(start.equals(goal), goal, bitcast(moved, expr.dtype))
    return where(start.differs(start), start, where(goal.differs(goal), goal, result))


def _fma(expr: Expr, processor: Processor) -> Expr | None:
    return None if processor.has_fma else expr.args[0] * expr.args[1] + expr.args[2]


# None means that the processor has an instruction for it.
ARITHMETIC: dict[str, Callable[[Expr, Processor], Expr | None]] = {
    **dict.fromkeys(("left_shift", "right_shift"), _shift),
    **dict.fromkeys(("floor_divide", "remainder", "fmod"), _division),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), _rounding),
    "power": _integer_power,
    "sign": _sign,
    "signbit": lambda expr, processor: _as_kind("i", expr.args[0]) < 0,
    "nextafter": _nextafter,
    "fma": _fma,
}
