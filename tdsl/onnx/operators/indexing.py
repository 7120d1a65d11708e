"""Reading and writing at indices."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

import tdsl
from tdsl import Tensor
from tdsl.lang.tracer.shapes import normalize_axis
from tdsl.onnx.extents import literal_in
from tdsl.onnx.operators.table import Numbers, along, is_float, operator, per_channel

_COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    known = None if indices.ndim else literal_in(indices)
    return x[along(normalize_axis(axis, x.ndim), indices if known is None else known)]


def _grid(shape: tuple[Any, ...]) -> list[Tensor]:
    return [per_channel(tdsl.arange(n), len(shape), axis) for axis, n in enumerate(shape)]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    # Along the other axes the indices may cover only a corner, and they do not broadcast.
    corner = [slice(n) for n in indices.shape]
    corner[normalize_axis(axis, x.ndim)] = slice(None)
    return tdsl.take_along_axis(x[tuple(corner)], indices, axis)


@operator("GatherND")
def gather_tuples(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Any:
    return x[(*_grid(indices.shape[:-1])[:batch_dims], *tdsl.unstack(indices, axis=-1))]


def _scatter(x: Tensor, key: tuple[Any, ...], updates: Tensor, reduction: str) -> Any:
    y = x.copy()
    if reduction == "none":
        y[key] = updates
    elif reduction == "mean":
        counts = _scatter(tdsl.ones_like(x), key, tdsl.ones_like(updates), "add")
        total = _scatter(x, key, updates, "add")
        y = total / counts if is_float(x) else total // counts
    else:
        _COMBINERS[reduction].at(y, key, updates)
    return y


@operator("ScatterElements")
def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none",
) -> Any:
    key = _grid(indices.shape)
    key[normalize_axis(axis, x.ndim)] = indices
    return _scatter(x, tuple(key), updates, reduction)


@operator("ScatterND")
def scatter_tuples(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none",
) -> Any:
    if indices.shape[-1] == 0:  # each tuple stands for all of `x`
        everywhere = (tdsl.zeros(indices.shape[:-1], tdsl.int64),)
        return _scatter(x[None], everywhere, updates, reduction)[0]
    return _scatter(x, tdsl.unstack(indices, axis=-1), updates, reduction)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Numbers, values: Tensor, *, axis: int = -1) -> Tensor:
    count, chosen = depth[0].__trunc__(), tdsl.expand_dims(indices.astype(tdsl.int64), axis)
    classes = per_channel(tdsl.arange(count), chosen.ndim, axis)
    return tdsl.where((chosen == classes) | (chosen + count == classes), values[1], values[0])
