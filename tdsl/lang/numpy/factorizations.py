"""The functions of `numpy.linalg` that factorize. LAPACK does all but the small ones."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tdsl.ir.dtypes import COMPLEX128, FLOAT64, INT32, DType, complex_of
from tdsl.ir.errors import DTypeError, TraceError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.ir.graph.nodes import Node, Shape
from tdsl.lang.numpy import elementwise, linalg, small_matrices
from tdsl.lang.numpy.creation import eye
from tdsl.lang.numpy.elementwise import where
from tdsl.lang.numpy.library_calls import Outline, call_library, call_ufunc_loop
from tdsl.lang.numpy.promotion import result_type
from tdsl.lang.numpy.small_matrices import LinAlgError, is_small
from tdsl.lang.numpy.views import moveaxis
from tdsl.lang.tracer.context import DomainError, current, located
from tdsl.lang.tracer.library import library
from tdsl.lang.tracer.primitives import ArrayLike, as_tensor, broadcast, cast, fresh
from tdsl.lang.tracer.shapes import broadcast_shapes, count, describe, equate, extent
from tdsl.lang.tracer.symbolic import number
from tdsl.lang.tracer.tensor import Tensor

_FAILURES = {
    **dict.fromkeys(("solve", "inv"), "Singular matrix"),
    **dict.fromkeys(("eigh", "eigvalsh"), "Eigenvalues did not converge"),
    "cholesky": "Matrix is not positive definite",
    "svd": "SVD did not converge",
}
# What gives the same for a real number and for the complex one that equals it.
_INDIFFERENT = (
    "abs",
    "real",
    "imag",
    "angle",
    "isreal",
    "iscomplex",
    "argsort",
    "argmax",
    "argmin",
)


class EigResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class QRResult(NamedTuple):
    Q: Any
    R: Any


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


class RealOrComplex(Tensor):
    """What NumPy makes real if every imaginary part turns out zero, and complex otherwise."""

    @property
    def node(self) -> Node:
        source = current().source
        if source is None or source.function not in _INDIFFERENT:
            raise located(
                TraceError(
                    "whether the eigenvalues of a real matrix have a real or a complex dtype "
                    "depends on its data. Take abs, .real or .imag of them, use eigh for a "
                    "symmetric matrix, or convert the matrix with astype(complex) first"
                )
            )
        return self._node

    @node.setter
    def node(self, node: Node) -> None:
        self._node, self._seen = node, None

    def __getitem__(self, key: Any) -> Tensor:
        return RealOrComplex(Tensor(self._node)[key].node)

    def astype(self, dtype: Any) -> Any:
        return (Tensor(self._node) if np.dtype(dtype).kind == "c" else fresh(self)).astype(dtype)


def _matrices(a: ArrayLike, square: bool = False) -> Tensor:
    x = as_tensor(a)
    if x.ndim < 2 or (square and not equate(*x.extents[-2:])):
        kind = "square matrices" if square else "matrices"
        raise LinAlgError(f"shape {describe(x.extents)} is not that of {kind}")
    return _inexact(x)


def _inexact(x: Tensor) -> Tensor:
    if x.element.is_float and x.itemsize == 2:
        raise DTypeError(f"{x.dtype} is not supported in linalg; convert it to float32")
    return x if x.element.is_inexact else cast(x, FLOAT64)


def _double(x: Tensor, dtype: DType) -> Tensor:
    """NumPy factorizes in double precision, whatever the dtype."""
    return cast(x, COMPLEX128 if dtype.is_complex else FLOAT64)


def _lapack(
    name: str, inputs: Sequence[Tensor], *results: Outline, loop: str = "", **options: Any
) -> list[Tensor]:
    """`loop` is NumPy's ufunc for it, if one does it all."""

    def natively(*given: Tensor) -> list[Tensor] | None:
        if not loop:
            return None
        kind, batch = result_type(*given), broadcast_shapes(*[x.extents[:-2] for x in given])
        wide = [broadcast(_double(x, kind), (*batch, *x.extents[-2:])) for x in given]
        outlines = [(shape, COMPLEX128 if each.is_complex else FLOAT64) for shape, each in results]
        ufunc = getattr(getattr(np.linalg, "_umath_linalg", None), loop, None)
        failure = (LinAlgError, _FAILURES[name]) if name in _FAILURES else None
        found = call_ufunc_loop(f"numpy.linalg.{name}", ufunc, wide, outlines, failure=failure)
        return found and [cast(x, each) for x, (_, each) in zip(found, results, strict=True)]

    function = getattr(np.linalg, name)
    return call_library(f"numpy.linalg.{name}", function, inputs, results, natively, **options)


