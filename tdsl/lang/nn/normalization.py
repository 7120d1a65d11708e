"""Softmax and layer normalization. 16-bit floats are widened once and rounded once."""

from __future__ import annotations

from typing import Any

from tdsl.ir.dtypes import DType
from tdsl.ir.errors import DTypeError, ShapeError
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
    return dtype if dtype.is_float else default_dtype(0.0)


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
    total = elementwise.exp(shifted).sum(axis=axis, keepdims=True)
    return cast(shifted - elementwise.log(total), element)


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
    x = cast(x, wide)
    centered = x - x.mean(axis=axes, keepdims=True)
    variance = (centered * centered).mean(axis=axes, keepdims=True)
    y = centered * (1 / elementwise.sqrt(variance + as_tensor(eps, wide)))
    y = y if weight is None else y * as_tensor(weight, wide)
    return cast(y if bias is None else y + as_tensor(bias, wide), dtype)
