"""Complex numbers, against NumPy."""

import itertools
import sys

import numpy as np
import pytest

import tdsl
from tests.lang.harness import check, compiled, run, sample

Z, W = sample(5, 6, dtype="complex128"), sample(6, 5, dtype="complex128").T.copy()[::-1] * 0.3j
NAMES = (
    "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan "
    "arcsinh arccosh arctanh reciprocal square sign abs angle conj negative rint"
)
UNARY = NAMES.split()
# NumPy's own formulas for these are not C99's, and give NaN for more arguments.
WITHOUT_SPECIAL_CASES = ("expm1", "log1p", "exp2", "log2", "log10", "square")


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_number(name):
    function = getattr(np, name)
    scales = np.array([1e-3, 0.2, 1, 30])[:, None, None]
    check(lambda z: function(z) / abs(function(z + 1e-9) + 1e-9), Z * scales, rtol=1e-12)
    check(function, Z.astype("complex64"), rtol=2e-5)


@pytest.mark.parametrize("name", sorted(set(UNARY) - set(WITHOUT_SPECIAL_CASES)))
def test_zeros_infinities_and_branch_cuts(name):
    values = [0.0, 1e-200, 0.5, 1.0, 2.0, 700.0, 1e200, np.inf, np.nan]
    values += [-each for each in values]
    z = np.array([complex(*pair) for pair in itertools.product(values, values)])
    if sys.platform == "win32":  # NumPy has Microsoft's functions there, which stray from C99's
        z = z[abs(z) < 3]
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(z)
    got = run(getattr(np, name), z)
    for part in (np.real, np.imag):
        is_free = np.isnan(z) | np.isnan(wanted)  # C99 leaves signs open there
        a, b = (np.where(is_free, abs(part(x)), part(x)) for x in (got, wanted))
        np.testing.assert_allclose(a, b, rtol=1e-13, atol=1e-300)
        assert (np.signbit(a) == np.signbit(b)).all()


CASES = {
    "arithmetic": lambda z, w: (z + w, z - 2, z * w, z / w, 1j / z, z * w.real, z / 0, -z),
    "powers": lambda z, w: (z**2, z**-3, z**0, z**0.5, z**1.5, z**w, 2**w, z ** np.rint(w.real)),
    "order": lambda z, w: (z < w, z.round() >= w.round(), z == z, np.maximum(z, w), np.fmin(z, w)),
    "tests": lambda z, w: (np.isnan(z / 0 * 0), np.isinf(z / 0), np.isfinite(w), np.isclose(z, w)),
    "truth": lambda z, w: (
        z.astype(bool),
        np.where(z.round(-1), z, 1),
        z.any(),
        np.count_nonzero(z),
    ),
    "sums": lambda z, w: (z.sum(0), z.mean(), z.var(1), z.std(ddof=1), z.cumsum(1), np.nansum(z)),
    "products": lambda z, w: (
        w.prod(),
        w.prod(1),
        w[:0].prod(0),
        w.cumprod(1),
        z[w.real > 0].prod(),
    ),
    "extremes": lambda z, w: (z.round(-1).max(0), z.min(), z.round(-1).argmax(1), z.argmin()),
    "matrices": lambda z, w: (z @ w.T, z.real @ w.T, z[0] @ w[0].real, np.einsum("ij,ij->j", z, w)),
    "conjugating": lambda z, w: (np.vdot(z, w), np.vecdot(z, w), np.cov(z), np.corrcoef(z)),
    "signals": lambda z, w: (np.correlate(z[0, :3], w[0], "full"), np.convolve(z[0], w[0, :3])),
    "norms": lambda z, w: (np.linalg.norm(z), np.linalg.norm(z, 1, 0), np.linalg.norm(z, 0, 1)),
    "movement": lambda z, w: (np.tril(z), np.concatenate([z, w.real]), np.pad(z, 1), z[[2, 0]].T),
    "creation": lambda z, w: (np.full_like(z, 1 - 2j), np.zeros_like(z), z * np.array([1j] * 6)),
    "grids": lambda z, w: (np.linspace(z[0], w[0], 4), np.interp(z.real, np.arange(6.0), w[0])),
    "views": lambda z, w: (z.view(float), (z.real * 1).view(complex), z[0, 0].imag, z.real.imag),
}


@pytest.mark.parametrize("name", CASES)
def test_in_machine_code(name):
    compiled(CASES[name], Z, W, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "float32", "complex64"])
def test_promotion(dtype):
    x, z = sample(4, dtype=dtype), sample(4, dtype="complex64")
    check(lambda x, z: (x * 1j, x + z, z * 2.5, x + np.complex128(1j), abs(z)), x, z, rtol=1e-6)


def test_writes_through_views_of_the_parts():
    def update(z, w):
        real, pairs = z.real, w.view(float)
        z.imag[1:3] = 7
        z[0] *= 1j
        real += 1
        z.imag = z.imag * 2
        pairs[:, 3] = 0
        np.add.at(w, [0, 0], 2j)
        return real, pairs, z.real.ravel()

    compiled(update, Z, W, rtol=1e-15)


def test_python_complex_arguments_are_weak_and_do_not_compile_again():
    def f(z, c, t):
        return z * c + np.exp(-1j * t / 2) * (c * c - t).conjugate(), z * (t * 1j), c + 1

    op = tdsl.op(f)
    for c, t in [(1 + 2j, 0.5), (-3j, 2.0)]:
        check(f, Z.astype("complex64"), c, t, rtol=1e-6, runner=op)
    assert op.cache_info().compiles == 1


def test_awkward_arrays():
    def f(z):
        return z * z + 1, z

    for z in (Z.T, Z[::-2, 1:], Z[:0], Z.astype(">c8"), Z[0, 0], np.array(2j)):
        for got, wanted in zip(tdsl.op(f)(z), f(z), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5)
    out = np.zeros_like(Z)
    assert tdsl.op(np.conj)(Z, out=out) is out and (out == Z.conj()).all()
    assert tdsl.op(np.conj).compile(Z).output_specs == (tdsl.TensorSpec(Z.shape, Z.dtype),)


def test_a_modeled_device():
    def f(z, w):
        return abs(z @ w.T), z * w

    check(f, Z, W, rtol=1e-12, runner=tdsl.op(f, device="wormhole_n150"))


@pytest.mark.parametrize(
    "function",
    [np.floor, np.isposinf, tdsl.relu, lambda z: z // 2, lambda z: z & z, lambda z: z[z[0]]],
)
def test_what_needs_real_numbers_is_refused(function):
    with pytest.raises(tdsl.Error, match=r"complex|integers"):
        run(function, Z)


def test_discarding_the_imaginary_part_warns():
    with pytest.warns(np.exceptions.ComplexWarning):
        assert (tdsl.op(lambda z: z.astype(float))(Z) == Z.real).all()
