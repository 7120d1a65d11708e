"""Functions of how numbers are represented: their bits, exponents and common divisors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL, FLOAT64, INT32, INT64, UINT8, UINT64
from tdsl.ir.errors import DTypeError
from tdsl.ir.expr.scalar_ops import ScalarFunction
from tdsl.lang.numpy import elementwise
from tdsl.lang.numpy.creation import arange
from tdsl.lang.numpy.elementwise import copysign, isfinite, isinf, where
from tdsl.lang.numpy.padding import pad
from tdsl.lang.numpy.promotion import Operand
from tdsl.lang.numpy.ufuncs import in_common, promoted, rounded_once, ufunc
from tdsl.lang.numpy.views import moveaxis, ravel
from tdsl.lang.tracer.context import DomainError
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, apply, as_tensor, bitcast, cast, fresh
from tdsl.lang.tracer.tensor import Tensor

_EUCLID = ScalarFunction(
    "gcd",
    "euclid",
    (UINT64, UINT64),
    UINT64,
    """define i64 @euclid(i64 %first, i64 %second) alwaysinline {
entry:
  br label %test
test:
  %a = phi i64 [%first, %entry], [%b, %step]
  %b = phi i64 [%second, %entry], [%rest, %step]
  %is_done = icmp eq i64 %b, 0
  br i1 %is_done, label %done, label %step
step:
  %rest = urem i64 %a, %b
  br label %test
done:
  ret i64 %a
}
""",
    math.gcd,
)


def _magnitude(x: Tensor) -> Tensor:
    if not x.element.is_integer:
        raise DTypeError(f"defined only for integers, not {x.dtype}")
    return cast(abs(cast(x, INT64)) if x.element.kind == "i" else x, UINT64)


@ufunc()
def gcd(x1: Operand, x2: Operand, /) -> Tensor:
    a, b = in_common(x1, x2)
    return apply(_EUCLID, [_magnitude(a), _magnitude(b)], [UINT64] * 2, a.element)


@ufunc()
def lcm(x1: Operand, x2: Operand, /) -> Tensor:
    a, b = in_common(x1, x2)
    return cast(_magnitude(a) // gcd(_magnitude(a), _magnitude(b)) * _magnitude(b), a.element)


@ufunc()
def bitwise_count(x: Operand, /) -> Tensor:
    bits = _magnitude(cast(x, UINT8) if as_tensor(x).element is BOOL else as_tensor(x))
    bits = bits - (bits >> 1 & 0x5555555555555555)
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333)
    return cast((bits + (bits >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56, UINT8)


def _power_of_two(exponent: Tensor) -> Tensor:
    return bitcast(exponent + 1023 << 52, FLOAT64)


@ufunc()
def ldexp(x1: Operand, x2: Operand, /) -> Tensor:
    (x,), exponent = promoted("fabs", x1), as_tensor(x2)
    if exponent.element.is_inexact:
        raise DTypeError(f"the exponent must be an integer, not {exponent.dtype}")
    fraction, own = frexp(cast(x, FLOAT64))
    total = (cast(exponent, INT64).clip(-4096, 4096) + own).clip(-2000, 2000)
    # The first factor is exact, so a subnormal result is rounded only once.
    return cast(fraction * _power_of_two(total // 2) * _power_of_two(total - total // 2), x.element)


@library(elementwise=True)
def frexp(x: ArrayLike, /) -> tuple[Tensor, Tensor]:
    (given,) = promoted("fabs", as_tensor(x))
    wide = cast(given, FLOAT64)
    is_tiny, is_ordinary = abs(wide) < 2.0**-1022, isfinite(wide) & (wide != 0)
    bits = bitcast(where(is_tiny, wide * 2.0**64, wide), INT64)
    fraction = bitcast(bits & ~(0x7FF << 52) | 1022 << 52, FLOAT64)
    exponent = (bits >> 52 & 0x7FF) - where(is_tiny, 1022 + 64, 1022)
    return (
        cast(where(is_ordinary, fraction, wide), given.element),
        cast(where(is_ordinary, exponent, 0), INT32),
    )


@library(elementwise=True)
def modf(x: ArrayLike, /) -> tuple[Tensor, Tensor]:
    (given,) = promoted("fabs", as_tensor(x))
    whole = elementwise.trunc(given)
    return copysign(where(isinf(given), 0, given - whole), given), whole


@ufunc()
def spacing(x: Operand, /) -> Tensor:
    (x,) = promoted("fabs", x)
    x = where(isinf(x), math.nan, x)
    is_down = (x < 0) & (x.itemsize > 2)  # NumPy's float16 always steps up
    return elementwise.nextafter(x, where(is_down, as_tensor(-math.inf, x.element), math.inf)) - x


@ufunc()
def logaddexp2(x1: Operand, x2: Operand, /) -> Tensor:
    def formula(a: Tensor, b: Tensor) -> Tensor:
        rest = elementwise.log1p(elementwise.exp2(-abs(a - b))) / math.log(2)
        return where(a == b, a + 1, elementwise.maximum(a, b) + rest)

    return rounded_once("fabs", formula, x1, x2)


def _shifts(bitorder: str) -> Any:
    if bitorder not in ("big", "little"):
        raise DomainError(f"bitorder must be 'big' or 'little', not {bitorder!r}")
    places = arange(8, dtype=np.uint8)
    return 7 - places if bitorder == "big" else places


@library()
def packbits(a: ArrayLike, /, axis: int | None = None, bitorder: str = "big") -> Tensor:
    x = ravel(a) if axis is None else moveaxis(a, axis, -1)
    if x.element.is_inexact:
        raise DTypeError(f"expected integers or bools, not {x.dtype}")
    whole = (x.shape[-1] + 7) // 8
    bits = pad(cast(x != 0, UINT8), [(0, 0)] * (x.ndim - 1) + [(0, 8 * whole - x.shape[-1])])
    packed = (bits.reshape(*x.shape[:-1], whole, 8) << _shifts(bitorder)).sum(-1, np.uint8)
    return fresh(moveaxis(packed, -1, axis or 0))


@library()
def unpackbits(
    a: ArrayLike, /, axis: int | None = None, count: Any = None, bitorder: str = "big"
) -> Tensor:
    x = ravel(a) if axis is None else moveaxis(a, axis, -1)
    if x.element is not UINT8:
        raise DTypeError(f"expected uint8, not {x.dtype}")
    bits = (x[..., None] >> _shifts(bitorder) & 1).reshape(*x.shape[:-1], 8 * x.shape[-1])
    if count is not None and count < -bits.shape[-1]:
        raise DomainError("a negative count cannot exceed the number of bits")
    if count is not None and count > bits.shape[-1]:
        bits = pad(bits, [(0, 0)] * (x.ndim - 1) + [(0, count - bits.shape[-1])])
    return fresh(moveaxis(bits[..., :count], -1, axis or 0))


@library(elementwise=True)
def iscomplex(x: ArrayLike) -> Any:
    return elementwise.imag(x) != 0


@library(elementwise=True)
def isreal(x: ArrayLike) -> Any:
    return elementwise.imag(x) == 0
