"""Derivatives of what leaves the compiler: sorts, FFTs, LAPACK, SciPy and callbacks."""

import numpy as np
import pytest
from numpy import linalg
from numpy.testing import assert_allclose

import tdsl
from tdsl.lang.transforms import rules
from tests.transforms.harness import check_batching, check_derivatives, interpreted, normal


def positive(a):
    return a @ a.conj().T + np.eye(len(a))


def rebuilt(u, values, vh):
    return (u * np.sin(values)) @ vh


def mixed(z):
    return (z * (0.6 + 0.8j)).real


MATRICES = {
    "solve": lambda a: linalg.solve(a[:, 1:], a[:, 0]),
    "inv": lambda a: linalg.inv(a[:, 1:]),
    "det": lambda a: linalg.det(a[:, 1:]),
    "slogdet": lambda a: np.multiply(*linalg.slogdet(a[:, 1:])),
    "cholesky": lambda a: linalg.cholesky(positive(a)) + linalg.cholesky(positive(a), upper=True),
    "eigh": lambda a: rebuilt((e := linalg.eigh(positive(a)))[1], e[0], e[1].conj().T),
    "eigvalsh": lambda a: linalg.eigvalsh(positive(a)),
    "svd": lambda a: rebuilt(*linalg.svd(a, False)) + rebuilt(*linalg.svd(a.T, False)).T,
    "singular values": lambda a: linalg.svd(a)[1] + linalg.norm(a, 2),
    "qr": lambda a: (f := linalg.qr(a.T))[0] + f[1][0],
    "pinv": linalg.pinv,
}


@pytest.mark.parametrize("name", MATRICES)
def test_factorizations(name):
    def f(x, y):
        return mixed(MATRICES[name](x + 1j * y))

    check_derivatives(MATRICES[name], *normal((2, 3)), run=interpreted)
    if name not in ("eigvalsh", "singular values", "pinv"):  # these use the rules of the others
        check_derivatives(f, *normal((9, 10), (9, 10)), run=interpreted)


def test_the_determinant_of_a_singular_matrix():
    assert_allclose(
        tdsl.grad(linalg.det)(np.array([[0.0, 2], [0, 3]])), [[3, 0], [-2, 0]], atol=1e-14
    )


def test_the_hessian_of_a_determinant():
    (found,) = interpreted(lambda a: [tdsl.hessian(linalg.det)(a)], np.eye(2))
    assert_allclose(found.reshape(4, 4), np.diag([1, -1, -1, 1])[::-1], atol=1e-14)


def test_second_derivatives_of_a_solve():
    a, b = normal((9, 9), (9,))

    def slope(a):
        return tdsl.grad(lambda a: np.sum(linalg.solve(a, b) ** 2))(a)

    def by_hand(a):
        return -2 * np.outer(linalg.solve(a.T, x := linalg.solve(a, b)), x)

    check_derivatives(slope, a, run=interpreted, oracle=by_hand)


OTHERS = {
    "top_k": lambda x: tdsl.top_k(x, 3)[0].sum(1) + tdsl.top_k(x, 12)[0].sum(1),
    "fft": lambda x: np.fft.fft(x, 37) + np.fft.ifft(x * 1j, 37, norm="ortho"),
    "rfft": lambda x: np.fft.rfft(x, 45) + np.fft.ihfft(x, 44),
    "irfft": lambda x: np.fft.irfft(x + 1j * x[::-1], 41) + np.fft.hfft(x * (1 + 2j), 90)[:, :41],
    "fft2": lambda x: np.fft.irfft2(np.fft.rfft2(x, (4, 40)) ** 2) + np.fft.fft2(x)[0],
    "short fft": lambda x: np.fft.rfft(x[:, :6]),
    "sort": lambda x: np.sort(x) + np.sort(x, 0),
    "partition": lambda x: np.partition(x, 7)[:, 7] + np.median(x, 1) + np.quantile(x, 0.3),
    "mask": lambda x: x[x > 0].cumsum()[-1] * x[0],
}


@pytest.mark.parametrize("name", OTHERS)
def test_transforms_and_sorts(name):
    def f(x):
        return mixed(OTHERS[name](x))

    check_derivatives(f, *normal((3, 40)), run=interpreted)
    check_batching(f, *normal((3, 40)), run=interpreted)


@pytest.mark.parametrize("name", rules._SPECIAL)
def test_special_functions(name):
    ufunc = getattr(pytest.importorskip("scipy.special._ufuncs"), name)
    x, y = np.random.default_rng(0).uniform(0.2, 0.8, (2, 3))
    if name in ("_zeta", "gammainc", "gammaincc", "jv", "yv", "iv", "kv"):
        check_derivatives(lambda x: ufunc(2.5, x), x, run=interpreted)
        with pytest.raises(tdsl.TraceError, match="has no derivative"):
            tdsl.grad(lambda order: ufunc(order, 0.5))(2.5)
    else:
        check_derivatives(lambda *x: ufunc(*x), *(x, y)[: ufunc.nin], run=interpreted)


def test_a_callback_needs_a_rule_and_runs_once():
    seen = []

    def cube(x):
        return tdsl.callback(lambda a: a**3, x, x)

    def f(x):
        for _ in range(20):
            tdsl.callback(lambda a: seen.append(a), None, x)
            x = np.sin(ruled(x)) + 0.5
        return x

    ruled = tdsl.custom_vjp(cube)
    ruled.defvjp(lambda x: (cube(x), x), lambda x, g: (g * tdsl.callback(np.square, x, x) * 3,))
    slope = tdsl.grad(f)(0.3)
    assert len(seen) == 20
    assert_allclose(slope, np.prod([3 * x**2 * np.cos(x**3) for x in seen]))
    for call in (lambda: tdsl.grad(cube)(0.3), lambda: tdsl.jvp(cube, (0.3,), (1.0,))):
        with pytest.raises(tdsl.TraceError, match="callback has no derivative"):
            call()
    with pytest.raises(tdsl.TraceError, match="eigvals has no derivative"):
        tdsl.grad(lambda a: abs(linalg.eigvals(a)).sum())(np.eye(2))


def test_each_trip_keeps_its_draws_and_no_slice_shares_one():
    def noisy(x):
        return x * rng.normal()

    def walk(x):
        for _ in range(30):
            x = noisy(x)
        return x

    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    assert_allclose(tdsl.grad(walk)(1.0), twin.normal(size=30).prod())
    with pytest.raises(tdsl.TraceError, match="Draw enough beforehand"):
        tdsl.vmap(noisy)(np.ones(4))
