"""Derivatives of the factorizations, after Giles, "Collected matrix derivative results" (2008).

These formulas take and give the conjugates of cotangents, as the literature does.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tdsl.lang.control.forms import cond
from tdsl.lang.numpy import factorizations as linalg
from tdsl.lang.numpy.creation import eye


def _h(x: Any) -> Any:
    return x.conj().mT


def _diagonal(values: Any) -> Any:
    return np.where(eye(values.shape[-1], dtype=bool), values[..., None, :], 0)


def _over(numerator: Any, divisor: Any) -> Any:
    """Equal eigenvalues matter only if the result depends on their vectors."""
    return np.where((divisor == 0) & (numerator == 0), 0, numerator / divisor)


def _gaps(values: Any) -> Any:
    gaps = values[..., None, :] - values[..., :, None]
    return np.where(eye(values.shape[-1], dtype=bool), np.inf, gaps)


def solve(g: Any, x: Any, a: Any, b: Any) -> tuple[Any, Any]:
    of_b = linalg.solve(_h(a), g)
    return -(of_b @ _h(x)), of_b


def inv(g: Any, y: Any, a: Any) -> Any:
    return -(_h(y) @ g @ _h(y))


def det(g: Any, y: Any, a: Any) -> Any:
    def of_regular(a: Any) -> Any:
        return y.conj()[..., None, None] * _h(linalg.inv(a))

    def of_singular(a: Any) -> Any:
        u, s, vh = linalg.svd(a)
        others = np.where(eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
        sign = (linalg.det(u) * linalg.det(vh)).conj()
        return sign[..., None, None] * (u * others[..., None, :]) @ vh

    return g[..., None, None] * cond((y == 0).any(), of_singular, of_regular, a)


def slogdet(g: Any, y: Any, a: Any) -> Any:
    scale = g[1] + 1j * (g[0] * y[0].conj()).imag if a.element.is_complex else g[1]
    return scale[..., None, None] * _h(linalg.inv(a))


def cholesky(g: Any, y: Any, a: Any, upper: bool = False) -> Any:
    lower, g = (_h(y), _h(g)) if upper else (y, g)
    inner = np.tril(_h(lower) @ g)
    half = linalg.solve(_h(lower), inner + _h(np.tril(inner, -1)))
    return _symmetric(linalg.solve(_h(lower), _h(half))) * 0.5


def _symmetric(x: Any) -> Any:
    return (x + _h(x)) * 0.5


def eigh(g: Any, y: Any, a: Any, UPLO: str = "L") -> Any:
    values, vectors = y
    inner = _over(_h(vectors) @ g[1], _gaps(values)) + _diagonal(g[0])
    return _symmetric(vectors @ inner @ _h(vectors))


def svd(g: Any, y: Any, a: Any, **options: Any) -> Any:
    (u, s, vh), (of_u, of_s, of_vh) = y, g
    left, right, gaps = _h(u) @ of_u, vh @ _h(of_vh), _gaps(s * s)
    columns, rows = s[..., None, :], s[..., :, None]
    inner = _over(left - _h(left), gaps) * columns + rows * _over(right - _h(right), gaps)
    if a.element.is_complex:
        of_s = of_s + 1j * _over(np.diagonal(left, 0, -2, -1).imag, s)
    result = u @ (inner + _diagonal(of_s)) @ vh
    if a.shape[-2] > a.shape[-1]:
        return result + _over(of_u - u @ left, columns) @ vh
    return result + u @ _over(of_vh - _h(right) @ vh, rows) if a.shape[-2] < a.shape[-1] else result


def qr(g: Any, y: Any, a: Any, mode: str = "reduced") -> Any:
    q, r = y
    inner = np.triu(g[1] @ _h(r) - _h(q) @ g[0])
    inner = inner + _h(inner) - _diagonal(np.diagonal(inner, 0, -2, -1).real)
    return _h(linalg.solve(r, _h(q @ inner + g[0])))
