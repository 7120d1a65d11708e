"""NumPy's compiled loops, called without Python and with their rows spread over the pool."""

import numpy as np
import pytest

import tdsl
from tests.lang.harness import assert_same, sample

special = pytest.importorskip("scipy.special")


def natively(function, *args, rtol=0.0):
    op = tdsl.op(function)
    loops = op.compile(*args).ir("loops")
    assert "foreign(" in loops and "call(" not in loops
    assert_same(op(*args), function(*args), rtol)
    return op


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint64", "float16", "float64"])
def test_sorts_leave_ties_where_numpy_does(dtype):
    def f(x):
        return np.sort(x), np.argsort(x[::-1], 1), np.argsort(x[:, ::2], kind="stable")

    natively(f, sample(3, 200, 70).round().astype(int).astype(dtype))


def test_a_sort_of_a_length_from_data_may_be_empty():
    op = natively(lambda x, low: np.sort(x[x > low]), sample(500), 0.0)
    assert op(sample(500), 99.0).shape == (0,)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-4), ("float64", 1e-12)])
def test_transforms_along_any_axis_of_any_view(dtype, rtol):
    def f(x):
        half = np.fft.rfft2(x[::-1, :, ::2], norm="ortho")
        return np.fft.irfft(half, 77, 1), np.fft.ihfft(x, 51, 0), np.fft.fft(x + 1j * x)

    natively(f, sample(5, 37, 80, dtype=dtype), rtol=rtol)


def test_bits_do_not_depend_on_the_threads():
    op, x, threads = tdsl.op(lambda x: np.fft.fft(x)), sample(203, 100), tdsl.get_num_threads()
    try:
        tdsl.set_num_threads(1)
        alone = op(x)
        tdsl.set_num_threads(3)
        assert_same(op(x), alone)
    finally:
        tdsl.set_num_threads(threads)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_batches_of_factorizations(dtype):
    def f(a, b):
        values = np.linalg.eigh(a, "U")[0]
        return np.linalg.solve(a, b), values, np.linalg.svd(a[..., :4]), np.linalg.slogdet(a.mT)

    natively(f, sample(3, 20, 10, 10, dtype=dtype), sample(20, 10, 2, dtype=dtype), rtol=1e-5)


def test_one_singular_matrix_among_many_raises_and_nan_does_not():
    a = sample(300, 10, 10)
    a[7, 0, 0] = np.nan
    op = natively(lambda a: np.linalg.inv(a), a, rtol=1e-9)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        op(np.concatenate([a[1:], np.zeros((1, 10, 10))]))
    assert_same(op(a), np.linalg.inv(a), 1e-9)


def test_a_batch_from_data_in_a_loop():
    def f(x, steps):
        for _ in range(steps):
            x = x + np.fft.ifft(x[x[:, 0] > steps]).real.sum(0) / 100
        return x

    op = natively(f, sample(40, 50), 3, rtol=1e-12)
    assert_same(op(sample(40, 50), 30), sample(40, 50))


def test_a_foreign_ufunc_runs_on_strided_computed_and_broadcast_operands():
    def f(x, n):
        return special.jv(n[:, None], x[::-1, ::2]) + special.betaln(abs(x[:, :600]) + 1, 2.0)

    natively(f, sample(3, 1200), np.arange(3.0), rtol=1e-14)
