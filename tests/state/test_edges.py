"""What an op refuses, warns of, and does not hold on to."""

import dataclasses
import functools
import gc
import itertools
import math
import os
import queue
import types
import warnings
import weakref

import einops.array_api
import numpy as np
import pandas as pd
import pytest
import scipy.interpolate
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import tdsl

X = np.arange(4.0)


class Metres(np.ndarray):
    units = "m"


class Model:
    def __init__(self, rate=0.5, size=4):
        self.rate, self.w = rate, np.ones(size)

    @tdsl.op
    def forward(self, x):
        self.w -= self.rate * x
        return x * self.w


def raising(x):
    with np.errstate(divide="raise"):
        return 1 / x


COUNTER, QUEUE, MATRIX = itertools.count(), queue.SimpleQueue(), np.ma.array(X)
RNG, KEPT, LENGTH = np.random.default_rng(0), [], X.view(Metres)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.tobytes(), "tobytes"),
        (raising, "np.isfinite"),
        (lambda x: x + next(COUNTER), "uses up an iterator"),
        (lambda x: QUEUE.put(x), "outside the op"),
        (lambda x: x * MATRIX, "masked"),
        (lambda x: x + LENGTH, "units"),
        (lambda x: LENGTH + x, "units"),
        (lambda x: RNG.poisson(x + 1), "plain draw"),
        (lambda x: KEPT.append(lambda: x), "cannot be returned or stored"),
        (lambda x: x if hasattr(x, "ctypes") else -x, "ctypes"),
    ],
)
def test_a_refusal_names_the_line_and_changes_nothing(function, words):
    before = repr(RNG.bit_generator.state)
    with pytest.raises(tdsl.Error, match=words) as caught:
        tdsl.op(function)(X)
    assert f'File "{__file__}", line' in str(caught.value)
    assert (repr(COUNTER), KEPT, repr(RNG.bit_generator.state)) == ("count(0)", [], before)
    assert QUEUE.empty()


def test_a_refusal_cannot_be_caught():
    def function(x):
        try:
            return x.tobytes()
        except Exception:
            return x

    with pytest.raises(tdsl.Error, match="tobytes"):
        tdsl.op(function)(X)


def test_an_error_that_numpy_would_raise_can_be_caught():
    def function(x):
        try:
            return x.reshape(3, -1)
        except ValueError:
            return -x

    assert_array_equal(tdsl.op(function)(X), -X)


def test_a_call_that_fails_writes_nothing():
    rng, state = np.random.default_rng(0), {"n": 0, "u": np.zeros(4)}

    @tdsl.op
    def f(at):
        state["n"] += 1
        state["u"] += rng.random(4)
        return state["u"][at]

    f(np.array([0, 1]))
    before = state["u"].copy(), repr(rng.bit_generator.state)
    with pytest.raises(IndexError):
        f(np.array([0, 9]))
    assert state["n"] == 1 and repr(rng.bit_generator.state) == before[1]
    assert_array_equal(state["u"], before[0])


def test_compiling_changes_nothing():
    model = Model()
    program = model.forward.compile(X)
    assert_array_equal(model.w, 1)
    program.profile(X)
    assert_array_equal(model.w, 1)
    assert_array_equal(program(X), X * (1 - X / 2))
    assert "self.w" in program.report()


def test_out_with_state():
    state, out = {}, np.empty(4)

    @tdsl.op
    def f(x):
        state["last"] = x * 2
        return {"y": x + 1}

    assert f(X, out={"y": out})["y"] is out
    assert_array_equal([out, state["last"]], [X + 1, X * 2])


def test_instances_share_code_and_are_not_kept():
    Model.forward.cache_clear()
    references = []
    gc.disable()
    try:
        for size in range(2, 8):
            model = Model(size / 10, size)
            model.forward(np.ones(size))
            references += [weakref.ref(model), weakref.ref(model.w)]
        del model
        assert not any(each() is not None for each in references[2:])
    finally:
        gc.enable()
    gc.collect()
    assert not any(each() is not None for each in references)
    assert Model.forward.cache_info().compiles == 1


def test_a_captured_number_is_compiled_in_until_it_changes():
    settings = types.SimpleNamespace(rate=0.5)
    f = tdsl.op(lambda x: x * math.exp(settings.rate))
    for settings.rate in np.linspace(0, 1, 9).tolist():
        assert_array_equal(f(X), X * math.exp(settings.rate))
    assert f.cache_info().compiles == 2


def test_one_warning_names_what_keeps_changing():
    f = tdsl.op(lambda x, label: x * len(label))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for k in range(12):
            f(X, str(k))
    assert [each.category for each in caught] == [tdsl.RecompileWarning]
    assert "because of label" in str(caught[0].message) and caught[0].filename == __file__


