"""Reductions, scans and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import widened
from tdsl.pytorch.lowerings.table import lowers

Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Tensor, dim: Dims) -> Any:
    """An empty list means all axes, and a 0-d tensor accepts the axes of a vector."""
    if not x.ndim or dim is None:
        return None
    return dim if isinstance(dim, int) else tuple(dim) or None


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowering(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        x = x if dtype is None else x.astype(dtype)
        return function(x, axis=_axes(x, dim), keepdims=keepdim)

    return lowering


lowers("amax max.default")(_reduction(tdsl.max))
lowers("amin min.default")(_reduction(tdsl.min))
for _name in "argmax", "argmin", "mean", "prod", "sum":
    lowers(_name)(_reduction(getattr(tdsl, _name)))


@lowers("any")
def any_of(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return tdsl.any(x, axis=() if dim == [] else _axes(x, dim), keepdims=keepdim)


@lowers("max.dim")
def max_with_index(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return [_reduction(each)(x, dim, keepdim) for each in (tdsl.max, tdsl.argmax)]


@lowers("min.dim")
def min_with_index(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return [_reduction(each)(x, dim, keepdim) for each in (tdsl.min, tdsl.argmin)]


@lowers("var_mean.correction")
def var_mean(x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    correction = 1 if correction is None else correction
    return tdsl.var_mean(x, axis=_axes(x, dim), correction=correction, keepdims=keepdim)


@lowers("var.correction")
def variance(x: Tensor, dim: Dims = None, **options: Any) -> Tensor:
    return var_mean(x, dim, **options)[0]


def _along_one_axis(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lowering(x: Tensor, dim: int, half_to_float: bool = False, dtype: Any = None) -> Tensor:
        values = widened(tdsl.atleast_1d(x if dtype is None else x.astype(dtype)))
        return x if x.size == 0 else function(values, axis=dim).reshape(x.shape)

    return lowering


def safe_exponentials(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """exp(x - peak), its sum and the peak. A row that is all -inf gives zeros, and 1 as its sum."""
    peak = x.max(axis=axis, keepdims=True)
    is_masked = peak == -math.inf
    peak = tdsl.where(is_masked, 0, peak)
    exponentials = tdsl.exp(x - peak)
    return exponentials, tdsl.where(is_masked, 1, exponentials.sum(axis=axis, keepdims=True)), peak


def _safe_softmax(x: Tensor, axis: int) -> Tensor:
    exponentials, total, _ = safe_exponentials(x, axis)
    return exponentials / total


def _running(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch keeps a running total of floats in float64, and rounds each result."""
    return lambda x, axis: function(x, axis, tdsl.float64 if x.dtype.kind == "f" else None)


lowers("cumsum")(_along_one_axis(_running(tdsl.cumsum)))
lowers("cumprod")(_along_one_axis(_running(tdsl.cumprod)))
lowers("_softmax")(_along_one_axis(tdsl.softmax))
lowers("_log_softmax")(_along_one_axis(tdsl.log_softmax))
lowers("_safe_softmax")(
    lambda x, dim, dtype=None: _along_one_axis(_safe_softmax)(x, dim, dtype=dtype)
)
lowers("mm.default bmm.default")(tdsl.matmul)


@lowers("addmm.default")
def addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if bias.dtype.kind in "iu":
        beta, alpha = math.trunc(beta), math.trunc(alpha)
    product = widened(left) @ widened(right)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else widened(bias) * beta)


@lowers("addbmm")
def addbmm(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    (batch, rows, inner), columns = left.shape, right.shape[2]
    left = left.swapaxes(0, 1).reshape(rows, batch * inner)
    return addmm(bias, left, right.reshape(batch * inner, columns), **scales)


@lowers("_cdist_forward")
def distances(left: Tensor, right: Tensor, p: float, compute_mode: int | None) -> Tensor:
    differences = left[..., :, None, :] - right[..., None, :, :]
    return tdsl.linalg.vector_norm(differences, axis=-1, ord=p)


@lowers("searchsorted", when=lambda *_, sorter=None, **__: sorter is None)
def search_sorted(
    sequence: Tensor, x: Any, *, right: bool = False, side: str | None = None, **_: Any
) -> Tensor:
    """A count of the smaller elements, which suits the short sequences of bucket boundaries."""
    sequence = sequence if sequence.ndim == 1 else sequence[..., None, :]
    x = x[..., None] if isinstance(x, Tensor) else x
    return (~(sequence > x if right or side == "right" else sequence >= x)).sum(axis=-1)


@lowers("bucketize")
def bucketize(x: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return search_sorted(boundaries, x, **options)
