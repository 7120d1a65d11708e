"""The four explicit forms, against the Python loops that define them."""

import numpy as np
import pytest

import tdsl
from tests.lang.harness import assert_same, sample


def test_fori_loop_serves_every_count_with_one_program():
    smooth = tdsl.op(lambda x, n: tdsl.fori_loop(1, n, lambda i, y: y * 0.5 + x / i, x))
    x = sample(7)
    for n in (5, 2, 1, 0, 300):
        expected = x
        for i in range(1, n):
            expected = expected * 0.5 + x / i
        assert_same(smooth(x, n), expected)
    assert smooth.cache_info().compiles == 1


def test_while_loop_carries_a_dict():
    def halve(x):
        def step(state):
            return {"x": state["x"] / 2, "steps": state["steps"] + 1}

        return tdsl.while_loop(lambda state: abs(state["x"]).max() > 1, step, {"x": x, "steps": 0})

    x = np.array([3.0, -40.0, 9.0])
    assert_same(tdsl.op(halve)(x), {"x": x / 64, "steps": 6})
    assert_same(tdsl.op(halve)(x / 100), {"x": x / 100, "steps": 0})


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 6])
def test_scan_stacks_each_output(reverse, length):
    def step(total, pair):
        total = total + pair[0] * pair[1]
        return total, {"total": total, "least": total.min()}

    x, w = sample(length, 3), sample(length)
    last, outputs = tdsl.scan(step, np.zeros(3), (x, w), reverse=reverse)
    order = slice(None, None, -1 if reverse else 1)
    totals = np.cumsum((x * w[:, None])[order], 0)[order]
    assert_same(last, totals[order][-1] if length else np.zeros(3))
    assert_same(outputs, {"total": totals, "least": totals.min(1)})


def test_only_the_side_that_is_taken_raises():
    pick = tdsl.op(lambda x, k: tdsl.cond(k[0] < len(x), lambda: x[k[0]], lambda: -x[0]))
    x = sample(4)
    assert pick(x, np.array([2, 0])) == x[2]
    assert pick(x, np.array([9, 0])) == -x[0]
    with pytest.raises(IndexError, match=r"test_forms\.py"):
        pick(x, np.array([-9, 0]))


def test_a_carry_that_changes_shape_is_refused():
    def grow(x):
        return tdsl.while_loop(lambda y: y.sum() < 99, lambda y: np.concatenate([y, y]), x)

    with pytest.raises(tdsl.TraceError, match=r"shape \(\d+,\) before a trip"):
        tdsl.op(grow)(np.ones(3))
