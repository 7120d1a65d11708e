"""The index simplifier against plain integer arithmetic, at every position."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdsl.ir.expr import algebra, index
from tdsl.ir.expr.expression import ZERO, axis, constant, symbol
from tdsl.ir.expr.sizes import Sizes

m, n, s = symbol("m", lowest=2), symbol("n", lowest=1), symbol("s")
i, j, k, flat = axis("i", m), axis("j", n), axis("k", 4), axis("flat", 4 * m * n)
POINTS = [
    (mv, nv, sv, iv, jv, kv, (4 * mv * nv - 1) * (iv + jv + kv) // (mv + nv + 1))
    for mv in (2, 3, 7)
    for nv in (1, 2, 5)
    for sv in (-9, -1, 0, 4)
    for iv in range(mv)
    for jv in range(nv)
    for kv in range(4)
]
VALUES = dict(zip((m, n, s, i, j, k, flat), np.array(POINTS).T, strict=True))
DIVISORS = [m, n, m * n, 4 * n, n + 1, m - 1, *map(constant, (1, 2, 3, 4, 8, 12, -1, -2, -4))]
BINARY = [(op, op) for op in (operator.add, operator.sub, operator.mul)]
BINARY += [(algebra.minimum, np.minimum), (algebra.maximum, np.maximum)]


def value_of(expr):
    return np.broadcast_to(algebra.evaluate(expr, VALUES), len(POINTS))


def combine(ops, left, right):
    return ops[0](left[0], right[0]), ops[1](left[1], right[1])


def known(exprs):
    return st.sampled_from([(expr, value_of(expr)) for expr in exprs])


def extend(terms):
    divisions = st.sampled_from([(op, op) for op in (operator.floordiv, operator.mod)])
    return st.builds(combine, st.sampled_from(BINARY), terms, terms) | st.builds(
        combine, divisions, terms, known(DIVISORS)
    )


LEAVES = [*VALUES, i * n + j, (i * n + j) * 4 + k, flat // 4, *map(constant, (-3, -1, 1, 2, 4))]
expressions = st.recursive(known(LEAVES), extend, max_leaves=6)


@settings(max_examples=500)
@given(expressions)
def test_simplifying_keeps_the_value(pair):
    expr, expected = pair
    np.testing.assert_array_equal(value_of(expr), expected)
    np.testing.assert_array_equal(value_of(index.recombine(expr)), expected)
    low, high = index.bounds(expr)
    assert low <= expected.min() and expected.max() <= high
    assert not index.is_nonnegative(expr) or expected.min() >= 0
    if (step := index.coefficient(expr, s)) is not None:
        moved = algebra.evaluate(expr, {**VALUES, s: VALUES[s] + 1})
        np.testing.assert_array_equal(value_of(step), moved - expected)


@settings(max_examples=300)
@given(expressions, expressions)
def test_comparisons_are_decided_only_when_true(left, right):
    np.testing.assert_array_equal(value_of(left[0] < right[0]), left[1] < right[1])
    np.testing.assert_array_equal(value_of(left[0] <= right[0]), left[1] <= right[1])
    np.testing.assert_array_equal(value_of(left[0].equals(right[0])), left[1] == right[1])


def test_the_divisions_of_a_reshape_fold_away():
    position = (i * n + j) * 4 + k
    assert position // (4 * n) is i
    assert position // 4 % n is j
    assert position % 4 is k
    assert flat // (4 * m * n) is ZERO
    assert index.recombine(flat // n * n + flat % n) is flat


@pytest.mark.parametrize(
    ("left", "right", "hints"),
    [(m, n, (5, 5)), (m - 1, n - 1, (5, 5)), (m - 2, n + 1, (8, 5)), (2 * m, 2 * n + 4, (7, 5))],
)
def test_equal_extents_become_one_expression(left, right, hints):
    sizes = Sizes()
    sizes.hints = dict(zip((m, n), hints, strict=True))
    assert not sizes.equate(left + 1, right)
    assert not sizes.guards
    assert sizes.equate(left, right)
    assert sizes.resolve(left) is sizes.resolve(right)
    assert len(sizes.guards) == 1
