"""Operators that read or write at positions which they are given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import along, coordinates, per_channel, scattered, widened
from tdsl.pytorch.lowerings.table import lowers


def _unwrapped(index: Tensor, length: int) -> Tensor:
    """These operators do not count from the end: a negative index is out of range."""
    return tdsl.where(index < 0, length, index)


def _subscript(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


def _positions(x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, ...]:
    """The subscript that is `index` along one axis, and its own position along the others."""
    key = coordinates(index.shape)
    key[dim] = _unwrapped(index, x.shape[dim])
    return tuple(key)


def _has_no_masks(x: Any, indices: Sequence[Any], *_: Any) -> bool:
    return all(each is None or each.dtype not in (torch.bool, torch.uint8) for each in indices)


@lowers("index", when=_has_no_masks)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_subscript(indices)]


def _can_put(x: Any, indices: Sequence[Any], values: Any, *_: Any) -> bool:
    """With a mask, the number of values would have to depend on data, unless there is one."""
    masks_all = len(indices) == 1 and indices[0].dtype == torch.bool and values.ndim == 0
    return masks_all or _has_no_masks(x, indices)


@lowers("index_put _unsafe_index_put", when=_can_put)
def index_put(
    x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False
) -> Tensor:
    if indices[0] is not None and indices[0].dtype == tdsl.bool:
        mask = indices[0][(..., *[None] * (x.ndim - indices[0].ndim))]
        return tdsl.where(mask, x + values if accumulate else values, x)
    return scattered(x, _subscript(indices), values, "add" if accumulate else "none")


@lowers("embedding")
def embedding(weight: Tensor, indices: Tensor, *gradient_options: Any) -> Tensor:
    return weight[_unwrapped(indices, weight.shape[0])]


@lowers("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    source = tdsl.atleast_1d(x)
    taken = source[along(source, dim, _unwrapped(index.reshape(-1), source.shape[dim]))]
    return taken if x.ndim else taken.reshape(())


@lowers("index_copy")
def index_copy(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str = "none"
) -> Tensor:
    base = tdsl.atleast_1d(x)
    key = along(base, dim, _unwrapped(index.reshape(-1), base.shape[dim]))
    y = scattered(base, key, source, reduction)
    return y if x.ndim else y.reshape(())


@lowers("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    scaled = source if alpha == 1 else source * tdsl.asarray(alpha, x.dtype)
    return index_copy(x, dim, index, scaled, "add")


@lowers("gather")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if index.size == 0:
        return tdsl.zeros(index.shape, dtype=x.dtype)
    x = tdsl.atleast_1d(x)
    return x[_positions(x, dim, tdsl.atleast_1d(index))].reshape(index.shape)


@lowers("scatter")
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str = "none") -> Tensor:
    if index.size == 0:
        return x
    base, index = tdsl.atleast_1d(x), tdsl.atleast_1d(index)
    source = tdsl.asarray(source, dtype=x.dtype)
    if source.ndim:
        source = source[tuple(map(slice, index.shape))]
    key = _positions(base, dim, index)
    y = scattered(base, key, source, reduce)
    return y if x.ndim else y.reshape(())


@lowers("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(widened(x), dim, index, source, reduce="sum")


@lowers("scatter_reduce")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    x = widened(x)
    if not include_self:
        # Any one of the values will do as the start of a maximum or minimum.
        x = scatter(x, dim, index, {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source))
    combined = scatter(x, dim, index, source, reduce="sum" if reduce == "mean" else reduce)
    if reduce != "mean":
        return combined
    counts = scatter(tdsl.full(x.shape, int(include_self)), dim, index, 1, reduce="sum")
    return (tdsl.divide if x.dtype.kind == "f" else tdsl.floor_divide)(
        combined, tdsl.maximum(counts, 1)
    )


@lowers("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *args: Any, **options: Any
) -> Tensor:
    source = tdsl.atleast_1d(source)
    index = per_channel(index, source.ndim, dim)
    return scatter_reduce(x, dim, tdsl.broadcast_to(index, source.shape), source, *args, **options)


@lowers("diagonal_scatter")
def diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    steps = tdsl.arange(source.shape[-1])
    key = (..., steps + max(-offset, 0), steps + max(offset, 0))
    moved = scattered(tdsl.moveaxis(x, (dim1, dim2), (-2, -1)), key, source)
    return tdsl.moveaxis(moved, (-2, -1), (dim1, dim2))


@lowers("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = tdsl.broadcast_arrays(x, mask)
    counts = tdsl.cumsum(mask.reshape(-1)).reshape(mask.shape)
    values = tdsl.pad(source.reshape(-1), (1, 0))
    return tdsl.where(mask, values[counts], x)
