"""Cases that other compilers have got wrong, compiled and run."""

import math
import operator

import numpy as np
import pytest

import tdsl
from tests.lang.harness import assert_same, check, sample

NAN, INT_MIN = math.nan, np.iinfo(np.int32).min


def compiled(function, *args, rtol=0.0):
    check(function, *args, rtol=rtol, runner=tdsl.op(function))


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (np.maximum, (4, 1, 5), (3, 1)),
        (np.maximum, (), (1,)),
        (np.add, (3, 4), (1, 1, 4)),
        (np.add, (2, 1, 1, 1, 1, 32, 32), (2, 3, 1, 1, 1, 32, 32)),
        (np.matmul, (1, 1, 31, 64, 16), (3, 31, 16, 64)),
        (np.matmul, (0, 2, 3), (1, 3, 4)),
        (np.matmul, (10, 0), (0,)),
    ],
)
def test_broadcasts(function, left, right):
    compiled(lambda a, b: function(a, b), sample(*left), sample(*right), rtol=1e-12)


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (tdsl.add, (2, 5, 4), (3, 1, 4)),
        (tdsl.matmul, (1, 1, 31, 64, 16), (3, 31, 64, 16)),
        (tdsl.matmul, (2, 1), (3, 4)),
    ],
)
def test_invalid_pairs(function, left, right):
    with pytest.raises(tdsl.ShapeError):
        function(sample(*left), sample(*right))


def test_swapped_operands():
    a, b = sample(5), sample(3, 5)
    assert_same(tdsl.subtract(a, b, alpha=2), a - 2 * b)


def test_idle_lanes_do_not_leak():
    assert tdsl.op(lambda x: np.exp(x).sum())(np.zeros((1, 10))) == 10
    assert tdsl.max(np.full((3, 4), -1), axis=-1).tolist() == [-1, -1, -1]


def test_fusion_keeps_a_wrap():
    assert tdsl.op(lambda x: (x + x).astype(np.int16))(np.array([128], np.uint8)).tolist() == [0]


def test_a_literal_does_not_widen():
    compiled(lambda i, f: (i + 1, f * 0.5), sample(3, dtype="int32"), sample(3, dtype="float32"))


def test_a_long_sum_does_not_drift():
    assert tdsl.sum(np.full(10**6, 1 / 255, np.float32)) == pytest.approx(3921.57, abs=0.005)


def test_variance_does_not_cancel():
    assert tdsl.var(40000 + np.arange(4, dtype=np.float32)) == 1.25


def test_nan_is_kept():
    compiled(
        lambda a, b: (np.maximum(a, b), a.argmax(), a * False),
        np.array([NAN, 4.6]),
        np.array([1, NAN]),
    )


def test_division_floors_and_never_traps():
    integers = np.array([-5, -3, INT_MIN, 7], np.int32), np.array([2, 2, -1, 0], np.int32)
    assert tdsl.floor_divide(*integers).tolist() == [-3, -2, INT_MIN, 0]
    assert tdsl.floor_divide(np.array([1.0]), 0.1).tolist() == [9]


def test_positions_are_those_of_the_view():
    compiled(lambda x: x.T.argmax(), sample(3, 5))


def test_an_output_may_overlap_an_input():
    x = np.array([[1, 2], [3, 4]])
    tdsl.op(lambda x: operator.iadd(x, x.T))(x)
    assert x.tolist() == [[2, 5], [5, 8]]


def test_the_cache_tells_calls_apart():
    add, square = tdsl.op(lambda a, b: a + b), sample(4, 4)
    for a, b in [(square, square), (sample(4, 1), sample(1, 4)), (square.T, square)]:
        assert_same(add(a, b), a + b)


def test_a_negative_power_of_an_integer_in_data():
    with pytest.raises(ValueError, match="negative integer powers"):
        tdsl.pow(np.array([2, 3]), np.array([1, -1]))


def test_library_functions_run_outside_an_op():
    x, out = sample(3, 4), np.zeros((3, 4))
    assert tdsl.negative(x, out=out, where=x > 0) is out
    assert_same(out, np.where(x > 0, -x, 0))
    assert_same(tdsl.reshape(x, [np.int64(2), -1]), x.reshape(2, 6))
    assert_same(tdsl.abs([-1, 2]), np.array([1, 2]))
