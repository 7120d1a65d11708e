"""Random runs of updates, stencils and reductions, in tiles so small that a wrong join shows."""

import random
from unittest import mock

import numpy as np
import pytest

import tdsl
from tdsl.schedule.cpu.target import CpuTarget
from tests.trust.stress import MINIATURE

SIDE = 23


def source_of(seed):
    """A function of three square arrays of integers, so that every order gives the same bits."""
    draw, sides, lines = random.Random(seed), dict.fromkeys("abc", (SIDE, SIDE)), []

    def view(shape, names):
        name = draw.choice([n for n in names if np.all(np.greater_equal(sides[n], shape))])
        spare = np.subtract(sides[name], shape)
        starts = [draw.randint(0, each) for each in spare]
        cuts = [f"{a}:{a - b or ''}" for a, b in zip(starts, spare, strict=True)]
        twists = ["[::-1]", "[:, ::-1]", *[".T"] * (shape[0] == shape[1]), *[""] * 14]
        return f"{name}[{', '.join(cuts)}]{draw.choice(twists)}"

    def value(shape):
        names = list(sides)[-2:] if draw.random() < 0.5 and len(sides) > 4 else sides
        names = [*names, *"a"[: all(np.any(np.less(sides[n], shape)) for n in names)]]
        ends = [".sum(1, keepdims=True)", ".max(0)", ".cumsum(1)", *[""] * 9]
        terms = [view(shape, names) + draw.choice(ends) for _ in range(draw.randint(0, 3))]
        return " + ".join([f"{view(shape, names)} * 3", *terms])

    for number in range(draw.randint(3, 8)):
        known = draw.choice(list(sides.values())[-3:])
        shape = tuple(each - draw.choice([0, 0, 1, 2]) for each in known)
        if draw.random() < 0.45:
            lines.append(f"{view(shape, sides)}[...] {draw.choice(['=', '+='])} {value(shape)}")
        else:
            lines.append(f"t{number} = {value(shape)}")
            sides[f"t{number}"] = shape
    results = [*(each for each in list(sides)[3:-1] if draw.random() < 0.2), list(sides)[-1]]
    return "\n    ".join(["def run(a, b, c):", *lines, f"return {' + 0, '.join(results)} + 0"])


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_agrees_with_numpy(seed):
    namespace = {}
    exec(source := source_of(seed), namespace)
    arrays = list(np.random.default_rng(seed).integers(-9, 10, (3, SIDE, SIDE)))
    copies = [each.copy() for each in arrays]
    with mock.patch.object(CpuTarget, "tuning", MINIATURE):
        got = tdsl.op(namespace["run"])(*copies)
    np.testing.assert_equal((got, copies), (namespace["run"](*arrays), arrays), err_msg=source)
