"""Loops and branches on each target, against plain Python."""

import numpy as np
import pytest

import tdsl
from tests.loops.programs import PROGRAMS
from tests.loops.test_graph import listed


def check(name, **options):
    function, reference, arrays = PROGRAMS[name]
    given, updated = arrays(), arrays()
    wanted = [*listed(reference(*updated)), *updated]
    computed = [*listed(tdsl.op(function, **options)(*given)), *given]
    for got, expected in zip(computed, wanted, strict=True):
        np.testing.assert_allclose(np.asarray(got), expected, rtol=1e-13)


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_the_host(name):
    check(name)


@pytest.mark.parametrize("name", ["running_sum", "swapping", "halving", "clipping"])
def test_on_a_modeled_device(name):
    check(name, device="wormhole_n150")
