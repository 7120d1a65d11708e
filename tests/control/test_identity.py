"""`is` and `id` give Python's answer, or the op says that it cannot tell."""

import operator

import numpy as np
import pytest

import tdsl
from tests.control.harness import agree

X = np.arange(20.0)
TOLERANCE, ZERO, THREE = 1e-5, 0, 3


def test_a_number_argument_is_told_from_an_equal_one():
    def fill(x, value=np.nan):
        return x + 1 if value is np.nan else x

    def default(x, tolerance):
        return x + (tolerance is TOLERANCE)

    def listed(x, value):
        return x + (value in (None, np.nan))

    def same(x, a, b):
        return x + (a is b)

    nan, large = float("nan"), int("1000")
    for function, rows in (
        (fill, [(), (nan,), (np.nan,), (1.0,)]),
        (default, [(TOLERANCE,), (float("1e-5"),), (TOLERANCE,)]),
        (listed, [(np.nan,), (nan,), (2.0,)]),
        (same, [(3, 3), (3, 4), (large, large), (large, int("1000")), (nan, nan), (nan, np.nan)]),
    ):
        op = tdsl.op(function)
        for row in rows:
            assert np.array_equal(op(X, *row), function(X, *row)), (function.__name__, row)


def test_small_integers_and_numpy_bools_are_identical_if_equal():
    def count(x, k):
        total = int(k is ZERO) + 2 * (len(x) is THREE)
        for i in range(len(x)):
            total += 4 * (i is THREE) + 8 * ((x[i] > 1) is np.True_) + 16 * ((x[i] > 1) is True)
        return total

    agree(count, (X, 0), (X[:3], 1), loops=1)


def test_data_is_never_a_python_constant():
    agree(lambda x: x + (x[0] is np.nan), (np.array([np.nan, 1]),))


def test_a_sentinel_that_the_first_trip_replaces():
    def largest(x):
        best = np.nan
        for value in x:
            if best is np.nan or value > best:
                best = value
        return best

    agree(largest, (X,), (-X,), loops=1)


def test_an_array_that_a_branch_chooses():
    def which(x, other):
        y = x if x[0] < 5 else x + 1
        return int(y is x) + 2 * operator.is_(y, other) + 4 * operator.is_not(x, y)

    op = tdsl.op(which)
    for x in (X, X + 9):
        for other in (x, x.copy()):
            assert op(x, other) == which(x, other)


def test_a_loop_that_hides_a_view_is_unrolled():
    def count(x):
        c, d, total = x * 2, x, 0
        for _ in range(len(x)):
            total += d is c
            c = d[::-1]
            for _ in range(len(x)):
                d = c
        return total

    agree(count, (X,))


def _view(x):
    view = x[::-1]
    return (view if x[0] < 5 else x + 1) is view


def _selection(x):
    return (x[x > 3] if x[0] > 5 else x) is x


def _tuple(x):
    pair = x, x
    return (pair if x[0] < 5 else (x + 1, x)) is pair


def _scalar(x):
    a, b = x[0], x[1]
    return min(a, b) is a


def _by_id(x):
    return id(x if x[0] < 5 else x + 1) == id(x)


@pytest.mark.parametrize("function", [_view, _selection, _tuple, _scalar, _by_id])
def test_what_cannot_be_told_is_refused(function):
    assert function(X) is True
    with pytest.raises(tdsl.TraceError, match="which object this is"):
        tdsl.op(function)(X)
