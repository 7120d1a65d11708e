"""Random numbers that are a function of a seed and a position, so that they fuse.

The bits at a position are that output of Steele, Lea and Flood's SplitMix64.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tdsl.ir.dtypes import FLOAT64, INT32, INT64, UINT64, DType
from tdsl.ir.errors import DTypeError
from tdsl.lang.numpy.elementwise import cos, log, sqrt
from tdsl.lang.numpy.limits import finfo
from tdsl.lang.tracer.context import DomainError, add_check
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    arithmetic_dtype,
    as_dtype,
    as_tensor,
    broadcast,
    cast,
    iota,
)
from tdsl.lang.tracer.shapes import as_shape, flat_position
from tdsl.lang.tracer.symbolic import is_number
from tdsl.lang.tracer.tensor import Tensor

_GAMMA = 0x9E3779B97F4A7C15
_LOW = 0xFFFFFFFF


def _mix(z: Tensor) -> Any:
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31


def _integer(value: ArrayLike, name: str) -> Tensor:
    x = as_tensor(value)
    if not x.element.is_integer:
        raise DTypeError(f"{name} must be an integer, not {x.dtype}")
    return x


def _bits(seed: Any, shape: Any, kind: int) -> Any:
    """Each kind of draw has a stream of its own, so that they are independent under one seed."""
    state, extents = as_tensor(kind, UINT64), as_shape(shape)
    for part in seed if isinstance(seed, tuple) else (seed,):
        if (word := _integer(part, "a seed")).ndim:
            raise DomainError("a seed is one integer or a tuple of them, and not an array")
        state = _mix(_mix(state + _GAMMA) ^ cast(word, UINT64))
    counts = iota(extents, lambda *at: flat_position(at, extents) + 1)
    return _mix(state + cast(counts, UINT64) * _GAMMA)


def _float_dtype(dtype: Any) -> DType:
    element = as_dtype(np.float64 if dtype is None else dtype)
    if not element.is_float:
        raise DTypeError(f"dtype must be a real floating type, not {element.numpy}")
    return element


def _fraction(bits: Tensor, dtype: DType) -> Any:
    """From 0 up to 1, with as many of the leading bits as the dtype holds."""
    digits = int(finfo(dtype).nmant) + 1
    whole = cast(bits >> 64 - digits, INT64 if dtype is FLOAT64 else INT32)
    return cast(cast(whole, arithmetic_dtype(dtype)) * 2.0**-digits, dtype)


@library("random.uniform", listed=False)
def uniform(seed: Any, shape: Any = (), dtype: Any = None) -> Tensor:
    """Floats from 0 up to, but without, 1. `seed` is an integer, or a tuple of them."""
    return as_tensor(_fraction(_bits(seed, shape, 0), _float_dtype(dtype)))


@library("random.normal", listed=False)
def normal(seed: Any, shape: Any = (), dtype: Any = None) -> Tensor:
    """Floats with mean 0 and standard deviation 1, by Box and Muller's method."""
    element = _float_dtype(dtype)
    wide = arithmetic_dtype(element)
    # The radius takes all the bits that it can, so that the tails are not cut short.
    area = (cast(cast(_bits(seed, shape, 1) >> 1, INT64), wide) + 0.5) * 2.0**-63
    turn = _fraction(_bits(seed, shape, 2), wide)
    return cast(sqrt(-2 * log(area)) * cos(2 * math.pi * turn), element)


@library("random.integers", listed=False)
def integers(
    seed: Any, shape: Any, low: ArrayLike, high: ArrayLike = None, dtype: Any = None
) -> Tensor:
    """Integers from `low` up to, but without, `high`; with no `high`, from 0 up to `low`."""
    element = INT64 if dtype is None else as_dtype(dtype)
    if not element.is_integer:
        raise DTypeError(f"dtype must be an integer type, not {element.numpy}")
    low, high = (0, low) if high is None else (low, high)
    high = high - 1 if is_number(high) else _integer(high, "high") - 1
    first, last = (broadcast(_integer(x, "a bound"), as_shape(shape)) for x in (low, high))
    low, high = as_tensor(low), as_tensor(high)
    is_wrong = (low > high) | (low < element.lowest) | (high > element.highest)
    add_check(is_wrong.any().node, DomainError, f"the range is empty, or exceeds {element.numpy}")
    bits, span = _bits(seed, shape, 3), cast(last, UINT64) - cast(first, UINT64)
    # The high word of bits * (span + 1), whose bias is below (span + 1) / 2 ** 64.
    a, b, c, d = bits >> 32, bits & _LOW, span >> 32, (span & _LOW) + 1
    middle = a * d + (b * d >> 32)
    offset = a * c + (middle >> 32) + (b * c + (middle & _LOW) >> 32)
    return cast(cast(first, UINT64) + offset, element)
