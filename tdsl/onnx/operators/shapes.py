"""Operators that make tensors, measure them, or give them another shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import pad_or_crop, widened
from tdsl.lang.tracer.shapes import normalize_axis
from tdsl.onnx.extents import as_vector, assume_at_most, literal_in, numbers_in
from tdsl.onnx.operators.table import Deciding, Numbers, Value, is_float, operator


@operator("Constant")
def constant(
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> Value:
    forms = {None: (value, sparse_value), "int64": (value_int, value_ints)}
    forms["float32"] = value_float, value_floats
    (array,) = [
        np.asarray(v, dtype) for dtype, both in forms.items() for v in both if v is not None
    ]
    return array


@operator("ConstantOfShape")
def constant_of_shape(shape: Numbers, *, value: Any = None) -> Tensor:
    return tdsl.full(shape, np.float32(0) if value is None else value.reshape(()))


@operator("EyeLike", inputs_read=0)
def eye_like(x: Tensor, *, dtype: Any = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return tdsl.eye(rows, columns, k, x.dtype if dtype is None else dtype)


@operator("Range")
def progression(start: Deciding, limit: Deciding, delta: Deciding, *, stash_type: int = 1) -> Any:
    first, last, step = (numbers_in(each)[0] for each in (start, limit, delta))
    if not is_float(start) or step == 0:
        return tdsl.arange(first, last, step).astype(start.dtype)
    # The count is rounded as in the inputs' own type: 0.3 / 0.1 is 3 in float32, not 3.0000001.
    begin, end, stride = (widened(each.reshape(())) for each in (start, limit, delta))
    (count,) = numbers_in(tdsl.ceil((end - begin) / stride).astype(tdsl.int64))
    return (begin + tdsl.arange(count, dtype=begin.dtype) * stride).astype(start.dtype)


@operator("Shape", inputs_read=0)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Tensor:
    return as_vector(x.shape[start:end])


@operator("Size", inputs_read=0)
def size_of(x: Value) -> Tensor:
    return tdsl.asarray(x.size, tdsl.int64)


@operator("If")
def choose(
    condition: Numbers, *, then_branch: Callable[[], Any], else_branch: Callable[[], Any]
) -> Any:
    return then_branch() if condition[0] else else_branch()


@operator("Reshape")
def reshape(x: Tensor, shape: Numbers, *, allowzero: int = 0) -> Tensor:
    return tdsl.reshape(
        x, [x.shape[k] if not allowzero and n == 0 else n for k, n in enumerate(shape)]
    )


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return tdsl.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Numbers | None = None) -> Tensor:
    return tdsl.squeeze(x, tuple(axes) if axes else None)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    return tdsl.expand_dims(x, tuple(axes))


@operator("Transpose")
def transpose(x: Tensor, *, perm: Any = None) -> Tensor:
    return tdsl.transpose(x, perm)


@operator("Expand")
def expand(x: Tensor, shape: Numbers) -> Tensor:
    return tdsl.broadcast_arrays(x, tdsl.zeros(shape))[0]


@operator("Tile")
def tile(x: Tensor, repeats: Numbers) -> Tensor:
    return tdsl.tile(x, repeats)


@operator("Concat")
def concat(*inputs: Tensor, axis: int) -> Tensor:
    return tdsl.concat(inputs, axis)


@operator("Split")
def split(
    x: Tensor, split: Numbers | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> Any:
    length, parts = x.shape[normalize_axis(axis, x.ndim)], num_outputs or outputs
    if not split:
        each = (length + parts - 1) // parts
        return tdsl.split(x, [each * k for k in range(1, parts)], axis)
    if sum(split) != length or any(each < 0 for each in split):
        raise tdsl.ShapeError(f"parts of {[*map(int, split)]} do not make up {length} elements")
    return tdsl.split(x, list(itertools.accumulate(split[:-1])), axis)


@operator("Slice")
def slice_of(
    x: Tensor,
    starts: Numbers,
    ends: Numbers,
    axes: Numbers | None = None,
    steps: Numbers | None = None,
) -> Any:
    key = [slice(None)] * x.ndim
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        axis = normalize_axis(axis, x.ndim)
        assume_at_most(end, x.shape[axis])
        # Going backwards, ONNX moves a start before the first element onto it; Python does not.
        key[axis] = slice(0 if step < 0 and start < -x.shape[axis] else start, end, step)
    return x[tuple(key)]


@operator("Pad")
def pad(
    x: Tensor,
    pads: Numbers,
    value: Tensor | None = None,
    axes: Numbers | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Any:
    axes = range(x.ndim) if axes is None else [normalize_axis(axis, x.ndim) for axis in axes]
    widths = [(0, 0)] * x.ndim
    for axis, pair in zip(
        axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True
    ):
        widths[axis] = pair
    if mode != "constant" or value is None or not value.size:
        return pad_or_crop(x, widths, mode=mode)
    known = literal_in(value)
    return pad_or_crop(x, widths, value.reshape(()) if known is None else known)


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    above = tdsl.arange(x.shape[-1]) - tdsl.arange(x.shape[-2])[:, None]
    diagonal = 0 if k is None else k.reshape(())
    return tdsl.where(above >= diagonal if upper else above <= diagonal, x, tdsl.zeros((), x.dtype))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (n, channels, height, width), b = x.shape, blocksize
    depth = channels // b**2
    if mode == "DCR":
        y = x.reshape(n, b, b, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        y = x.reshape(n, depth, b, b, height, width).transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(n, depth, height * b, width * b)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (n, channels, height, width), b = x.shape, blocksize
    y = x.reshape(n, channels, height // b, b, width // b, b)
    y = y.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return y.reshape(n, channels * b * b, height // b, width // b)
