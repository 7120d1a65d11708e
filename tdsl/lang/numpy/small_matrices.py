"""Gaussian elimination and Cholesky's method, written out for many small matrices at once.

The rows and columns come first here and the batch last, so that vectors run across matrices.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from tdsl.ir.errors import ShapeError
from tdsl.ir.expr.expression import ONE, Expr, constant
from tdsl.lang.numpy.elementwise import sqrt, where
from tdsl.lang.numpy.joining import stack
from tdsl.lang.numpy.views import moveaxis
from tdsl.lang.tracer.context import add_check, decide
from tdsl.lang.tracer.primitives import as_tensor, fresh, iota, reindex
from tdsl.lang.tracer.tensor import Tensor

_LARGEST = 8  # the code grows with the square of the side


class LinAlgError(ShapeError, np.linalg.LinAlgError):
    """A matrix that the factorization is not defined for."""


def is_small(side: Expr) -> bool:
    return not side.is_dynamic and decide((side > 0) & (side <= _LARGEST))


def _size(x: Tensor) -> Any:
    """What LAPACK chooses a pivot by."""
    return abs(x.real) + abs(x.imag) if x.element.is_complex else abs(x)


def _eliminate(a: Tensor, b: Tensor | None) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """With partial pivoting: the rows of U from its diagonal on, those of b, and the parity."""
    blocks = [moveaxis(each, (-2, -1), (0, 1)) for each in (a, b) if each is not None]
    done: list[list[Tensor]] = []
    is_odd = as_tensor(False)
    for remaining in range(operator.index(a.shape[-1]), 0, -1):
        chosen, size = as_tensor(0), _size(blocks[0][0, 0])
        top = [each[0] for each in blocks]
        for row in range(1, remaining):
            is_larger = _size(blocks[0][row, 0]) > size
            chosen, size = (
                where(is_larger, row, chosen),
                where(is_larger, _size(blocks[0][row, 0]), size),
            )
        for row in range(1, remaining):
            top = [where(chosen == row, x[row], old) for x, old in zip(blocks, top, strict=True)]
        done.append(top)
        if remaining > 1:
            is_odd = is_odd ^ (chosen != 0)
            rows = iota((constant(remaining - 1), *[ONE] * (a.ndim - 1)), lambda i, *_: i + 1)
            blocks = [where(rows == chosen, each[:1], each[1:]) for each in blocks]
            factors = blocks[0][:, :1] * where(top[0][0] == 0, 0, 1 / top[0][0])
            blocks = [each - factors * row for each, row in zip(blocks, top, strict=True)]
            blocks[0] = blocks[0][:, 1:]
    return [each[0] for each in done], [each[-1] for each in done], is_odd


def pivots(a: Tensor) -> list[Tensor]:
    """Numbers whose product is the determinant."""
    upper, _, is_odd = _eliminate(a, None)
    return [where(is_odd, -upper[0][0], upper[0][0]), *(row[0] for row in upper[1:])]


def solve(a: Tensor, b: Tensor) -> Tensor:
    """The operands have one batch shape, and `b` holds columns."""
    solution, diagonal = unchecked_solve(a, b)
    is_singular = functools.reduce(operator.or_, [each == 0 for each in diagonal])
    add_check(is_singular.any().node, LinAlgError, "Singular matrix")
    return solution


def unchecked_solve(a: Tensor, b: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Also gives the diagonal of U, where a zero means that the matrix is singular."""
    upper, sides, _ = _eliminate(a, b)
    known: list[Tensor] = []
    for row, side in zip(upper[::-1], sides[::-1], strict=True):
        for column in range(len(known), 0, -1):
            side = side - row[column] * known[column - 1]
        known.insert(0, side / row[0])
    return stack([moveaxis(each, 0, -1) for each in known], -2), [row[0] for row in upper]


def cholesky(a: Tensor) -> Tensor:
    """Only the lower triangle is read."""
    lower, corners = unchecked_cholesky(a)
    failed = functools.reduce(operator.or_, [each <= 0 for each in corners])
    add_check(failed.any().node, LinAlgError, "Matrix is not positive definite")
    return lower


def unchecked_cholesky(a: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Also gives the squares of the diagonal, which are positive if the matrix is definite."""
    block, side = moveaxis(a, (-2, -1), (0, 1)), operator.index(a.shape[-1])
    columns, corners = [], []
    for done in range(side):
        corners.append(block[0, 0].real)
        root = sqrt(corners[-1])
        is_first = iota((block.extents[0], *[ONE] * (a.ndim - 2)), lambda i, *_: i.equals(0))
        column = where(is_first, root, block[:, 0] / root)
        block = block[1:, 1:] - column[1:, None] * column[1:].conj()
        padded = reindex(
            column,
            "pad",
            a.extents[:-1],
            lambda *at, done=done: (at[-1] - done, *at[:-1]),
            mask=lambda *at, done=done: at[-1] >= done,
            fill=constant(0, a.element),
        )
        columns.append(padded)
    return fresh(stack(columns, -1)), corners
