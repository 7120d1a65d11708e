"""Compiled loops and branches against the interpreter, bit for bit."""

from dataclasses import replace

import numpy as np
import pytest

import tdsl
from tdsl.schedule.cpu.target import CpuTarget
from tests.ir.stages import interpret_stages
from tests.loops import generator


def check(seed, **options):
    function = generator.program(seed)
    given, stages = (
        generator.arrays(seed),
        interpret_stages(function, lambda: generator.arrays(seed)),
    )
    try:
        _, results, updated = next(stages)
    except OverflowError:
        with pytest.raises(OverflowError):
            tdsl.op(function, **options)(*given)
        return
    computed = tdsl.op(function, **options)(*given)
    for got, wanted in zip([*computed, *given], [*results, *updated], strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("seed", range(10))
def test_random_programs(seed):
    check(seed)


@pytest.mark.parametrize("seed", [*range(40, 44), 777, 782])
def test_random_programs_as_if_they_were_large(seed, monkeypatch):
    """Their loops then run in the driver, or in tiles."""
    tuning = replace(CpuTarget.tuning, small_work=4, fewest_across=2, fewest_chunked_terms=4)
    monkeypatch.setattr(CpuTarget, "tuning", tuning)
    check(seed)
