"""NumPy's and SciPy's objects and plain Python functions, given an op's data."""

import math

import numpy as np
import pytest
from numpy import polynomial
from numpy.lib.stride_tricks import as_strided

import tdsl
from tests.lang.harness import check, compiled, sample

sparse = pytest.importorskip("scipy.sparse")
special = pytest.importorskip("scipy.special")

V, W, M = sample(12), abs(sample(13)[1:]) + 0.1, sample(6, 4)
K = np.arange(12) * 7 % 5


def ramp(x, top=2.0):
    if x < 0:
        return 0
    return min(math.sqrt(x), top)


typed_ramp = np.vectorize(ramp, otypes=[np.float32], excluded={"top"})


def test_vectorize_is_a_loop():
    compiled(lambda m: typed_ramp(m, top=1.5) + np.vectorize(math.hypot)(m, m[0]), M, rtol=1e-15)


def test_vectorize_says_when_the_first_result_would_truncate_the_others():
    op = tdsl.op(lambda x: np.vectorize(ramp)(x))
    assert op(np.array([2.25, -1])).tolist() == [1.5, 0]
    with pytest.raises(tdsl.DTypeError, match="otypes"):
        op(np.array([-1, 2.25]))


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_products_with_a_sparse_matrix(kind):
    def f(a, x, m):
        return a @ x[: a.shape[1]], a.T @ m, m.T @ a, a.dot(m[:4])

    op = tdsl.op(f)
    for low in (1, 3, 99):
        check(f, kind(M * (low < M)), V, M, rtol=1e-14, runner=op)


def test_a_sparse_matrix_with_wrong_rows_is_refused():
    a = sparse.csr_array(M)
    a.indptr[2] = 99
    with pytest.raises(tdsl.BoundsError, match="indptr"):
        tdsl.op(lambda a, x: a @ x)(a, V[:4])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_generated_special_functions(dtype):
    def f(x):
        unary = special.ndtr, special.logit, special.log_expit, special.entr
        return [*(each(x) for each in unary), special.xlogy(x, x[:, None]), special.xlog1py(x, x)]

    ends = [0, 1, -1, 1e-9, 1e-40, 0.5, 0.5001, 0.999, -9, 50, np.inf, -np.inf, np.nan]
    x, op = np.r_[ends, V / 4].astype(dtype), tdsl.op(f)
    assert op.compile(x).library_calls == ()
    for got, wanted in zip(op(x), f(x), strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, 200 * np.finfo(dtype).eps, np.finfo(dtype).tiny)


def add_to_diagonal(m):
    m.flat[::5] += 1
    m.T.flat[1:3] = m.flat[7]


@pytest.mark.parametrize(
    "function",
    [
        lambda v, w, m, k: np.gradient(m, np.cumsum(w[:6]), 0.5, edge_order=2),
        lambda v, w, m, k: np.interp(v, w, v, period=3),
        lambda v, w, m, k: np.cov(m, fweights=k[:4] + 1, aweights=w[:4]),
        lambda v, w, m, k: (np.average(m, 0, w[:6], True), np.average(m, 1, returned=True)),
        lambda v, w, m, k: (np.bitwise_xor.reduce(k), np.hypot.reduce(m, 1, keepdims=True)),
        lambda v, w, m, k: (np.subtract.reduce(m), np.logaddexp.accumulate(m, 1)),
        lambda v, w, m, k: (np.maximum.reduce([v, w]), np.exp([v[0], 1])),
        lambda v, w, m, k: as_strided(v[::2], (4, 3), v[::2].strides * 2),
        lambda v, w, m, k: as_strided(m, (3, 2, 2, 2), (2 * m.strides[0], 16, *m.strides)),
        lambda v, w, m, k: add_to_diagonal(m),
        lambda v, w, m, k: polynomial.chebyshev.chebval(v, m[:3]),
        lambda v, w, m, k: polynomial.polynomial.polyfit(v, w, 2),
        lambda v, w, m, k: (special.comb(k + 5, 2), special.polygamma(1, w)),
    ],
)
def test_less_common_spellings(function):
    check(function, V, W, M, K, rtol=1e-10)


def test_as_strided_stays_inside_its_array():
    with pytest.raises(tdsl.BoundsError, match="beyond"):
        tdsl.op(lambda v: as_strided(v, (11, 3), v.strides * 2))(V)
