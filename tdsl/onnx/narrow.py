"""Element types that kernels lack: floats of at most 8 bits, and integers of fewer.

Their values are held exactly in float32, int8 or uint8, and a conversion rounds as they would.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import tdsl
from tdsl import Tensor

_HOLDERS = {
    **dict.fromkeys(("int2", "int4"), np.int8),
    **dict.fromkeys(("uint2", "uint4"), np.uint8),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"), np.float32),
    **dict.fromkeys(("float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn"), np.float32),
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn"), np.float32),
}


@dataclass(frozen=True, eq=False)
class Narrow:
    held: Any  # a tensor or an array
    dtype: np.dtype[Any]

    shape = property(lambda self: self.held.shape)


def holder_of(dtype: Any) -> Any:
    """The dtype that holds a narrow type's values; None for any other type."""
    return None if dtype is None else _HOLDERS.get(np.dtype(dtype).name)


def held(value: Any) -> Tensor:
    return tdsl.asarray(value.held if isinstance(value, Narrow) else value)


def converted(x: Tensor, dtype: Any, saturate: int = 1, round_mode: str = "up") -> Any:
    """ONNX's Cast, to any type."""
    holder = holder_of(dtype)
    if holder is None:
        return tdsl.astype(x, dtype)
    if holder != np.float32:
        limits = ml_dtypes.iinfo(dtype)
        if x.element.is_float:  # out of range ONNX leaves it undefined, and ml_dtypes gives 0
            x = tdsl.where((x > int(limits.min) - 1) & (x < int(limits.max) + 1), x, 0)
        low_bits = (x.astype(tdsl.int64) - int(limits.min)) & (1 << limits.bits) - 1
        return Narrow((low_bits + int(limits.min)).astype(holder), dtype)
    wide = x.astype(tdsl.float64)
    is_power = ml_dtypes.finfo(dtype).nmant == 0
    y = _power_of_two(wide, saturate, round_mode) if is_power else _rounded(wide, dtype, saturate)
    return Narrow(y.astype(holder), dtype)


def _binade(x: Tensor) -> Any:
    """The greatest power of two that is at most `abs(x)`."""
    return (x.view(tdsl.int64) & 0x7FF << 52).view(tdsl.float64)


def _rounded(x: Tensor, dtype: Any, saturate: int) -> Any:
    limits = ml_dtypes.finfo(dtype)
    largest = float(limits.max)
    step = tdsl.clip(_binade(x), float(limits.smallest_normal), 2 * largest) * float(limits.eps)
    y = tdsl.rint(x / step) * step
    overflow, nan, zero = np.array([np.inf, np.nan, -0.0]).astype(dtype).astype(float).tolist()
    y = tdsl.where(abs(y) > largest, tdsl.copysign(largest if saturate else overflow, x), y)
    return tdsl.where(tdsl.isnan(x), nan, y if np.signbit(zero) else y + 0.0)


def _power_of_two(x: Tensor, saturate: int, round_mode: str) -> Any:
    below, size = _binade(x), abs(x)
    goes_up = {"up": size > below, "nearest": size >= 1.5 * below, "down": False}[round_mode]
    y = tdsl.where(goes_up, 2 * below, below)
    within = tdsl.clip(y, 2.0**-127, 2.0**127)
    return tdsl.where(tdsl.isnan(x) | (y != within) & (not saturate), np.nan, within)
