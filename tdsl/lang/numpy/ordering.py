"""Sorting and selecting. A short axis is sorted in the kernel, and a long one by NumPy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tdsl.ir.dtypes import INT32, INT64, UINT8
from tdsl.ir.errors import ShapeError, TraceError
from tdsl.ir.expr.expression import ONE, ZERO, Expr
from tdsl.ir.graph.nodes import axes_of, operand
from tdsl.lang.numpy.creation import zeros
from tdsl.lang.numpy.elementwise import isnan, maximum, minimum, where
from tdsl.lang.numpy.joining import stack, with_item
from tdsl.lang.numpy.library_calls import call_library, call_sort_loop
from tdsl.lang.numpy.views import moveaxis, ravel
from tdsl.lang.numpy.writing import write
from tdsl.lang.tracer.context import DomainError, current, decide
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    arithmetic_dtype,
    as_tensor,
    bitcast,
    cast,
    fresh,
    iota,
    reduce,
    reindex,
)
from tdsl.lang.tracer.shapes import as_sequence, describe, normalize_axis
from tdsl.lang.tracer.tensor import Tensor

LONGEST_GENERATED = 32  # the work of comparing all pairs grows with its square
_LONGEST_ON_HOST = 9  # of a sort of values, for which NumPy has vector code of its own
_MOST_PICKED = 8  # of `top_k`, which takes a pass for each


def is_short(length: Expr, longest: int = LONGEST_GENERATED) -> bool:
    return not length.is_dynamic and decide(length <= longest)


def gather(x: Tensor, positions: Tensor, axis: int = -1) -> Tensor:
    """`take_along_axis`, for positions that are known to be in range."""
    axis %= x.ndim
    shape = with_item(x.extents, axis, positions.extents[axis])
    return reindex(
        x, "gather", shape, lambda *at: with_item(at, axis, operand(0)), index_tensors=[positions]
    )


def network(values: list[Tensor]) -> list[Tensor]:
    """The tensors in order, element by element. Where one is NaN, all are."""
    values = list(values)
    for i, j in _comparators(len(values)):
        values[i], values[j] = minimum(values[i], values[j]), maximum(values[i], values[j])
    return values


def _comparators(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge exchange: Knuth's Algorithm 5.2.2M."""
    top = bit = 1 << (count - 1).bit_length() >> 1
    while bit:
        span, wanted, distance = top, 0, bit
        while distance:
            yield from ((i, i + distance) for i in range(count - distance) if i & bit == wanted)
            span, wanted, distance = span >> 1, bit, span - bit
        bit >>= 1


def _keys(x: Tensor, descending: bool) -> Tensor:
    """Integers that are in the order of the elements. NaN is largest, and the zeros are equal."""
    if x.element.is_float:
        x = cast(x, arithmetic_dtype(x.element))
        signed = INT32 if x.itemsize == 4 else INT64
        size = bitcast(abs(x), signed)
        x = where(isnan(x), signed.highest, where(x < 0, -size, size))
    x = x if x.element.is_integer else cast(x, UINT8)
    return ~x if descending else x


def _positions(x: Tensor) -> Tensor:
    return iota(x.extents, lambda *at: at[-1])


def _ranked(x: Tensor, values: Tensor, descending: bool) -> Tensor:
    """`values` in the stable order of `x`. Each goes to the count of those that come before it."""
    keys, length = _keys(x, descending), x.extents[-1]
    own, other = keys[..., :, None], keys[..., None, :]
    is_before = where(iota((length, length), lambda i, j: j < i), other <= own, other < own)
    ranks = cast(reduce("sum", [is_before], [x.ndim], INT32, INT32), INT64)
    result = zeros(x.extents, values.element)
    write(result, values, (*axes_of(x.extents)[:-1], operand(0)), [ranks])
    return result


def _along(a: ArrayLike, axis: int | None) -> tuple[Tensor, int]:
    x = ravel(a) if axis is None else as_tensor(a)
    return x, normalize_axis(-1 if axis is None else axis, x.ndim)


def _kind(kind: str | None, stable: bool | None, order: Any) -> str:
    if order is not None:
        raise DomainError("order= needs an array with fields")
    if kind is not None and stable is not None:
        raise DomainError("pass either kind or stable, not both")
    if kind not in (None, "quicksort", "heapsort", "mergesort", "stable"):
        raise DomainError(f"there is no sort of kind {kind!r}")
    return "stable" if stable or kind == "mergesort" else kind or "quicksort"


def _sort(array: Any, *, kind: Any, out: Any = None) -> Any:
    if out is None:
        return np.sort(array, kind=kind)
    out[...] = array
    out.sort(kind=kind)
    return out


