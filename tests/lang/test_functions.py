"""The values of library functions against NumPy, through the interpreter."""

import itertools
import math
import warnings

import numpy as np
import pytest

import tdsl
from tests.lang.harness import assert_same, check, run, sample

FLOATS = [0.0, -0.0, 1.0, -1.0, 0.1, 2.5, -3.5, 1e-7, 6e4, math.inf, -math.inf, math.nan]
COMPOSED = (
    "square reciprocal fabs positive sign floor rint round isnan isinf isfinite isposinf signbit "
    "logical_not deg2rad rad2deg nan_to_num real imag conj"
)
COMPOSED_PAIRS = (
    "fmax fmin nextafter heaviside logical_and logical_xor divmod greater greater_equal isclose "
    "add floor_divide copysign"
)


def specials(dtype):
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([limits.min or 3, limits.max, limits.max - 1, 1, 2, 7], dtype)
    return np.array(FLOATS).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint64"])
def test_composed_functions_give_numpys_bits(dtype):
    x = specials(dtype)
    for name in COMPOSED.split():
        check(getattr(np, name), x)
    for name in COMPOSED_PAIRS.split():
        check(getattr(np, name), x[:, None], x)


def test_nextafter_in_bfloat16():
    x = specials(tdsl.bfloat16)
    check(np.nextafter, x[:, None], x)


@pytest.mark.parametrize("name", ["less", "less_equal", "greater", "equal", "not_equal"])
def test_integers_compare_exactly(name):
    compare = getattr(np, name)
    signed, unsigned = (
        np.array([-1, 0, 2**63 - 1]),
        np.array([0, 2**63 - 1, 2**63, 2**64 - 1], "u8"),
    )
    check(lambda a, b: (compare(a, b), compare(b, a)), signed[:, None], unsigned)
    for number in (-1, 300, 255, 2**70):
        check(lambda a, n=number: (compare(a, n), compare(n, a)), specials("uint8"))
    check(compare, specials("uint8"), 300)


