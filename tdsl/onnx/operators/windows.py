"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn import convolution
from tdsl.lang.nn.operands import coordinates, scattered, widened
from tdsl.onnx.operators.table import Numbers, operator


def _spans(kernel: Sequence[Any], dilations: Sequence[int] | None) -> list[Any]:
    return convolution.spans_of(kernel, dilations or [1] * len(kernel))


def _halves(total: Any, auto_pad: str) -> tuple[Any, Any]:
    small, large = total // 2, total - total // 2
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


def _padding(
    x: Tensor, spans: Sequence[Any], strides: Any, pads: Any, auto_pad: str
) -> list[tuple[Any, Any]]:
    rank = len(spans)
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], spans, strides or [1] * rank, strict=True)
        return [_halves(max(span - 1 - (n - 1) % step, 0), auto_pad) for n, span, step in axes]
    pads = pads if pads and auto_pad != "VALID" else [0] * (2 * rank)
    return list(zip(pads[:rank], pads[rank:], strict=True))


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: Literal["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    padding = _padding(x, _spans(weight.shape[2:], dilations), strides, pads, auto_pad)
    return tdsl.conv(x, weight, bias, strides or 1, padding, dilations or 1, group)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: Literal["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    spans, rank = _spans(weight.shape[2:], dilations), x.ndim - 2
    strides, extras = strides or [1] * rank, output_padding or [0] * rank
    trims = _padding(x, spans, None, pads, "VALID" if auto_pad == "VALID" else "")
    lengths, starts = [], []
    for k, (span, (before, after)) in enumerate(zip(spans, trims, strict=True)):
        whole = (x.shape[2 + k] - 1) * strides[k] + span + extras[k]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[k - rank] if output_shape else x.shape[2 + k] * strides[k]
            excess = whole - wanted
            before, after = _halves(excess, auto_pad) if excess > 0 else (0, excess)
        lengths.append(whole - before - after)
        starts.append(before)
    dilations = dilations or [1] * rank
    return convolution.conv_transpose(x, weight, bias, lengths, strides, starts, dilations, group)


def pooled(
    x: Tensor,
    kernel: Sequence[int],
    divisor: int | None,
    *,
    auto_pad: Literal["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    padding = _padding(x, _spans(kernel, dilations), strides, pads, auto_pad)
    modes = bool(ceil_mode), bool(count_include_pad), divisor
    return tdsl.avg_pool(x, kernel, strides or 1, padding, *modes, dilation=dilations or 1)


@operator("AveragePool", like=pooled)
def average_pool(x: Tensor, *, kernel_shape: Sequence[int], **options: Any) -> Tensor:
    return pooled(x, kernel_shape, None, **options)


@operator("LpPool", like=pooled)
def norm_pool(x: Tensor, *, kernel_shape: Sequence[int], p: float = 2, **options: Any) -> Any:
    powers = abs(widened(x)) ** p
    return (pooled(powers, kernel_shape, 1, **options) ** (1 / p)).astype(x.dtype)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: Literal["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
    outputs: int,
) -> Any:
    padding = _padding(x, _spans(kernel_shape, dilations), strides, pads, auto_pad)
    options = strides or 1, padding, dilations or 1, bool(ceil_mode)
    if outputs == 1:
        return tdsl.max_pool(x, kernel_shape, *options)
    y, positions = convolution.max_pool_with_indices(x, kernel_shape, *options)
    plane = x.shape[2:]
    starts = tdsl.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(plane))
    positions = _column_major(positions, plane) if storage_order else positions
    return y, starts * math.prod(plane) + positions


def _column_major(positions: Any, extents: Sequence[Any]) -> Any:
    return sum(
        positions // math.prod(extents[axis + 1 :]) % n * math.prod(extents[:axis])
        for axis, n in enumerate(extents)
    )


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    positions: Tensor,
    shape: Numbers | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Any = None,
    strides: Any = None,
) -> Any:
    padding = _padding(x, kernel_shape, None, pads, "")
    axes = zip(x.shape[2:], strides or [1] * len(padding), kernel_shape, padding, strict=True)
    least = [*x.shape[:2], *[(n - 1) * step + taps - sum(pair) for n, step, taps, pair in axes]]
    shape = shape or least
    return scattered(tdsl.zeros(math.prod(shape), x.dtype), positions, x).reshape(shape)


@operator("Col2Im")
def fold_columns(
    x: Tensor,
    image: Numbers,
    block: Numbers,
    *,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    """Each pixel sums, over the taps, the one block that has it at that tap."""
    rank, spans = len(image), _spans(block, dilations)
    strides, padding = strides or [1] * rank, _padding(x, spans, None, pads, "")
    axes = zip(image, padding, spans, strides, strict=True)
    counts = [(n + sum(pair) - span) // step + 1 for n, pair, span, step in axes]
    blocks = widened(x).reshape(x.shape[0], x.shape[1] // math.prod(block), *block, *counts)
    at, key, is_there = coordinates([*block, *image]), [], True
    for k, (tap, pixel) in enumerate(zip(at[:rank], at[rank:], strict=True)):
        start = pixel + padding[k][0] - tap * (dilations[k] if dilations else 1)
        key.append(tdsl.clip(start // strides[k], 0, counts[k] - 1))
        is_there = is_there & (key[-1] * strides[k] == start)
    terms = tdsl.where(is_there, blocks[(..., *at[:rank], *key)], 0)
    return terms.sum(tuple(range(2, 2 + rank))).astype(x.dtype)
