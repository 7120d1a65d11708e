"""Operators that create tensors or rearrange their elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import along, pad_or_crop
from tdsl.pytorch.lowerings.table import lowers

lowers("repeat")(tdsl.tile)
lowers("diagonal")(tdsl.diagonal)
lowers("tril")(tdsl.tril)
lowers("triu")(tdsl.triu)


@lowers("alias clone detach lift_fresh lift_fresh_copy prims.copy_strided prims.view_of")
def same(x: Tensor, strides: Any = None) -> Tensor:
    return x


@lowers("_to_copy prims.convert_element_type")
def convert(x: Any, dtype: Any) -> Tensor:
    return tdsl.astype(tdsl.asarray(x), dtype)


@lowers("view.dtype", when=lambda x, dtype: x.dtype.itemsize == dtype.itemsize)
def reinterpret(x: Tensor, dtype: Any) -> Tensor:
    return x.view(dtype)


@lowers("copy fill")
def overwrite(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    return tdsl.broadcast_to(tdsl.asarray(source, dtype=x.dtype), x.shape)


@lowers("full")
def full(size: Sequence[int], value: Any, *, dtype: Any) -> Tensor:
    return tdsl.full(size, value, dtype=dtype)


@lowers("full_like")
def full_like(x: Tensor, value: Any, *, dtype: Any) -> Tensor:
    return full(x.shape, value, dtype=dtype)


@lowers("scalar_tensor")
def scalar_tensor(value: Any, *, dtype: Any) -> Tensor:
    return full((), value, dtype=dtype)


@lowers("empty empty_permuted empty_strided")
def empty(size: Sequence[int], layout: Any = None, *, dtype: Any) -> Tensor:
    return full(size, 0, dtype=dtype)


@lowers("arange.start_step")
def arange(start: Any, end: Any, step: Any = 1, *, dtype: Any) -> Tensor:
    if dtype == tdsl.int64:
        start, end, step = map(math.trunc, (start, end, step))
    if all(isinstance(each, int) for each in (start, end, step)):
        return tdsl.arange(start, end, step)
    return start + step * tdsl.arange(math.ceil((end - start) / step), dtype=tdsl.float64)


@lowers("prims.iota")
def iota(length: int, *, start: int, step: int, dtype: Any) -> Tensor:
    return start + step * tdsl.arange(length)


@lowers("expand")
def expand(x: Tensor, size: Sequence[int], *, implicit: bool = False) -> Tensor:
    kept = [x.shape[k] if n < 0 else n for k, n in enumerate(size, -len(size))]
    return tdsl.broadcast_to(x, kept)


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    key = tuple(slice(None) if k in dims else None for k in range(len(shape)))
    return tdsl.broadcast_to(x[key], shape)


@lowers("squeeze.dim squeeze.dims prims.squeeze")
def squeeze(x: Tensor, dims: int | Sequence[int]) -> Tensor:
    dims = [dims] if isinstance(dims, int) else dims
    return tdsl.squeeze(x, tuple(k for k in dims if x.ndim and x.shape[k] == 1))


@lowers("flip prims.rev")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return tdsl.flip(x, tuple(dims)) if x.ndim else x


@lowers("select")
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return x[along(x, dim, index)]


@lowers("slice")
def sliced(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return x[along(x, dim, slice(start, end, step))]


@lowers("split_with_sizes")
def split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    bounds = itertools.accumulate(sizes, initial=0)
    return [sliced(x, dim, start, end) for start, end in itertools.pairwise(bounds)]


@lowers("cat")
def concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    # An empty vector goes with any shape.
    kept = [x for x in tensors if x.ndim != 1 or x.shape[0] != 0]
    return tdsl.concat(kept, axis=dim) if kept else tensors[0]


@lowers("constant_pad_nd")
def constant_pad(x: Tensor, pad: Sequence[int], value: Any = 0) -> Tensor:
    return pad_or_crop(x, list(zip(pad[::2], pad[1::2], strict=True))[::-1], value)


@lowers("unfold")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x[None][:size]
    return tdsl.sliding_window_view(x, size, axis=dim)[along(x, dim, slice(None, None, step))]


def _fills_its_storage(x: Any, *_: Any) -> bool:
    is_whole = x.untyped_storage().nbytes() == x.numel() * x.itemsize
    return x.is_contiguous() and statically_known_true(is_whole)


@lowers("as_strided", when=_fills_its_storage)
def as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: Any = None) -> Tensor:
    position = tdsl.asarray(offset or 0)
    for length, step in zip(size, stride, strict=True):
        position = position[..., None] + step * tdsl.arange(length)
    return x.reshape(-1)[position]
