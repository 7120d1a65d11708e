"""Every pass prints, and the verifier of stages refuses what is wrong."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import tdsl
from tdsl.ir.expr.algebra import read
from tdsl.ir.expr.expression import axis
from tdsl.ir.graph import regions
from tdsl.ir.stages.verify import InvalidStages, verify_stages


def compilation_of(device="cpu"):
    op = tdsl.op(lambda x: x - x.max(1, keepdims=True).cumsum(0), device=device)
    return op.compile(tdsl.TensorSpec((64, 96), "float32"))._compilation


@pytest.mark.parametrize("device", ["cpu", "wormhole_n150", "cuda"])
def test_a_pass_leaves_the_one_before_it_printable(device):
    compiled = compilation_of(device)
    fresh = type(compiled)(compiled.graph, compiled.after("traced")[1])
    names = list(compiled.passes)[: list(compiled.passes).index("loops")]
    assert "merge_siblings" in names
    assert [fresh.text(name) for name in names] == [compiled.text(name) for name in names]


def with_value(stage, value):
    return replace(stage, parts=(replace(stage.parts[0], values=(value,)),))


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda a, b, c: [b, a, c], "used before any stage has written it"),
        (lambda a, b, c: [a, a, b, c], "only a scatter may write a buffer again"),
        (lambda a, b, c: [a, b], "no stage leaves"),
        (lambda a, b, c: [replace(a, serial=()), b, c], "not one of its axes"),
        (lambda a, b, c: [a, b, replace(c, serial=(axis("k", 3),))], "serial axes"),
        (lambda a, b, c: [a, b, with_value(c, c.values[0] < 0)], "puts bool"),
        (lambda a, b, c: [a, b, with_value(c, read(a.written[0], c.axes))], "number of indices"),
    ],
)
def test_the_verifier_names_the_fault(damage, fault):
    staged = compilation_of().after("staged")[0]
    with pytest.raises(InvalidStages, match=fault):
        verify_stages(replace(staged, stages=damage(*staged.stages)), "staged")


def test_the_verifier_refuses_a_local_buffer_that_another_kernel_reads():
    fused = tdsl.op(lambda x: x - x.max(1)[::-1, None]).compile(tdsl.TensorSpec((999, 999)))
    fused = fused._compilation.after("fused")[0]
    first, second = fused.groups
    first = replace(first, local=frozenset(fused.stages[0].written))
    with pytest.raises(InvalidStages, match="local to another kernel"):
        verify_stages(replace(fused, groups=[first, second]), "fused")


def test_nested_branches_are_each_looked_at_once():
    def nested(depth, a, b, c):
        if depth and a[depth] > 0:
            nested(depth - 1, a, b, c)
            a[0], b[0], c[0] = b[1], c[1], a[1]

    def function(a, b, c):
        nested(12, a, b, c)

    ours, theirs = ([np.arange(1.0, 20) * k for k in (1, 2, 3)] for _ in range(2))
    with mock.patch.object(regions, "chain_of", wraps=regions.chain_of) as chain_of:
        tdsl.op(function)(*ours)
    function(*theirs)
    np.testing.assert_array_equal(ours, theirs)
    assert chain_of.call_count < 200
