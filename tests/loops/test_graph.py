"""Loops and branches through the graph's passes, in the interpreter."""

import numpy as np
import pytest

from tdsl.ir.graph.nodes import Loop
from tdsl.ir.graph.text import format_graph
from tests.ir.stages import graphs_of, interpret_stages
from tests.loops.programs import PROGRAMS


def listed(results):
    return [] if results is None else results if isinstance(results, tuple | list) else [results]


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_stage_means_what_python_does(name):
    function, reference, arrays = PROGRAMS[name]
    updated = arrays()
    wanted = [*listed(reference(*updated)), *updated]
    for stage, results, left in interpret_stages(function, arrays):
        for got, expected in zip([*results, *left], wanted, strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-13, err_msg=stage)


def test_a_failed_assertion_raises():
    function, _, arrays = PROGRAMS["segments"]
    with pytest.raises(IndexError, match="past the end"):
        list(interpret_stages(function, lambda: [arrays()[0] + 1, arrays()[1]]))


def test_a_value_that_is_carried_in_vain_is_dropped():
    function, _, arrays = PROGRAMS["clipping"]
    graphs, sizes = graphs_of(function, *arrays())
    (loop,) = [node for node in graphs["simplified"].nodes if isinstance(node, Loop)]
    assert len(loop.body.parameters) == 2
    text = format_graph(graphs["simplified"], sizes)
    assert f"for {loop.counter.name} in range(n0) with" in text and "    else:\n" in text
