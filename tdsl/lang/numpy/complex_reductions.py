"""The reductions and scans of complex numbers that are not those of their parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant
from tdsl.lang.numpy.elementwise import isnan, maximum, minimum, multiply, where
from tdsl.lang.numpy.joining import with_item
from tdsl.lang.numpy.views import moveaxis, reshaped
from tdsl.lang.tracer.context import decide
from tdsl.lang.tracer.primitives import as_tensor, from_parts, iota, parts, reindex
from tdsl.lang.tracer.shapes import count, extent
from tdsl.lang.tracer.tensor import Tensor

_BINARY = {"prod": multiply, "max": maximum, "min": minimum}


def identity_of(combiner: str) -> complex:
    corner = complex(math.inf, math.inf)
    return {"sum": 0, "prod": 1, "max": -corner, "min": corner}[combiner]


def reduce(combiner: str, z: Tensor, axes: Sequence[int]) -> Tensor:
    if combiner == "prod":
        z = moveaxis(z, axes, range(len(axes)))
        return _product(reshaped(z, (count(z.extents[: len(axes)]), *z.extents[len(axes) :])))
    first, second = _extreme(combiner, z, axes)
    return from_parts(first.squeeze(tuple(axes)), second.squeeze(tuple(axes)))


def is_extreme(combiner: str, z: Tensor, axes: Sequence[int]) -> Tensor:
    """Which elements are the largest or the smallest; where there is NaN, those that are NaN."""
    marked: Tensor = isnan(z) | (z == from_parts(*_extreme(combiner, z, axes)))
    return marked


def _extreme(combiner: str, z: Tensor, axes: Sequence[int]) -> list[Tensor]:
    x, y = (where(isnan(z), math.nan, each) for each in parts(z))
    worst = identity_of(combiner).real
    first = getattr(x, combiner)(tuple(axes), keepdims=True, initial=worst)
    rivals = where((x == first) | isnan(x), y, worst)
    return [first, getattr(rivals, combiner)(tuple(axes), keepdims=True, initial=worst)]


def _joined(
    combiner: str,
    z: Tensor,
    axis: int,
    length: Expr,
    own: Callable[[Expr], Expr],
    other: Callable[[Expr], Expr],
) -> Tensor:
    """For each position, the element at `own` combined with that at `other`, if there is one."""
    shape = with_item(z.extents, axis, length)

    def exists(*at: Expr) -> Expr:
        return (other(at[axis]) >= 0) & (other(at[axis]) < z.extents[axis])

    kept = reindex(z, "slice", shape, lambda *at: with_item(at, axis, own(at[axis])))
    others = reindex(
        z,
        "slice",
        shape,
        lambda *at: with_item(at, axis, other(at[axis])),
        mask=exists,
        fill=constant(0, z.element),
    )
    return where(iota(shape, exists), _BINARY[combiner](others, kept), kept)


def _product(z: Tensor) -> Tensor:
    """Along the first axis, by multiplying neighbours until one is left."""
    if z.extents[0] is ZERO:
        return as_tensor(1, z.element).reshape((1,) * (z.ndim - 1)) + z.sum(0)
    while (length := extent(z.extents[0])) is not ONE:
        z = _joined("prod", z, 0, extent((length + 1) // 2), lambda k: 2 * k, lambda k: 2 * k + 1)
    return reshaped(z, z.extents[1:])


def scan(combiner: str, z: Tensor, axis: int) -> Tensor:
    """Hillis and Steele's scan, in which each step doubles the span of every total."""
    span = 1
    while decide(z.extents[axis] > span):
        z = _joined(combiner, z, axis, z.extents[axis], lambda k: k, lambda k, span=span: k - span)  # type: ignore[misc]
        span *= 2
    return Tensor(z.node)
