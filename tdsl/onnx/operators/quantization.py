"""Linear quantization."""

from __future__ import annotations

from typing import Any

import ml_dtypes

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import along, per_channel, widened
from tdsl.onnx.narrow import Narrow, converted, held, holder_of
from tdsl.onnx.operators.table import Value, is_float, operator


def spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Any:
    """One number, one for each position along `axis`, or one for each block along it."""
    if block_size:
        return tdsl.repeat(values, block_size, axis)[along(x, axis, slice(x.shape[axis]))]
    if values.ndim > 1:
        return values
    return values.reshape(()) if values.size == 1 else per_channel(values, x.ndim, axis)


def centered(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Any:
    dtype = tdsl.float32 if is_float(x) else tdsl.int32
    wide = x.astype(dtype)
    return wide if zero is None else wide - spread(zero, x, axis, block_size).astype(dtype)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
    precision: Any = None,
    saturate: int = 1,
) -> Any:
    dtype: Any = zero.dtype if zero is not None else output_dtype or tdsl.uint8
    scale = scale.astype(precision or scale.dtype)
    steps = widened(x.astype(scale.dtype) / spread(scale, x, axis, block_size))
    offset = 0 if zero is None else spread(held(zero), x, axis, block_size)
    if holder_of(dtype) == tdsl.float32:
        return converted(steps if zero is None else steps + offset, dtype, saturate)
    limits, steps = ml_dtypes.iinfo(dtype), tdsl.rint(steps)
    y = tdsl.clip(steps if zero is None else steps + offset, int(limits.min), int(limits.max))
    return Narrow(y.astype(holder_of(dtype)), dtype) if holder_of(dtype) else y.astype(dtype)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
) -> Any:
    steps = centered(x, zero, axis, block_size).astype(tdsl.float32)
    y = steps * spread(scale, x, axis, block_size)
    return y.astype(scale.dtype if output_dtype is None else output_dtype)


@operator("DynamicQuantizeLinear")
def quantize_to_own_range(x: Tensor) -> Any:
    lowest, highest = x.min(initial=0), x.max(initial=0)
    scale = tdsl.where(highest == lowest, 1, (highest - lowest) / 255)
    zero = tdsl.rint(tdsl.clip(-lowest / scale, 0, 255)).astype(tdsl.uint8)
    return quantize(x, scale, zero), scale, zero
