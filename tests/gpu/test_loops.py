"""Loops and branches, which on a GPU are axes of kernels or run in the driver."""

import copy
import re

import numpy as np
import pytest

import tdsl
from tests.lang.harness import assert_same
from tests.loops import test_compiled, test_random
from tests.loops.programs import PROGRAMS

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("name", PROGRAMS)
def test_against_python(name):
    test_compiled.check(name, device="cuda")


@pytest.mark.parametrize("seed", [0, 7, 8])
def test_against_the_interpreter(seed):
    test_random.check(seed, device="cuda")


def simulate(u, steps):
    history = []
    for _ in range(steps):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
        if u.max() < 0.3:
            break
        history.append(u.max())
    return np.array(history)


def halve(x):
    count = 0
    while np.abs(x).max() > 1:
        x, count = x / 2, count + 1
    return x, count


def substitute(lower, x):
    for i in range(len(x)):
        if i % 3 == 2:
            continue
        x[i] = (x[i] - (lower[i, :i] * x[:i]).sum()) / lower[i, i]
    return x * 1


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (simulate, (np.eye(41)[20], 30)),
        (halve, (np.arange(-70.0, 9),)),
        (substitute, (np.tri(12) * 2, np.arange(12.0))),
    ],
)
def test_loops_written_in_python(function, args):
    op, ours, theirs = tdsl.op(function, device="cuda"), copy.deepcopy(args), copy.deepcopy(args)
    assert_same((op(*ours), ours[0]), (function(*theirs), theirs[0]))
    assert re.search(r"\b(for|while) ", op.compile(*args).ir("traced"))
