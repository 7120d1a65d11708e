"""ONNX Runtime's fused operators, spelled out again for the compiler to fuse in its own way."""

from __future__ import annotations

from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.activations import gelu
from tdsl.lang.nn.normalization import standardize
from tdsl.lang.nn.operands import widened
from tdsl.onnx.operators import layers, windows
from tdsl.onnx.operators.quantization import dequantize
from tdsl.onnx.operators.recurrent import activation_named
from tdsl.onnx.operators.table import operator


def _total(x: Tensor, *others: Tensor | None) -> Any:
    return sum((each for each in others if each is not None), widened(x))


@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Any:
    return gelu(_total(x, bias)).astype(x.dtype)


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Any:
    return gelu(_total(x, bias), approximate="tanh").astype(x.dtype)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Any:
    return (x * tdsl.sigmoid(widened(x) * alpha)).astype(x.dtype)


@operator("com.microsoft.BiasSplitGelu")
def gated_gelu(x: Tensor, bias: Tensor) -> Any:
    value, gate = tdsl.split(_total(x, bias), 2, -1)
    return (value * gelu(gate)).astype(x.dtype)


@operator("com.microsoft.BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Any:
    return _total(x, bias, skip).astype(x.dtype)


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    def turned(x: Any, matrix: int, batch: int) -> Any:
        x = tdsl.moveaxis(x, 0, -2) if batch else x
        return widened(x.mT if matrix and x.ndim > 1 else x)

    y = turned(a, transA, transBatchA) @ turned(b, transB, transBatchB)
    return (y if alpha == 1 else y * alpha).astype(a.dtype)


@operator("com.microsoft.FusedGemm", like=layers.gemm)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Any:
    given = [x for x in (activation_alpha, activation_beta, activation_gamma) if x is not None]
    return activation_named(activation, [iter(given)] * 2)(layers.gemm(a, b, c, **options))


@operator("com.microsoft.FusedConv", like=windows.conv)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Any = (),
    **options: Any,
) -> Any:
    y = _total(windows.conv(x, weight, bias, **options), skip)
    y = activation_named(activation, [iter(activation_params)] * 2)(y) if activation else y
    return y.astype(x.dtype)


@operator("SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    y, factor = layers.root_mean_scaled(x, axis, epsilon)
    return (y * scale).astype(scale.dtype), factor.astype(tdsl.float32)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _total(x, skip, bias)
    y, mean, factor = standardize(total, (-1,), epsilon, scale, shift)
    return y.astype(x.dtype), mean, factor, total.astype(x.dtype)


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> Any:
    total = _total(x, skip, bias)
    y, factor = layers.root_mean_scaled(total, -1, epsilon)
    return (y * scale).astype(x.dtype), tdsl.zeros_like(factor), factor, total.astype(x.dtype)


@operator("com.microsoft.EmbedLayerNormalization")
def embed(
    words: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    placed = position_table[tdsl.arange(words.shape[1]) if positions is None else positions]
    segment = None if segments is None or segment_table is None else segment_table[segments]
    total = _total(word_table[words], placed, segment)
    y = standardize(total, (-1,), epsilon, scale, shift)[0]
    lengths = tdsl.zeros(words.shape[0]) if mask is None else (mask == 1).sum(1)
    return y.astype(scale.dtype), lengths.astype(tdsl.int32), total.astype(scale.dtype)


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed(words: Tensor, segments: Tensor, *rest: Any, epsilon: float = 1e-12) -> Any:
    """After the five tables come the mask, their five scales and their five zero points."""
    tables: Any = [
        x if x is None else dequantize(x, *rest[6 + k :: 5]) for k, x in enumerate(rest[:5])
    ]
    return embed(words, segments, *[*tables, rest[5]], epsilon=epsilon)


@operator("com.microsoft.GroupNorm")
def group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Any:
    planes = widened(tdsl.moveaxis(x, -1, 1) if channels_last else x)
    y = layers.group_norm(planes, scale, shift, num_groups=groups, epsilon=epsilon)
    y = (tdsl.silu(y) if activation else y).astype(x.dtype)
    return tdsl.moveaxis(y, 1, -1) if channels_last else y
