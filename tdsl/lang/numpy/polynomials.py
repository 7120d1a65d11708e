"""NumPy's functions of polynomials, whose highest coefficient comes first."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tdsl.ir.dtypes import INT64
from tdsl.ir.errors import ShapeError
from tdsl.lang.numpy.creation import arange
from tdsl.lang.numpy.elementwise import sqrt, where
from tdsl.lang.numpy.factorizations import inv, lstsq
from tdsl.lang.numpy.joining import concat
from tdsl.lang.numpy.padding import pad
from tdsl.lang.numpy.promotion import result_type
from tdsl.lang.numpy.views import atleast_1d
from tdsl.lang.tracer.context import DomainError
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, as_tensor, cast, fresh
from tdsl.lang.tracer.shapes import describe
from tdsl.lang.tracer.tensor import Tensor


def _vector(value: ArrayLike) -> Tensor:
    x: Tensor = atleast_1d(value)
    if x.ndim != 1:
        raise ShapeError(f"expected a vector, not shape {describe(x.extents)}")
    return x


def _order(m: Any) -> int:
    if m < 0:
        raise DomainError(f"the order cannot be negative, and this is {m}")
    return int(m)


def _aligned(*polynomials: ArrayLike) -> list[Tensor]:
    vectors = list(map(_vector, polynomials))
    return [pad(x, (max(each.size for each in vectors) - x.size, 0)) for x in vectors]


@library()
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Any:
    return operator.add(*_aligned(a1, a2))


@library()
def polysub(a1: ArrayLike, a2: ArrayLike) -> Any:
    return operator.sub(*_aligned(a1, a2))


@library()
def polyder(p: ArrayLike, m: int = 1) -> Tensor:
    x = _vector(p)
    for _ in range(_order(m)):
        x = x[:-1] * arange(x.size - 1, 0, -1)
    return x


@library()
def polyint(p: ArrayLike, m: int = 1, k: ArrayLike = None) -> Tensor:
    x, constants = _vector(p), _vector(0.0 if k is None else k)
    for step in range(_order(m)):
        constant = constants if constants.size == 1 else constants[step][None]
        x = concat([x / arange(x.size, 0, -1), constant])
    return x


@library()
def vander(x: ArrayLike, N: Any = None, increasing: bool = False) -> Tensor:
    points = _vector(x)
    points = cast(points, result_type(points, as_tensor(0, INT64)))
    powers = where(arange(points.size if N is None else N) == 0, 1, points[:, None]).cumprod(1)
    return fresh(powers if increasing else powers[:, ::-1])


@library()
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: Any = None,
    full: bool = False,
    w: ArrayLike = None,
    cov: Any = False,
) -> Any:
    points, right, terms = _vector(x) + 0.0, as_tensor(y) + 0.0, _order(deg) + 1
    if rcond is None:
        rcond = points.size * np.finfo(points.dtype).eps
    left = vander(points, terms)
    if w is not None:
        left, right = left * _vector(w)[:, None], (right.T * _vector(w)).T
    scale = sqrt((left * left).sum(0))
    left = left / scale
    found, residuals, rank, values = lstsq(left, right, rcond)
    found = fresh((found.T / scale).T)
    if full or not cov:
        return (found, residuals, rank, values, rcond) if full else found
    if cov != "unscaled" and points.size <= terms:
        raise DomainError("the covariance needs more points than coefficients")
    spread = inv(left.T @ left) / (scale[:, None] * scale)
    spread = spread if right.ndim == 1 else spread[:, :, None]
    return found, spread if cov == "unscaled" else spread * (residuals / (points.size - terms))
