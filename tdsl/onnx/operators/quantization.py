"""Linear quantization to 8 and 16 bits."""

from __future__ import annotations

from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import along, per_channel, widened
from tdsl.onnx.operators.table import operator


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Any:
    """One number, one for each position along `axis`, or one for each block along it."""
    if block_size:
        return tdsl.repeat(values, block_size, axis)[along(x, axis, slice(x.shape[axis]))]
    if values.ndim > 1:
        return values
    return values.reshape(()) if values.size == 1 else per_channel(values, x.ndim, axis)


def _centered(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Any:
    wide = x.astype(tdsl.int32)
    return wide if zero is None else wide - _spread(zero, x, axis, block_size).astype(tdsl.int32)


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
    precision: Literal[0] = 0,
    saturate: int = 1,
) -> Any:
    dtype = zero.dtype if zero is not None else tdsl.uint8 if output_dtype is None else output_dtype
    steps = widened(tdsl.rint(x.astype(scale.dtype) / _spread(scale, x, axis, block_size)))
    steps = steps if zero is None else steps + _spread(zero, x, axis, block_size)
    return tdsl.clip(steps, tdsl.iinfo(dtype).min, tdsl.iinfo(dtype).max).astype(dtype)


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
) -> Any:
    steps = _centered(x, zero, axis, block_size).astype(tdsl.float32)
    y = steps * _spread(scale, x, axis, block_size)
    return y.astype(scale.dtype if output_dtype is None else output_dtype)


@operator("DynamicQuantizeLinear")
def quantize_to_own_range(x: Tensor) -> Any:
    lowest, highest = x.min(initial=0), x.max(initial=0)
    scale = tdsl.where(highest == lowest, 1, (highest - lowest) / 255)
    zero = tdsl.rint(tdsl.clip(-lowest / scale, 0, 255)).astype(tdsl.uint8)
    return quantize(x, scale, zero), scale, zero


@operator("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Any:
    return _centered(a, a_zero, -2) @ _centered(b, b_zero, -1)
