"""Products of vectors and tensors, and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tdsl.ir.errors import ShapeError
from tdsl.lang.numpy import elementwise, movement, reductions, views
from tdsl.lang.numpy.einsum import Term, contract
from tdsl.lang.numpy.joining import stack
from tdsl.lang.numpy.promotion import reduction_types
from tdsl.lang.numpy.writing import store
from tdsl.lang.tracer.context import DomainError
from tdsl.lang.tracer.library import FUNCTIONS, library
from tdsl.lang.tracer.primitives import (
    ArrayLike,
    arithmetic_dtype,
    as_tensor,
    cast,
    fresh,
)
from tdsl.lang.tracer.shapes import describe, equate, hint, normalize_axes, normalize_axis
from tdsl.lang.tracer.tensor import Tensor


def _match(a: Tensor, b: Tensor, left: int, right: int) -> None:
    """Summed axes never broadcast."""
    if not equate(a.extents[left], b.extents[right]):
        raise ShapeError(
            f"shapes {describe(a.extents)} and {describe(b.extents)} are not aligned: the summed "
            f"axes have extents {hint(a.extents[left])} and {hint(b.extents[right])}"
        )


@library("tensordot", "linalg.tensordot")
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Tensor:
    """Sum products over the last `axes` axes of `a` and the first of `b`, or over listed pairs."""
    a, b = as_tensor(a), as_tensor(b)
    first, second = axes if hasattr(axes, "__len__") else (range(-axes, 0), range(axes))
    left, right = normalize_axes(first, a.ndim), normalize_axes(second, b.ndim)
    if len(left) != len(right):
        raise ShapeError(f"axes {left} cannot be paired with axes {right}")
    labels = list(range(a.ndim, a.ndim + b.ndim))
    for own, other in zip(left, right, strict=True):
        _match(a, b, own, other)
        labels[other] = own
    output = [label for label in (*range(a.ndim), *labels) if label not in left]
    return contract([Term(a, range(a.ndim)), Term(b, labels)], output)


@library()
def dot(a: ArrayLike, b: ArrayLike, out: Any = None) -> Tensor:
    """Sum products over the last axis of `a` and the last but one of `b`, or its only one."""
    a, b = as_tensor(a), as_tensor(b)
    product = tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0)
    return product if out is None else store(out, product)


@library()
def inner(a: ArrayLike, b: ArrayLike) -> Tensor:
    """Sum products over the last axis of each."""
    a, b = as_tensor(a), as_tensor(b)
    return tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


@library()
def vdot(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The dot product of the flattened arrays, the first conjugated."""
    return tensordot(elementwise.conj(views.ravel(a)), views.ravel(b), 1)


@library("outer", "linalg.outer")
def outer(a: ArrayLike, b: ArrayLike) -> Tensor:
    """Every product of an element of `a` and one of `b`, as a matrix."""
    return tensordot(views.ravel(a), views.ravel(b), 0)


