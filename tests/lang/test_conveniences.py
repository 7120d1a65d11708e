"""The rest of NumPy's functions, against NumPy."""

import sys

import numpy as np
import pytest

import tdsl
from tests.lang.harness import check, compiled, sample

X, K = sample(4, 6), np.array([3, 0, -1, 3])
EDGES = np.array([0.0, -0.0, 5e-324, -1e-310, 0.75, -3.5, 1e308, np.inf, -np.inf, np.nan])


def put(x, k):
    np.put(x.T, k, [1, 2, 3])
    x.put(30, 9, mode="wrap")


CASES = {
    "block": lambda x, k: (np.block([[x, x[:, :1]], [k, 1, x[0, :2]]]), np.block([x[0], 2])),
    "insert": lambda x, k: (np.insert(x, 2, 9), np.insert(x, -1, k, 1), np.insert(x, 1, x[:2], 0)),
    "inserts": lambda x, k: (
        np.insert(x, k, x, 0),
        np.insert(k, [1], [7, 8]),
        np.insert(x, k[0], k, 1),
    ),
    "resize": lambda x, k: (np.resize(x, (5, 7)), np.rollaxis(x[None], 2, 1), np.diagflat(k, 1)),
    "put": put,
    "vectors": lambda x, k: (np.ediff1d(x, 1, k), np.unwrap(x * 2), np.unwrap(k, period=4)),
    "layouts": lambda x, k: (np.array_equiv(x, x[:1]), np.array_equiv(x, k)),
    "ix_": lambda x, k: (x[np.ix_(k, k + 1)], x[np.ix_(k > 0, k)]),
    "piecewise": lambda x, k: np.piecewise(x, [x < 0, x > 3], [np.abs, 7, lambda y: y - y.mean()]),
    "over": lambda x, k: np.apply_over_axes(np.sum, x, [0, 1]),
    "spaces": lambda x, k: (np.logspace(x[0], 1, 3), np.geomspace(abs(x[0]), 9, 4, axis=1)),
    "polynomials": lambda x, k: (np.polyadd(x[0], k), np.polysub(k, x[0]), np.polyder(k, 2)),
    "integrals": lambda x, k: (np.polyint(k, 2, [1, 2]), np.vander(k), np.vander(x[0], 3, True)),
    "bits": lambda x, k: (
        np.packbits(x > 0, 1),
        np.unpackbits(k.astype("B"), count=-3, bitorder="little"),
    ),
    "complex": lambda x, k: (np.iscomplex(k * 1j), np.isreal(x), np.sort_complex(k)),
    "logaddexp2": lambda x, k: np.logaddexp2(x, x[0]),
}


@pytest.mark.parametrize("name", CASES)
def test_against_numpy(name):
    check(CASES[name], X, K, rtol=1e-13)


def test_grids_of_other_sizes_share_a_program():
    def f(x, h):
        n, m = x.shape
        i, j = np.ogrid[:n, 1 : m + 1]
        return (
            *(
                x * i - j,
                np.mgrid[:n, -1:h:5j],
                np.mgrid[0:h:0.25],
                np.indices(x.shape, sparse=True),
            ),
            *(
                np.fromfunction(lambda i, j: i * j, x.shape),
                np.asfortranarray(x),
                np.indices((n, 2)),
            ),
        )

    op = tdsl.op(f)
    for shape, h in (((4, 6), 2.0), ((9, 11), 3.1), ((12, 10), 2.6)):
        compiles = op.cache_info().compiles
        check(f, sample(*shape), h, rtol=1e-15, runner=op)
    assert op.cache_info().compiles == compiles


def test_other_array_types_get_their_turn():
    class Other:
        def __array_ufunc__(self, ufunc, method, *inputs):
            return inputs[0] * 2

        def __array_function__(self, function, types, args, kwargs):
            return args[0] * 3

    other = Other()
    compiled(lambda x: (np.add(x, other), x - other, np.dot(x, other)), X)


def test_apply_along_axis():
    def f(x):
        rows = np.apply_along_axis(lambda row, n: row[:n, None] * row.sum(), 0, x, 2)
        return rows, np.apply_along_axis(np.linalg.norm, 1, x)

    compiled(f, sample(3, 4, 5), rtol=1e-13)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_exponents(dtype):
    def f(x):
        powers = np.array([[0], [3], [-20], [1100], [-1074], [5000]])
        return np.frexp(x), np.modf(x), np.spacing(x), np.ldexp(x, powers)

    with np.errstate(all="ignore"):
        x = EDGES.astype(dtype)
        # C leaves the exponent of an infinity or a NaN open, and Microsoft's is -1.
        check(f, x[np.isfinite(x)] if sys.platform == "win32" else x)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64"])
def test_integers(dtype):
    def f(k):
        return np.gcd(k, k[:, None]), np.lcm(k, 6), np.bitwise_count(k)

    compiled(f, np.array([0, 1, 12, -18, 127, -128, 35]).astype(dtype))