@pytest.mark.parametrize("exponent", [0, 1, 2, 2.0, 0.5, -1, 3, 4, 2.5])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int16"])
def test_constant_powers(exponent, dtype):
    if exponent != -1 or dtype != "int16":
        check(lambda x: x**exponent, specials(dtype), rtol=1e-6 if exponent > 2 else 0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_run_time_powers_are_exact_where_numpys_are(dtype):
    x = np.append(sample(500), [-np.inf, -0.0, np.nan]).astype(dtype)
    power = tdsl.op(lambda x, exponent: x**exponent)
    for exponent in (2.0, 0.5, -1.0, 2, -1):
        check(lambda x, exponent: x**exponent, x, exponent, runner=power)
    check(lambda x, exponent: x**exponent, x, 1.7, rtol=4 * np.finfo(dtype).eps, runner=power)
    assert power.cache_info().variants == 2  # one for floats and one for ints


def test_a_number_is_rounded_to_the_16_bit_type_first():
    check(lambda x, a: (x * 0.1 + a) / 3, sample(50, dtype="float16"), 0.3)


def test_alpha():
    a, b = sample(3), sample(4, 3)
    assert_same(run(lambda a, b, k: tdsl.subtract(a, b, alpha=k), a, b, 2), a - 2 * b)
    assert_same(run(lambda a, b: tdsl.add(a, b, alpha=0.5), a, b), a + 0.5 * b)


X = sample(3, 4, 5)
EXPRESSIONS = [
    lambda x: np.clip(x, -1, 2) + x.clip(max=0.5) + np.clip(x, x[0], None),
    lambda x: np.clip(x.astype(np.uint8), -5, 300),
    lambda x: (np.round(x, 2), np.round(x * 100, -1), x.astype(int).round(-1), round(x.sum(), 1)),
    lambda x: np.select([x < -1, x > 1], [-x, x * 2], 7),
    lambda x: np.where(x.astype(np.int8), x.astype(np.float32), 0),
    lambda x: np.multiply(x.astype(np.int8), 100, dtype=np.int32),
    lambda x: np.divide(x, x[0], out=x.copy(), where=x > 0),
    lambda x: np.add(x, 1, x.astype(np.float32)),
    lambda x: np.add(x, 1, out=x.astype(np.int32), casting="unsafe"),
    lambda x: (np.add.reduce(x), np.maximum.reduce(x, 1), np.logical_or.reduce(x > 5, axis=(0, 2))),
    lambda x: (np.maximum.accumulate(x, axis=2), np.logical_and.accumulate(x > -4)),
    lambda x: (np.searchsorted(np.arange(-8, 9), x // 1, "right"), np.digitize(x, [-1, 0, 2.5])),
    lambda x: (np.searchsorted(abs(x).cumsum(), x * 9), np.searchsorted(x[0, 0, :0], x)),
    lambda x: (np.interp(x, [-2, 0, 3], x[0, 0, :3]), np.interp(x // 1, [0, 1], [4, 5], -1, 9)),
    lambda x: (np.bincount(x.argmax(0).ravel(), x[0].ravel(), 4), np.isin(x // 1, [1, -2])),
    lambda x: (np.polyval([2, -1, 3], x), np.sinc(x // 1 / 2), np.array_equal(x, x + 0)),
    lambda x: (np.trapezoid(x, axis=1), np.trapezoid(x, x[0, 0]), np.gradient(x, 0.5)),
    lambda x: (np.cov(x[0]), np.cov(x[0], rowvar=False), np.corrcoef(x[0, 0], x[1, 1])),
    lambda x: (np.mean([x.min(), x.max()]), np.sum([x, x], axis=0), (x > 0) ** 2),
    lambda x: [isinstance(each, np.ndarray) for each in (x, x.sum(), x.shape[0])],
    lambda x: np.subtract.outer(x[0], x[1, 1]),
    lambda x: (x.sum(where=x > 0), x.max(1, initial=3, where=x < 4), x.mean(2, where=x < 9)),
    lambda x: (x.sum(1, np.float32), x.astype(np.int8).sum(dtype=np.int8), x.prod(0, initial=2)),
    lambda x: (x.var(ddof=1), np.std(x, axis=1, correction=2), x.var(0, where=x < 9)),
    lambda x: (np.average(x, 1, abs(x[0, :, 0])), np.average(x, weights=x * x), np.ptp(x, 0)),
    lambda x: (x.cumsum(), x.cumprod(1), np.cumulative_sum(x, axis=2, include_initial=True)),
    lambda x: (x.T.argmax(), x.argmin(1, keepdims=True), x.argmax(keepdims=True)),
    lambda x: np.sum(x, axis=0, out=x[0].copy()),
    lambda x: (x.reshape(-1, 5), x.reshape(2, 2, -1), x.reshape(5, 12, order="F"), x.T.ravel()),
    lambda x: (x.reshape(x.shape[0], 2, -1, 5), x.reshape((1, 60, 1)).squeeze(), x.flatten()),
    lambda x: (np.moveaxis(x, (0, 1), (-1, 0)), x.swapaxes(0, 2), x.transpose(1, 2, 0), x.mT),
    lambda x: (np.expand_dims(x, (0, -1)), np.atleast_3d(x[0]), np.atleast_2d(x[0, 0, 0])),
    lambda x: (np.broadcast_to(x[:, :1], (2, 3, 6, 5)), np.broadcast_arrays(x[0], x[:, :1])),
    lambda x: (x.view(np.int64) & 255, x.astype(np.float32).view(np.uint32)),
    lambda x: (x[0, 0] @ x[0].T, x @ x[0, 0], x[0, 0] @ x[0, 1], x[:, None] @ x.mT),
    lambda x: (np.shape(x), np.ndim(x), np.size(x, 1), x.nbytes, len(x), [row.sum() for row in x]),
    lambda x: x.astype(np.result_type(x, np.float32)) * [1, 2, 3, 4, 5] + np.arange(5.0),
    lambda x: (np.allclose(x, x + 1e-12), np.count_nonzero(x > 0, axis=1), np.float_power(x, 2)),
]


@pytest.mark.parametrize("function", EXPRESSIONS)
def test_expressions(function):
    check(function, X, rtol=1e-6)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "max", "min", "all", "any"])
def test_reductions_over_all_axes(name):
    axes = [None, 0, -1, (0, 2), (2, 1), ()]
    shapes = [(3, 4, 2), (1, 3, 1), (3, 0, 2)]
    for axis, shape, keepdims in itertools.product(axes, shapes, [False, True]):

        def function(x, axis=axis, keepdims=keepdims):
            return getattr(np, name)(x, axis=axis, keepdims=keepdims)

        x = sample(*shape, dtype="float32")
        with warnings.catch_warnings(action="ignore"):
            try:
                function(x)
            except ValueError:
                with pytest.raises(tdsl.ShapeError, match="no identity"):
                    run(function, x)
            else:
                check(function, x, rtol=1e-5)


@pytest.mark.parametrize("name", ["nansum", "nanprod", "nanmean", "nanstd", "nanmax", "nanmin"])
def test_reductions_that_skip_nan(name):
    x = np.array([[1, math.nan, 3], [math.nan] * 3, [4, -2, 9]], "float32")
    with warnings.catch_warnings(action="ignore"):
        check(lambda x: (getattr(np, name)(x, axis=1), getattr(np, name)(x)), x, rtol=1e-6)


def test_functions_that_numpy_lacks():
    x = sample(3, 4)
    assert_same(
        run(lambda x: tdsl.logsumexp(x + 1000, 1), x), np.logaddexp.reduce(x + 1000, 1), 1e-12
    )
    edges = np.array([[-math.inf, -math.inf], [math.inf, 1]])
    assert_same(run(lambda x: tdsl.logsumexp(x, 1), edges), edges[:, 0])
    assert_same(run(lambda x: tdsl.var_mean(x, 0, ddof=1), x), (x.var(0, ddof=1), x.mean(0)), 1e-12)
    assert_same(run(lambda x: tdsl.std_mean(x), x), (x.std(), x.mean()), 1e-12)
    assert_same(run(lambda x: x.sum_to_size(4, 1), X), X.sum((0, 2))[:, None], 1e-12)
    assert_same(run(tdsl.relu, x), np.maximum(x, 0))
    assert_same(run(tdsl.rsqrt, abs(x)), 1 / np.sqrt(abs(x)))
    assert_same(run(tdsl.sigmoid, x), 1 / (1 + np.exp(-x)), 1e-12)
