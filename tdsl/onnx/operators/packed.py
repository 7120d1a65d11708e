"""Weights that lie several to a byte, with a scale for each block of them."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import along, widened
from tdsl.lang.tracer.shapes import normalize_axis
from tdsl.onnx.narrow import Narrow, held
from tdsl.onnx.operators.quantization import dequantize
from tdsl.onnx.operators.table import Absent, Value, operator

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
# The quantiles of a normal distribution, as bitsandbytes fixes them.
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def _unpacked(codes: Tensor, bits: int) -> Any:
    """The fields of each byte, the lowest first, along the last axis."""
    if bits == 8:
        return codes
    fields = [codes & (1 << bits) - 1] + [
        codes >> k & (1 << bits) - 1 for k in range(bits, 8 - bits, bits)
    ]
    fields.append(codes >> 8 - bits)
    return tdsl.stack(fields, -1).reshape(*codes.shape[:-1], codes.shape[-1] * len(fields))


@operator("com.microsoft.MatMulNBits")
def matmul(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Absent = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,  # a leave to round `x`, which is not taken
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Any:
    blocks = -(-K // block_size)
    steps = _unpacked(codes.reshape(N, blocks, -1), bits).astype(tdsl.float32)
    if zeros is None:
        steps = steps - (1 << bits - 1)
    else:
        zeros = zeros.reshape(N, -1)
        zeros = _unpacked(zeros, bits)[:, :blocks] if zeros.dtype == tdsl.uint8 else zeros
        steps = steps - tdsl.astype(zeros, tdsl.float32)[..., None]
    weight = steps * widened(scales).reshape(N, blocks, 1)
    y = widened(x) @ weight.reshape(N, blocks * block_size)[:, :K].T
    return (y if bias is None else y + bias).astype(x.dtype)


@operator("com.microsoft.MatMulBnb4")
def table_matmul(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: int = 1,
) -> Any:
    table = tdsl.asarray(np.array(_NF4 if quant_type else [*_FP4, *-_FP4], np.float32))
    values = tdsl.take(table, tdsl.stack([codes >> 4, codes & 15], -1).ravel(), mode="clip")
    weight = (values[: N * K] * tdsl.repeat(widened(scales), block_size)[: N * K]).reshape(N, K)
    return (widened(x) @ (weight.T if transB else weight)).astype(x.dtype)


@operator("com.microsoft.GatherBlockQuantized")
def gather(
    table: Value,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    codes, axis = held(table), normalize_axis(quantize_axis, scales.ndim)
    if not isinstance(table, Narrow):
        codes = _unpacked(codes, bits)
        middle = tdsl.full(scales.shape, 1 << bits - 1, tdsl.uint8)
        zeros = middle if zeros is None else _unpacked(zeros, bits)[..., : scales.shape[-1]]
    key = along(codes, gather_axis, indices)
    if len(key) - 1 == axis:
        return dequantize(codes, scales, zeros, axis=axis, block_size=block_size)[key]
    axis = axis if axis < len(key) else axis - codes.ndim
    picked: Any = [None if each is None else each[key] for each in (codes, scales, zeros)]
    return dequantize(*picked, axis=axis, block_size=block_size)


def _word(blocks: Tensor, start: int, count: int) -> Any:
    """A little-endian field of each block."""
    return sum(blocks[:, start + k, None].astype(tdsl.uint32) << 8 * k for k in range(count))


def _half(blocks: Tensor, start: int) -> Any:
    return _word(blocks, start, 2).astype(tdsl.uint16).view(tdsl.float16).astype(tdsl.float32)


@operator("DequantizePacked")
def from_gguf(
    payload: Tensor,
    *,
    format: Literal["gguf:q4_0", "gguf:q4_1", "gguf:q5_0", "gguf:q5_1", "gguf:q8_0"],
    shape: Any,
    output_dtype: Any = None,
) -> Any:
    """A block of 32 has a scale, perhaps an offset, perhaps its fifth bits, and then its codes."""
    bits, has_offset = int(format[-3]), format.endswith("1")
    start = 4 if has_offset else 2
    blocks = payload.reshape(payload.size // (start + 4 * bits), start + 4 * bits)
    if bits == 8:
        steps = blocks[:, start:].view(tdsl.int8).astype(tdsl.float32)
    else:
        steps = tdsl.concat([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], 1)
        if bits == 5:
            steps = steps + 16 * (_word(blocks, start, 4) >> tdsl.arange(32) & 1)
        steps = steps.astype(tdsl.float32) - (0 if has_offset else 1 << bits - 1)
    y = steps * _half(blocks, 0)
    y = y + _half(blocks, 2) if has_offset else y
    return y.reshape(shape).astype(output_dtype or tdsl.float32)
