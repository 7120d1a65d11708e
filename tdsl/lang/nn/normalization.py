"""Softmax and the normalizations. 16-bit floats are widened once and rounded once."""

from __future__ import annotations

from typing import Any

from tdsl.ir.dtypes import DType
from tdsl.ir.errors import DTypeError, ShapeError
from tdsl.lang.nn.operands import per_channel, widened
from tdsl.lang.numpy import elementwise
from tdsl.lang.numpy.promotion import result_type
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    arithmetic_dtype,
    as_dtype,
    as_tensor,
    cast,
    default_dtype,
    fresh,
)
from tdsl.lang.tracer.shapes import as_shape, describe, equate, normalize_axes
from tdsl.lang.tracer.tensor import Tensor


def _floating(dtype: DType) -> DType:
    return dtype if dtype.is_inexact else default_dtype(0.0)


def _below_maximum(x: ArrayLike, axis: Any, dtype: Any) -> tuple[Tensor, DType]:
    x = as_tensor(x, None if dtype is None else as_dtype(dtype))
    element = _floating(x.element)
    x = cast(x, arithmetic_dtype(element))
    is_empty = any(x.shape[k] == 0 for k in normalize_axes(axis, x.ndim))
    return fresh(x) if is_empty else x - x.max(axis=axis, keepdims=True), element


@library()
def softmax(x: ArrayLike, axis: Any = -1, dtype: Any = None) -> Tensor:
    """`exp(x) / exp(x).sum(axis)`, without overflow."""
    shifted, element = _below_maximum(x, axis, dtype)
    weights = elementwise.exp(shifted)
    return cast(weights * (1 / weights.sum(axis=axis, keepdims=True)), element)


@library()
def log_softmax(x: ArrayLike, axis: Any = -1, dtype: Any = None) -> Tensor:
    """`log(softmax(x, axis))`, without overflow or underflow."""
    shifted, element = _below_maximum(x, axis, dtype)
    # The largest term of the sum is 1, and is left out so that `log1p` keeps the tiny rest.
    is_peak = shifted == 0
    rest = elementwise.where(is_peak, 0, elementwise.exp(shifted)).sum(axis=axis, keepdims=True)
    ties = is_peak.sum(axis=axis, dtype=shifted.dtype, keepdims=True) - 1
    return cast(shifted - elementwise.log1p(rest + ties), element)


def standardize(
    x: Tensor, axes: tuple[int, ...], eps: Any, weight: Any = None, bias: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """A layer norm over any axes, not rounded yet; the mean; and one over the deviation."""
    x = widened(x)
    mean = x.mean(axis=axes, keepdims=True)
    centered = x - mean
    scale = elementwise.rsqrt((centered * centered).mean(axis=axes, keepdims=True) + eps)
    y = centered * scale if weight is None else centered * scale * weight
    return y if bias is None else y + bias, mean, scale


def batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, eps: Any, weight: Any, bias: Any
) -> Tensor:
    """With given statistics for each channel, and not rounded yet."""
    scale = elementwise.rsqrt(widened(variance) + eps)
    scale = scale if weight is None else scale * weight
    y = (widened(x) - per_channel(mean, x.ndim)) * per_channel(scale, x.ndim)
    return y if bias is None else y + per_channel(bias, x.ndim)


@library()
def layer_norm(
    input: ArrayLike,
    normalized_shape: Any = None,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    eps: float = 1e-5,
) -> Tensor:
    """Scale to mean 0 and variance 1 over the last axes, then apply `weight` and `bias`.

    `normalized_shape` gives those axes' extents. Without it they are the weight's, or the last.
    """
    x = as_tensor(input)
    if isinstance(normalized_shape, Tensor):
        raise DTypeError("the second argument is a shape; pass arrays as weight= and bias=")
    affine = [as_tensor(each) for each in (weight, bias) if each is not None]
    default = affine[0].extents if affine else x.extents[-1:]
    shape = default if normalized_shape is None else as_shape(normalized_shape)
    for other in (x.extents[-len(shape) :], *(each.extents for each in affine)):
        if not shape or len(other) != len(shape) or not all(map(equate, other, shape)):
            shapes = " and ".join(describe(each.extents) for each in (x, *affine))
            raise ShapeError(f"shapes {shapes} must end in the normalized shape {describe(shape)}")
    dtype = _floating(result_type(x, *affine))
    wide, axes = arithmetic_dtype(dtype), tuple(range(-len(shape), 0))
    terms = [None if each is None else as_tensor(each, wide) for each in (eps, weight, bias)]
    return cast(standardize(cast(x, wide), axes, *terms)[0], dtype)
