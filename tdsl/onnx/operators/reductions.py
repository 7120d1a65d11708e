"""Reductions and running totals."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import along, widened
from tdsl.onnx.operators.table import Numbers, is_float, operator


def _real(x: Tensor) -> Tensor:
    """The root or logarithm of an integer sum may fit where the sum does not."""
    return x if is_float(x) else x.astype(tdsl.float64)


# Each takes a tensor, and `axis` and `keepdims` by keyword.
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceL1": lambda x, **over: abs(x).sum(**over),
    "ReduceL2": lambda x, **over: tdsl.sqrt(tdsl.square(_real(x)).sum(**over)),
    "ReduceLogSum": lambda x, **over: tdsl.log(_real(x).sum(**over)),
    "ReduceLogSumExp": lambda x, **over: tdsl.logsumexp(_real(x), **over),
    "ReduceMax": lambda x, **over: x.max(initial=None if x.size else x.element.lowest, **over),
    "ReduceMean": tdsl.mean,
    "ReduceMin": lambda x, **over: x.min(initial=None if x.size else x.element.highest, **over),
    "ReduceProd": tdsl.prod,
    "ReduceSum": tdsl.sum,
    "ReduceSumSquare": lambda x, **over: (x * x).sum(**over),
}


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(
        x: Tensor, axes: Numbers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        axis = tuple(axes or ()) if axes or noop_with_empty_axes else None
        y = function(widened(x), axis=axis, keepdims=bool(keepdims))
        if is_float(y) and x.element.is_integer:  # it saturates, as in ONNX Runtime
            within = tdsl.maximum(tdsl.nan_to_num(y), x.element.lowest).astype(x.dtype)
            return tdsl.where(y >= x.element.highest, x.element.highest, within)
        return tdsl.asarray(y, x.dtype)

    return reduce


def _position(function: Callable[..., Any]) -> Callable[..., Any]:
    def find(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        found = function(tdsl.flip(x, axis) if select_last_index else x, axis, keepdims=keepdims)
        return x.shape[axis] - 1 - found if select_last_index else found

    return find


def _running(function: Callable[..., Any]) -> Callable[..., Any]:
    def scan(x: Tensor, axis: Numbers, *, exclusive: int = 0, reverse: int = 0) -> Any:
        (chosen,) = map(int, axis)
        x = tdsl.flip(x, chosen) if reverse else x
        y = function(x, axis=chosen, dtype=x.dtype, include_initial=bool(exclusive))
        y = y[along(y, chosen, slice(-1))] if exclusive else y
        return tdsl.flip(y, chosen) if reverse else y

    return scan


for _name, _function in _REDUCTIONS.items():
    operator(_name)(_reduction(_function))
operator("ArgMax")(_position(tdsl.argmax))
operator("ArgMin")(_position(tdsl.argmin))
operator("CumSum")(_running(tdsl.cumulative_sum))
operator("CumProd")(_running(tdsl.cumulative_prod))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return tdsl.mean(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return tdsl.max(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def global_norm_pool(x: Tensor, *, p: float = 2) -> Any:
    total = (abs(widened(x)) ** p).sum(tuple(range(2, x.ndim)), keepdims=True)
    return (total ** (1 / p)).astype(x.dtype)
