"""Derivatives and batches of loops and branches, and what the way back keeps."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tdsl
from tdsl.passes.transforms import checkpoints
from tests.transforms.harness import (
    check_batching,
    check_derivatives,
    compiled,
    interpreted,
    normal,
)


def diffusion(u, k):
    u = u.copy()
    for _ in range(30):
        u[1:-1] += 0.1 * np.tanh(k) * (u[2:] - 2 * u[1:-1] + u[:-2]) * np.cos(u[1:-1])
    return u


def leapfrog(x, v):
    before, path = x - 0.1 * v, []
    for _ in range(25):
        before, x = x, 2 * x - before - 0.01 * np.sin(x)
        path.append(x)
    return np.stack(path)


def recurrent(xs, w):
    state = np.zeros_like(xs[0])
    for x in xs:
        state = np.tanh(state @ w + x)
    return state


def substitution(lower, b):
    x = b.copy()
    for i in range(len(x)):
        x[i] = (x[i] - lower[i, :i] @ x[:i]) / (lower[i, i] + 9)
    return x


def relaxation(a):
    a = a.copy()
    for i in range(1, len(a)):
        for j in range(1, i):
            if a[i, j] > -0.5:
                a[i, j] = np.sin(a[i - 1, j] * a[i, j - 1])
    return a


def newton(a):
    a = a * a + 1
    x = a.copy()
    while np.abs(x * x - a).max() > 1e-13:
        x = (x + a / x) / 2
    return x


def history(x):
    rows = [x]
    while np.abs(rows[-1]).sum() > 0.1:
        rows.append(np.sin(rows[-1]) * 0.7)
    return (np.stack(rows) ** 2).sum(0)


def early_exit(x):
    total = 0.0
    for value in x:
        if value < -1:
            continue
        total = total * 0.5 + float(value) ** 2
        if total > 1.5:
            break
    return total


def guarded(x):
    if x[0] > 0:
        return np.log(x[0]) * x
    return np.sqrt(-x[0]) + x[np.argmax(x)] * x


def explicit(xs, k):
    return tdsl.scan(lambda carry, x: (np.sin(carry * k + x), carry * x), xs[0], xs)[1]


CASES = {
    diffusion: [(9,), ()],
    leapfrog: [(3,), (3,)],
    recurrent: [(20, 3), (3, 3)],
    substitution: [(20, 20), (20,)],
    relaxation: [(20, 20)],
    newton: [(4,)],
    history: [(4,)],
    early_exit: [(30,)],
    guarded: [(4,)],
    explicit: [(6, 2), ()],
}
COMPILED = (substitution, relaxation, history, early_exit)
each_case = pytest.mark.parametrize("f", CASES, ids=lambda f: f.__name__)


@each_case
def test_derivatives(f):
    check_derivatives(f, *normal(*CASES[f]), run=compiled if f in COMPILED else interpreted)


@each_case
def test_derivatives_with_checkpoints(f, monkeypatch):
    monkeypatch.setattr(checkpoints, "WHOLE_TAPE_BYTES", 0)
    check_derivatives(f, *normal(*CASES[f]), run=compiled if f is diffusion else interpreted)


@each_case
def test_batching(f):
    check_batching(f, *normal(*CASES[f]), run=interpreted, mapped=[0])


@pytest.mark.parametrize("f", [recurrent, newton, guarded], ids=lambda f: f.__name__)
def test_derivatives_of_batched_gradients(f):
    x, *others = normal(*CASES[f])

    def gradients(x):
        def loss(x):
            return np.sum(f(x, *others) ** 3)

        return tdsl.vmap(tdsl.grad(loss))(np.stack([x, -0.5 * x]))

    def oracle(x):
        return interpreted(lambda x: [gradients(x)], x)[0]

    check_derivatives(gradients, x, run=interpreted, oracle=oracle)


def test_any_number_of_trips_including_none():
    def power(x, n):
        y = x
        for _ in range(n):
            y = y * x
        return y

    slope = tdsl.grad(power)
    for n in (40, 0, -3, 1, 3_000_000):
        assert_allclose(slope(1 + 1e-7, n), (max(n, 0) + 1) * (1 + 1e-7) ** max(n, 0))


def rows_kept(f, *args):
    """The leading extents of the tapes and checkpoints in the gradient."""
    text = tdsl.grad(lambda *x: np.sum(f(*x))).compile(*args).ir("legalized")
    return set(re.findall(r"f64\[([\d,]+)\] = scatter", text))


def test_a_long_loop_keeps_few_states():
    def simulate(u, step):
        for _ in range(10_000):
            u = step(u)
        return u

    state = tdsl.TensorSpec((50_000,), "float64")
    assert rows_kept(simulate, state, np.sin) == {"100,50000"}
    assert not rows_kept(simulate, state, lambda u: 0.5 * (u + u[::-1]))


def test_an_update_of_one_element_keeps_few_elements():
    assert rows_kept(relaxation, tdsl.TensorSpec((100, 100), "float64")) <= {"100,100", "99,98"}


def test_an_index_for_each_example_needs_no_loop():
    pick = tdsl.vmap(lambda row, label: row[label])
    x, labels = np.arange(12.0).reshape(3, 4), np.array([3, -1, 0])
    assert_allclose(pick(x, labels), [3, 7, 8])
    assert " for " not in pick.compile(x, labels).ir("legalized")


def test_a_custom_rule_in_a_loop():
    @tdsl.custom_vjp
    def step(x):
        return x * 0.5

    step.defvjp(lambda x: (step(x), x), lambda x, g: (g * (1 + x),))

    def f(x):
        for _ in range(50):
            x = step(x)
        return x

    assert_allclose(tdsl.grad(f)(3.0), np.prod(1 + 3 * 0.5 ** np.arange(50)))


def test_vmap_refuses_what_it_cannot_stack():
    def add_to(total, x):
        total += x

    with pytest.raises(tdsl.TraceError, match="updates an array that all slices share"):
        tdsl.vmap(add_to, (None, 0))(np.zeros(3), np.ones((2, 3)))
    with pytest.raises(tdsl.TraceError, match="depends on data"):
        tdsl.vmap(lambda x, n: x[:n])(np.ones((2, 3)), np.array([1, 2]))
