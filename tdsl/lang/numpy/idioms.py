"""Conveniences of NumPy that an op reaches as `np.*` only. Each is built from library functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tdsl.ir.dtypes import BOOL, INT64
from tdsl.ir.errors import DTypeError, ShapeError, TraceError
from tdsl.lang.numpy import elementwise, views
from tdsl.lang.numpy.indexing import bring_within, take, take_along_axis
from tdsl.lang.numpy.joining import along, concat, split, stack
from tdsl.lang.numpy.promotion import operand
from tdsl.lang.numpy.ufuncs import in_common
from tdsl.lang.numpy.writing import assign
from tdsl.lang.tracer.context import DomainError, add_check
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import ArrayLike, as_tensor, cast, fresh
from tdsl.lang.tracer.shapes import normalize_axis
from tdsl.lang.tracer.symbolic import is_dynamic
from tdsl.lang.tracer.tensor import Tensor


def _parts(items: Sequence[Any]) -> list[Tensor]:
    if any(isinstance(item, str) for item in items):
        raise TraceError("a string directive is not supported; use np.concatenate or np.stack")
    return in_common(*[operand(np.r_[x] if isinstance(x, slice) else x) for x in items])


@library("r_")
def _join_rows(*items: Any) -> Tensor:
    return concat([views.atleast_1d(part) for part in _parts(items)])


@library("c_")
def _join_columns(*items: Any) -> Tensor:
    return concat([x.reshape(x.size, 1) if x.ndim < 2 else x for x in _parts(items)], -1)


@library()
def dsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Tensor]:
    return split(ary, indices_or_sections, 2)


@library()
def delete(arr: ArrayLike, obj: Any, axis: int | None = None) -> Tensor:
    x = views.ravel(arr) if axis is None else as_tensor(arr)
    axis = normalize_axis(axis or 0, x.ndim)
    length = x.shape[axis]
    if isinstance(obj, Tensor) or is_dynamic(obj) or is_dynamic(length):
        is_kept = FUNCTIONS["ones"](length, BOOL)
        is_kept[obj] = False
        return along(x, axis, is_kept)
    if isinstance(obj, int) and not isinstance(obj, bool) and -length <= obj < length:
        # Slices keep the extent symbolic.
        place = obj + length if obj < 0 else obj
        return concat([along(x, axis, slice(place)), along(x, axis, slice(place + 1, None))], axis)
    return take(x, np.delete(np.arange(operator.index(length)), obj), axis)


def _positions(value: ArrayLike, length: Any, mode: str) -> Tensor:
    """Integers from 0 up to `length`. Unlike an index, a negative one is an error."""
    x = as_tensor(value)
    if x.element.is_inexact:
        raise DTypeError(f"positions must be integers, not {x.dtype}; convert them with astype")
    x = bring_within(cast(x, INT64), length, mode)
    if mode == "raise":
        add_check(((x < 0) | (x >= length)).any().node, DomainError, "a position is out of range")
    return x


@library()
def choose(a: ArrayLike, choices: Sequence[ArrayLike], *, mode: str = "raise") -> Tensor:
    options = in_common(*map(operand, choices))
    chosen, *options = views.broadcast_arrays(_positions(a, len(options), mode), *options)
    return fresh(take_along_axis(stack(options), chosen[None], 0)[0])


def _lengths(shape: Any, order: str) -> list[Any]:
    """The extents, from the one whose index varies fastest."""
    if order not in ("C", "F"):
        raise DomainError(f"order must be 'C' or 'F', not {order!r}")
    lengths = list(shape) if isinstance(shape, Sequence | np.ndarray) else [shape]
    lengths = [n if isinstance(n, int) else operator.index(n) for n in lengths]
    return lengths[::-1] if order == "C" else lengths


@library()
def unravel_index(indices: ArrayLike, shape: Any, order: str = "C") -> tuple[Tensor, ...]:
    lengths = _lengths(shape, order)
    rest, found = _positions(indices, math.prod(lengths), "raise"), []
    for length in lengths:
        rest, position = elementwise.divmod(rest, length)
        found.append(position)
    return tuple(found[::-1] if order == "C" else found)


@library()
def ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise", order: str = "C") -> Tensor:
    lengths, indices = _lengths(dims, order)[::-1], list(multi_index)
    if len(indices) != len(lengths):
        raise ShapeError(f"there are {len(indices)} indices for {len(lengths)} axes")
    flat = as_tensor(0)
    for index, length in zip(indices if order == "C" else indices[::-1], lengths, strict=True):
        flat = flat * length + _positions(index, length, mode)
    return flat


@library()
def putmask(a: ArrayLike, /, mask: ArrayLike, values: ArrayLike) -> None:
    a = as_tensor(a)
    mask, values = as_tensor(mask, BOOL).reshape(a.shape), as_tensor(values, a.element)
    if values.size == 0:
        return
    if values.size == 1:
        values = values.reshape(())
    elif values.shape != a.shape:
        values = take(values, FUNCTIONS["arange"](a.size), mode="wrap").reshape(a.shape)
    assign(a, values, mask)


def _without_nan(x: Tensor, value: float) -> Tensor:
    return elementwise.where(elementwise.isnan(x), value, x) if x.element.is_inexact else x


def _define_scan(name: str, identity: int) -> None:
    @library(f"nan{name}")
    def scan(a: ArrayLike, axis: int | None = None, dtype: Any = None) -> Any:
        return FUNCTIONS[name](_without_nan(as_tensor(a), identity), axis, dtype)


def _define_search(name: str, worst: float) -> None:
    @library(f"nan{name}")
    def search(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Any:
        x = as_tensor(a)
        found = FUNCTIONS[name](_without_nan(x, worst), axis, keepdims=keepdims)
        add_check(elementwise.isnan(x).all(axis).any().node, DomainError, "a slice is all NaN")
        return found


def _define_indices(function: Callable[..., Any]) -> None:
    @library(function.__name__)
    def indices(arr: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Only the shape is read, so an array without memory stands in.
        blank = np.broadcast_to(False, tuple(map(operator.index, arr.shape)))
        return function(blank, *args, **kwargs)


_define_scan("cumsum", 0)
_define_scan("cumprod", 1)
_define_search("argmax", -math.inf)
_define_search("argmin", math.inf)
_define_indices(np.diag_indices_from)
_define_indices(np.tril_indices_from)
_define_indices(np.triu_indices_from)
