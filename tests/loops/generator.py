"""Random graphs of nested loops and branches, which read and write overlapping parts of arrays."""

import random

import numpy as np

from tdsl.ir.expr.algebra import evaluate
from tdsl.ir.expr.expression import wrap
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.primitives import as_tensor, iota
from tests.loops.building import bind, branch, fail_if, get, loop, put

SIDE = 21


def arrays(seed):
    rng, dtype = np.random.default_rng(seed), [np.int64, np.float64, np.float32][seed % 3]
    shapes = (SIDE, SIDE), (SIDE, SIDE), (SIDE,), (SIDE,)
    values = [(rng.random(shape) * 20 - 9).astype(dtype) for shape in shapes]
    return [*values, rng.integers(0, 9, SIDE)]


def program(seed):
    def function(a, b, x, y, table):
        builder = _Builder(random.Random(seed), table, a.extents[0])
        for each in (a, b, x, y):
            assert each.shape == (a.shape[0],) * each.ndim
        state = builder.block([a, b, x, y, as_tensor(1, a.element), x[0]], depth=0)
        a[...], y[...] = state[0], state[3]
        return state[1], state[2], state[4], state[5]

    return function


class _Builder:
    def __init__(self, rng, table, side):
        self.rng, self.table, self.side = rng, table, side
        self.points = [{}]  # every value that the dynamic symbols in scope can have together

    def values(self, expr):
        sizes = current().sizes
        return [evaluate(wrap(expr), sizes.hints | point) for point in self.points]

    def affine(self):
        names, rng = list(self.points[0]) if self.points else [], self.rng
        expr = wrap(rng.choice([0, 0, 0, 1, 2, 5]))
        if rng.random() < 0.1:
            expr = self.side - 1 - expr
        for name in names[-1:] if rng.random() < 0.5 else names:
            expr += name * rng.choice([0, 1, 1, 1, -1, 2])
        return expr

    def item(self, length):
        """An index, or with a length a slice, that is always in range."""
        for _ in range(20):
            start, step = self.affine(), self.rng.choice([1, 1, 1, 1, -1, 2])
            start = wrap(0) if length is not None and self.rng.random() < 0.5 else start
            last = start if length is None else start + (length - 1) * step
            if all(0 <= each < SIDE for each in self.values(start) + self.values(last)):
                return start if length is None else (start, length, step)
        return 0 if length is None else (0, length)

    def key(self, array, lengths):
        places = sorted(self.rng.sample(range(array.ndim), len(lengths)))
        given = dict(zip(places, lengths, strict=True))
        return [self.item(given.get(axis)) for axis in range(array.ndim)]

    def length(self):
        length = self.rng.choice([self.affine(), self.affine(), self.side - 3, wrap(5), self.side])
        fits = all(0 <= each <= SIDE for each in self.values(length))
        return length if fits and not (length.is_constant and length.value < 2) else wrap(3)

    def value(self, state, lengths, depth=2):
        rng, choice = self.rng, self.rng.random()
        if depth and choice < 0.45:
            left, right = (
                self.value(state, x, depth - 1) for x in (lengths, lengths[rng.randint(0, 1) :])
            )
            return rng.choice([np.add, np.subtract, np.maximum, np.multiply])(left, right) % 17
        if depth and choice < 0.55 and len(lengths) < 2:
            terms = self.value(state, [*lengths, self.length()], depth - 1)
            return terms.astype(np.int64).sum(-1).astype(terms.dtype)
        if depth and choice < 0.65 and len(lengths) == 2:
            depth = self.length()
            sides = ([lengths[0], depth], [depth, lengths[1]])
            left, right = (self.value(state, each, 0).astype(np.int32) % 5 for each in sides)
            return (left[:, :, None] * right[None]).sum(1).astype(state[0].dtype)
        array = rng.choice([each for each in state if each.ndim >= len(lengths)])
        return get(array, *self.key(array, lengths)) if array.ndim else array

    def block(self, state, depth):
        for _ in range(self.rng.choice([1, 1, 1, 2, 3])):
            nests = self.rng.random() < (0.9, 0.45, 0.25, 0)[depth]
            statement = self.rng.choice([self.loop] * 3 + [self.branch]) if nests else self.write
            state = statement(list(state), depth + 1)
        return state

    def write(self, state, depth):
        rng, choice = self.rng, self.rng.random()
        which = rng.randrange(len(state))
        array = state[which]
        if choice < 0.08:
            state[which], state[which ^ 1] = state[which ^ 1], array
        elif choice < 0.2:
            state[which] = self.value(state, list(array.extents)) + rng.choice([0, array])
        elif choice < 0.22:
            fail_if(self.value(state, []) > 10**9, OverflowError, "too large")
        elif choice < 0.3 and len(self.points) < 200:
            outer, position = self.points, self.item(None)
            name = bind(get(self.table, position), 0, 9)
            self.points = [point | {name: k} for point in outer for k in range(9)]
            state = self.write(state, depth)
            self.points = outer
        else:
            lengths = [self.length() for _ in range(rng.choice([0, rng.randint(0, array.ndim)]))]
            key, value = self.key(array, lengths), self.value(state, lengths)
            if rng.random() < 0.5:
                old = get(array, *key) if key else array
                value = rng.choice([np.add, np.add, np.subtract, np.minimum])(old, value)
            state[which] = put(array, key, value) if key else value
        return state

    def loop(self, state, depth):
        rng, outer = self.rng, self.points
        trips = rng.choice(
            [wrap(4), self.side - 14, self.side - 2, self.affine(), 6 - self.affine()]
        )
        counts = self.values(trips)
        if sum(max(each, 0) for each in counts) > 400:
            trips, counts = wrap(2), [2] * len(counts)
        stops_early = rng.random() < 0.15

        def body(counter, going, *state):
            pairs = zip(outer, counts, strict=True)
            self.points = [point | {counter: k} for point, n in pairs for k in range(n)]
            state = self.block(state, depth)
            return self.value(state, []) < 12 if stops_early else going, *state

        state = loop(trips, body, True, *state, going=0 if stops_early else None)[1:]
        self.points = outer
        return state

    def branch(self, state, depth):
        outer, test = self.points, None
        if self.rng.random() < 0.5:
            test = self.affine() < self.affine() + 1
        holds = self.values(test) if test is not None else None

        def side(taken):
            if holds is not None:
                self.points = [x for x, each in zip(outer, holds, strict=True) if each == taken]
            result = self.block(state, depth) if taken or self.rng.random() < 0.5 else state
            self.points = outer
            return result

        condition = self.value(state, []) > 3 if test is None else iota((), lambda: test)
        return branch(condition, lambda: side(True), lambda: side(False))
