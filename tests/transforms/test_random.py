"""Random programs. `python -m tests.transforms.test_random FIRST LAST` compiles other seeds."""

import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tdsl
from tests.transforms.harness import (
    check_batching,
    check_derivatives,
    compiled,
    interpreted,
    normal,
)


def fitted(y, x):
    """Something made of `y` that broadcasts against `x`."""
    if y.ndim > x.ndim:
        y = y.sum(tuple(range(y.ndim - x.ndim)))
    for axis in range(-y.ndim, 0):
        if y.shape[axis] != x.shape[axis]:
            y = y.mean(axis, keepdims=True)
    return y


def some_key(draw, shape):
    def part(n):
        start, step = draw(n), (1, 1, 2, 3, -1, -2)[draw(6)]
        return (start, slice(start, None, step), slice(None, None, step), slice(None))[draw(4)]

    return (*[part(n) for n in shape[:-1]], slice(draw(shape[-1]), None, (1, 2, -1)[draw(3)]))


# Each takes a source of random integers and two values of the program, and gives a step.


def unary(draw, x, y):
    f = (np.sin, np.tanh, np.abs, np.square, np.arctan, np.negative)[draw(6)]
    return lambda x, y: f(x)


def binary(draw, x, y):
    f = (np.add, np.subtract, np.multiply, np.maximum, np.hypot, np.logaddexp)[draw(6)]
    return lambda x, y: f(x, fitted(y, x) + 0.3)


def selected(draw, x, y):
    return lambda x, y: np.where(x > 0.11, np.log(x + 0.1), fitted(y, x) / (2 + x * x))


def sliced(draw, x, y):
    key = some_key(draw, x.shape)
    return lambda x, y: x[key]


def moved(draw, x, y):
    axis, n = draw(x.ndim), 1 + draw(min(x.shape))
    divisors = [k for k in range(1, x.size + 1) if x.size % k == 0]
    rows, at = divisors[draw(len(divisors))], np.array([draw(x.shape[axis]) for _ in range(3)])
    return (
        lambda x, y: np.moveaxis(x, axis, 0),
        lambda x, y: x.reshape(rows, -1),
        lambda x, y: np.roll(x, n, axis),
        lambda x, y: np.repeat(x, 2, axis),
        lambda x, y: np.concatenate([x, x * fitted(y, x)], axis),
        lambda x, y: np.pad(x, (1, 0), ("constant", "edge", "wrap")[n % 3]),
        lambda x, y: sliding_window_view(x, n, axis).prod(-1),
        lambda x, y: np.take(x, at, axis),
    )[draw(8)]


def reduced(draw, x, y):
    f, axis = (np.sum, np.mean, np.max, np.prod, np.var)[draw(5)], draw(x.ndim)
    return lambda x, y: f(x, axis, keepdims=True)


def scanned(draw, x, y):
    f, axis = (np.cumsum, np.cumprod)[draw(2)], draw(x.ndim)
    return lambda x, y: f(np.sin(x), axis)


def multiplied(draw, x, y):
    return lambda x, y: np.tanh(x @ np.swapaxes(np.atleast_2d(x * fitted(y, x)), -1, -2))


def softmax(draw, x, y):
    axes = draw(x.ndim), draw(x.ndim)

    def step(x, y):
        weights = np.exp(x - x.max(axes[0], keepdims=True))
        return weights / weights.sum(axes[1], keepdims=True)

    return step


def updated(draw, x, y):
    key, adds = some_key(draw, x.shape), draw(2)

    def step(x, y):
        x = x.copy()
        if adds:
            x[key] *= fitted(y, x[key])
        else:
            x[key] = np.cos(fitted(y, x[key]))
        return x

    return step


def recurrence(draw, x, y):
    def step(x, y):
        x = x.copy()
        for i in range(1, x.shape[-1]):
            if x[..., i - 1].sum() > 0.13:
                x[..., i] += np.sin(x[..., i - 1] * y.mean())
        return x

    return step


def iterated(draw, x, y):
    inner = (unary, binary, selected, softmax, updated, recurrence)[draw(6)](draw, x, y)

    def counted(x, y):
        for _ in range(len(x) + 20):
            x = 0.9 * x + 0.1 * np.sin(inner(x, y))
        return x

    def until_small(x, y):
        size = np.abs(x).sum() + 2.7
        while size > 1:
            x, size = np.sin(inner(x, y)), size * 0.5
        return x * size

    return (counted, until_small)[draw(2)]


STEPS = (unary, binary, selected, sliced, moved, moved, reduced, scanned, multiplied, softmax)
STEPS += (updated, recurrence, iterated)


def random_program(seed):
    rng = np.random.default_rng(seed)

    def draw(limit):
        return int(rng.integers(limit))

    args = normal(*[[1 + draw(5) for _ in range(1 + draw(3))] for _ in range(2)], seed=seed)
    values, steps = list(args), []
    while len(steps) < 6:
        first, second = len(values) - 1 - draw(2), draw(len(values))
        step = STEPS[draw(len(STEPS))](draw, values[first], values[second])
        if (value := step(values[first], values[second])).size <= 200 and np.abs(value).max() < 50:
            values.append(value)
            steps.append((step, first, second))

    def program(*arrays):
        values = list(arrays)
        for step, first, second in steps:
            values.append(step(values[first], values[second]))
        return values[-1] + fitted(values[-2], values[-1])

    return program, args


@np.errstate(invalid="ignore")
def check(seed, run):
    program, args = random_program(seed)
    check_derivatives(program, *args, run=run)
    check_batching(program, *args, run=run, mapped=[None, [0], [1]][seed % 3])


@pytest.mark.parametrize("seed", [*range(8), 131])
def test_random_programs(seed):
    check(seed, compiled if seed in (0, 131) else interpreted)


if __name__ == "__main__":
    tdsl.pipeline.verify_passes = True
    for each in range(*map(int, sys.argv[1:])):
        try:
            check(each, compiled)
        except Exception as error:
            print(f"seed {each}: {error!r}"[:300], flush=True)
