"""Convolution, pooling and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tdsl
from tdsl import Tensor
from tdsl.pytorch.lowerings.indexing import scatter_add
from tdsl.pytorch.lowerings.movement import pad_or_crop
from tdsl.pytorch.lowerings.table import by_channel, lowers, widened

Ints: TypeAlias = Sequence[int]


def _for_each_axis(rank: int, *options: Ints) -> list[list[int]]:
    return [list(each) * (rank // len(each)) for each in options]


def _spans(kernel: Ints, dilation: Ints) -> list[int]:
    return [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]


def _spread(x: Tensor, lengths: Ints, spans: Ints, stride: Ints, padding: Ints) -> Tensor:
    """Undo striding and padding, so that each window of the result has the elements of `x` whose
    own windows covered that position of an input with these `lengths`."""
    for axis, step in enumerate(stride, -len(stride)):
        if step != 1:
            gapped = pad_or_crop(tdsl.moveaxis(x, axis, -1)[..., None], [(0, step - 1)])
            merged = gapped.reshape(*gapped.shape[:-2], x.shape[axis] * step)
            x = tdsl.moveaxis(merged, -1, axis)
    axes = zip(x.shape[-len(stride) :], lengths, spans, padding, strict=True)
    return pad_or_crop(x, [(span - 1 - pad, length + pad - n) for n, length, span, pad in axes])


def _swap_within_groups(x: Tensor, groups: int) -> Tensor:
    """From `(groups * a, b, ...)` to `(groups * b, a, ...)`."""
    rows, columns, *rest = x.shape
    swapped = x.reshape(groups, rows // groups, columns, *rest).swapaxes(1, 2)
    return swapped.reshape(groups * columns, rows // groups, *rest)


def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    lengths: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    spread = _spread(widened(x), lengths, _spans(weight.shape[2:], dilation), stride, padding)
    flipped = tdsl.flip(_swap_within_groups(weight, groups), tuple(range(2, weight.ndim)))
    return tdsl.conv(spread, flipped, dilation=dilation, groups=groups)


@lowers("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    if not transposed:
        return tdsl.conv(x, weight, bias, stride, padding, dilation, groups)
    stride, padding, dilation, extra = _for_each_axis(
        x.ndim - 2, stride, padding, dilation, output_padding
    )
    axes = zip(x.shape[2:], stride, padding, _spans(weight.shape[2:], dilation), extra, strict=True)
    lengths = [(n - 1) * step - 2 * pad + span + more for n, step, pad, span, more in axes]
    y = _transposed_convolution(x, weight, lengths, stride, padding, dilation, groups)
    return y if bias is None else y + by_channel(bias, y.ndim)


@lowers("convolution_backward")
def convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    """The gradients that are not wanted are dead code."""
    stride, padding, dilation = _for_each_axis(x.ndim - 2, stride, padding, dilation)
    if transposed:
        of_x = tdsl.conv(gradient, weight, None, stride, padding, dilation, groups)
    else:
        of_x = _transposed_convolution(
            gradient, weight, x.shape[2:], stride, padding, dilation, groups
        )
    # The batch is what the weight's gradient sums over, and stride and dilation change places.
    image, response = (gradient, x) if transposed else (x, gradient)
    image = _swap_within_groups(image.swapaxes(0, 1), groups).swapaxes(0, 1)
    of_weight = tdsl.conv(image, response.swapaxes(0, 1), None, dilation, padding, stride, groups)
    return (
        of_x[tuple(map(slice, x.shape))],
        of_weight.swapaxes(0, 1)[tuple(map(slice, weight.shape))],
        gradient.sum(axis=(0, *range(2, x.ndim))),
    )


def _max_pool(rank: int) -> Callable[..., Any]:
    def lowering(
        x: Tensor,
        kernel: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        dilation: Ints = (1,),
        ceil_mode: bool = False,
    ) -> tuple[Tensor, Tensor]:
        kernel, stride, padding, dilation = _for_each_axis(
            rank, kernel, stride or kernel, padding, dilation
        )
        peaks = tdsl.max_pool(x, kernel, stride, padding, dilation, ceil_mode)
        axes, plane = tuple(range(-rank, 0)), x.shape[-rank:]

        def windows(values: Tensor, fill: int) -> Tensor:
            widths = [(pad, pad + step - 1) for pad, step in zip(padding, stride, strict=True)]
            padded = pad_or_crop(values, widths, fill)
            every = tdsl.sliding_window_view(padded, _spans(kernel, dilation), axis=axes)
            taken = [slice(0, n * k, k) for n, k in zip(peaks.shape[-rank:], stride, strict=True)]
            return every[(..., *taken, *[slice(None, None, gap) for gap in dilation])]

        size, values = math.prod(plane), windows(x, 0)
        is_peak = (values == peaks[(..., *[None] * rank)]) | tdsl.isnan(values)
        positions = windows(tdsl.arange(size).reshape(plane), size)
        return peaks, tdsl.where(is_peak, positions, size).min(axis=axes)

    return lowering


def _max_pool_backward(rank: int) -> Callable[..., Tensor]:
    def lowering(gradient: Tensor, x: Tensor, *options_and_indices: Any) -> Tensor:
        def flat(values: Tensor) -> Tensor:
            return values.reshape(*values.shape[:-rank], math.prod(values.shape[-rank:]))

        indices = flat(options_and_indices[-1])
        return scatter_add(flat(tdsl.zeros_like(x)), -1, indices, flat(gradient)).reshape(x.shape)

    return lowering


def _average_pool(rank: int) -> Callable[..., Tensor]:
    def lowering(x: Tensor, kernel: Ints, stride: Ints = (), *options: Any) -> Tensor:
        kernel, stride = _for_each_axis(rank, kernel, stride or kernel)
        return tdsl.avg_pool(x, kernel, stride, *options)

    return lowering


def _average_pool_backward(rank: int) -> Callable[..., Tensor]:
    def lowering(
        gradient: Tensor, x: Tensor, kernel: Ints, stride: Ints, padding: Ints, *options: Any
    ) -> Tensor:
        kernel, stride, padding = _for_each_axis(rank, kernel, stride or kernel, padding)
        gradient, plane = widened(gradient), x.shape[-rank:]
        ones = tdsl.ones(plane, dtype=gradient.dtype)
        means = tdsl.avg_pool(ones, kernel, stride, padding, *options)
        sums = tdsl.avg_pool(ones, kernel, stride, padding, options[0], divisor_override=1)
        spread = _spread(gradient * (means / sums), plane, kernel, stride, padding)
        return tdsl.avg_pool(spread, kernel, stride=1, divisor_override=1)

    return lowering


def _bins(length: int, count: int) -> Tensor:
    """Whether each of `count` adaptive bins holds each of `length` positions."""
    bins, positions = tdsl.arange(count)[:, None], tdsl.arange(length)
    return (bins * length // count <= positions) & (positions * count < (bins + 1) * length)


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(x: Tensor, size: Ints) -> Tensor:
    x, pairs = widened(x), list(zip(x.shape[-len(size) :], size, strict=True))
    if all(count and length % count == 0 for length, count in pairs):
        return tdsl.avg_pool(x, [length // count for length, count in pairs])
    for axis, (length, count) in enumerate(pairs, -len(size)):
        held = _bins(length, count)
        sums = tdsl.where(held, tdsl.moveaxis(x, axis, -1)[..., None, :], 0).sum(axis=-1)
        x = tdsl.moveaxis(sums / held.sum(axis=-1), -1, axis)
    return x


@lowers("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(x: Tensor, size: Ints) -> tuple[Tensor, Tensor]:
    """One axis at a time from the last, so that of equal peaks the first in memory wins."""
    plane = x.shape[-len(size) :]
    count = math.prod(plane)
    positions = tdsl.arange(count).reshape(plane)
    for axis in reversed(range(-len(size), 0)):
        held = _bins(x.shape[axis], size[axis])
        values, places = (tdsl.moveaxis(each, axis, -1)[..., None, :] for each in (x, positions))
        peaks = tdsl.where(held, values, -math.inf).max(axis=-1)
        is_peak = held & ((values == peaks[..., None]) | tdsl.isnan(values))
        places = tdsl.where(is_peak, places, count).min(axis=-1)
        x, positions = tdsl.moveaxis(peaks, -1, axis), tdsl.moveaxis(places, -1, axis)
    return x, positions


def _adaptive_average_pool_backward(rank: int) -> Callable[..., Tensor]:
    def lowering(gradient: Tensor, x: Tensor) -> Tensor:
        for axis in range(-rank, 0):
            held = _bins(x.shape[axis], gradient.shape[axis])
            shares = widened(tdsl.moveaxis(gradient, axis, -1)) / held.sum(axis=-1)
            gradient = tdsl.moveaxis(tdsl.where(held, shares[..., None], 0).sum(axis=-2), -1, axis)
        return gradient

    return lowering


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(_max_pool(_rank))
    lowers(f"max_pool{_rank}d_with_indices_backward")(_max_pool_backward(_rank))
    lowers(f"adaptive_max_pool{_rank}d_backward")(_max_pool_backward(_rank))
    lowers(f"avg_pool{_rank}d")(_average_pool(_rank))
    lowers(f"avg_pool{_rank}d_backward")(_average_pool_backward(_rank))
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(_adaptive_average_pool_backward(_rank))
