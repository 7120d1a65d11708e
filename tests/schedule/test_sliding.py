"""Chained stencils whose stages take turns, a row each."""

import numpy as np
import pytest

import tdsl


def cross(u):
    return u[1:-1, 1:-1] * 3 + u[2:, 1:-1] - u[:-2, 1:-1] + u[1:-1, 2:] * 2 - u[1:-1, :-2]


def chain(u):
    return cross(cross(cross(u)))


def near_and_far_readers(u):
    first = cross(u)
    second = cross(first)
    return cross(second) + first[:-4, 4:] - first[4:, :-4] * second[2:, 2:]


def reduced_rows(u):
    return cross(cross(u)).sum(1)


def batched(u):
    return chain(u.transpose(1, 2, 0)).transpose(2, 0, 1)


def in_place(u):
    out = u[2:-2, 2:-2].copy()
    out -= cross(cross(u))
    return out


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (chain, (301, 517)),
        (chain, (9, 70_001)),
        (chain, (80, 130, 3)),
        (chain, (40, 31, 50)),
        (near_and_far_readers, (200, 400)),
        (reduced_rows, (200, 400)),
        (batched, (3, 90, 300)),
        (in_place, (200, 400)),
    ],
)
def test_against_numpy(function, shape):
    op, random = tdsl.op(function), np.random.default_rng(0)
    for extra in (0, 5):
        u = random.integers(-9, 9, (shape[0] + extra, *shape[1:])).astype(np.float32)
        np.testing.assert_array_equal(op(u), function(u), strict=True)


def test_only_a_few_rows_are_kept():
    program = tdsl.op(chain).compile(np.zeros((2000, 1000), np.float32))
    assert "in turn" in program.ir("scheduled")
    assert program.kernels[0].local_bytes < 8 * 4000
