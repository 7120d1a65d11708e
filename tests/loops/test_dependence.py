"""The dependence test against running every trip of small nests."""

import itertools
import random

from tdsl.ir.dtypes import FLOAT32
from tdsl.ir.expr.algebra import evaluate, maximum, minimum, read, where
from tdsl.ir.expr.expression import TRUE, axis, buffer, dynamic, symbol, wrap
from tdsl.ir.stages.stage import Kind, Part, Stage, extent
from tdsl.ir.stages.steps import Repeat, When, stages_in
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.conflicts import (
    accesses_in,
    find_conflict,
    varying_in,
    without_overwriting,
)

N, ARRAY = symbol("n", lowest=2), buffer("a", FLOAT32)
OUTER = dynamic("o", 0, N)


def random_index(rng, names):
    a, b = (rng.choice(names) for _ in range(2))
    plain = a * rng.choice([1, 1, 1, 2, -1]) + rng.choice([0, 0, 0, 1, -1, N])
    others = [a + b, a - b, a * N + b, a * b, a // 2, a % 2, a % N, wrap(rng.randint(0, 2))]
    others += [minimum(plain, b), maximum(plain, 1), where(plain < 0, plain + N, plain)]
    return plain if rng.random() < 0.7 else rng.choice(others)


def random_stage(rng, names):
    lengths = [wrap(2), N, rng.choice(names), N - rng.choice(names)]
    axes = tuple(axis(f"i{k}", rng.choice(lengths)) for k in range(rng.randint(0, 2)))
    names = [*names, *axes]
    first = [random_index(rng, names) for _ in range(2)]
    second = [each if rng.random() < 0.5 else random_index(rng, names) for each in first]
    mask = TRUE if rng.random() < 0.8 else random_index(rng, names) < random_index(rng, names)
    return Stage(
        Kind.SCATTER, axes, (), (Part((read(ARRAY, first, mask),), (read(ARRAY, second),)),)
    )


def random_steps(rng, names, depth):
    choice = rng.random()
    if depth and choice < 0.3:
        inner = dynamic(f"j{depth}", 0, rng.choice([N, names[-1], N - names[-1] - 1]))
        return (Repeat(inner, random_steps(rng, [*names, inner, inner], depth - 1)),)
    if depth and choice < 0.45:
        test = random_index(rng, names) < random_index(rng, names)
        return (When(test, *(random_steps(rng, names, depth - 1) for _ in range(2))),)
    return tuple(random_stage(rng, names) for _ in range(rng.choice([1, 1, 2])))


def points_of(stage, values):
    for point in itertools.product(*(range(evaluate(extent(a), values)) for a in stage.axes)):
        yield values | dict(zip(stage.axes, point, strict=True))


def elements(accesses, values):
    happening = (x for x in accesses if x.op == "read" and evaluate(x.mask, values))
    return {tuple(evaluate(at, values) for at in each.indices) for each in happening}


def touch(steps, values, reads, writes):
    for step in steps:
        if isinstance(step, Repeat):
            for trip in range(evaluate(step.trips, values)):
                touch(step.body, values | {step.counter: trip}, reads, writes)
        elif isinstance(step, When):
            touch(
                step.body if evaluate(step.condition, values) else step.otherwise,
                values,
                reads,
                writes,
            )
        else:
            for point in points_of(step, values):
                reads |= elements(step.reads, point)
                writes |= elements(step.targets, point)


def small_sizes():
    return ({N: n, OUTER: o} for n in (2, 3, 5) for o in range(n))


def test_trips_that_are_called_independent_are(seeds=range(400)):
    independent = 0
    for rng in map(random.Random, seeds):
        counter = dynamic("k", 0, rng.choice([N, OUTER, N - OUTER]))
        loop = Repeat(counter, random_steps(rng, [OUTER, counter, counter, counter], 2))
        if any(stage.targets[0].op != "read" for stage in stages_in([loop])):
            continue
        if find_conflict(accesses_in([loop]), varying_in([loop]), counter) is not None:
            continue
        independent += 1
        for values in small_sizes():
            trips = [(set(), set()) for _ in range(evaluate(loop.trips, values))]
            for trip, touched in enumerate(trips):
                touch(loop.body, values | {counter: trip}, *touched)
            for (reads, writes), (_, others) in itertools.permutations(trips, 2):
                assert others.isdisjoint(reads | writes), (loop, values)
    assert independent > len(seeds) // 10


def test_a_scatter_that_stays_in_place_reads_nothing_that_it_writes_elsewhere(seeds=range(300)):
    in_place = 0
    for rng in map(random.Random, seeds):
        stage, storage = random_stage(rng, [OUTER]), Storage({ARRAY: Layout.dense([N, N])})
        if stage.targets[0].op != "read" or stage.targets[0].indices == stage.values[0].indices:
            continue
        if (stages := without_overwriting(stage, storage)) is None or len(stages) > 1:
            continue
        in_place += 1
        for values in small_sizes():
            for here, there in itertools.permutations(list(points_of(stage, values)), 2):
                assert elements(stage.reads, here).isdisjoint(elements(stage.targets, there)), stage
    assert in_place > len(seeds) // 10
