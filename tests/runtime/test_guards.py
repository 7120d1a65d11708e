"""When an op compiles again, and when it does not."""

import gc
import logging
import sys
import types
import weakref

import numpy as np
from numpy.testing import assert_array_equal

import tdsl
from tdsl.runtime.cache import variants as cache

X = np.arange(12.0).reshape(3, 4)
SCALE = 2.0


def helper(x):
    return x * SCALE


def test_sizes_and_numbers_are_run_time_values():
    f = tdsl.op(lambda x, alpha, n: x * alpha + n)
    for n in range(2, 30):
        x = np.ones((n, 31 - n))
        assert_array_equal(f(x, n / 3, n), x * (n / 3) + n)
    assert f.cache_info().compiles == 1


def test_extents_that_happened_to_be_equal():
    f = tdsl.op(lambda a, b: a + b)
    square = np.arange(16.0).reshape(4, 4)
    for a, b in [(square, square), (square[:, :1], square[:1]), (square.T, square), (X, X)]:
        assert_array_equal(f(a, b), a + b)


def test_values_that_the_trace_needs():
    f = tdsl.op(lambda x, axis, mode: x.sum(axis) if mode == "sum" else x.max(axis))
    for _ in range(2):
        for axis in (0, 1, (0, 1), None):
            assert_array_equal(f(X, axis, "".join(["s", "um"])), X.sum(axis))
        assert_array_equal(f(X, 0, "max"), X.max(0))
    assert f.cache_info().compiles == 5


def test_numpy_scalars_and_lists_that_the_trace_needs():
    def function(x, shape, axis):
        return x.reshape(shape).astype(np.float32).sum(axis) * axis

    f, shape = tdsl.op(function), [2, 6]
    for axis in np.array([0, 1, 1, 0]):
        assert_array_equal(f(X, shape, axis), function(X, shape, axis), strict=True)
    assert f.cache_info().compiles == 2
    shape.reverse()
    assert_array_equal(f(X, shape, axis), function(X, shape, axis))
    assert tdsl.op(function).compile(X, shape, axis)(X, shape, axis).shape == (2,)


def test_a_guard_protects_the_division_after_it():
    f = tdsl.op(lambda x, n: x + 1 if n != 0 and x.shape[1] % n == 0 else x)
    for n, expected in [(2, X + 1), (0, X), (3, X), (-1, X + 1)]:
        assert_array_equal(f(X, n), expected)


def test_a_global_of_a_helper_in_an_inlined_op(monkeypatch):
    inner = tdsl.op(lambda x: helper(x))
    f = tdsl.op(lambda x: inner(x) + 1)
    assert_array_equal(f(X), X * 2 + 1)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0)
    assert_array_equal(f(X), X * 5 + 1)
    assert f.cache_info().variants == 1


def test_cells_attributes_and_keys():
    class Defaults:
        power = 1

    weights, settings, table = X[0], types.SimpleNamespace(shift=0), {"sign": 1}

    def function(x):
        return (x * weights + settings.shift) * table["sign"] * Defaults.power

    f = tdsl.op(function)
    assert_array_equal(f(X), function(X))
    weights = X[1]
    assert_array_equal(f(X), function(X))
    settings.shift = 4
    assert_array_equal(f(X), function(X))
    table["sign"] = -1
    assert_array_equal(f(X), function(X))
    Defaults.power = 3
    assert_array_equal(f(X), function(X))


def test_what_the_function_itself_rebinds_is_rebound_by_each_call():
    calls = 0

    @tdsl.op
    def f(x):
        nonlocal calls
        calls += 1
        return -x

    for _ in range(3):
        f(X), f(X[0])
    assert calls == 6 and f.cache_info().compiles <= 3


def test_cache_clear():
    weights = np.ones(4)
    f = tdsl.op(lambda x: x * weights)
    f(X)
    weights += 1
    assert_array_equal(f(X), X * 2)
    f.cache_clear()
    assert f.cache_info() == (0, 0, 0, 0)
    assert_array_equal(f(X), X * 2)


def test_variants_are_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_VARIANTS", 2)
    f = tdsl.op(lambda x, name: x + len(name))
    for name in ("a", "bb", "ccc", "a"):
        assert_array_equal(f(X, name), X + len(name))
    assert f.cache_info().variants == 2


def test_machine_code_goes_with_its_op():
    f = tdsl.op(lambda x: -x)
    f(X)
    code = weakref.ref(f._cache.variants[0].guards._code)
    gc.disable()
    try:
        del f
        assert code() is None
    finally:
        gc.enable()


def test_each_compile_is_logged_with_its_cause(caplog):
    shift = 1
    f = tdsl.op(lambda x, axis: x.sum(axis) + shift)
    with caplog.at_level(logging.INFO, "tdsl"):
        f(X, 0), f(X, 1), f(X.astype("f4"), 1)
        shift = 2
        f(X, 0)
    causes = [record.getMessage().split(": ", 1)[1] for record in caplog.records]
    assert causes[0] == "first call"
    assert "failed with axis = 1" in causes[1]
    assert causes[2].startswith("x is f32[n0, n1]") and "was f64" in causes[2]
    assert causes[3] == "shift was rebound"
