"""One-line programs on rows of about a vector, in the nests of large arrays and against fences."""

import os
import random
from unittest import mock

import numpy as np
import pytest

import tdsl
from benchmarks.sweep import DTYPES, LAYOUTS, PROGRAMS
from tdsl.schedule.cpu.target import CpuTarget
from tests.trust.fences import Fenced, fenced_runtime, needs_fences
from tests.trust.stress import MINIATURE, Trial

CODE = [
    *(each for kind in PROGRAMS.values() for each in kind),
    *("np.stack([x, x[::-1], x * 0, x + x], -1)", "np.concatenate([x[..., :2], x[..., :3]], -1)"),
    *("x[..., np.arange(x.shape[-1]) * 3 % x.shape[-1]]", "(x > 97).any()", "(x < 3).argmax(axis)"),
    *("np.sqrt(x / 3 + x // 2) / (x % 5 + 1)", "np.where(x > x[::-1], x[..., ::-1], x)"),
]


def check(seed):
    choose, generator = random.Random(seed).choice, np.random.default_rng(seed)
    code, dtype, layout = choose(CODE), choose(DTYPES), LAYOUTS[choose(["C", *LAYOUTS])]
    lengths, rank = [1, 2, 3, 5, 9, 12, 16, 17, 31, 33, 45, 70], choose([2, 3])
    function = eval(f"lambda x: {code}", {"np": np, "axis": choose(range(rank))})
    with (
        fenced_runtime(),
        mock.patch.dict(os.environ, TDSL_CPU=choose(Trial.processors())),
        mock.patch.object(CpuTarget, "tuning", MINIATURE),
        np.errstate(all="ignore"),
    ):
        op, shape = tdsl.op(function), [choose(lengths) for _ in range(rank)]
        for at_end in (False, True, False, True):
            x = layout(lambda shape: generator.integers(0, 99, shape).astype(dtype), shape)
            try:
                expected = function(x)
            except TypeError:  # such as the difference of bools
                return
            got = op(Fenced(x, 0, at_end).array)
            if got.dtype.kind != "f" or not any(n in code for n in ("sum", "mean", "var", "exp")):
                np.testing.assert_array_equal(got, expected, code, strict=True)
            elif dtype != "float16" and got.dtype != np.float16:  # NumPy rounds those at each step
                np.testing.assert_allclose(got, expected, 1e-3, 1e-4, err_msg=code)
            shape[choose(range(rank))] += at_end


@needs_fences
@pytest.mark.parametrize("seed", range(60))
def test_short_rows(seed):
    check(seed)
