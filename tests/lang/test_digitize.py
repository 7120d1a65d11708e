import itertools

import numpy as np
import pytest

import tdsl

VALUES = np.array([np.nan, 1, -np.inf, 2.5, 2, 0, np.inf, 3, np.nan, 4, 1.5])


@pytest.mark.parametrize("right", [False, True])
def test_every_short_list_of_edges(right):
    digitize = tdsl.op(lambda x, bins: np.digitize(x, bins, right))
    for length in range(6):
        for edges in itertools.product([1.0, 2.0, 3.0, np.nan], repeat=length):
            bins = np.array(edges)
            try:
                expected = np.digitize(VALUES, bins, right).tolist()
            except ValueError:
                expected = None
            try:
                assert digitize(VALUES, bins).tolist() == expected, edges
            except tdsl.Error:
                assert expected is None or np.isnan(bins[1:-1]).any(), edges


def test_nan_edges_at_the_end_are_accepted():
    bins = np.array([1, 2, np.nan, np.nan])
    for edges in bins, bins[::-1]:
        assert np.array_equal(tdsl.digitize(VALUES, edges), np.digitize(VALUES, edges))


def test_integer_edges_that_decrease():
    x, bins = np.arange(10, dtype=np.uint8), np.uint8([7, 7, 4, 0])
    assert np.array_equal(tdsl.digitize(x, bins), np.digitize(x, bins))
