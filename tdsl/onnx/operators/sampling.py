"""Reading images at places that come from data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import coordinates, per_channel, widened
from tdsl.lang.tracer.primitives import as_number
from tdsl.onnx.operators.resizing import cubic_weight
from tdsl.onnx.operators.table import operator

Taps = list[tuple[Any, Any]]  # whole positions along one axis, as floats, each with its weight


def _taps(at: Any, mode: str = "linear") -> Taps:
    if mode == "nearest":
        return [(tdsl.rint(at), 1)]
    below = tdsl.floor(at)
    if mode.endswith("linear"):
        return [(below, 1 - (at - below)), (below + 1, at - below)]
    return [(below + k, cubic_weight(abs(at - below - k), -0.75)) for k in (-1, 0, 1, 2)]


def _sampled(x: Tensor, leading: Sequence[Any], axes: Sequence[Taps]) -> Any:
    return functools.reduce(tdsl.add, _terms(widened(x), leading, axes))


def _terms(x: Tensor, leading: Sequence[Any], axes: Sequence[Taps]) -> Iterator[Any]:
    """For each corner, its weight times its element, which is zero outside the image."""
    lengths = x.shape[len(leading) :]
    for corner in itertools.product(*axes):
        places = [(at, n) for (at, _), n in zip(corner, lengths, strict=True)]
        insides = [(at >= 0) & (at < n) for at, n in places]
        key = [
            tdsl.where(ok, at, 0).astype(tdsl.int64)
            for ok, (at, _) in zip(insides, places, strict=True)
        ]
        element = tdsl.where(functools.reduce(tdsl.logical_and, insides), x[(*leading, *key)], 0)
        yield math.prod([weight for _, weight in corner]) * element


def _reflected(at: Any, low: Any, high: Any) -> Any:
    span = high - low
    return low + span - abs(abs(at - low) % (2 * span) - span) if span > 0 else at * 0


@operator("GridSample", "com.microsoft.GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Any:
    def kept_inside(at: Any, n: Any) -> Any:
        if padding_mode == "reflection":
            at = _reflected(at, 0, n - 1) if align_corners else _reflected(at, -0.5, n - 0.5)
        return at if padding_mode == "zeros" else tdsl.clip(at, 0, n - 1)

    axes = []
    for n, u in zip(x.shape[2:], tdsl.unstack(widened(grid)[:, None], axis=-1)[::-1], strict=True):
        at = (u + 1) / 2 * (n - 1) if align_corners else ((u + 1) * n - 1) / 2
        if mode.endswith("cubic"):
            axes.append([(kept_inside(k, n), weight) for k, weight in _taps(at, mode)])
        else:
            axes.append(_taps(kept_inside(at, n), mode))
    return _sampled(x, coordinates(x.shape)[:2], axes).astype(x.dtype)


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: Literal["", "half_pixel", "output_half_pixel"] = "",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Any:
    """The axes are: box, channel, the bin's row and column, and the sample's row and column."""
    default = "half_pixel" if opset >= 16 else ""
    is_centered = (coordinate_transformation_mode or default) == "half_pixel"
    corners = widened(boxes) * spatial_scale - 0.5 * is_centered
    axes, counts, is_used = [], [], True
    for k, bins in enumerate((output_height, output_width)):
        start, stop = (per_channel(corners[:, column - k], 6, 0) for column in (1, 3))
        size = (stop - start if is_centered else tdsl.maximum(stop - start, 1)) / bins
        # Boxes may differ in their numbers of samples, so all take the most and mask the rest.
        count = sampling_ratio or tdsl.ceil(size)
        most = sampling_ratio or as_number(tdsl.max(count, initial=1).astype(tdsl.int64))
        sample = per_channel(tdsl.arange(most).astype(size.dtype), 6, 4 + k)
        at = start + per_channel(tdsl.arange(bins).astype(size.dtype), 6, 2 + k) * size
        at, n = at + (sample + 0.5) * size / count, x.shape[2 + k]
        is_near = (at >= -1) & (at <= n)
        axes.append([(i, w * is_near) for i, w in _taps(tdsl.clip(at, 0, n - 1))])
        counts.append(count)
        is_used = is_used & (sample < count)
    leading = per_channel(images, 6, 0), per_channel(tdsl.arange(x.shape[1]), 6, 1)
    terms = _terms(widened(x), leading, axes)
    if mode == "max":
        peaks = tdsl.where(is_used, functools.reduce(tdsl.maximum, terms), -tdsl.inf)
        y = peaks.max((4, 5), initial=-tdsl.inf)
        return tdsl.where(y == -tdsl.inf, 0, y).astype(x.dtype)
    total = tdsl.where(is_used, sum(terms), 0).sum((4, 5), keepdims=True)
    return (total / tdsl.maximum(counts[0] * counts[1], 1))[..., 0, 0].astype(x.dtype)


@operator("MaxRoiPool")
def roi_max_pool(x: Tensor, boxes: Tensor, *, pooled_shape: Any, spatial_scale: float = 1.0) -> Any:
    scaled = widened(boxes[:, 1:]) * spatial_scale
    corners = tdsl.trunc(scaled + tdsl.copysign(0.5, scaled))
    y = x[boxes[:, 0].astype(tdsl.int64)]
    for k, bins in enumerate(pooled_shape):  # each pass pools axis 2, and puts it last
        start, stop = (corners[:, column - k, None, None] for column in (1, 3))
        size, at = tdsl.maximum(stop - start + 1, 1) / bins, tdsl.arange(y.shape[2])[:, None]
        number = tdsl.arange(bins, dtype=size.dtype)
        first, last = start + tdsl.floor(number * size), start + tdsl.ceil((number + 1) * size)
        is_inside = (first <= at) & (at < last)
        y = tdsl.where(is_inside[:, None, :, None], y[..., None], -tdsl.inf).max(2)
    return tdsl.where(y == -tdsl.inf, 0, y)


@operator("DeformConv")
def deformed_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    offset_group: int = 1,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    """The samples' axes are: image, group of offsets, channel in it, tap, and the output's."""
    (batch, channels), kernel, places = x.shape[:2], weight.shape[2:], offsets.shape[2:]
    rank, taps = len(kernel), math.prod(kernel)
    shape = (batch, offset_group, channels // offset_group, taps, *places)
    image, shared, channel, tap, *at = coordinates(shape)
    moved = widened(offsets).reshape(batch, offset_group, 1, taps, rank, *places)
    axes = []
    for k, shift in enumerate(tdsl.unstack(moved, axis=4)):
        within = tap // math.prod(kernel[k + 1 :]) % kernel[k] * (dilations[k] if dilations else 1)
        start = at[k] * (strides[k] if strides else 1) - (pads[k] if pads else 0)
        axes.append(_taps((start + within).astype(shift.dtype) + shift))
    samples = _sampled(x, (image, shared * shape[2] + channel), axes)
    if mask is not None:
        samples = samples * mask.reshape(batch, offset_group, 1, taps, *places)
    depth = channels // group * taps
    y = widened(weight).reshape(group, -1, depth) @ samples.reshape(batch, group, depth, -1)
    y = y.reshape(batch, weight.shape[0], *places)
    return (y if bias is None else y + per_channel(bias, y.ndim)).astype(x.dtype)
