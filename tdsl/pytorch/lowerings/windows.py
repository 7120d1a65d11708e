"""Convolution, pooling and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.convolution import (
    conv_transpose,
    max_pool_with_indices,
    spans_of,
    spread,
    swap_within_groups,
)
from tdsl.lang.nn.operands import widened
from tdsl.pytorch.lowerings.indexing import scatter_add
from tdsl.pytorch.lowerings.table import lowers

Ints: TypeAlias = Sequence[int]


def _for_each_axis(rank: int, *options: Ints) -> list[list[int]]:
    return [list(each) * (rank // len(each)) for each in options]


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
    spans = spans_of(weight.shape[2:], dilation)
    axes = zip(x.shape[2:], stride, padding, spans, extra, strict=True)
    lengths = [(n - 1) * step - 2 * pad + span + more for n, step, pad, span, more in axes]
    return conv_transpose(x, weight, bias, lengths, stride, padding, dilation, groups)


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
        lengths = x.shape[2:]
        of_x = conv_transpose(gradient, weight, None, lengths, stride, padding, dilation, groups)
    # The batch is what the weight's gradient sums over, and stride and dilation change places.
    image, response = (gradient, x) if transposed else (x, gradient)
    image = swap_within_groups(image.swapaxes(0, 1), groups).swapaxes(0, 1)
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
        kernel, stride = _for_each_axis(rank, kernel, stride or kernel)
        return max_pool_with_indices(x, kernel, stride, padding, dilation, ceil_mode)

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
        shares = spread(gradient * (means / sums), plane, kernel, stride, padding)
        return tdsl.avg_pool(shares, kernel, stride=1, divisor_override=1)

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
