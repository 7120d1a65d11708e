"""Loops and branches, which on a GPU are axes of kernels or run in the driver."""

import pytest

from tests.loops import test_compiled, test_random
from tests.loops.programs import PROGRAMS

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("name", PROGRAMS)
def test_against_python(name):
    test_compiled.check(name, device="cuda")


@pytest.mark.parametrize("seed", [0, 7, 8])
def test_against_the_interpreter(seed):
    test_random.check(seed, device="cuda")
