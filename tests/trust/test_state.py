"""Ops with state under threads, `fork`, pickling and a cap on memory."""

import multiprocessing
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tdsl


class Walk:
    def __init__(self, seed):
        self.rng, self.x = np.random.default_rng(seed), np.zeros(20_000 + seed)
        self.time, self.tops = 0.0, []

    def plain_step(self, dt):
        self.x += dt * self.rng.standard_normal(self.x.shape)
        for _ in range(20):
            self.x[1:] = (self.x[1:] + self.x[:-1]) / 2
        self.time += dt
        self.tops.append(self.x.max())

    @tdsl.op
    def step(self, dt):
        self.plain_step(dt)


def walked(walk, steps, method="step"):
    for _ in range(steps):
        getattr(walk, method)(0.5)
    return walk


def assert_is_after(walk, seed, steps):
    expected = walked(Walk(seed), steps, "plain_step")
    np.testing.assert_array_equal(walk.x, expected.x)
    assert (walk.time, walk.tops) == (expected.time, expected.tops)
    assert walk.rng.random() == expected.rng.random()


def test_threads_share_an_op_and_keep_their_own_objects():
    Walk.step.cache_clear()  # so that they also trace at once
    with ThreadPoolExecutor(6) as pool:
        walks = list(pool.map(lambda seed: walked(Walk(seed), 30), range(6)))
    for seed, walk in enumerate(walks):
        assert_is_after(walk, seed, 30)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_child_goes_on_from_its_parents_state():
    walk = walked(Walk(1), 3)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_is_after(walked(walk, 4), 1, 7)
    )
    with warnings.catch_warnings(action="ignore"):  # of forking beside threads
        child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_is_after(walk, 1, 3)


def test_an_object_and_its_bound_op_pickle_together():
    walk = walked(Walk(2), 3)
    copy, step = pickle.loads(pickle.dumps((walk, walk.step)))
    step(0.5)
    assert_is_after(walked(copy, 1), 2, 5)
    assert_is_after(walk, 2, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_appending_for_ever_is_a_memory_error(run_script):
    script = """
import resource, numpy as np, pytest, tdsl

def gather(history, x, last):
    while x[0] != last:
        x = x + 1
        history.append(x)

op, history, x = tdsl.op(gather), [], np.zeros(500)
op(history, x, 2.0)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20), -1))
for _ in range(3):
    pytest.raises(MemoryError, op, history, x, -1.0)
op(history, x, 3.0)
assert [each[0] for each in history] == [1, 2, 1, 2, 3]
"""
    run_script(script)
