"""`linalg`, against NumPy."""

import numpy as np
import pytest
from numpy import linalg

import tdsl
from tests.lang.harness import check, compiled, run, sample


def systems(a, b):
    gram = a @ a.conj().mT + np.eye(a.shape[-1], dtype=a.dtype)
    solved = linalg.solve(a, b), linalg.solve(a, b[:, 0]), linalg.inv(a), linalg.matrix_power(a, -2)
    return (
        *solved,
        linalg.det(a),
        linalg.slogdet(a),
        *[linalg.cholesky(gram, upper=u) for u in (False, True)],
    )


@pytest.mark.parametrize("side", [1, 2, 5, 9])
@pytest.mark.parametrize("dtype", ["int64", "float32", "complex128"])
def test_solves(side, dtype):
    a = sample(2, 3, side, side, dtype=dtype) + 11 * np.eye(side, dtype=dtype)[::-1]
    check(systems, a, sample(side, 2, dtype=dtype), rtol=1e-4 if dtype == "float32" else 1e-10)


@pytest.mark.parametrize("side", [3, 10])
def test_solves_in_machine_code(side):
    def f(a, b):
        return linalg.solve(a, b) + linalg.det(a)[:, None, None]

    a, b = sample(20, side, side) / 4, sample(20, side, 1)
    compiled(f, a, b, rtol=1e-10)
    calls = ("numpy.linalg.solve", "numpy.linalg.det") * (side > 8)
    assert tdsl.op(f).compile(a, b).library_calls == calls


@pytest.mark.parametrize("side", [2, 10])
@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky])
def test_a_singular_matrix_raises(function, side):
    a = np.stack([np.eye(side), np.ones((side, side))])
    with pytest.raises(linalg.LinAlgError):
        tdsl.op(lambda a: function(a))(a)
    check(lambda a: (linalg.det(a), linalg.slogdet(a), linalg.cond(a, 1)), a)


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 4)])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_decompositions(shape, dtype):
    def f(a):
        square = a[..., :3, :3]
        return (
            *(linalg.svd(a), linalg.svd(a, False).Vh, linalg.svdvals(a), linalg.pinv(a)),
            *(linalg.qr(a), linalg.qr(a, "complete").Q, linalg.qr(a, "r"), linalg.qr(a, "raw")),
            *(linalg.eigh(square), linalg.eigvalsh(square, "U"), abs(linalg.eigvals(square))),
            *(linalg.eig(square).eigenvectors[..., 0].real, linalg.matrix_rank(a), linalg.cond(a)),
            *(linalg.matrix_norm(a, ord=order) for order in (2, -2, "nuc")),
        )

    (check if shape[0] == 2 else compiled)(f, sample(*shape, dtype=dtype), rtol=1e-5)


def test_least_squares():
    def f(a, b):
        return linalg.lstsq(a, b), np.polyfit(a[:, 0], b, 2), np.polyfit(b, a, 1, w=b * b, cov=True)

    op, a = tdsl.op(f), sample(8, 3)
    for matrix in (a, a[:, [0, 1, 1]].copy()):
        check(f, matrix, sample(8), rtol=1e-9, runner=op)


def test_tensors():
    def f(a):
        return linalg.tensorinv(a), linalg.tensorsolve(a, a[..., 0] + 1)

    check(f, sample(2, 3, 6), rtol=1e-10)


def test_eigenvalues_whose_dtype_depends_on_data_are_refused():
    if linalg.eigvals(np.eye(2)).dtype.kind != "c":
        with pytest.raises(tdsl.TraceError, match="real or a complex dtype"):
            run(lambda a: linalg.eigvals(a) + 1, sample(3, 3))
    check(lambda a: linalg.eigvals(a.astype(complex)), sample(3, 3))


def test_a_tall_matrix_times_a_vector_and_back():
    def f(w, x, y):
        z = x @ w
        return np.mean(np.logaddexp(0, z) - y * z), x.T @ (np.tanh(z) - y) / len(y)

    arguments = sample(20), sample(100_000, 20), sample(100_000)
    compiled(f, *arguments, rtol=1e-10)
