"""Calls out of the compiler."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tdsl
from tests.lang.harness import check, compiled, sample

X = sample(4, 50)


def test_callbacks_run_on_every_call_and_in_order():
    seen = []

    def note(x, scale, *, label):
        seen.append((label, type(x), scale))
        return x * scale, x.argmax()

    @tdsl.op
    def f(x, scale):
        x += 1
        y, at = tdsl.callback(note, (x, tdsl.TensorSpec((), "int64")), x, scale, label="first")
        x += 1
        tdsl.callback(note, None, y.sum(), 1, label="unused")
        return y + at

    for scale in (2.0, 3.0):
        np.testing.assert_array_equal(f(X.copy(), scale), (X + 1) * scale + X.argmax())
    assert seen[2:] == [("first", np.ndarray, 3.0), ("unused", np.float64, 1)] and len(seen) == 4
    program = f.compile(X.copy(), 1.0)
    assert program.library_calls == ("callback note",) * 2
    assert "callback note at test_library_calls.py" in program.report()
    assert all(program.ir(stage) for stage in program.stages)


def test_a_method_of_a_captured_list_as_a_callback():
    seen = []
    op = tdsl.op(lambda x: tdsl.callback(seen.append, None, x.max()))
    op(X), op(X * 2)
    assert seen == [X.max(), X.max() * 2]


def test_a_callback_may_keep_or_change_what_it_gets():
    kept = []

    def spoil(z):
        kept.append(z)
        z[...] = 1j
        return z

    z = X * 1j
    result = tdsl.op(lambda z: tdsl.callback(spoil, z, z) + z)(z)
    assert (result == z + 1j).all() and (kept[0] == 1j).all() and (z == X * 1j).all()


def test_a_callback_that_the_op_defines_sees_its_variables():
    log, table = [], np.arange(50.0)

    @tdsl.op
    def f(x, scale, function):
        mean = x.mean()

        def inner(a, shift=x[0]):
            log.append(mean)
            return function(a) * scale + shift + table

        return tdsl.callback(lambda a: inner(a), x, x)

    for scale, function in ((2.0, lambda a: a), (3.0, lambda a: -a)):
        table += 1
        np.testing.assert_array_equal(f(X, scale, function), function(X) * scale + X[0] + table)
    assert log == pytest.approx([X.mean()] * 2)


def test_a_callback_may_choose_the_extents_that_have_names():
    def positive(x):
        return x[x > 0], np.argwhere(x > 0)

    def f(x):
        specs = tdsl.TensorSpec(("n",), x.dtype), tdsl.TensorSpec(("n", x.ndim), int)
        values, places = tdsl.callback(positive, specs, x)
        return values[:, None] * places

    compiled(f, X)
    assert tdsl.op(f).compile(X).library_calls == ("callback positive",)


def test_a_callback_whose_spec_has_the_extents_of_a_tensor():
    def f(x):
        return tdsl.callback(np.cov, tdsl.TensorSpec((x.shape[0],) * 2, float), x)

    compiled(f, X)


def test_numba_functions():
    import numba

    @numba.njit
    def update(total, x, scale=2):
        total += x[0]
        return x[:, :3] * scale, x.max()

    @numba.vectorize
    def clamp(x, low):
        return low if x < low else x

    def f(total, x):
        part, peak = update(total, x)
        return clamp(part / peak, 0.1)

    compiled(f, np.ones(50), X.astype(np.float32))
    calls = tdsl.op(f).compile(np.ones(50), X.astype(np.float32)).library_calls
    assert calls == ("numba update", "numba clamp")


def test_calls_inside_a_loop():
    def f(x):
        def trip(k, y):
            return np.sort(y[::-1] * -0.5 + tdsl.callback(np.roll, y, y, k))

        return tdsl.fori_loop(0, 5, trip, x)

    wanted = X
    for k in range(5):
        wanted = np.sort(wanted[::-1] * -0.5 + np.roll(wanted, k))
    np.testing.assert_array_equal(tdsl.op(f)(X), wanted)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[0], tdsl.ShapeError, r"returned shape \(50,\), and \(4, 50\)"),
        (lambda x: x > 0, tdsl.DTypeError, "returned bool, and float64"),
        (lambda x: {}["missing"], KeyError, "missing"),
    ],
)
def test_what_goes_wrong_in_a_callback_reaches_the_caller(function, error, message):
    with pytest.raises(error, match=message):
        tdsl.op(lambda x: tdsl.callback(function, x, x))(X)


def test_ops_that_share_code_on_disk_call_their_own_functions():
    def op_of(function):
        return tdsl.op(lambda x: tdsl.callback(lambda y: function(y), x, x))

    for function in (np.sin, np.cos):
        assert (op_of(function)(X) == function(X)).all()


def test_unused_and_repeated_sorts_are_dropped():
    def f(x):
        np.argsort(x)
        return np.median(x, 1), np.percentile(x, 10, 1)

    assert tdsl.op(f).compile(X).library_calls == ("numpy.sort",)


def test_a_modeled_device_refuses_calls():
    with pytest.raises(tdsl.ScheduleError, match=r"calls numpy\.sort at test_library_calls"):
        tdsl.op(lambda x: np.sort(x), device="wormhole_n150")(X)


def test_a_refusal_shows_the_callback_to_write():
    with pytest.raises(tdsl.TraceError, match=r"tdsl\.callback\(numpy\.i0, "):
        tdsl.op(lambda x: np.i0(x))(X)


def test_a_refusal_names_the_function_of_another_library():
    signal = pytest.importorskip("scipy.signal")
    with pytest.raises(tdsl.TraceError, match=r"tdsl\.callback\(scipy\.signal\.lfilter, "):
        tdsl.op(lambda x: signal.lfilter([1], [1, 0.5], x))(X)


SCIPY = """
import numpy as np, tdsl
from scipy import special

def f(x):
    signed = special.logsumexp(x, 1, x[0], return_sign=True)
    layers = special.softmax(x), special.log_softmax(x, 0), special.logsumexp(x, keepdims=True)
    return *signed, *layers, special.gammaln(x), special.expit(x)

x = np.random.default_rng(0).normal(size=(3, 9))
for got, wanted in zip(tdsl.op(f)(x), f(x), strict=True):
    np.testing.assert_allclose(got, wanted, 1e-12, strict=True)
"""


@pytest.mark.parametrize("setting", [{}, {"SCIPY_ARRAY_API": "1"}])
def test_scipys_functions_trace(setting):
    pytest.importorskip("scipy")
    subprocess.run([sys.executable, "-c", SCIPY], check=True, env=os.environ | setting)


def test_foreign_ufuncs_run_inside_the_kernel():
    special = pytest.importorskip("scipy.special")

    def f(x):
        return special.gammaln(abs(x) + 1) - special.jv(2, x[0]), special.erfc(x.astype("f"))

    compiled(f, X)
    program = tdsl.op(lambda x: special.gammaln(x + 1) * 2).compile(X)
    assert (len(program.kernels), program.library_calls) == (1, ("scipy.special.gammaln",))
    compiled(lambda x: (special.sici(x), special.erf(x * 0.1j), special.log_ndtr(x[0, 0])), X)
    check(lambda x: special.agm(x > 0, 2, out=x), X)


def test_the_rest_of_the_library_waits_until_it_is_used():
    code = (
        "import sys, numpy as np, tdsl; tdsl.op(lambda x: np.exp(x).sum())(np.ones(3));"
        "assert not [m for m in sys.modules if m.endswith(('.catalog', '.ordering', '.complex'))]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