def _triangle(UPLO: str) -> str:
    if UPLO.upper() not in ("L", "U"):
        raise DomainError(f"UPLO must be 'L' or 'U', not {UPLO!r}")
    return "lo" if UPLO.upper() == "L" else "up"


def _shorter(x: Tensor) -> Expr:
    return extent(algebra.minimum(*x.extents[-2:]))


@library("linalg.solve")
def solve(a: ArrayLike, b: ArrayLike) -> Tensor:
    """The `x` for which `a @ x` is `b`, a vector or matrices. Raises LinAlgError if singular."""
    a, b = _matrices(a, square=True), _inexact(as_tensor(b))
    if b.ndim == 1:
        return fresh(solve(a, b[:, None])[..., 0])
    if not b.ndim or not equate(a.extents[-1], b.extents[-2]):
        raise LinAlgError(f"shapes {describe(a.extents)} and {describe(b.extents)} do not agree")
    batch, dtype = broadcast_shapes(a.extents[:-2], b.extents[:-2]), result_type(a, b)
    if not is_small(a.extents[-1]):
        return _lapack("solve", [a, b], ((*batch, *b.extents[-2:]), dtype), loop="solve")[0]
    a, b = (broadcast(_double(x, dtype), (*batch, *x.extents[-2:])) for x in (a, b))
    return cast(small_matrices.solve(a, b), dtype)


@library("linalg.inv")
def inv(a: ArrayLike) -> Tensor:
    """The inverse of each matrix. Raises LinAlgError if one is singular."""
    x = _matrices(a, square=True)
    if is_small(x.extents[-1]):
        return solve(x, eye(operator.index(x.shape[-1]), dtype=x.dtype))
    return _lapack("inv", [x], (x.extents, x.element), loop="inv")[0]


@library("linalg.matrix_power")
def matrix_power(a: ArrayLike, n: int) -> Tensor:
    """Each matrix to a whole power, by repeated squaring."""
    x, n = as_tensor(a), operator.index(n)
    if x.ndim < 2 or not equate(*x.extents[-2:]):
        raise LinAlgError(f"shape {describe(x.extents)} is not that of square matrices")
    if n == 0:
        return fresh(broadcast(eye(x.shape[-1], dtype=x.dtype), x.extents))
    squares, n = [x if n > 0 else inv(x)], abs(n)
    while len(squares) < n.bit_length():
        squares.append(squares[-1] @ squares[-1])
    return functools.reduce(operator.matmul, [s for k, s in enumerate(squares) if n >> k & 1])


@library("linalg.det")
def det(a: ArrayLike) -> Tensor:
    """The determinant of each matrix."""
    x = _matrices(a, square=True)
    if not is_small(x.extents[-1]):
        return _lapack("det", [x], (x.extents[:-2], x.element), loop="det")[0]
    pivots = small_matrices.pivots(_double(x, x.element))
    return fresh(cast(functools.reduce(operator.mul, pivots), x.element))


@library("linalg.slogdet")
def slogdet(a: ArrayLike) -> SlogdetResult:
    """The sign of each determinant, and the logarithm of its magnitude."""
    x = _matrices(a, square=True)
    batch, dtype = x.extents[:-2], x.element
    if not is_small(x.extents[-1]):
        return SlogdetResult(
            *_lapack("slogdet", [x], (batch, dtype), (batch, dtype.part), loop="slogdet")
        )
    pivots = small_matrices.pivots(_double(x, dtype))
    sign = functools.reduce(operator.mul, map(elementwise.sign, pivots))
    size = functools.reduce(operator.add, [elementwise.log(abs(each)) for each in pivots])
    return SlogdetResult(cast(sign + 0, dtype), cast(size, dtype.part))


@library("linalg.cholesky")
def cholesky(a: ArrayLike, *, upper: bool = False) -> Tensor:
    """The triangular factor of each matrix. Raises LinAlgError unless it is positive definite."""
    x = _matrices(a, square=True)
    if not is_small(x.extents[-1]):
        loop = "cholesky_up" if upper else "cholesky_lo"
        return _lapack("cholesky", [x], (x.extents, x.element), loop=loop, upper=upper)[0]
    lower = cast(small_matrices.cholesky(_double(x.mT if upper else x, x.element)), x.element)
    return fresh(lower.mT if upper else lower)