def _ordered(name: str, a: ArrayLike, axis: int | None, kind: str, descending: bool) -> Tensor:
    x, axis = _along(a, axis)
    last = moveaxis(x, axis, -1)
    values = last if name == "sort" else _positions(last)
    if ZERO in x.extents or x.extents[axis] is ONE:
        return fresh(moveaxis(values, -1, axis))
    # Only NumPy knows where its unstable sorts put equal elements.
    is_determined = name == "sort" or kind == "stable"
    longest = _LONGEST_ON_HOST if name == "sort" and current().is_on_host() else LONGEST_GENERATED
    if is_determined and not x.element.is_complex and is_short(x.extents[axis], longest):
        return fresh(moveaxis(_ranked(last, values, descending), -1, axis))
    last = last[..., ::-1] if descending else last
    outline = [(last.extents, values.element)]
    function: Any = _sort if name == "sort" else np.argsort
    natively = functools.partial(call_sort_loop, name, outline[0], kind)
    (result,) = call_library(f"numpy.{name}", function, [last], outline, natively, kind=kind)
    if descending:
        result = result[..., ::-1] if name == "sort" else last.shape[-1] - 1 - result[..., ::-1]
    return fresh(moveaxis(result, -1, axis))


@library()
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Tensor:
    """The elements in order along `axis`. NaN is the largest."""
    return _ordered("sort", a, axis, _kind(kind, stable, order), descending)


@library("argsort")
def numpy_argsort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Tensor:
    x = as_tensor(a)
    x = x if x.ndim else ravel(x)
    return _ordered("argsort", x, axis, _kind(kind, stable, order), descending)


@library(listed=False)
def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool = True,
    descending: bool = False,
) -> Tensor:
    """The positions that sort `a`. Unlike `np.argsort`, it is stable unless told otherwise."""
    return numpy_argsort(a, axis, kind, stable=None if kind else stable, descending=descending)


def _partitioned(name: str, a: ArrayLike, kth: Any, axis: int | None, order: Any) -> Tensor:
    """The order within each side is NumPy's own, which a program may have come to rely on."""
    (x, axis), _ = _along(a, axis), _kind(None, None, order)
    places = as_tensor(kth if isinstance(kth, Tensor) else list(as_sequence(kth)))
    outline = [(x.extents, x.element if name == "partition" else INT64)]
    return call_library(f"numpy.{name}", getattr(np, name), [x, places], outline, axis=axis)[0]


@library()
def partition(
    a: ArrayLike, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None
) -> Tensor:
    """The elements with the `kth` in its sorted place, the smaller before it and the rest after."""
    return _partitioned("partition", a, kth, axis, order)


@library()
def argpartition(
    a: ArrayLike, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None
) -> Tensor:
    """The positions that partition `a`."""
    return _partitioned("argpartition", a, kth, axis, order)


def _lexsort(*keys: Any, axis: int) -> Any:
    return np.lexsort(keys[0] if len(keys) == 1 else keys, axis)


@library()
def lexsort(keys: Any, axis: int = -1) -> Tensor:
    """The positions that sort by the last of `keys`, then by the one before it, and so on."""
    if isinstance(keys, list | tuple) and len(keys) > 1:
        inputs = [as_tensor(each) for each in keys]
        shape = inputs[0].extents
    else:
        inputs = [as_tensor(keys)]
        shape = inputs[0].extents[1:]
    return call_library("numpy.lexsort", _lexsort, inputs, [(shape, INT64)], axis=axis)[0]


@library()
def sort_complex(a: ArrayLike) -> Tensor:
    x = sort(a)
    is_narrow = x.element.is_integer and x.itemsize <= 2
    return x if x.element.is_complex else as_tensor(x.astype("F" if is_narrow else "D"))


@library()
def top_k(a: ArrayLike, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements in order, and their positions. Ties go to the first."""
    (x, axis), k = _along(a, axis), operator.index(k)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"axis {axis} of shape {describe(x.extents)} has no {k} elements")
    if x.element.is_complex:
        raise TraceError("not defined for complex numbers; take the real part or abs first")
    x = moveaxis(x, axis, -1)
    if 0 < k <= _MOST_PICKED:
        keys, places, picked = _keys(x, largest), _positions(x), list[Tensor]()
        is_left = iota(x.extents, lambda *at: ZERO < ONE)
        for _ in range(k):
            best = where(is_left, keys, keys.element.highest).min(-1, keepdims=True)
            picked.append(where(is_left & (keys == best), places, x.shape[-1]).min(-1))
            is_left = (keys > best) | (keys == best) & (places > picked[-1][..., None])
        positions = stack(picked, -1)
    else:
        positions = argsort(x, descending=largest)[..., :k]
    values, positions = (fresh(moveaxis(y, -1, axis)) for y in (gather(x, positions), positions))
    return values, positions
