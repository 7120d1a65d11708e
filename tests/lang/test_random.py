"""`tdsl.random`, against Python's integers and the laws that the draws should follow."""

import math

import numpy as np
import pytest

import tdsl
from tdsl.random import integers, normal, uniform

COUNT = 200_000
GAMMA, WORD = 0x9E3779B97F4A7C15, 1 << 64


def mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % WORD
    return z ^ z >> 31


def stream(seed, kind, count):
    state = mix(mix(kind + GAMMA) ^ seed)
    return [mix((state + GAMMA * k) % WORD) for k in range(1, count + 1)]


def test_the_bits_are_those_of_splitmix64():
    assert mix(GAMMA) == 0xE220A8397B1DCDAF  # its first output from a state of 0
    assert uniform(7, (2, 3)).ravel().tolist() == [(z >> 11) / 2**53 for z in stream(7, 0, 6)]
    for low, high in ((-3, 4), (-(2**62), 2**62 + 12345)):
        wanted = [low + (z * (high - low) >> 64) for z in stream(7, 3, 50)]
        assert integers(7, 50, low, high).tolist() == wanted


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distributions(dtype):
    def distance(cumulative):
        return abs(cumulative - np.arange(COUNT) / COUNT).max() * math.sqrt(COUNT)

    u, z = uniform(1, COUNT, dtype), normal(1, COUNT, dtype)
    assert u.dtype == z.dtype == dtype and u.min() >= 0 and u.max() < 1
    assert distance(np.sort(u)) < 2  # Kolmogorov's test
    assert distance(np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in np.sort(z).tolist()])) < 2
    others = [z, u[::-1], np.roll(u, 1), uniform(2, COUNT, dtype), uniform((1, 0), COUNT, dtype)]
    assert abs(np.corrcoef([u, *others])[0, 1:]).max() < 4 / math.sqrt(COUNT)


def test_draws_fuse_and_are_the_same_on_every_target():
    def dropout(x, seed):
        return x * (uniform(seed, x.shape, x.dtype) < 0.5)

    op, x = tdsl.op(dropout), np.ones((8, 40), np.float32)
    assert (op(x, 1) == (uniform(1, x.shape, x.dtype) < 0.5)).all() and (op(x, 1) != op(x, 2)).any()
    assert op.cache_info().compiles == len(op.compile(x, 1).kernels) == 1
    assert (tdsl.op(dropout, device="wormhole_n150")(x, 1) == op(x, 1)).all()


@pytest.mark.parametrize(
    "draw",
    [lambda: uniform(0.5, 3), lambda: normal(0, 3, int), lambda: integers(0, 3, 5, 5)],
)
def test_bad_arguments(draw):
    with pytest.raises(tdsl.Error):
        draw()
