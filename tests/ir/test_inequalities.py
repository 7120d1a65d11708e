"""The solver for conditions on indices, against trying every value."""

import itertools
import random
from functools import cache

import numpy as np
import pytest

from tdsl.ir.expr.algebra import all_of, evaluate, maximum, minimum, where
from tdsl.ir.expr.expression import dynamic, symbol
from tdsl.ir.expr.inequalities import are_impossible
from tdsl.ir.expr.ranges import ceiling
from tdsl.ir.expr.sizes import Sizes, Undecided

N, M = symbol("n", lowest=2), symbol("m")
I = dynamic("i", 0, N)  # noqa: E741
J = dynamic("j", 0, N - I - 1)


def random_index(rng, depth=2):
    if not depth or rng.random() < 0.3:
        return rng.choice([I, J, N, M]) * rng.choice([1, 1, 1, -1, 2]) + rng.randint(-2, 2)
    a, b, c = random_index(rng, depth - 1), random_index(rng, depth - 1), rng.randint(2, 3)
    options = [a + b, a - b, a * b, a // c, a % c, a % N, minimum(a, b), maximum(a, b)]
    return rng.choice([*options, where(a < 0, a + N, a)])


def random_condition(rng):
    a, b = random_index(rng), random_index(rng)
    return rng.choice([a < b, a >= b, a.equals(b), a.equals(b), a.differs(b), (a < 0) | (b > N)])


@cache
def every_point():
    points = itertools.product(range(2, 8), range(-5, 9), range(8), range(8))
    values = np.array([p for p in points if p[2] + p[3] + 1 < p[0]]).T
    return dict(zip([N, M, I, J], values, strict=True))


def test_impossible_is_never_said_of_what_has_a_solution():
    rng, impossible = random.Random(0), 0
    for _ in range(400):
        conditions = [J >= 0, J < N, I + J + 1 < N, *(random_condition(rng) for _ in range(3))]
        if are_impossible(conditions):
            impossible += 1
            assert not np.any(evaluate(all_of(conditions), every_point())), conditions
    assert impossible > 100


def test_a_condition_on_counters_is_decided_under_a_guard():
    sizes = Sizes()
    sizes.hints |= {N: 5, M: 9}
    assert sizes.decide(I + J + 1 < N) and not sizes.guards
    assert sizes.decide(I < M)
    assert [evaluate(all_of(sizes.guards), {N: 5, M: m}) for m in (4, 5)] == [False, True]
    with pytest.raises(Undecided):
        sizes.decide(I > 0)
    sizes.facts.append(I.differs(0))
    assert sizes.decide(I > 0)


def test_no_value_exceeds_the_ceiling():
    rng, bounded = random.Random(1), 0
    for _ in range(300):
        expr = random_index(rng)
        if (most := ceiling(expr)) is None:
            continue
        bounded += 1
        assert not most.is_dynamic and np.all(evaluate(expr <= most, every_point())), expr
    assert bounded > 150
