"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.onnx.operators.table import operator, split_margins


def _spans(kernel: Sequence[Any], dilations: Sequence[int] | None) -> list[Any]:
    gaps = dilations or [1] * len(kernel)
    return [(taps - 1) * gap + 1 for taps, gap in zip(kernel, gaps, strict=True)]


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
    """An ordinary convolution, of the input spread out with zeros and the kernel reversed."""
    spans, rank = _spans(weight.shape[2:], dilations), x.ndim - 2
    strides, extras = strides or [1] * rank, output_padding or [0] * rank
    trims = _padding(x, spans, None, pads, "VALID" if auto_pad == "VALID" else "")
    filled = [(n - 1) * step + 1 for n, step in zip(x.shape[2:], strides, strict=True)]
    spread = tdsl.zeros((*x.shape[:2], *filled), x.dtype)
    spread[(..., *[slice(None, None, step) for step in strides])] = x
    margins = []
    for k, (span, (before, after)) in enumerate(zip(spans, trims, strict=True)):
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[k - rank] if output_shape else x.shape[2 + k] * strides[k]
            excess = filled[k] + span - 1 + extras[k] - wanted
            before, after = _halves(excess, auto_pad) if excess > 0 else (0, excess)
        margins.append((span - 1 - before, span - 1 - after + extras[k]))
    padding, kept = split_margins(margins)
    channels, width, *kernel = weight.shape
    filters = weight.reshape(group, channels // group, width, *kernel).swapaxes(1, 2)
    filters = tdsl.flip(filters.reshape(group * width, -1, *kernel), tuple(range(2, x.ndim)))
    return tdsl.conv(spread[(..., *kept)], filters, bias, 1, padding, dilations or 1, group)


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
    spans, rank = _spans(kernel_shape, dilations), len(kernel_shape)
    padding = _padding(x, spans, strides, pads, auto_pad)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    y = tdsl.max_pool(x, kernel_shape, strides, padding, dilations, bool(ceil_mode))
    if outputs == 1:
        return y

    def windows(values: Tensor, fill: Any) -> Any:
        widths = [(a, b + step) for (a, b), step in zip(padding, strides, strict=True)]
        padded = tdsl.pad(values, [(0, 0), (0, 0), *widths], constant_values=fill)
        steps = [slice(0, n * step, step) for n, step in zip(y.shape[2:], strides, strict=True)]
        taps = [slice(None, None, gap) for gap in dilations]
        return tdsl.sliding_window_view(padded, spans, range(2, x.ndim))[(..., *steps, *taps)]

    values, positions = windows(x, 0), windows(tdsl.arange(x.size).reshape(x.shape), x.size)
    is_peak = (values == y[(..., *[None] * rank)]) | tdsl.isnan(values)
    first = tdsl.where(is_peak, positions, x.size).min(tuple(range(-rank, 0)))
    return y, _column_major(first, x.shape[2:]) if storage_order else first


def _column_major(positions: Any, extents: Sequence[Any]) -> Any:
    result = positions - positions % math.prod(extents)
    for axis, n in enumerate(extents):
        coordinate = positions // math.prod(extents[axis + 1 :]) % n
        result = result + coordinate * math.prod(extents[:axis])
    return result
