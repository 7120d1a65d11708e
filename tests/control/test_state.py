"""Loops and branches that write to objects, globals and lists from outside, and that draw."""

import copy
import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import pytest

import tdsl
from tests.control.harness import agree, count_loops
from tests.lang.harness import assert_same, sample

X = sample(7)
STEPS = 0


@dataclasses.dataclass
class Particle:
    position: np.ndarray
    time: float


class Simulation:
    def __init__(self):
        self.u, self.t, self.history, self.options = X.copy(), 0.0, [], {"dt": 0.25, "resets": 0}

    def step(self):
        self.u = self.u + self.options["dt"] * np.roll(self.u, 1)
        self.t += self.options["dt"]
        if self.u.max() > 20:
            self.u[:] = X
            self.options["resets"] += 1

    def run(self, steps):
        for _ in range(steps):
            self.step()
            self.history.append((self.t, self.u.copy()))
        return self.history[-1][1]

    def settle(self):
        while self.u.max() > 0.1:
            self.u *= 0.5
            self.history.append(self.u.max())
        self.has_settled = True


def assert_same_state(ours, theirs):
    assert_same(vars(ours), vars(theirs))
    assert [type(each) for each in (ours.t, ours.options["resets"])] == [float, int]


def test_methods_update_their_object_on_every_trip():
    ours, theirs, run = Simulation(), Simulation(), tdsl.op(Simulation.run)
    for steps in (30, 2, 45):
        assert_same(run(ours, steps), theirs.run(steps))
        assert_same_state(ours, theirs)
    assert run.cache_info().compiles == 1
    assert count_loops(run, ours, 3) == 1
    tdsl.op(Simulation.settle)(ours)
    theirs.settle()
    assert_same_state(ours, theirs)


def test_globals_and_closures_that_a_helper_writes():
    global STEPS
    total, seen = 0.0, []

    def note(v):
        global STEPS
        nonlocal total
        STEPS += 1
        if v > 0:
            total += float(v)
            seen.append(float(v))

    def run(x):
        for v in x:
            note(v)

    op = tdsl.op(run)
    for calls in (1, 2, 3):
        op(X)
        assert (STEPS, seen) == (7 * calls, X[X > 0].tolist() * calls)
        assert total == np.cumsum(seen)[-1]
    STEPS = 0


def test_a_branch_writes_to_a_list_and_a_dict_only_if_it_is_taken():
    def run(x, box):
        if x[0] > 0:
            box["values"][1] = x[1]
            box["count"] += 1

    op = tdsl.op(run)
    for x in (abs(X), -abs(X)):
        ours, theirs = ({"values": [X, X[0]], "count": 0} for _ in range(2))
        op(x, ours), run(x, theirs)
        assert_same(ours, theirs)


def test_objects_and_dicts_that_each_trip_makes_anew():
    def run(particle, weights, steps):
        for _ in range(steps):
            particle = Particle(particle.position * 0.5, particle.time + 1)
            weights = {name: w - 0.1 * particle.position for name, w in weights.items()}
        return particle.position, particle.time, weights

    agree(run, (Particle(X, 0.0), {"a": X, "b": -X}, 20), loops=1)


def test_a_returned_list_has_the_length_that_the_loop_gave_it():
    def run(x):
        history = []
        while x.max() > 0.1:
            x = x / 3
            history.append({"largest": float(x.max()), "x": x})
        return history

    op = agree(run, (abs(X),), (abs(X) * 1e9,), (X * 0,), loops=1)
    assert type(op(abs(X))) is list


def test_arrays_that_numpy_made_are_written_in_loops():
    def run(x, n):
        table, counts = np.ndarray(40), np.zeros(3)
        tail = counts[1:]
        for k in range(40):
            table[k] = k * k
        for k in range(n):
            tail[0] += 1
            x = x + table[k]
        return x, counts, [0, 1, 2, 3, 4][int(table[2])]

    agree(run, (X, 30), (X, 0))


def walk(x, rng, steps):
    for _ in range(steps):
        x = x + rng.standard_normal(x.shape)
    return x


def metropolis(x, rng, steps):
    for _ in range(steps):
        scale = rng.uniform(0, 2)
        for _ in range(len(x)):
            k, threshold = rng.integers(len(x)), rng.random()
            if x[k] < threshold:
                x[k] += scale
    return x


