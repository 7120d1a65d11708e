"""Reading and writing at indices."""

from __future__ import annotations

from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import along, coordinates, per_channel, scattered
from tdsl.lang.tracer.shapes import normalize_axis
from tdsl.onnx.extents import literal_in
from tdsl.onnx.operators.table import Numbers, is_float, operator


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    known = None if indices.ndim else literal_in(indices)
    return x[along(x, axis, indices if known is None else known)]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    # Along the other axes the indices may cover only a corner, and they do not broadcast.
    corner = [slice(n) for n in indices.shape]
    corner[normalize_axis(axis, x.ndim)] = slice(None)
    return tdsl.take_along_axis(x[tuple(corner)], indices, axis)


@operator("GatherND")
def gather_tuples(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Any:
    return x[(*coordinates(indices.shape[:-1])[:batch_dims], *tdsl.unstack(indices, axis=-1))]


def _scatter(x: Tensor, key: tuple[Any, ...], updates: Tensor, reduction: str) -> Any:
    if reduction != "mean":
        return scattered(x, key, updates, reduction)
    counts = scattered(tdsl.ones_like(x), key, tdsl.ones_like(updates), "add")
    total = scattered(x, key, updates, "add")
    return total / counts if is_float(x) else total // counts


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none",
) -> Any:
    key = coordinates(indices.shape)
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


@operator("TensorScatter")
def update_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Any:
    axis = normalize_axis(axis, cache.ndim)
    *key, at = coordinates(update.shape[: axis + 1])
    at = at if starts is None else at + per_channel(starts, axis + 1, 0)
    return scattered(cache, (*key, at % cache.shape[axis] if mode == "circular" else at), update)


@operator("ReverseSequence")
def reverse_prefixes(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    at, lengths = coordinates(x.shape)[time_axis], per_channel(lengths, x.ndim, batch_axis)
    return tdsl.take_along_axis(x, tdsl.where(at < lengths, lengths - 1 - at, at), time_axis)
