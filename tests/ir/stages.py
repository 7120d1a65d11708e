"""A function's graph after each pass, verified."""

from tdsl.ir.expr import index
from tdsl.ir.graph.interpreter import interpret
from tdsl.ir.graph.verify import verify
from tdsl.passes.infer import infer_shapes
from tdsl.passes.legalize import legalize_broadcasts
from tdsl.passes.promote import promote_types
from tdsl.passes.simplify import expand_composites, simplify_graph
from tests.lang.harness import Leaves, traced_with

# Each pass, and the stage whose rules hold after it.
PASSES = {
    "traced": (lambda graph, sizes: graph, "traced"),
    "inferred": (infer_shapes, "inferred"),
    "promoted": (promote_types, "promoted"),
    "legalized": (legalize_broadcasts, "legalized"),
    "simplified": (simplify_graph, "legalized"),
    "expanded": (expand_composites, "legalized"),
}


class _DenseLeaves(Leaves):
    def fixed(self, value, name):
        return "x" + super().fixed(value, name)[1:]

    def extent(self, name, length):
        return super().extent(f"n{len(self.sizes.hints)}", length)

    def strides(self, name, value, shape):
        return tuple(index.product(shape[k + 1 :]) for k in range(value.ndim))


def graphs_of(function, *arrays):
    """The graphs by name, and their Sizes. Every extent above 1 starts as a symbol of its own."""
    traced, sizes = traced_with(_DenseLeaves, function, arrays)
    graph = traced.graph
    graphs = {}
    for name, (run_pass, stage) in PASSES.items():
        graph = graphs[name] = run_pass(graph, sizes)
        verify(graph, stage)
    return graphs, sizes


def interpret_stages(function, make_arrays):
    """For each graph: its name, its results, and the arguments as it leaves them."""
    graphs, sizes = graphs_of(function, *make_arrays())
    for name, graph in graphs.items():
        arrays = make_arrays()
        yield name, interpret(graph, sizes, arrays), arrays
