"""Scalars whose type depends on the path taken keep the arithmetic of each path."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import tdsl
from tests.control.harness import agree

RANDOM = np.random.default_rng(0)
SIGNS = RANDOM.normal(size=20)
BYTES = RANDOM.integers(0, 256, 20).astype("uint8")
SINGLES = RANDOM.normal(size=20).astype("float32")
LONGS = RANDOM.integers(-(2**62), 2**62, 20)

USES = {
    "wraps on one path": (0, BYTES, lambda v: v - 1),
    "out of range": (-1, BYTES, lambda v: v * 2),
    "a float among bytes": (0.5, BYTES, lambda v: v + v),
    "a float that float32 rounds": (0.1, SINGLES, lambda v: v / 3),
    "a float beyond float16": (1e9, SINGLES.astype("float16"), lambda v: v + 1),
    "an integer that float64 rounds": (0.0, LONGS, lambda v: v % 7),
    "signed or unsigned": (np.int64(-3), LONGS.astype("uint64"), lambda v: v % 7),
    "two widths": (np.int8(100), BYTES, lambda v: v + v),
    "a ufunc": (2, BYTES, np.sqrt),
    "a comparison": (-1, BYTES, lambda v: (v < BYTES).sum()),
    "an array": (0.1, SINGLES, lambda v: (SINGLES * v)[3]),
    "int": (-math.pi, LONGS, int),
    "isinstance": (2, BYTES, lambda v: isinstance(v, int)),
    "min": (1000, BYTES, lambda v: min(v, 200) + 100),
}


@pytest.mark.parametrize("name", USES)
def test_each_path_has_its_own_type_and_value(name):
    number, array, use = USES[name]

    def program(x, signs):
        return [use(number if signs[i] > 0 else x[i]) for i in range(len(x))]

    with np.errstate(over="ignore"):
        assert repr(tdsl.op(program)(array, SIGNS)) == repr(program(array, SIGNS))


def _last_above(x, limit):
    best = -1
    for value in x:
        if value > limit:
            best = value
    return best, best - 1


def _counts_or_takes(x, limit):
    total = 0
    for value in x:
        total = value if value > limit else total + 100
    return total


def _sums_a_prefix(x, limit):
    total = 0
    for i in range(int(x[0] > limit) * 5):
        total += x[i]
    return total - 1


def _lists_a_number_first(x, limit):
    found = [0]
    for value in x:
        found.append(value)
    return np.array(found) - 1


@pytest.mark.parametrize(
    "function", [_last_above, _counts_or_takes, _sums_a_prefix, _lists_a_number_first]
)
def test_a_loop_may_leave_the_python_number(function):
    op = tdsl.op(function)
    for limit in (10, 255):
        with np.errstate(over="ignore"):
            assert repr(op(BYTES, limit)) == repr(function(BYTES, limit))


def test_an_attribute_gets_the_type_of_the_path():
    @tdsl.op
    def keep(state, x):
        state.last = x[0] if x[0] > 9 else 0

    for first, kind in ((10, np.uint8), (9, int)):
        keep(state := SimpleNamespace(last=None), np.full(3, first, "uint8"))
        assert type(state.last) is kind


def test_a_number_that_is_out_of_range_raises_only_on_its_path():
    def store(x, signs):
        x[0] = 300 if signs[0] > 0 else x[1]

    agree(store, (BYTES, np.ones(2)), (BYTES, -np.ones(2)))


def test_an_array_whose_dtype_follows_the_path_is_refused_on_the_narrower():
    def scale(x, y):
        return x * (y[0] if y[0] > 0 else 1)

    op = agree(scale, (BYTES, np.ones(2, "float32")))
    with pytest.raises(tdsl.TraceError, match="convert the scalar to one type"):
        op(BYTES, -np.ones(2, "float32"))


def _clipped(x):
    total = 0
    for value in x:
        total += min(max(value, 0.1), 1) ** 2
    return total


def test_gradients_and_batches_pass_through():
    wanted = np.where((SINGLES > 0.1) & (SINGLES < 1), 2 * SINGLES, 0)
    np.testing.assert_allclose(tdsl.grad(_clipped)(SINGLES), wanted, rtol=1e-6)
    rows = np.stack([SINGLES, -SINGLES])
    np.testing.assert_allclose(tdsl.vmap(_clipped)(rows), [*map(_clipped, rows)], rtol=1e-6)


def test_a_modeled_device_runs_one():
    def rectify(x):
        out = np.zeros_like(x)
        for i in range(len(x)):
            out[i] = max(x[i], 0) * 2 + 1
        return out

    assert np.array_equal(tdsl.op(rectify, device="wormhole_n150")(SINGLES), rectify(SINGLES))


def test_narrow_integers_meet_a_number_from_data():
    def meet(x, y):
        k = int(y[0])
        return x > k, x == k, np.clip(x, min(k, 9), abs(k)), x ** (k % 3)

    agree(meet, *[(BYTES, np.full(2, k)) for k in (-500, 7, 500)])
