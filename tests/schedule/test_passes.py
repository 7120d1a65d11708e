"""Every pass prints, and the verifier of stages refuses what is wrong."""

from dataclasses import replace

import pytest

import tdsl
from tdsl.ir.expr.algebra import read
from tdsl.ir.expr.expression import axis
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
