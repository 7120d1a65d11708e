"""Operators that make tensors, measure them, or give them another shape."""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal

import numpy as np

import tdsl
from tdsl import Tensor
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ONE
from tdsl.lang.nn.operands import pad_or_crop, widened
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.shapes import count, equate, integer, normalize_axis
from tdsl.lang.tracer.symbolic import is_dynamic, number
from tdsl.onnx.extents import as_length, as_vector, assume_at_most, literal_in, numbers_in, surely
from tdsl.onnx.narrow import Narrow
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
    if value is not None or sparse_value is not None:
        return sparse_value if value is None else value
    forms = {"int64": (value_int, value_ints), "float32": (value_float, value_floats)}
    (array,) = [np.array(v, dtype) for dtype, both in forms.items() for v in both if v is not None]
    return array


@operator("ConstantOfShape")
def constant_of_shape(shape: Numbers, *, value: Any = None) -> Any:
    if isinstance(value, Narrow):
        return Narrow(constant_of_shape(shape, value=value.held), value.dtype)
    return tdsl.full(shape, np.float32(0) if value is None else value.reshape(()))


@operator("EyeLike", inputs_read=0)
def eye_like(x: Tensor, *, dtype: Any = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return tdsl.eye(rows, columns, k, x.dtype if dtype is None else dtype)


@operator("Range")
def progression(start: Deciding, limit: Deciding, delta: Deciding, *, stash_type: int = 1) -> Any:
    first, last, step = (numbers_in(each)[0] for each in (start, limit, delta))
    if not is_float(start) and any(map(is_dynamic, (first, last, step))):
        dynamic.require(integer(step).differs(0), tdsl.ShapeError, "the step of a range is zero")
        length = as_length(last - first if surely(ONE.equals, step) else -((first - last) // step))
        return (first + tdsl.arange(length) * step).astype(start.dtype)
    if not is_float(start) or (not is_dynamic(step) and step == 0):
        return tdsl.arange(first, last, step).astype(start.dtype)
    # The count is rounded as in the inputs' own type: 0.3 / 0.1 is 3 in float32, not 3.0000001.
    begin, end, stride = (widened(each.reshape(())) for each in (start, limit, delta))
    (length,) = numbers_in(tdsl.ceil((end - begin) / stride).astype(tdsl.int64))
    return (begin + tdsl.arange(as_length(length), dtype=begin.dtype) * stride).astype(start.dtype)


@operator("Shape", inputs_read=0)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Tensor:
    return as_vector(x.shape[start:end])


@operator("Size", inputs_read=0)
def size_of(x: Value) -> Tensor:
    return as_vector([number(count(map(integer, x.shape)))]).reshape(())


@operator("Reshape")
def reshape(x: Tensor, shape: Numbers, *, allowzero: int = 0) -> Tensor:
    wanted = [
        x.shape[k] if not (allowzero or is_dynamic(n)) and n == 0 else n
        for k, n in enumerate(shape)
    ]
    if any(map(is_dynamic, [*x.shape, *wanted])):
        # A remainder is found when the sizes are compared, as the model runs.
        missing = [k for k, n in enumerate(wanted) if not is_dynamic(n) and n == -1]
        for k in missing[:1]:
            wanted[k] = _quotient(list(x.shape), wanted[:k] + wanted[k + 1 :])
    return tdsl.reshape(x, wanted)


def _quotient(extents: list[Any], divisors: list[Any]) -> Any:
    remaining, divisor = list(map(integer, extents)), ONE
    for each in map(integer, divisors):
        if each in remaining:
            remaining.remove(each)
        else:
            divisor *= each
    return number(count(remaining) // algebra.maximum(divisor, 1))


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
    if not equate(integer(sum(split)), integer(length)) or any(
        surely(lambda n: n < 0, each) for each in split
    ):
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
        is_before = step < 0 and surely(lambda at, n: at < -n, start, x.shape[axis])
        key[axis] = slice(0 if is_before else start, end, step)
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
    if isinstance(value, float):  # an attribute before opset 11
        return pad_or_crop(x, widths, value, mode)
    if mode != "constant" or value is None or not value.size:
        return pad_or_crop(x, widths, mode=mode)
    known = literal_in(value)
    return pad_or_crop(x, widths, value.reshape(()) if known is None else known)


@operator("Trilu", "com.microsoft.Trilu")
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
