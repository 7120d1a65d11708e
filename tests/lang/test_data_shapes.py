"""Results whose shape depends on data, against NumPy."""

import numpy as np
import pytest

import tdsl
from tests.lang.harness import check, compiled, sample


def assigned(x, k):
    y, z = x.copy(), x.copy()
    y[x > 0] = np.sort(x[x > 0])
    z[k > 3, 1:] = x[k > 3, :-1][::-1]
    np.add.at(z, x < 0, 1)
    np.place(y, x < -1, [7, 8])
    picked = x[x > 1]
    picked[:1] = 0
    picked += 1
    return y, z, picked, picked.sum()


CASES = {
    "masks": lambda x, k: (
        x[x > 0],
        x[k > 2] * 2,
        x[:, x[0] > 0],
        x[x[0, 0] > 0],
        x[k > 2, k[k > 2] % 5],
    ),
    "uses": lambda x, k: (x[x > 0].cumsum(), x[k > 2].sum(1), x[x > 0].size, x[k > 2].T @ x[k > 2]),
    "twice": lambda x, k: (x[x > 0][x[x > 0] < 3], 2 ** (k - 3)[k >= 3], (x * 1j)[x > 0]),
    "assigned": assigned,
    "nonzero": lambda x, k: (
        np.nonzero(x > 0),
        np.where(k),
        np.argwhere(x > 1),
        np.flatnonzero(x > 2),
    ),
    "kept": lambda x, k: (np.compress(k > 2, x, 0), np.extract(x > 0, x), np.trim_zeros(k // 5)),
    "repeat": lambda x, k: (np.repeat(x, k, 0), np.repeat(k, k[0]), np.delete(x, k, 0)),
    "unique": lambda x, k: (
        np.unique(k),
        np.unique(x.round(), True, True, True),
        np.unique_counts(k),
    ),
    "rows": lambda x, k: np.unique(x[:, :2] > 0, True, True, True, axis=0),
    "sets": lambda x, k: (np.union1d(k, k * 2), np.setdiff1d(k, k * 2), np.setxor1d(k, k + 2)),
    "common": lambda x, k: (
        np.intersect1d(k, k + 2),
        np.intersect1d(k, k * 2, return_indices=True),
    ),
    "bincount": lambda x, k: (np.bincount(k), np.bincount(k, x[:, 0], 4), np.bincount(k[k > 3])),
    "reduceat": lambda x, k: (np.add.reduceat(x, k), np.maximum.reduceat(x[:, 0], np.sort(k))),
}


@pytest.mark.parametrize("name", CASES)
def test_one_program_serves_all_data(name):
    op = tdsl.op(CASES[name])
    x, k = sample(9, 5), np.array([3, 0, 7, 7, 1, 0, 5, 3, 4])
    for arguments in ((x, k), (-abs(x), k * 0), (abs(x) + 5, k // 2 + 4)):
        check(CASES[name], *arguments, rtol=1e-13, runner=op)
    assert op.cache_info().compiles == 1


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"masks", "repeat"}))
def test_empty_arrays(name):
    check(CASES[name], sample(0, 5), np.zeros(0, int))


def test_a_selection_that_is_only_reduced_or_put_back_is_never_gathered():
    def f(x):
        x[x < 0] = np.exp(x[x < 0]) + 1
        return x[x > 1].astype(np.float32).mean()

    compiled(f, sample(40), rtol=1e-6)
    assert "scan" not in tdsl.op(f).compile(sample(40)).ir("legalized")


def test_a_modeled_device_keeps_its_shapes_fixed():
    mask = np.arange(9) % 3 > 0

    def f(x, k):
        return x[mask] * 2, x[x > 0].sum(), np.bincount(k, minlength=70), np.isin(k, k + 60)

    op = tdsl.op(f, device="wormhole_n150")
    check(f, sample(9, 5), np.arange(70), rtol=1e-12, runner=op)
    with pytest.raises(tdsl.ScheduleError, match="depends on"):
        tdsl.op(lambda x: x[x > 0], device="wormhole_n150")(sample(9))


def test_arrays_that_shrink_in_a_loop():
    def escapes(c, trips):
        counts, places = np.zeros(c.size, int), np.arange(c.size)
        c = c * 1
        c.shape = -1
        z = np.zeros_like(c)
        for trip in range(trips):
            if not len(z):
                break
            z *= z
            z += c
            is_out = abs(z) > 2
            counts[places[is_out]] = trip + 1
            z, c, places = z[~is_out], c[~is_out], places[~is_out]
        return counts, places

    op, c = tdsl.op(escapes), sample(6, 7, dtype="complex128") / 8
    for arguments in ((c, 30), (c + 3, 30), (c, 0)):
        check(escapes, *arguments, runner=op)
    assert "for " in op.compile(c, 30).ir("legalized")


def test_a_shrinking_array_that_began_as_an_argument_is_not_silently_copied():
    def f(x, trips):
        live = x
        for _ in range(trips):
            live -= 1
            live = live[live > 0]
        return live

    try:
        compiled(f, sample(20), 3)
    except tdsl.TraceError as error:
        assert "share memory" in str(error)


def test_statistics_of_a_selection():
    def f(x):
        kept = x[x > 0]
        return np.median(kept), kept.argmax(), np.percentile(kept, 10), np.histogram(kept, 3)

    compiled(f, sample(60), rtol=1e-14)


def test_nan_among_unique_elements():
    x = np.array([np.nan, 1, np.nan, 1, -0.0, 0])
    check(lambda x: (np.unique(x, return_counts=True), np.unique_all(x)), x)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32", "float64"])
def test_histograms(dtype):
    def f(x, w):
        return (
            *(np.histogram(x), np.histogram(x, 7, (-2, 5), weights=w), np.histogram(x * 0, 2)),
            *(np.histogram(x, [-3, 0, 0.5, 4], density=True), np.histogram_bin_edges(x, "auto")),
            *(np.histogram2d(x, w, (3, 4)), np.histogram2d(x, x, 3, [[0, 3], [-1, 1]], True, w)),
            np.histogramdd(np.stack([w, w * w], 1), [2, [0, 1, 9]]),
        )

    x = (sample(300).round(1) if dtype != "uint8" else sample(300, dtype=dtype)).astype(dtype)
    (compiled if dtype == "float64" else check)(f, x, abs(sample(301)[1:]), rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda k: np.bincount(k - 1), ValueError),
        (lambda k: np.repeat(k, k - 1), ValueError),
        (lambda k: k[k > 0] + k[k > 1], ValueError),
        (lambda k: np.add.reduceat(k, k + 1), IndexError),
        (lambda k: np.histogram(k / 0), ValueError),
    ],
)
def test_bad_data_is_an_error(function, error):
    with pytest.raises(error):
        tdsl.op(function)(np.arange(5))


