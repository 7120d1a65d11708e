"""Both sides of a cheap branch run, but one that is not taken reads nothing out of range."""

import numpy as np
import pytest

import tdsl
from tests.trust.fences import Fenced, needs_fences


def counter_from_data(x, counts):
    total = x[0]
    for i in range(len(counts)):
        for j in range(counts[i]):
            if x[j] < 0:
                break
            total += x[j - 1] if j == 2 else 1
    return total


def index_from_data(x, counts):
    total = x[0]
    for i in range(len(counts)):
        k = int(counts[i]) - 3
        total += x[k] if 0 <= k < len(x) else 1
    return total


def nested(x, counts):
    total = 0
    for i in range(len(counts)):
        for j in range(counts[i]):
            k = -1
            while k < len(x) - 1 and (x[j - 1] > x[i - j] or k < 2):
                k += 1
                if j != 2:
                    x[counts] = x[k]
                    total += 1
                    break
    return total


@needs_fences
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("function", [counter_from_data, index_from_data, nested])
def test_an_index_that_only_the_condition_keeps_in_range(function, at_end):
    x, counts = np.arange(5.0), np.array([4, 0, 3, 1, 2])
    assert tdsl.op(function)(Fenced(x, 0, at_end).array, counts) == function(x, counts)
