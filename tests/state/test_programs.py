"""An op returns what its function does, and leaves the state that it leaves, on every call.

Each program's `main` yields what is to be compared. Its first line bounds its ops' compiles.
"""

from pathlib import Path

import pytest

from tests.state.twins import agree

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.txt"))


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_agrees_with_python(path, has_source):
    source = path.read_text("utf-8")
    most_compiles = int(source.splitlines()[0].removeprefix("# most compiles:"))
    ops = agree(source, has_source)
    assert sum(op.cache_info().compiles for op in ops) <= most_compiles
