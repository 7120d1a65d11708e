"""Payne and Hanek's reduction of a huge angle, as one small function that loops over the lanes.

Write x = m * 2**e with m a whole number. In x / (2 pi), the leading bits of 1 / (2 pi) only add
whole turns and the trailing bits are too small to matter, so 192 bits chosen by e are enough.
"""

from __future__ import annotations

from fractions import Fraction
from functools import cache

from tdsl.codegen.builder import Module, Value
from tdsl.codegen.math.floats import PI

# The table is 1 / (2 pi) with this many bits after the point, least significant byte first. The
# largest exponent reads from its first byte; zeros at its end serve every exponent down to 0.
_POINT = 192 + 2047 - 1075 - 7
_TABLE_BYTES = 2048 // 8 + 24

_FUNCTION = """\
define internal {vector} @{name}({vector} %angles, i32 %quarters) cold noinline nounwind {{
entry:
  %lanes = alloca {vector}
  store {vector} %angles, ptr %lanes
  br label %step
step:
  %lane = phi i64 [0, %entry], [%next, %step]
  %slot = getelementptr {element}, ptr %lanes, i64 %lane
  %given = load {element}, ptr %slot
  %x = {widen} {element} %given to double
  %bits = bitcast double %x to i64
  %top = lshr i64 %bits, 52
  %exponent = and i64 %top, 2047
  %fraction = and i64 %bits, {fraction_mask}
  %magnitude = or i64 %fraction, {implicit_bit}
  %odd_bits = and i64 %exponent, 7
  %aligned = shl i64 %magnitude, %odd_bits
  %bytes = lshr i64 %exponent, 3
  %offset = xor i64 %bytes, 255
  %address = getelementptr i8, ptr @tdsl.turns, i64 %offset
  %window = load i192, ptr %address, align 1
  %wide = zext i64 %aligned to i192
  %product = mul i192 %wide, %window
  %leading = lshr i192 %product, 64
  %turn = trunc i192 %leading to i128
  ; Add the quarter turns, and a half turn for a negative x, which changes the sine's sign.
  %is_negative = icmp slt i64 %bits, 0
  %backwards = sub i32 2, %quarters
  %steps = select i1 %is_negative, i32 %backwards, i32 %quarters
  %wide_steps = zext i32 %steps to i128
  %phase = shl i128 %wide_steps, 126
  %shifted = add i128 %turn, %phase
  ; Drop half turns, leaving a signed angle. An odd number of them flips its sign.
  %angle = shl i128 %shifted, 1
  %flipped = xor i128 %angle, %shifted
  %is_odd = icmp slt i128 %flipped, 0
  %unit = select i1 %is_odd, double -1.0, double 1.0
  %wide_angle = sext i128 %angle to i192
  %radians = mul i192 %wide_angle, {pi}
  ; Convert in three pieces, of which the first two are exact.
  %high = ashr i192 %radians, 140
  %high_word = trunc i192 %high to i64
  %middle = lshr i192 %radians, 88
  %middle_word = trunc i192 %middle to i64
  %middle_bits = and i64 %middle_word, {fraction_mask}
  %low = lshr i192 %radians, 36
  %low_word = trunc i192 %low to i64
  %low_bits = and i64 %low_word, {fraction_mask}
  %high_float = sitofp i64 %high_word to double
  %middle_float = sitofp i64 %middle_bits to double
  %low_float = sitofp i64 %low_bits to double
  %high_part = fmul double %high_float, {units[0]}
  %middle_part = fmul double %middle_float, {units[1]}
  %low_part = fmul double %low_float, {units[2]}
  %most = fadd double %high_part, %middle_part
  %all = fadd double %most, %low_part
  %signed = fmul double %all, %unit
  %nan_if_infinite = fsub double %x, %x
  %result = fadd double %signed, %nan_if_infinite
  %folded = {narrow} double %result to {element}
  store {element} %folded, ptr %slot
  %next = add i64 %lane, 1
  %more = icmp ult i64 %next, {lanes}
  br i1 %more, label %step, label %done
done:
  %results = load {vector}, ptr %lanes
  ret {vector} %results
}}"""


def _pi(bits: int) -> Fraction:
    """Machin's formula, 16 * atan(1 / 5) - 4 * atan(1 / 239), in fixed point."""
    total = 0
    for factor, base in ((16, 5), (-4, 239)):
        power, k = (1 << bits) // base, 1
        while power:
            total += factor * (power // k)
            power, k, factor = power // base**2, k + 2, -factor
    return Fraction(total, 1 << bits)


@cache
def _table() -> str:
    turns = (2**_POINT // (2 * _pi(_POINT + 64))).to_bytes(_TABLE_BYTES, "little")
    escaped = "".join(f"\\{byte:02x}" for byte in turns)
    return f'@tdsl.turns = private constant [{_TABLE_BYTES} x i8] c"{escaped}"'


def declare_fold_angle(module: Module, x: Value) -> str:
    """Add the function for vectors like `x` to the module, and return its name."""
    name, is_single = f"tdsl.fold_angle.{x.lanes}x{x.element}", x.element == "float"
    module.declare(_table())
    module.declare(
        _FUNCTION.format(
            name=name,
            vector=x.type,
            element=x.element,
            lanes=x.lanes,
            widen="fpext" if is_single else "bitcast",
            narrow="fptrunc" if is_single else "bitcast",
            fraction_mask=2**52 - 1,
            implicit_bit=2**52,
            pi=round(PI * 2**62),
            units=[f"{2.0**power:.17e}" for power in (-50, -102, -154)],
        )
    )
    return name
