"""Running sums, products and extremes."""

from __future__ import annotations

from typing import Any

from tdsl.ir.expr.expression import Expr, constant
from tdsl.ir.graph.nodes import Scan
from tdsl.lang.numpy.promotion import reduction_types
from tdsl.lang.numpy.ufuncs import converted
from tdsl.lang.numpy.views import atleast_1d, ravel
from tdsl.lang.tracer.context import AxisError, emit
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, as_dtype, as_tensor, reindex
from tdsl.lang.tracer.shapes import extent, normalize_axis
from tdsl.lang.tracer.tensor import Tensor


def scan(combiner: str, a: ArrayLike, axis: int | None, dtype: Any = None) -> Tensor:
    x = ravel(a) if axis is None else atleast_1d(a)
    rule = f"cum{combiner}" if combiner in ("sum", "prod") else combiner
    compute, result = reduction_types(rule, x.element, None if dtype is None else as_dtype(dtype))
    axis = normalize_axis(0 if axis is None else axis, x.ndim)
    if result.is_complex and combiner != "sum":
        from tdsl.lang.numpy import complex_reductions

        return complex_reductions.scan(combiner, as_tensor(x, result), axis)
    node = emit(
        Scan,
        shape=x.extents,
        dtype=result,
        inputs=(converted(x, result).node,),
        combiner=combiner,
        axis=axis,
        compute=compute,
    )
    return Tensor(node)


def _cumulative(combiner: str, x: ArrayLike, axis: Any, dtype: Any, initial: int | None) -> Tensor:
    x = as_tensor(x)
    if axis is None and x.ndim > 1:
        raise AxisError(f"an array of dimension {x.ndim} needs an axis")
    result = scan(combiner, x, axis, dtype)
    if initial is None:
        return result
    along = normalize_axis(0 if axis is None else axis, result.ndim)

    def shifted(values: tuple[Expr, ...], step: int) -> list[Expr]:
        return [value + step if k == along else value for k, value in enumerate(values)]

    return reindex(
        result,
        "pad",
        tuple(map(extent, shifted(result.extents, 1))),
        lambda *positions: shifted(positions, -1),
        mask=lambda *positions: positions[along] > 0,
        fill=constant(initial, result.element),
    )


@library()
def cumsum(a: ArrayLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running sum along `axis`, or along the flattened array."""
    return scan("sum", a, axis, dtype)


@library()
def cumprod(a: ArrayLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running product along `axis`, or along the flattened array."""
    return scan("prod", a, axis, dtype)


@library()
def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running sum along `axis`, starting with 0 if `include_initial`."""
    return _cumulative("sum", x, axis, dtype, 0 if include_initial else None)


@library()
def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running product along `axis`, starting with 1 if `include_initial`."""
    return _cumulative("prod", x, axis, dtype, 1 if include_initial else None)
