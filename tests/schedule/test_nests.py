"""Every kind of loop nest against NumPy, at sizes on both sides of its size classes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdsl
from benchmarks import more_workloads  # noqa: F401
from benchmarks.race import relative_error
from benchmarks.workloads import WORKLOADS, inputs

EXTENTS = st.sampled_from([0, 1, 2, 3, 5, 17, 67, 131])


def integers(shape, dtype="float32", seed=0):
    """Small whole numbers, so that any order of summation gives the same bits."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


def check(function, *arrays):
    expected = function(*arrays)
    got = tdsl.op(function)(*arrays)
    np.testing.assert_array_equal(got, expected, strict=True)


@st.composite
def laid_out(draw, shape, dtype):
    """An array of this shape whose axes lie in any order, with any steps."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    memory = integers([shape[k] * abs(steps[k]) for k in order], dtype, draw(st.integers(0, 9)))
    return memory.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name):
    arrays, build = inputs(name), WORKLOADS[name].build
    wide = [each.astype("float64") if each.dtype.kind == "f" else each for each in arrays]
    assert relative_error(tdsl.op(build(tdsl))(*arrays), build(np)(*wide)) < 2e-6


@given(st.data())
def test_broadcasts_strides_and_dtypes(data):
    shape = data.draw(st.lists(EXTENTS, max_size=3))
    arrays = []
    for _ in range(2):
        own = [data.draw(st.sampled_from([n, n, 1])) for n in shape][data.draw(st.integers(0, 1)) :]
        dtype = data.draw(st.sampled_from(["int8", "uint16", "int64", "float32", "float64"]))
        arrays.append(data.draw(laid_out(own, dtype)))
    check(lambda a, b: np.maximum(a * b, a) - b, *arrays)


@given(st.data(), st.sampled_from(["sum", "max", "argmin", "cumsum"]))
def test_reductions_along_any_axis(data, name):
    shape = data.draw(st.lists(EXTENTS.filter(bool), min_size=1, max_size=3))
    x = data.draw(laid_out(shape, data.draw(st.sampled_from(["int16", "float32", "float64"]))))
    axis = data.draw(st.sampled_from([None, *range(x.ndim)]))
    check(lambda x: getattr(x, name)(axis=axis), x)


@given(st.data())
def test_matmul_in_any_layout(data):
    m, k, n = (data.draw(st.sampled_from([1, 2, 7, 33, 101, 263])) for _ in range(3))
    batches = data.draw(st.sampled_from([((), ()), ((3,), ()), ((2, 1), (3,)), ((), (2,))]))
    dtype = data.draw(st.sampled_from(["float32", "float64", "int32"]))
    a, b = (
        data.draw(laid_out((*x, *y), dtype)) for x, y in zip(batches, [(m, k), (k, n)], strict=True)
    )
    check(lambda a, b: (a + 1) @ b - 2 if m == 33 else a @ b, a, b)


@pytest.mark.parametrize(
    "shape", [(3, 70_001), (70_001, 3), (1031, 257), (2, 1031, 67), (300_007,)]
)
def test_long_reductions(shape):
    x = integers(shape)
    function = tdsl.op(lambda x: [(x.sum(k), x.argmax(k)) for k in (None, *range(x.ndim))])
    for axis, (total, position) in zip((None, *range(x.ndim)), function(x), strict=True):
        np.testing.assert_array_equal(total, x.sum(axis))
        np.testing.assert_array_equal(position, x.argmax(axis))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1_000_000, 1), (200_000, 20), (100_000, 3)])
@pytest.mark.parametrize("order", "CF")
def test_sums_do_not_drift(shape, order, dtype):
    x = np.full(shape, 1 / 255, dtype, order)
    exact = x[0, 0].astype(np.longdouble) * len(x)
    error = np.abs(tdsl.op(lambda x: x.sum(axis=0))(x) - exact).max() / exact
    assert error <= 2 * np.finfo(dtype).eps


def test_sums_keep_infinities():
    x = np.ones((3, 5000), "float32")
    x[0, 7], x[1, 4000], x[2, 9], x[2, 3000] = np.inf, -np.inf, np.inf, -np.inf
    for array, axis in ((x, 1), (x.T.copy(), 0)):
        got = tdsl.op(lambda x, axis: x.sum(axis=axis))(array, axis)
        np.testing.assert_array_equal(got, [np.inf, -np.inf, np.nan])


def test_all_pairs_with_another_combiner():
    a, b = integers((101, 300)), integers((300, 77), seed=1)
    check(lambda a, b: (a[:, :, None] + b).min(axis=1), a, b)
