"""Arrays past 2^31 elements. They are mostly untouched zeros, which take no memory."""

import numpy as np
import pytest

import tdsl

ROWS, COLUMNS = 2**15 + 3, 2**16 + 1
SIZE = ROWS * COLUMNS
MARKS = {5: 1, 2**31 - 1: 2, 2**31: 3, SIZE - 2: 9}  # the only elements that are not zero


@pytest.fixture(scope="module")
def huge():
    array = np.zeros(SIZE, np.int8)
    array[list(MARKS)] = list(MARKS.values())
    return array


def summed_along(axis):
    sums = np.zeros((COLUMNS, ROWS)[axis], np.int64)
    for place, value in MARKS.items():
        sums[divmod(place, COLUMNS)[1 - axis]] += value
    return sums


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.sum(), 15),
        (lambda x: x.argmax(), SIZE - 2),
        (lambda x: x[::-1].argmax(), 1),
        (lambda x: (x == 0).sum(), SIZE - 4),
        (lambda x: x[2**31 - 1 : 2**31 + 2] + x[-3:], [2, 12, 0]),
        (lambda x: tdsl.take(x, np.array([2**31, -2, -SIZE + 5])), [3, 9, 1]),
        (lambda x: x.reshape(ROWS, COLUMNS).sum(axis=0), summed_along(0)),
        (lambda x: x.reshape(ROWS, COLUMNS).sum(axis=1), summed_along(1)),
        (lambda x: x.reshape(ROWS, COLUMNS) @ np.ones(COLUMNS, np.float32), summed_along(1)),
        (
            lambda x: np.ones((8, ROWS), np.float32) @ x.reshape(ROWS, COLUMNS),
            [summed_along(0)] * 8,
        ),
    ],
)
def test_reading(huge, function, expected):
    np.testing.assert_array_equal(tdsl.op(function)(huge), expected)


def test_writing(huge):
    result = tdsl.op(lambda x: x[::-1] * 2 + 1)(huge)[::-1]
    assert list(result[list(MARKS)]) == [2 * value + 1 for value in MARKS.values()]
    result[list(MARKS)] = 1
    assert result[::-1].min() == result[::-1].max() == 1


def test_a_kernel_from_a_small_call_serves_a_huge_one(huge):
    op = tdsl.op(lambda x: x.argmax())
    assert [op(huge[:size]) for size in (100_003, 200_003, 2**31 + 1)] == [5, 5, 2**31]
