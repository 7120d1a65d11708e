"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn import convolution
from tdsl.onnx.operators.table import operator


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


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: Literal["", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    padding = _padding(x, _spans(kernel_shape, dilations), strides, pads, auto_pad)
    modes = bool(ceil_mode), bool(count_include_pad)
    return tdsl.avg_pool(x, kernel_shape, strides or 1, padding, *modes, dilation=dilations or 1)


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