def alternating(x, rng, steps):
    for step in range(steps):
        if step % 2:
            x = x + rng.normal(x, 2.0)
    return x


def peeled(x, rng, steps):
    total = 0
    for _ in range(steps):
        total = total + x * rng.random(len(x))
    return total


@pytest.mark.parametrize(
    ("function", "loops"), [(walk, 1), (metropolis, 2), (alternating, 0), (peeled, 1)]
)
def test_draws_in_loops_are_numpys_stream(function, loops):
    op, ours = tdsl.op(function), np.random.default_rng(1)
    theirs = copy.deepcopy(ours)
    for x, steps in ((X, 20), (X, 1), (X[:3], 33), (X, 0), (X, 2)):
        assert_same(op(x.copy(), ours, steps), function(x.copy(), theirs, steps))
        assert ours.bit_generator.state == theirs.bit_generator.state
    assert count_loops(op, X, ours, 20) == loops
    assert function is not walk or op.cache_info().compiles <= 2


def test_draws_from_the_shared_generators():
    def run(x):
        for _ in range(100):
            x = x * random.random() + np.random.randn()
        return x

    results = []
    for function in (run, tdsl.op(run)):
        random.seed(3), np.random.seed(3)
        results.append((function(X), function(X), random.random(), np.random.rand()))
    assert_same(*results)


def test_a_draw_that_depends_on_data_is_refused():
    def until(x, rng):
        while x.max() < 9:
            x = x + rng.random()
        return x

    def sometimes(x, rng):
        return x + rng.random() if x[0] > 0 else x

    for function in (until, sometimes):
        rng = np.random.default_rng(0)
        with pytest.raises(tdsl.TraceError, match="Draw enough beforehand"):
            tdsl.op(function)(X, rng)
        assert rng.random() == np.random.default_rng(0).random()


def test_a_captured_array_may_decide_what_python_needs():
    settings = np.array([2, 0])

    def run(x):
        layers = [np.abs, np.negative, np.floor]
        for k in range(int(settings[0])):
            x = layers[k](x)
        return x[:3] if settings[1] else x

    op = agree(run, (X,))
    settings[:] = 3, 1
    assert_same(op(X), run(X))


def test_an_old_value_outlasts_an_update_under_two_conditions():
    def changes(a):
        x, total = a.copy(), 0.0
        for j in range(len(a)):
            old = x.copy()
            if a[j] > 3:
                if a[j] > 5:
                    x[j] += a.sum()
                x[0] += 1
            total += (x - old).sum()
        return total

    def leaves(a):
        count = 0
        for j in range(len(a)):
            for _ in range(len(a)):
                if a[j] > 0:
                    if count < 5:
                        count += len(np.unique(a))
                        continue
                    return (a * a).sum()
        return a[0]

    assert tdsl.op(changes)(np.arange(20.0)) == 2676
    assert tdsl.op(leaves)(np.arange(20.0)) == 2470


@pytest.mark.parametrize("count", [0, 20, 21])
def test_a_swapped_attribute_is_the_very_array_that_python_leaves(count):
    def run(state, count):
        for i in range(count):
            state.u, state.v = state.v, state.u
            state.u[0] += i
        if state.u[0] > 0:
            state.last = state.u

    op, found = tdsl.op(run), []
    for function in (run, op):
        u, v, last = arrays = np.zeros(3), np.ones(3), np.ones(3)
        function(state := SimpleNamespace(u=u, v=v, last=last), count)
        which = [[x is each for each in arrays] for x in vars(state).values()]
        found.append((which, np.array(arrays).tolist()))
    assert found[0] == found[1]


def test_a_kept_row_of_an_updated_array_is_a_view_or_refused():
    def keep(state, x=None):
        state.rows += 1
        if (state.rows if x is None else x).sum() > 0:
            state.best = state.rows[0]

    op = tdsl.op(keep)
    for value in (1.0, -5.0):
        op(state := SimpleNamespace(rows=np.full((2, 3), value), best=np.zeros(3)))
        assert np.shares_memory(state.best, state.rows) == (value > 0)
    with pytest.raises(tdsl.TraceError, match="kept may be a view"):
        op(state, np.ones(3))
