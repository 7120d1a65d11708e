"""Graphs with loops and branches, each with the plain Python that says what it must give."""

from itertools import pairwise

import numpy as np

from tdsl.ir.graph.nodes import ENDLESS, Stack
from tdsl.lang.tracer.context import emit
from tdsl.lang.tracer.tensor import Tensor
from tests.loops.building import bind, branch, fail_if, get, loop, put

PROGRAMS = {}


def program(reference, *shapes):
    def arrays():
        rng = np.random.default_rng(0)
        return [s.copy() if isinstance(s, np.ndarray) else rng.random(s) + 1 for s in shapes]

    def register(function):
        PROGRAMS[function.__name__] = function, reference, arrays
        return function

    return register


def _running_sum(x):
    total = 0.0
    for value in x:
        total = total * 0.5 + value
    return total


@program(_running_sum, 50)
def running_sum(x):
    return loop(x.shape[0], lambda i, total: [total * 0.5 + get(x, i)], 0.0)[0]


def _substitution(lower, x):
    for i in range(len(x)):
        x[i] = (x[i] - lower[i, :i] @ x[:i]) / (lower[i, i] + 40)


@program(_substitution, (37, 37), 37)
def substitution(lower, x):
    def row(i, y):
        rest = (get(lower, i, (0, i)) * get(y, (0, i))).sum()
        return [put(y, [i], (get(y, i) - rest) / (get(lower, i, i) + 40))]

    x[:] = loop(x.shape[0], row, x)[0]


def _swapping(a, b):
    for _ in range(7):
        a, b = b, a[::-1] + b
    return a, b


@program(_swapping, 21, 21)
def swapping(a, b):
    return loop(7, lambda _, a, b: [b, a[::-1] + b], a, b)


def _halving(x):
    steps = 0
    while x.sum() > 1:
        x, steps = np.roll(x, 1) / 2, steps + 1
    return x, steps


@program(_halving, 19)
def halving(x):
    def step(_, going, x, steps):
        x = np.roll(x, 1) / 2
        return x.sum() > 1, x, steps + 1

    return loop(None, step, x.sum() > 1, x, 0, going=0)[1:]


def _clipping(x):
    count = 0
    for i in range(len(x)):
        if x[i] > 1.5:
            x[i], count = 1.5, count + 1
    return count


@program(_clipping, 40)
def clipping(x):
    def element(i, y, count, unused):
        taken = branch(get(y, i) > 1.5, lambda: [put(y, [i], 1.5), count + 1], lambda: [y, count])
        return *taken, unused * 2

    x[:], count, _ = loop(x.shape[0], element, x, 0, 1.0)
    return count


def _segments(starts, x):
    return np.array([x[a:b].sum() for a, b in pairwise(starts)])


@program(_segments, np.array([0, 3, 3, 4, 30, 45]), 45)
def segments(starts, x):
    def segment(i, sums):
        fail_if(get(starts, i + 1) > x.shape[0], IndexError, "past the end")
        start = bind(get(starts, i), 0)
        length = bind(get(starts, i + 1) - get(starts, i), 0, x.extents[0] + 1)
        return [put(sums, [i], get(x, (start, length)).sum())]

    return loop(starts.shape[0] - 1, segment, np.zeros_like(starts[1:], float))[0]


def _history(x):
    rows = []
    while x[0] < 1e30:
        rows.append(x := x * 1.5)
    return np.stack(rows)


@program(_history, 5)
def history(x):
    def step(k, going, x, rows, count):
        x = x * 1.5
        return x[0] < 1e30, x, put(rows, [k, (0, x.shape[0])], x), count + 1

    empty = Tensor(emit(Stack, shape=(ENDLESS, *x.extents), dtype=x.element))
    *_, rows, count = loop(None, step, x[0] < 1e30, x, empty, 0, going=0)
    return get(rows, (0, bind(count, 0)), (0, x.shape[0]))
