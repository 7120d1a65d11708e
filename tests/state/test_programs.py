"""An op returns what its function does, and leaves the state that it leaves, on every call."""

import pytest

from tests.state.programs import PROGRAMS
from tests.state.twins import agree


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
def test_agrees_with_python(name, has_source):
    most_compiles, source = PROGRAMS[name]
    ops = agree(source, has_source)
    assert sum(op.cache_info().compiles for op in ops) <= most_compiles
