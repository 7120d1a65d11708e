"""Random nests of loops and branches against a direct interpreter, to test hoisting and reuse."""

import random

import numpy as np
import pytest

from tdsl.codegen.primitives import rarely
from tdsl.ir.dtypes import INDEX, INT32
from tdsl.ir.expr.algebra import cast, evaluate, load, where
from tdsl.ir.expr.expression import TRUE, axis, buffer, constant, lane, postorder, symbol, variable
from tdsl.ir.loops.statements import Assign, For, If, Store
from tests.codegen.kernels import build, each_processor

WIDTH, SIZE = 5, 16
N = symbol("n", lowest=0)
BUFFERS = [buffer(name, INT32) for name in "abc"]
VARIABLES = [variable("s", INT32), variable("t", INT32), variable("v", INT32, WIDTH)]


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.made = []

    def value(self, axes, width, depth=2):
        """Often one that was made before, since reuse is what could go wrong."""
        pick = self.random.choice
        old = [
            each
            for each in self.made
            if each.width <= width and all(name.op != "axis" or name in axes for name in each.free)
        ]
        if old and self.random.random() < 0.4:
            return pick(old)
        if not depth:
            names = [cast(each, INT32) for each in (N, *axes)] + VARIABLES
            return pick([each for each in names if each.width <= width])
        a, b = (self.value(axes, width, depth - 1) for _ in range(2))
        read = load(*self.place(axes, width))
        self.made.append(pick([a + b, a * 3 ^ b, read, read + a, rarely(a < b, read * b, a)]))
        return self.made[-1]

    def place(self, axes, width):
        pick = self.random.choice
        offset = pick([constant(0), constant(1), cast(VARIABLES[0] & 3, INDEX), *axes])
        if width == 1 or self.random.random() < 0.3:
            return pick(BUFFERS), offset, pick([TRUE, TRUE, offset < 2])
        offset += pick([1, 1, 2]) * lane(width)
        return pick(BUFFERS), offset, pick([TRUE, offset < N + 1])

    def body(self, axes, depth):
        return tuple(self.statement(axes, depth) for _ in range(self.random.randint(2, 3)))

    def statement(self, axes, depth):
        kind = self.random.choice(["for", "for", "if"] * (depth > 0) + ["assign", "store"])
        if kind == "for":
            stop = self.random.choice([N, constant(2), *axes])
            position = axis(f"i{len(axes)}", stop)
            return For(position, stop, self.body([*axes, position], depth - 1))
        if kind == "if":
            return If((self.value(axes, 1) & 3).differs(1), self.body(axes, depth - 1))
        if kind == "assign":
            targets = tuple(self.random.sample(VARIABLES, 2))
            return Assign(targets, tuple(self.value(axes, each.width) for each in targets))
        target, offset, mask = self.place(axes, self.random.choice([1, WIDTH]))
        return Store(target, offset, self.value(axes, offset.width), mask)


def value_of(root, state):
    known = dict(state)
    for expr in postorder([root], state.__contains__):
        if expr.op == "load":
            source, mask, offset = expr.args
            elements = state[source][evaluate(offset, known)]
            known[expr] = np.where(evaluate(mask, known), elements, 0)
        elif expr.op == "rarely":
            known[expr] = evaluate(where(*expr.args), known)
    return evaluate(root, known)


def interpret(body, state):
    for statement in body:
        match statement:
            case For(position, stop, inner):
                for number in range(value_of(stop, state)):
                    state[position] = number
                    interpret(inner, state)
            case If(condition, inner) if value_of(condition, state):
                interpret(inner, state)
            case Assign(variables, values):
                state.update(zip(variables, [value_of(v, state) for v in values], strict=True))
            case Store(target, offset, value, mask):
                lanes = [np.atleast_1d(value_of(each, state)) for each in (offset, value, mask)]
                places, values, on = np.broadcast_arrays(*lanes)
                state[target][places[on]] = values[on]


@each_processor
@pytest.mark.parametrize("seed", range(15))
def test_random_loops(processor, seed):
    body = (
        Assign(tuple(VARIABLES), (constant(1, INT32), constant(2, INT32), constant(3, INT32))),
        *Generator(seed).body([], 3),
        *[Store(b, SIZE - WIDTH + lane(WIDTH), v) for b, v in zip(BUFFERS, VARIABLES, strict=True)],
    )
    kernel = build(processor, [*BUFFERS, N], body)
    for count in (0, 1, 3):
        got = np.random.default_rng(seed).integers(-99, 99, (3, SIZE), np.int32)
        expected = got.copy()
        kernel(*got, count)
        interpret(body, {N: count, **dict(zip(BUFFERS, expected, strict=True))})
        np.testing.assert_array_equal(got, expected)