def test_long_counts_are_shared_out_in_chunks():
    def f(x, w):
        places = (np.hypot(x, w) * 9).astype(int)
        return np.bincount(places), np.bincount(places, np.cos(w)), np.histogram(x, 7, weights=w)

    op = tdsl.op(f)
    for size in (70_001, 66_000):
        check(f, sample(size), sample(size)[::-1].copy(), rtol=1e-11, runner=op)


def test_positions_of_masks_of_every_length_and_density():
    op, rng = tdsl.op(lambda x, low: np.nonzero(x > low)), np.random.default_rng(0)
    for columns in (*range(2, 12), 1001):
        x = rng.random((3, columns))
        for low in (-1.0, 0.5, 0.97, 2.0):
            assert all(map(np.array_equal, op(x, low), np.nonzero(x > low)))


def test_threads_share_sparse_rows_and_the_first_bad_one_is_reported():
    def f(data, columns, starts, x):
        y = np.zeros(len(starts) - 1)
        for i in range(len(y)):
            for k in range(starts[i], starts[i + 1]):
                y[i] += data[k] * x[columns[k]]
        return y

    starts, op = np.arange(5001) ** 2 // 2000, tdsl.op(f)
    args = sample(starts[-1]), np.arange(starts[-1]) * 7 % 90, starts, sample(90)
    check(f, *args, runner=op)
    assert len(op.compile(*args).kernels) == 2
    args[1][6000], starts[4000] = 90, 1 << 62
    with pytest.raises(tdsl.BoundsError):
        op(*args)