@library("vecdot", "linalg.vecdot")
def vecdot(x1: ArrayLike, x2: ArrayLike, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`, the first conjugated. Others broadcast."""
    a, b = (views.moveaxis(x, normalize_axis(axis, x.ndim), -1) for x in map(as_tensor, (x1, x2)))
    _match(a, b, -1, -1)
    terms = [Term(x, range(-x.ndim, 0)) for x in (elementwise.conj(a), b)]
    return contract(terms, range(-max(a.ndim, b.ndim), -1))


@library()
def matvec(x1: ArrayLike, x2: ArrayLike) -> Tensor:
    """Matrices times vectors, whose leading axes broadcast."""
    return vecdot(elementwise.conj(x1), views.expand_dims(x2, -2))


@library()
def vecmat(x1: ArrayLike, x2: ArrayLike) -> Tensor:
    """Vectors times matrices, whose leading axes broadcast."""
    return vecdot(views.expand_dims(x1, -1), x2, axis=-2)


@library("linalg.multi_dot")
def multi_dot(arrays: Sequence[ArrayLike]) -> Tensor:
    """The product of a chain of matrices, cheapest pair first. Either end may be a vector."""
    chain = [as_tensor(each) for each in arrays]
    if len(chain) < 2 or any(x.ndim != 2 for x in chain[1:-1]) or {x.ndim for x in chain} - {1, 2}:
        raise ShapeError("expected two or more matrices, of which the ends may be vectors")
    terms = [Term(chain[0], (0, 1)[-chain[0].ndim :])]
    for position, x in enumerate(chain[1:], 1):
        _match(chain[position - 1], x, -1, 0)
        terms.append(Term(x, (position, position + 1)[: x.ndim]))
    return contract(terms, [0] * (chain[0].ndim - 1) + [len(chain)] * (chain[-1].ndim - 1))


@library()
def kron(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The Kronecker product."""
    a, b = as_tensor(a), as_tensor(b)
    a, b = a[(None,) * (b.ndim - a.ndim)], b[(None,) * (a.ndim - b.ndim)]
    labels = range(2 * a.ndim)
    blocks = contract([Term(a, labels[0::2]), Term(b, labels[1::2])], labels)
    return fresh(views.reshape(blocks, [m * n for m, n in zip(a.shape, b.shape, strict=True)]))


@library("cross", "linalg.cross")
def cross(a: ArrayLike, b: ArrayLike, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of three elements along `axis`."""
    u, v = (views.moveaxis(x, normalize_axis(axis, x.ndim), -1) for x in map(as_tensor, (a, b)))
    if u.shape[-1] != 3 or v.shape[-1] != 3:
        raise ShapeError(f"shapes {describe(u.extents)} and {describe(v.extents)} must end in 3")
    pairs = ((1, 2), (2, 0), (0, 1))
    return stack([u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in pairs], axis)


@library("linalg.diagonal")
def diagonal(x: ArrayLike, *, offset: Any = 0) -> Tensor:
    """A read-only view of a diagonal of the last two axes."""
    return movement.diagonal(x, offset, -2, -1)


@library("linalg.trace")
def trace(x: ArrayLike, *, offset: Any = 0, dtype: Any = None) -> Tensor:
    """The sum along a diagonal of the last two axes."""
    return movement.trace(x, offset, -2, -1, dtype)


def _squared_length(x: Tensor) -> Any:
    return x.real * x.real + x.imag * x.imag if x.element.is_complex else x * x


def _vector_norm(x: Tensor, order: Any, axes: tuple[int, ...]) -> Tensor:
    if isinstance(order, str):
        raise DomainError(f"ord={order!r} is not a norm of vectors")
    over: dict[str, Any] = {"axis": axes, "keepdims": True}
    if order == 2:
        return elementwise.sqrt(reductions.sum(_squared_length(x), **over))
    if order == math.inf:
        return reductions.max(abs(x), initial=0, **over)
    if order == -math.inf:
        return reductions.min(abs(x), **over)
    if order == 0 or order == 1:
        return reductions.sum(abs(x) if order else cast(x != 0, x.element.part), **over)
    root: Tensor = reductions.sum(abs(x) ** order, **over) ** (1 / order)
    return root


def _matrix_norm(x: Tensor, order: Any, axes: tuple[int, ...]) -> Tensor:
    if order in ("fro", "f"):
        return _vector_norm(x, 2, axes)
    if order in (2, -2, "nuc"):
        values = FUNCTIONS["linalg.svdvals"](views.moveaxis(x, axes, (-2, -1)))
        found = _vector_norm(values, 1 if order == "nuc" else order * math.inf, (-1,))
        return views.with_unit_axes(found[..., 0], axes)
    if order not in (1, -1, math.inf, -math.inf):
        raise DomainError(f"ord={order!r} is not a norm of matrices")
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    return _vector_norm(_vector_norm(x, 1, (summed,)), order * math.inf, (compared,))


def _norm(rule: Any, x: Tensor, order: Any, axis: Any, keepdims: bool) -> Tensor:
    axes = normalize_axes(axis, x.ndim)
    dtype = reduction_types("norm", x.element)[1]
    result = cast(rule(cast(x, arithmetic_dtype(dtype)), order, axes), dtype.part)
    return fresh(result if keepdims else views.squeeze(result, axes))


@library("linalg.norm")
def norm(x: ArrayLike, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The norm of the vectors along one axis, or of the matrices along two."""
    x = as_tensor(x)
    rank = len(normalize_axes(axis, x.ndim))
    if rank not in (1, 2) and not (ord is None and axis is None):
        raise ShapeError(f"a norm is over one axis or two, not {rank}; see linalg.vector_norm")
    rule = _matrix_norm if rank == 2 and ord is not None else _vector_norm
    return _norm(rule, x, 2 if ord is None else ord, axis, keepdims)


@library("linalg.vector_norm")
def vector_norm(x: ArrayLike, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    """The norm of the elements along any axes, taken as one vector."""
    return _norm(_vector_norm, as_tensor(x), ord, axis, keepdims)


@library("linalg.matrix_norm")
def matrix_norm(x: ArrayLike, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """The norm of the matrices along the last two axes."""
    return _norm(_matrix_norm, as_tensor(x), ord, (-2, -1), keepdims)
