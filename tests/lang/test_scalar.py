"""`@tdsl.scalar`, against the same functions run by Python."""

import math

import numpy as np
import pytest

import tdsl

TABLE = np.array([2.0, 3.0, 5.0])


def halve(n):
    return n // 2


def steps_to_one(n):
    steps = 0
    while n > 1:
        n = 3 * n + 1 if n % 2 else halve(n)
        steps += 1
    return steps


collatz = tdsl.scalar(steps_to_one)


def test_control_flow_inside_and_outside_an_op():
    n = np.arange(1, 38)
    expected = np.array([steps_to_one(each) for each in n.tolist()])
    np.testing.assert_array_equal(collatz(n), expected, strict=True)
    assert collatz(27) == 111
    op = tdsl.op(lambda n: (collatz(n + 1) + collatz(n)).sum())
    assert op(n[:-1]) == (expected[1:] + expected[:-1]).sum()
    assert len(op.compile(n[:-1]).kernels) == 1
    reversed_steps = tdsl.op(lambda n: tdsl.compute(n.shape, lambda i: collatz(n[36 - i])))
    np.testing.assert_array_equal(reversed_steps(n), expected[::-1])


def test_arguments_broadcast_and_may_be_bools_and_keywords():
    @tdsl.scalar
    def exceeds(x, flip, limit=0.5):
        return (math.sin(x) > limit) != flip

    x, flip = np.linspace(0, 6, 19, dtype=np.float32), np.array([[True], [False]])
    np.testing.assert_array_equal(exceeds(x, flip=flip), (np.sin(x) > 0.5) != flip, strict=True)


def test_special_functions_come_from_the_c_library():
    x = np.arange(1.0, 6.0)
    actual = tdsl.scalar(lambda x: math.gamma(x) + math.ldexp(x, 2) + math.lgamma(x))(x)
    np.testing.assert_allclose(actual, [math.gamma(v) + 4 * v + math.lgamma(v) for v in x])


def test_division_does_not_trap():
    divide = tdsl.scalar(lambda a, b: a // b + a % b)
    lowest = np.iinfo(np.int64).min
    assert divide(np.array([7, -7, lowest]), np.array([0, 2, -1]))[:2].tolist() == [0, -3]


def test_an_exception_is_reported_and_a_table_is_not_overrun():
    lookup = tdsl.scalar(lambda i: TABLE[i])
    assert lookup(np.array([2, 0])).tolist() == [5.0, 2.0]
    with pytest.raises(ValueError, match="raised an exception"):
        lookup(np.array([0, 1 << 40]))


def test_a_rebound_name_is_seen():
    offset = 1
    shifted = tdsl.scalar(lambda x: x + offset)
    op = tdsl.op(lambda x: shifted(x))
    assert op(np.arange(2)).tolist() == shifted(np.arange(2)).tolist() == [1, 2]
    offset = 5
    assert op(np.arange(2)).tolist() == shifted(np.arange(2)).tolist() == [5, 6]


def factorial(n):
    return n * factorial(n - 1) if n else 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (factorial, "recursive"),
        (lambda n: n.missing, "numba rejects it"),
        (lambda n: (n, n), "one real number"),
        (lambda n: np.ones(n).sum(), "cannot compile"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(tdsl.TraceError, match=f"(?s){message}.*test_scalar.py"):
        tdsl.scalar(function)(np.arange(3))


def gamma(x):
    return math.gamma(x)


def test_a_function_named_as_an_attribute_that_it_uses_is_not_recursive():
    assert tdsl.scalar(gamma)(np.array([3.0, 4.0])).tolist() == [2, 6]
