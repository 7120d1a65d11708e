"""Python numbers stay symbolic, keep Python's semantics, and guard what they reveal."""

import math
import numbers
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tdsl
from tests.lang.harness import Recording, check, run, sample

NUMBERS = st.sampled_from(
    [0, 1, -1, 2, -7, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)]
) | st.sampled_from([0.0, -0.0, 0.1, -2.5, 2.0**53, 1e308, math.inf, math.nan])
OPERATORS = st.sampled_from(
    [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")]
    + [operator.lt, operator.ge, operator.eq, operator.ne, max]
    + [lambda a, b: -a, lambda a, b: abs(a), lambda a, b: a**2, lambda a, b: math.ceil(a)]
)


@settings(max_examples=300)
@given(OPERATORS, NUMBERS, NUMBERS, NUMBERS, NUMBERS)
def test_arithmetic_is_pythons(op, a, b, other_a, other_b):
    def function(a, b):
        return op(a, b) * 1.0

    try:
        function(a, b)
    except (ArithmeticError, ValueError) as error:
        with pytest.raises(type(error)):
            run(function, a, b)
        return
    recording = Recording(function, a, b)
    check(function, a, b, runner=recording)
    if recording.accepts(other_a, other_b):
        check(function, other_a, other_b, runner=recording)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n, a: x * a + n / x.shape[0] - x.size,
        lambda x, n, a: x[1:-1] + x[2:] * x[:-2] + x[n] + x[:n].sum(),
        lambda x, n, a: x / np.sqrt(x.shape[-1]) * x.shape[-1] ** 0.5 * (1 - a) ** 2,
        lambda x, n, a: x.reshape(x.shape[0], 2, -1).reshape(x.shape[0], -1) + x,
        lambda x, n, a: x.reshape(-1, 2).var(0, ddof=n) if a > 0 else x,
        lambda x, n, a: x[:, : x.shape[1] // 2] * x[:, x.shape[1] // 2 :],
        lambda x, n, a: x * [isinstance(n, int), isinstance(a, numbers.Real)].count(True),
    ],
)
def test_new_values_reuse_the_trace(function):
    recording = Recording(function, sample(6, 6), 2, 0.5)
    others = sample(9, 10), 3, 0.25
    assert recording.accepts(*others)
    check(function, *others, runner=recording, rtol=1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n, a: x.sum(axis=n - 2),
        lambda x, n, a: sum([x] * n),
        lambda x, n, a: x if a > 0.3 else -x,
        lambda x, n, a: x * len(f"{a}"),
        lambda x, n, a: x * {2: 1, 3: 5}[n],
        lambda x, n, a: x[: int(np.ceil(n / 2))],
        lambda x, n, a: x[: n - 1] + x[0],
    ],
)
def test_a_value_that_was_needed_is_guarded(function):
    x = sample(4, 4)
    check(function, x, 2, 0.5, rtol=1e-12)
    assert not Recording(function, x, 2, 0.5).accepts(x, 3, 0.25)


def test_an_integer_must_fit_the_dtype():
    x = np.ones(3, np.uint8)
    recording = Recording(operator.add, x, 5)
    assert recording.accepts(x, 255) and not recording.accepts(x, 256)
    with pytest.raises(OverflowError, match="256 is out of bounds for uint8"):
        run(operator.add, x, 256)


def test_extents_are_not_equal_by_accident():
    recording = Recording(lambda x: x.reshape(x.shape[::-1]) * 2, sample(4, 4))
    assert recording.accepts(sample(3, 5))


def test_text_of_sizes_and_numbers_has_their_values():
    def describe(x, k):
        return f"{x.shape} {[k]} {pow(k, 5, 7)}"

    op = tdsl.op(describe)
    for row in ((np.ones((2, 3)), 4), (np.ones((5, 3)), 6)):
        assert op(*row) == describe(*row)


def test_text_of_data_cannot_be_returned():
    with pytest.raises(tdsl.TraceError, match="needs the data of a tensor"):
        tdsl.op(lambda x: "first: " + str(x[0]))(np.ones(3))


def test_a_scalar_has_no_length():
    def has(x):
        return [hasattr(each, name) for each in (x, x[0]) for name in ("__len__", "__iter__")]

    assert tdsl.op(has)(np.ones(3)) == has(np.ones(3))
