"""Sorts, FFTs and factorizations that are small enough to be generated, and so to fuse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

import tdsl
from tdsl import Tensor
from tdsl.lang.numpy import ordering, small_matrices
from tdsl.pytorch.lowerings.table import lowers

# Up to these sizes tdsl's functions call no library.
_LONGEST, _MOST_PICKED, _LARGEST_SIDE = 32, 8, 8
# NumPy's names for PyTorch's three scalings, which are the same in both directions.
_NORMS = "backward", "ortho", "forward"


def _within(most: int, *lengths: Any) -> bool:
    return all(statically_known_true(n > 0) and statically_known_true(n <= most) for n in lengths)


def _is_short(x: Any, dim: int = -1, *_: Any, **options: Any) -> bool:
    return x.ndim > 0 and _within(_LONGEST, x.shape[dim])


@lowers("sort.default sort.stable", when=_is_short, is_basic=False)
def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Tensor]:
    positions = tdsl.argsort(x, dim, descending=descending)
    return [ordering.gather(x, positions, dim), positions]


def _picks_few(x: Any, k: Any, dim: int = -1, largest: bool = True, ordered: bool = True) -> bool:
    """Integers often tie, and only eager mode's routine breaks ties as it does."""
    return x.ndim > 0 and x.is_floating_point() and ordered and _within(_MOST_PICKED, k)


@lowers("topk", when=_picks_few, is_basic=False)
def top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    return tdsl.top_k(x, k, dim, largest=largest)


def _has_few_points(x: Any, dims: Sequence[int], norm: int, last: Any) -> bool:
    lengths = [x.shape[k] for k in dims] + ([] if isinstance(last, bool) else [last])
    is_plain = all(isinstance(k, int) for k in dims) and x.dtype.to_real().itemsize >= 4
    return is_plain and _within(_LONGEST, *lengths)


@lowers("_fft_c2c", when=_has_few_points, is_basic=False)
def fft(x: Tensor, dims: Sequence[int], norm: int, forward: bool) -> Tensor:
    transform = tdsl.fft.fftn if forward else tdsl.fft.ifftn
    return transform(x, None, dims, _NORMS[norm if forward else 2 - norm])


@lowers("_fft_r2c", when=_has_few_points, is_basic=False)
def fft_of_reals(x: Tensor, dims: Sequence[int], norm: int, onesided: bool) -> Tensor:
    return (tdsl.fft.rfftn if onesided else tdsl.fft.fftn)(x, None, dims, _NORMS[norm])


@lowers("_fft_c2r", when=_has_few_points, is_basic=False)
def fft_to_reals(x: Tensor, dims: Sequence[int], norm: int, last: int) -> Tensor:
    return tdsl.fft.irfftn(x, [-1] * (len(dims) - 1) + [last], dims, _NORMS[2 - norm])


def _is_small(x: Any, *_: Any, check_errors: bool = False, **options: Any) -> bool:
    """A single matrix is not worth the compile."""
    is_batch = x.ndim > 2 and x.dtype.to_real().itemsize >= 4
    return is_batch and not check_errors and _within(_LARGEST_SIDE, x.shape[-1])


def _first_failure(failures: Sequence[Tensor]) -> Tensor:
    """LAPACK's `info`: the step that failed, counted from 1, or else 0."""
    first: Any = 0
    for step, fails in reversed(list(enumerate(failures, 1))):
        first = tdsl.where(fails, step, first)
    return first


lowers("_linalg_det", when=_is_small, gives=(0,), is_basic=False)(lambda x: [tdsl.linalg.det(x)])
lowers("_linalg_slogdet", when=_is_small, gives=(0, 1), is_basic=False)(tdsl.linalg.slogdet)


@lowers("linalg_cholesky_ex", when=_is_small, is_basic=False)
def cholesky(x: Tensor, *, upper: bool = False, check_errors: bool = False) -> list[Tensor]:
    lower, corners = small_matrices.unchecked_cholesky(x.mT if upper else x)
    return [lower.mT if upper else lower, _first_failure([~(each > 0) for each in corners])]


@lowers("linalg_inv_ex", when=_is_small, is_basic=False)
def inverse(x: Tensor, *, check_errors: bool = False) -> list[Tensor]:
    return _solved(x, tdsl.broadcast_to(tdsl.eye(x.shape[-1], dtype=x.dtype), x.shape))


def _solved(a: Tensor, b: Tensor) -> list[Tensor]:
    solution, diagonal = small_matrices.unchecked_solve(a, b)
    return [solution, _first_failure([each == 0 for each in diagonal])]


def _is_small_system(a: Any, b: Any, *, left: bool = True, **options: Any) -> bool:
    """With one right-hand side, or one matrix of them, for each matrix."""
    batch = b.shape[: a.ndim - 2] if b.ndim in (a.ndim - 1, a.ndim) else ()
    return (
        left
        and str(batch) == str(a.shape[:-2])
        and _is_small(a, **options)
        and (b.ndim == a.ndim or statically_known_true(b.shape[-1] == a.shape[-1]))
    )


@lowers("_linalg_solve_ex", when=_is_small_system, gives=(0, 3), is_basic=False)
def solve(a: Tensor, b: Tensor, **options: Any) -> list[Tensor | None]:
    solution, info = _solved(a, b if b.ndim == a.ndim else b[..., None])
    return [solution.reshape(b.shape), None, None, info]
