"""Which arrays a large kernel asks for ahead of time."""

import re

import numpy as np

import tdsl


def requests(function, *shapes):
    program = tdsl.op(function).compile(*(np.zeros(shape, np.float32) for shape in shapes))
    return set(re.findall(r"prefetch_(l\d)\((\w+)\[", program.ir("loops")))


def test_a_vector_that_every_row_reuses_is_not_prefetched():
    assert requests(lambda a, v: a @ v, (3000, 2000), 2000) == {("l2", "a")}


def test_many_rows_at_once_are_asked_for_even_from_the_cache():
    found = requests(lambda x: x.sum(axis=0), (1000, 2000))
    assert {level for level, name in found if name == "x"} == {"l2"}


def test_a_loop_over_arrays_that_stay_in_the_cache_asks_for_nothing():
    def relax(a, b):
        for _ in range(100):
            b[1:, 1:] = a[:-1, 1:] + a[1:, :-1]
            a[1:, 1:] = b[:-1, 1:] - b[1:, :-1]

    assert not requests(relax, (400, 400), (400, 400))
    assert requests(relax, (2000, 2000), (2000, 2000))
