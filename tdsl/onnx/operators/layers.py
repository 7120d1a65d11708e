"""Matrix products and normalizations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn import normalization
from tdsl.lang.nn.normalization import standardize
from tdsl.lang.nn.operands import per_channel, widened
from tdsl.lang.tracer.shapes import normalize_axis
from tdsl.onnx.operators.table import operator


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return tdsl.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    y = widened(a.mT if transA and a.ndim > 1 else a) @ widened(b.mT if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + tdsl.broadcast_to(c if beta == 1 else widened(c) * beta, y.shape)
    return y.astype(a.dtype)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return tdsl.asarray(tdsl.einsum(equation, *operands), operands[0].dtype)


def _trailing(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, x.ndim), x.ndim))


def _softmax(function: Callable[..., Any]) -> Callable[..., Any]:
    def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Any:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x, _trailing(x, 1 if axis is None else axis))

    return softmax


operator("Softmax")(_softmax(tdsl.softmax))
operator("LogSoftmax")(_softmax(tdsl.log_softmax))


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Any:
    y, *statistics = standardize(x, _trailing(x, axis), epsilon, scale, bias)
    return y.astype(x.dtype), *[each.astype(tdsl.float32) for each in statistics]


def root_mean_scaled(x: Tensor, axis: int, epsilon: float) -> tuple[Any, Any]:
    wide = widened(x)
    factor = tdsl.rsqrt((wide * wide).mean(_trailing(x, axis), keepdims=True) + epsilon)
    return wide * factor, factor


@operator("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    return (root_mean_scaled(x, axis, epsilon)[0] * scale).astype(scale.dtype)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Any:
    scale, bias = per_channel(scale, x.ndim), per_channel(bias, x.ndim)
    return standardize(x, _trailing(x, 2), epsilon, scale, bias)[0].astype(x.dtype)


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    # There is a scale for each channel, or before opset 21, for each group.
    shape = (num_groups, -1, *[1] * (x.ndim - 2))
    scale, bias = scale.reshape(shape), bias.reshape(shape)
    y = standardize(groups, _trailing(groups, 2), epsilon, scale, bias)[0]
    return y.reshape(x.shape).astype(x.dtype)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: int,
) -> Any:
    wide, used, running = widened(x), [mean, variance], []
    if training_mode or outputs > 1:
        others = tuple(axis for axis in range(x.ndim) if axis != 1)
        used = [wide.mean(others), wide.var(others)]
        for old, new in zip((mean, variance), used, strict=True):
            running.append((widened(old) * momentum + new * (1 - momentum)).astype(old.dtype))
    y = normalization.batch_norm(x, used[0], used[1], epsilon, scale, bias)
    return y.astype(x.dtype), *running, *used


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Any:
    total = (abs(widened(x)) ** p).sum(axis, keepdims=True)
    return tdsl.where(total == 0, 0, x / total ** (1 / p)).astype(x.dtype)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    squares = tdsl.pad(widened(x) ** 2, {1: ((size - 1) // 2, size // 2)})
    total = tdsl.sliding_window_view(squares, size, axis=1).sum(-1)
    return (x / (bias + alpha / size * total) ** beta).astype(x.dtype)


@operator("Det")
def determinant(x: Tensor) -> Any:
    return tdsl.linalg.det(widened(x)).astype(x.dtype)
