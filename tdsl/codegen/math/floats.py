"""What the math functions are made of: polynomials, exponent fields and exact products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from tdsl.codegen.math.coefficients import COEFFICIENTS
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import FLOAT32, FLOAT64, UINT32, UINT64, DType
from tdsl.ir.expr.algebra import apply, bitcast, where
from tdsl.ir.expr.expression import Expr, Operand, constant, make

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
LN2 = Fraction("0.693147180559945309417232121458176568075500134360")


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def copysign(magnitude: Operand, sign: Expr) -> Expr:
    return apply("copysign", magnitude, sign)


def at_most(x: Expr, limit: Operand) -> Expr:
    """One instruction on x86, unlike `minimum`. A NaN in `x` stays."""
    return where(x > limit, limit, x)


def at_least(x: Expr, limit: Operand) -> Expr:
    return where(x < limit, limit, x)


def clamp(x: Expr, limit: float) -> Expr:
    return at_most(at_least(x, -limit), limit)


def split(value: Fraction, *widths: int) -> list[float]:
    """Positive floats that add up to `value`: one of each width in bits, and then the rest."""
    pieces = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        pieces.append(float(value // unit * unit))
        value %= unit
    return [*pieces, float(value)]


def horner(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """A polynomial, lowest power first."""
    terms = list(coefficients)
    if len(terms) > 9:
        # Two chains halve the latency. The first terms decide the error, so they stay in one.
        square = x * x
        terms[2:] = [fma(horner(square, terms[3::2]), x, horner(square, terms[2::2]))]
    total = terms.pop()
    for term in reversed(terms):
        total = fma(total, x, term)
    return total if isinstance(total, Expr) else constant(total, x.dtype)


def exact_sum(a: Operand, b: Expr) -> tuple[Expr, Expr]:
    """`a + b` and its rounding error, where `a` is zero or has the larger exponent."""
    total = a + b
    return total, (a - total) + b


class Floats:
    """One float format on one processor."""

    def __init__(self, dtype: DType, processor: Processor) -> None:
        assert dtype in (FLOAT32, FLOAT64)
        self.dtype, self.processor = dtype, processor
        self.is_single = dtype is FLOAT32
        self.unsigned = UINT32 if self.is_single else UINT64
        self.fraction_bits, self.bias = (23, 127) if self.is_single else (52, 1023)
        self.has_fma = processor.has_fma
        self.has_avx512 = processor.has("avx512vl")

    def pick(self, if_single: float, if_double: float) -> float:
        return if_single if self.is_single else if_double

    def widened(self) -> Floats:
        return Floats(FLOAT64, self.processor)

    def number(self, value: float | Fraction) -> Expr:
        return constant(float(value), self.dtype)

    def bits(self, x: Expr) -> Expr:
        return bitcast(x, self.unsigned)

    def from_bits(self, bits: Expr) -> Expr:
        return bitcast(bits, self.dtype)

    def coefficients(self, name: str) -> tuple[float, ...]:
        return COEFFICIENTS[name, self.dtype.bits]

    def polynomial(self, name: str, x: Expr) -> Expr:
        return horner(x, self.coefficients(name))

    def leading(self, x: Expr, width: int) -> Expr:
        """`x` cut to `width` significant bits."""
        return self.from_bits(self.bits(x) & -(1 << self.fraction_bits + 1 - width))

    def residual(self, a: Expr, b: Expr, c: Expr) -> Expr:
        """`a * b + c` where the two nearly cancel, without rounding the product."""
        if self.has_fma:
            return fma(a, b, c)
        a_high, b_high = (self.leading(x, (self.fraction_bits + 1) // 2) for x in (a, b))
        a_low, b_low = a - a_high, b - b_high
        return a_high * b_high + c + a_high * b_low + a_low * b_high + a_low * b_low

    def exact_product(self, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        """`a * b` and its rounding error."""
        product = a * b
        return product, self.residual(a, b, -product)

    def shifter(self, offset: int) -> Expr:
        """Adding this rounds a float to a whole n, and leaves n + offset in the low bits."""
        return self.number((3 << self.fraction_bits - 1) + offset)

    def nearest(self, x: Expr, factor: float = 1, biases: int = 2) -> Expr:
        """The whole number nearest `x * factor`. `low_bits` of it with equal `biases` is free."""
        shifter = self.shifter(biases * self.bias)
        return (x + shifter if factor == 1 else fma(x, factor, shifter)) - shifter

    def low_bits(self, n: Expr, biases: int) -> Expr:
        """An integer whose low bits hold the whole float `n` plus that many exponent biases."""
        shifter = self.shifter(biases * self.bias)
        is_from_nearest = n.op == "subtract" and n.args[1] is shifter
        return self.bits(n.args[0] if is_from_nearest else n + shifter)

    def two_to(self, n: Expr) -> Expr:
        """2**n, for a whole `n` that makes it a normal number."""
        return self.from_bits(self.low_bits(n, 1) << self.fraction_bits)

    def scale(self, x: Expr, n: Expr) -> Expr:
        """x * 2**n, for a whole `n` up to nearly twice the exponent's range."""
        if self.has_avx512:
            return make("avx512", self.dtype, (x, n), ("scalef", None))
        both = self.low_bits(n, 2)
        half = both >> 1
        first, second = (self.from_bits(e << self.fraction_bits) for e in (half, both - half))
        return x * first * second

    def decompose(self, x: Expr, is_normal: bool = False) -> tuple[Expr, Expr]:
        """m and e with x = m * 2**e and 0.75 <= m < 1.5.

        Unless `x` is positive and finite, log(m) + e is still its logarithm.
        """
        if self.has_avx512:
            # The immediate asks for that interval, and for NaN if x < 0.
            m = make("avx512", self.dtype, (x,), ("getmant", 0b1111))
            of_x, of_m = (make("avx512", self.dtype, (y,), ("getexp", None)) for y in (x, m))
            return m, of_x - of_m
        width, origin = self.fraction_bits, self.shifter(self.bias)
        normal = x
        if not is_normal:
            is_tiny = x < 2.0 ** (1 - self.bias)
            normal = x * where(is_tiny, self.number(2.0**width), 1)
            origin = where(is_tiny, self.shifter(self.bias + width), origin)
        half = 1 << width - 1
        bits = self.bits(normal) + half  # carries into the exponent from 1.5 up
        m = self.from_bits((bits & (1 << width) - 1) + ((self.bias << width) - half))
        e = self.from_bits((bits >> width) | self.bits(self.shifter(0))) - origin
        if is_normal:
            return m, e
        not_positive = where(x.equals(0), self.number(-math.inf), math.nan)
        return m, where(x > 0, where(x < math.inf, e, x), not_positive)
