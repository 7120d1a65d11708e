"""Sorting, selecting and quantiles, against NumPy."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tdsl
from tdsl.lang.numpy.ordering import LONGEST_GENERATED, _comparators
from tests.lang.harness import check, compiled, sample


def awkward(*shape, dtype="float64"):
    """With ties, and where the dtype has them, infinities and NaN."""
    x = sample(*shape).round().astype(dtype)
    if x.dtype.kind in "fc":
        x.flat[1::7], x.flat[3::11], x.flat[4::13] = np.nan, -np.inf, np.inf
    return x


@pytest.mark.parametrize("length", [0, 1, 7, 50])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64", "complex64"])
def test_sorts(length, dtype):
    def f(x):
        return np.sort(x), np.sort(x, 0), np.sort(x, None), x.argsort(kind="stable"), np.argsort(x)

    check(f, awkward(3, length, dtype=dtype))


@pytest.mark.parametrize("length", [7, 50])
def test_sorts_in_machine_code(length):
    def f(x):
        x[0].sort()
        return np.sort(x[::-1].T, 0) * 2, np.argsort(-x, stable=True), np.lexsort((x[1], x[2]))

    compiled(f, awkward(3, length))


@pytest.mark.parametrize("length", [7, 50])
def test_descending_keeps_ties_in_order(length):
    x = sample(3, length).round()
    order = np.argsort(-x, stable=True)
    assert (tdsl.argsort(x, descending=True) == order).all()
    assert (tdsl.sort(x, descending=True) == -np.sort(-x)).all()


@pytest.mark.parametrize(("k", "largest"), [(3, True), (3, False), (12, True), (0, True)])
def test_top_k(k, largest):
    x = awkward(4, 40)
    keys = np.nan_to_num(x, nan=1e9, posinf=1e8, neginf=-1e8)
    order = np.argsort(-keys if largest else keys, stable=True)[:, :k]
    values, positions = tdsl.top_k(x, k, largest=largest)
    np.testing.assert_array_equal(positions, order)
    np.testing.assert_array_equal(values, np.take_along_axis(x, order, 1))


def test_partitions_are_numpys_own():
    def f(x, k):
        return np.partition(x, k), np.argpartition(x, (1, -2), 0), np.argpartition(x, k)[:, :k]

    compiled(f, sample(6, 90), 5)


def test_every_network_sorts():
    for count in range(1, LONGEST_GENERATED + 1):
        every = np.array(list(itertools.product([0, 1], repeat=min(count, 12)))).T
        wires = every if count <= 12 else np.random.default_rng(count).random((count, 4000))
        wanted = np.sort(wires, 0)
        for i, j in _comparators(count):
            wires[[i, j]] = np.sort(wires[[i, j]], 0)
        assert (wires == wanted).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("length", [1, 6, 41])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_medians_and_percentiles(length, dtype):
    def f(x, q):
        return (
            *(
                np.median(x, 1),
                np.median(x, keepdims=True),
                np.nanmedian(x, -1),
                np.median(x[:0], 0),
            ),
            *(np.percentile(x, 30, 1), np.percentile(x, [0, 25, 100], 1, keepdims=True)),
            *(np.quantile(x, q, (0, 1)), np.nanquantile(x, [0.1, 0.9], 1), np.nanpercentile(x, 5)),
        )

    x = sample(4, length, dtype=dtype)
    x[2], x[1, 0] = (np.nan, np.nan) if dtype == "float32" else (0, 255)
    check(f, x, 0.7, rtol=1e-6)


@pytest.mark.parametrize(
    "method",
    [
        *("linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "hazen", "weibull"),
        *("averaged_inverted_cdf", "closest_observation", "interpolated_inverted_cdf"),
        *("median_unbiased", "normal_unbiased"),
    ],
)
def test_methods_of_quantiles(method):
    q = np.linspace(0, 1, 17)

    def f(x, given):
        return np.quantile(x, q.tolist(), 1, method=method), np.quantile(x, given, method=method)

    check(f, sample(5, 8), q, rtol=1e-14)


def test_a_median_filter_is_one_kernel():
    def f(image):
        return np.median(sliding_window_view(image, (3, 3)), axis=(-2, -1))

    image = sample(30, 40, dtype="float32")
    image[5, 5] = np.nan
    compiled(f, image)
    program = tdsl.op(f).compile(image)
    assert (len(program.kernels), program.library_calls) == (1, ())


def test_a_quantile_out_of_range_is_an_error():
    with pytest.raises(ValueError, match="between 0 and 100"):
        tdsl.percentile(sample(50), 101.0)


@pytest.mark.parametrize("dtype", ["int64", "float64", "complex128"])
def test_searches(dtype):
    def f(x, table):
        order = np.argsort(table)
        found = np.searchsorted(table, x, "right", order), np.sort(table).searchsorted(x)
        return *found, np.isin(x, table), np.isin(x, table[:5], invert=True)

    check(f, awkward(3, 30, dtype=dtype) * 2, awkward(100, dtype=dtype))


def long_rows():
    rng, size = np.random.default_rng(0), 40_000
    spread, at = rng.normal(size=size), np.arange(1 << 13)
    # Every element of the sample is an outlier, so the pivots miss.
    fooling, step = spread.copy(), size // len(at)
    fooling[at * step + (at * at * 0x9E3779B1 >> 16) % step] += 100
    with_nan = np.where(rng.random(size) < 0.3, np.nan, spread)
    return [spread, np.sort(spread), spread.round(), np.zeros(size), fooling, with_nan]


def test_quantiles_of_a_long_row_sort_only_a_part():
    def f(x):
        extremes = np.quantile(x, [0, 0.001, 0.5, 1], method="higher")
        return extremes, np.nanmedian(x), np.percentile(x.reshape(1, -1).repeat(2, 0), 30, axis=1)

    op = tdsl.op(f)
    for x in long_rows():
        check(f, x, runner=op)
    check(lambda x: np.median(x), (long_rows()[0] * 40).astype(np.int8))


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_many_integers_are_counted_or_sorted_as_their_span_says(dtype):
    def f(x):
        return np.unique(x, True, True, True)

    op, limits, rng = tdsl.op(f), np.iinfo(dtype), np.random.default_rng(0)
    for low, high in [(limits.min, limits.max), (limits.max - 90, limits.max), (3, 3)]:
        check(f, rng.integers(low, high, (170, 101), dtype, endpoint=True), runner=op)