@library("linalg.eigh")
def eigh(a: ArrayLike, UPLO: str = "L") -> EigResult:
    """The eigenvalues, ascending, and the eigenvectors of symmetric or Hermitian matrices."""
    x = _matrices(a, square=True)
    results = (x.extents[:-1], x.element.part), (x.extents, x.element)
    return EigResult(*_lapack("eigh", [x], *results, loop=f"eigh_{_triangle(UPLO)}", UPLO=UPLO))


@library("linalg.eigvalsh")
def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    x = _matrices(a, square=True)
    loop = f"eigvalsh_{_triangle(UPLO)}"
    return _lapack("eigvalsh", [x], (x.extents[:-1], x.element.part), loop=loop, UPLO=UPLO)[0]


def _general(name: str, x: Tensor, *shapes: Shape) -> list[Tensor]:
    results = _lapack(name, [x], *[(shape, complex_of(x.element)) for shape in shapes])
    is_certain = x.element.is_complex or np.linalg.eigvals(np.eye(1)).dtype.kind == "c"
    return results if is_certain else [RealOrComplex(each.node) for each in results]


@library("linalg.eig")
def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues and eigenvectors. Of a real matrix, use `abs`, `.real` or `.imag` of them."""
    x = _matrices(a, square=True)
    return EigResult(*_general("eig", x, x.extents[:-1], x.extents))


@library("linalg.eigvals")
def eigvals(a: ArrayLike) -> Tensor:
    """The eigenvalues of `eig`."""
    x = _matrices(a, square=True)
    return _general("eigvals", x, x.extents[:-1])[0]


@library("linalg.qr")
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """An orthonormal and a triangular factor. `mode` is "reduced", "complete", "r" or "raw"."""
    x = _matrices(a)
    *batch, rows, columns = x.extents
    inner = rows if mode == "complete" else _shorter(x)
    pair = [(rows, inner), (inner, columns)]
    shapes = {"reduced": pair, "complete": pair, "r": pair[1:], "raw": [(columns, rows), (inner,)]}
    if mode not in shapes:
        raise DomainError(f"mode must be one of {', '.join(shapes)}, not {mode!r}")
    outlines = [((*batch, *each), x.element) for each in shapes[mode]]  # type: ignore[attr-defined]
    found = _lapack("qr", [x], *outlines, mode=mode)
    return found[0] if mode == "r" else tuple(found) if mode == "raw" else QRResult(*found)


@library("linalg.svd")
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """The singular value decomposition."""
    x = _matrices(a)
    (*batch, rows, columns), inner = x.extents, _shorter(x)
    values = (*batch, inner), x.element.part
    loop = "" if hermitian else "svd" if not compute_uv else "svd_f" if full_matrices else "svd_s"
    if not compute_uv:
        return _lapack("svd", [x], values, loop=loop, compute_uv=False, hermitian=hermitian)[0]
    left = (*batch, rows, rows if full_matrices else inner), x.element
    right = (*batch, columns if full_matrices else inner, columns), x.element
    options = {"full_matrices": full_matrices, "hermitian": hermitian}
    return SVDResult(*_lapack("svd", [x], left, values, right, loop=loop, **options))


@library("linalg.svdvals")
def svdvals(x: ArrayLike) -> Tensor:
    """The singular values, descending."""
    return as_tensor(svd(x, compute_uv=False))


def _tolerance(x: Tensor, rtol: Any) -> Tensor:
    if rtol is None:
        rtol = number(algebra.maximum(*x.extents[-2:])) * float(np.finfo(x.dtype).eps)
    return as_tensor(rtol)[..., None]


@library("linalg.pinv")
def pinv(a: ArrayLike, rcond: Any = None, hermitian: bool = False, *, rtol: Any = ...) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    if rcond is not None and rtol is not ...:
        raise DomainError("pass either rcond or rtol, not both")
    x = _matrices(a)
    relative = _tolerance(x, rcond if rcond is not None else 1e-15 if rtol is ... else rtol)
    left, values, right = svd(x.conj(), full_matrices=False, hermitian=hermitian)
    cutoff = relative * values.max(-1, keepdims=True, initial=0)
    return as_tensor(right.mT @ (where(values > cutoff, 1 / values, 0)[..., None] * left.mT))


@library("linalg.matrix_rank")
def matrix_rank(A: ArrayLike, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    """The number of singular values above `tol`, or above `rtol` times the largest."""
    if tol is not None and rtol is not None:
        raise DomainError("pass either tol or rtol, not both")
    if (x := as_tensor(A)).ndim < 2:
        return x.any().astype(np.int64)
    values = svd(x := _matrices(x), compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return (values > as_tensor(tol)[..., None]).sum(-1)
    return (values > values.max(-1, keepdims=True, initial=0) * _tolerance(x, rtol)).sum(-1)


def _inverse_or_nan(matrices: Any) -> Any:
    """As `inv`, which gives up on a whole batch."""
    try:
        return np.linalg.inv(matrices)
    except np.linalg.LinAlgError:
        is_single = matrices.ndim == 2
        return matrices * np.nan if is_single else np.array(list(map(_inverse_or_nan, matrices)))


@library("linalg.cond")
def cond(x: ArrayLike, p: Any = None) -> Tensor:
    """The condition number under the matrix norm `p`; infinite for a singular matrix."""
    a = _matrices(x, square=p not in (None, 2, -2))
    if ZERO in a.extents[-2:]:
        raise LinAlgError("an empty matrix has no condition number")
    if p in (None, 2, -2):
        values = svdvals(a)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        outline = [(a.extents, a.element)]
        (inverse,) = call_library("numpy.linalg.inv", _inverse_or_nan, [a], outline)
        ratio = linalg.matrix_norm(a, ord=p) * linalg.matrix_norm(inverse, ord=p)
    return where((ratio != ratio) & (a == a).all((-2, -1)), math.inf, ratio)


def _least_squares(a: Any, b: Any, *rcond: Any) -> tuple[Any, ...]:
    solution, residuals, rank, values = np.linalg.lstsq(a, b, *map(float, rcond))
    return solution, residuals if residuals.size else np.zeros(b.shape[1]), rank, values


@library("linalg.lstsq")
def lstsq(a: ArrayLike, b: ArrayLike, rcond: Any = None) -> tuple[Tensor, ...]:
    """The least-squares solution, its squared residuals, the rank and the singular values."""
    a, given = _matrices(a), _inexact(as_tensor(b))
    b = given[:, None] if given.ndim == 1 else given
    if a.ndim != 2 or b.ndim != 2 or not equate(a.extents[0], b.extents[0]):
        raise LinAlgError(
            f"shapes {describe(a.extents)} and {describe(given.extents)} do not agree"
        )
    (rows, columns), dtype = a.shape, result_type(a, b)
    inputs = [a, b] if rcond is None else [a, b, as_tensor(rcond, FLOAT64)]
    outlines = [((a.extents[1], b.extents[1]), dtype), (b.extents[1:], dtype.part), ((), INT32)]
    outlines.append(((_shorter(a),), dtype.part))
    x, residuals, rank, values = call_library(
        "numpy.linalg.lstsq", _least_squares, inputs, outlines
    )
    is_kept = (rank == columns) & (as_tensor(rows) > columns)
    residuals = residuals[broadcast(is_kept, residuals.extents)]
    return fresh(x[:, 0]) if given.ndim == 1 else x, residuals, rank, values


@library("linalg.tensorinv")
def tensorinv(a: ArrayLike, ind: int = 2) -> Tensor:
    """The inverse under `tensordot` over `ind` axes."""
    x = as_tensor(a)
    if ind <= 0:
        raise DomainError(f"ind must be positive, not {ind}")
    inverse = inv(x.reshape(number(count(x.extents[ind:])), -1))
    return fresh(inverse.reshape(*x.shape[ind:], *x.shape[:ind]))


@library("linalg.tensorsolve")
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Tensor:
    """The `x` for which `tensordot(a, x, x.ndim)` is `b`."""
    a, b = as_tensor(a), as_tensor(b)
    a = a if axes is None else moveaxis(a, axes, range(-len(axes), 0))
    side = number(count(a.extents[b.ndim :]))
    if a.size != side * side:
        raise LinAlgError(f"shape {describe(a.extents)} does not make a square matrix")
    return fresh(solve(a.reshape(side, side), b.ravel()).reshape(a.shape[b.ndim :]))