def test_captured_arrays_are_not_copied():
    writeable, frozen = np.ones((40, 50)), np.ones((50, 40))
    frozen.flags.writeable = False
    row = np.broadcast_to(np.arange(40.0), (10**6, 40))
    f = tdsl.op(lambda x: x @ writeable + x @ frozen.T + row[5].sum())
    for shape in (40,), (3, 40):
        assert_array_equal(f(np.ones(shape)), np.full((*shape[:-1], 50), 860))
    for variant in f._cache.variants:
        held = [n.array for n in variant.recording.traced.graph.nodes if hasattr(n, "array")]
        assert held and all(np.shares_memory(each, frozen) for each in held)


def test_the_function_runs_once_and_numpy_is_left_alone(capsys):
    def function(x):
        print(vars(np)["zeros"])  # what other threads would find
        y = np.zeros(4)
        y[0] = x[1]
        return y

    assert_array_equal(tdsl.op(function)(X), [1, 0, 0, 0])
    assert capsys.readouterr().out == f"{np.zeros}\n"


@dataclasses.dataclass(frozen=True)
class Config:
    gain: float


@functools.cache
def _window(config, n):
    return np.sqrt(n) * config.gain


def test_what_a_library_caches_does_not_break_later_calls():
    def function(x, config):
        return einops.array_api.rearrange(x, "a b -> (b a)") * _window(config, x.shape[0])

    for shape in (2, 3), (3, 2), (2, 3):
        x = np.arange(6.0).reshape(shape)
        assert_allclose(tdsl.op(function)(x, Config(2.0)), x.T.ravel() * np.sqrt(shape[0]) * 2)
        assert_allclose(function(x, Config(2.0)), x.T.ravel() * np.sqrt(shape[0]) * 2)


def test_draws_that_a_library_makes():
    def function(x, rng):
        return x + scipy.stats.norm.rvs(size=4) + scipy.stats.expon.rvs(size=4, random_state=rng)

    def three(f):
        np.random.seed(0)
        rng = np.random.default_rng(0)
        return [f(X, rng) for _ in range(3)]

    assert_array_equal(three(tdsl.op(function)), three(function))


def test_an_unseeded_generator_is_new_on_each_call():
    f = tdsl.op(lambda x: x + np.random.default_rng().random(4))
    assert not np.array_equal(f(X), f(X))


def test_a_librarys_objects_are_guarded_by_their_contents(monkeypatch):
    curve = scipy.interpolate.CubicSpline(X, X**2)
    f = tdsl.op(lambda x: x * curve(1.5) * float(os.environ.get("GAIN", 1)))
    assert_allclose(f(X), X * 2.25)
    curve.c *= 2
    assert_allclose(f(X), X * 4.5)
    monkeypatch.setenv("GAIN", "2")
    assert_allclose(f(X), X * 9)


def test_a_scalar_function_sees_todays_values():
    table = np.array([1.0, 2.0])
    settings = {"shift": 1.0}

    @tdsl.op
    def f(x):
        shift = settings["shift"]
        return tdsl.scalar(lambda v: table[int(v) % 2] + shift)(x)

    assert_array_equal(f(X), [2, 3, 2, 3])
    settings["shift"] = 2.0
    assert_array_equal(f(X), [3, 4, 3, 4])
    table[0] = 5
    assert_array_equal(f(X), [7, 4, 7, 4])


def test_labelled_arrays():
    subtract, series = tdsl.op(lambda a, b: a - b), pd.Series(X)
    grid = xr.DataArray(np.eye(4), dims=("y", "x"))
    with pytest.warns(tdsl.ConversionWarning, match="Series"):
        assert_array_equal(subtract(series, series * 2), -X)
    for pair in (series, series[::-1]), (grid, grid.T):
        with pytest.raises(tdsl.ShapeError, match="labels or the order"):
            subtract(*pair)
    with pytest.raises(tdsl.DTypeError, match="has units"):
        subtract(LENGTH, X)


def test_a_captured_frame_is_pandas_own():
    frame = pd.DataFrame({"a": X, "b": -X})
    f = tdsl.op(lambda x: x + frame["a"].to_numpy() * frame["b"].std())
    assert_allclose(f(X), X + X * X.std(ddof=1))
    frame["a"] = 0.0
    assert_allclose(f(X), X)


def test_a_callback_gets_the_real_objects():
    seen = []
    f = tdsl.op(lambda x: tdsl.callback(seen.append, None, x * 2))
    f(X), f(X + 1)
    assert_array_equal(seen, [X * 2, X * 2 + 2])
    with pytest.raises(tdsl.TraceError, match="the op changes seen"):
        tdsl.op(lambda x: (seen.append(1), tdsl.callback(len, None, seen)))(X)


def test_a_bfloat16_scalar_is_a_number_like_any_other():
    def add(totals, x):
        totals["sum"] += x[0]

    x, op = np.ones(3, tdsl.bfloat16), tdsl.op(add)
    totals = {"sum": x[0]}
    for _ in range(3):
        op(totals, x)
    assert (totals["sum"], type(totals["sum"]), x[0]) == (4, type(x[0]), 1)
