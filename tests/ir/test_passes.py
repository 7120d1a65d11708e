"""What each pass does to the graph. The fuzzer checks that they keep its meaning."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tdsl
from tdsl.ir.graph.interpreter import interpret
from tdsl.ir.graph.nodes import Iota, Map, Matmul, Reduce, Reindex, Scatter
from tdsl.ir.graph.text import format_graph
from tdsl.ir.graph.verify import InvalidGraph, verify
from tests.ir.stages import graphs_of


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def nodes(graph, kind):
    return [node for node in graph.nodes if isinstance(node, kind)]


def operations(graph):
    return [node.op for node in nodes(graph, Map)]


def test_inference_leaves_one_name_for_equal_extents():
    graphs, _ = graphs_of(lambda x, y: x[1:] + y[:-1], ones(5), ones(5))
    traced, inferred = (graphs[stage].arguments for stage in ("traced", "inferred"))
    assert traced[0].shape != traced[1].shape
    assert inferred[0].shape == inferred[1].shape


def test_extents_that_only_happen_to_be_equal_stay_apart():
    graphs, _ = graphs_of(lambda x, y: x[:, None] * y, ones(5), ones(5))
    assert len(set(graphs["inferred"].results[0].shape)) == 2


def test_promotion_computes_half_floats_in_single_precision():
    graphs, _ = graphs_of(lambda x, y: x + y, ones(3, dtype=np.float16), ones(3, dtype=np.float16))
    steps = [(node.op, node.dtype.name) for node in nodes(graphs["simplified"], Map)]
    assert steps == [("cast", "f32"), ("cast", "f32"), ("add", "f32"), ("cast", "f16")]


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [(np.maximum, (4, 1, 5), (3, 1)), (np.matmul, (2, 1, 3, 4), (5, 4, 6))],
)
def test_legalization_broadcasts_both_operands(function, left, right):
    graphs, _ = graphs_of(lambda x, y: function(x, y), ones(*left), ones(*right))
    assert not nodes(graphs["promoted"], Reindex)
    assert [node.name for node in nodes(graphs["simplified"], Reindex)] == ["broadcast"] * 2


def test_common_and_dead_code_goes():
    def function(x):
        np.sin(x)
        return np.exp(x[:]) + np.exp(x)

    graphs, _ = graphs_of(function, ones(3))
    assert operations(graphs["simplified"]) == ["exp", "add"]
    assert not nodes(graphs["simplified"], Reindex)


def test_rules_that_would_change_bits_are_not_applied():
    graphs, _ = graphs_of(lambda x: (x + 0.0, x + -0.0, x * 0.0), ones(3))
    assert operations(graphs["simplified"]) == ["add", "add", "multiply"]


def test_indexing_by_positions_becomes_an_index_map():
    def function(x):
        positions = np.arange(x.shape[0] - 1, like=x)
        return x[positions + 1]

    graph = graphs_of(function, ones(9))[0]["simplified"]
    assert [str(node.indices) for node in graph.nodes[1:]] == ["(i0 + 1,)"]
    assert not graph.checks


def test_arithmetic_on_positions_still_wraps():
    def function(x):
        return np.arange(x.shape[0], like=x) * 2**62 < 0

    graphs, sizes = graphs_of(function, ones(5))
    assert isinstance(graphs["simplified"].results[0], Iota)
    (result,) = interpret(graphs["simplified"], sizes, [ones(5)])
    assert result.tolist() == [False, False, True, True, False]


@pytest.mark.parametrize("limit", [2**63 - 1, -(2**63)])
def test_positions_compare_with_the_extremes(limit):
    def function(x, given):
        positions = np.arange(x.shape[0], like=x)
        return np.stack([positions <= given, positions <= limit, limit <= positions])

    np.testing.assert_array_equal(tdsl.op(function)(ones(19), limit), function(ones(19), limit))


def test_equal_scatters_are_not_merged():
    def function(x):
        y = x.copy()
        x[0] = y[0] = 2
        return y

    assert len(nodes(graphs_of(function, ones(3))[0]["simplified"], Scatter)) == 2


@pytest.mark.parametrize(("dtype", "combiner"), [(np.float32, "sum"), (np.bool_, "max")])
def test_matmul_expands_to_primitives(dtype, combiner):
    graphs, _ = graphs_of(lambda x, y: x @ y, ones(2, 3, dtype=dtype), ones(3, 4, dtype=dtype))
    (matmul,), (reduce,) = nodes(graphs["simplified"], Matmul), nodes(graphs["expanded"], Reduce)
    assert not nodes(graphs["expanded"], Matmul)
    assert (reduce.combiner, reduce.source) == (combiner, matmul.source)


def test_no_pass_recurses_on_depth():
    def function(x):
        count = np.zeros_like(x)
        for _ in range(1100):
            count = count * count + np.arange(3, dtype=x.dtype, like=x)
        return count

    graphs, sizes = graphs_of(function, ones(3))
    assert len(format_graph(graphs["simplified"], sizes)) < 300_000


def test_the_text_of_a_graph():
    def function(x, y):
        x[0] = 1
        return (x * 0.5 + y).max(axis=1)

    graphs, sizes = graphs_of(function, ones(3, 4), ones(4, dtype=np.int8))
    text = format_graph(graphs["simplified"], sizes)
    assert f"# test_passes.py:{function.__code__.co_firstlineno + 2}" in text
    assert re.sub(r" +# test_passes.*", "", text).splitlines() == [
        "# here n0 = 3, n1 = 4",
        "graph f(x0: f32[n0,n1] strides [n1,1], x1: i8[n1] strides [1]):",
        "  a: f32[n1] = iota 1.0",
        "  b: f32[n0,n1] = scatter x0[0, i0] <- a",
        "  c: f32[n0,n1] = multiply b 0.5",
        "  d: f32[n1] = cast x1",
        "  e: f32[n0,n1] = broadcast d[i1]",
        "  f: f32[n0,n1] = add c e",
        "  g: f32[n0] = reduce_max f axes=[1]",
        "  x0[...] = b",
        "  return g",
    ]


def test_the_verifier_points_at_the_line():
    graphs, _ = graphs_of(lambda x, y: x + y, ones(3, 4), ones(4, dtype=np.int8))
    with pytest.raises(InvalidGraph, match=r"(?s)operands are \(f32, i8\).*-> .* = add x0 x1"):
        verify(graphs["inferred"], "promoted")
    with pytest.raises(InvalidGraph, match=r"an operand is f32\[n1\]"):
        verify(graphs["promoted"], "legalized")
    legal = graphs["legalized"]
    with pytest.raises(InvalidGraph, match="before its inputs"):
        verify(replace(legal, nodes=legal.nodes[::-1]), "traced")
