"""A function's graph after each pass, verified."""

from tdsl.ir.expr import index
from tdsl.ir.expr.expression import constant, symbol
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.interpreter import interpret
from tdsl.ir.graph.nodes import Argument
from tdsl.ir.graph.verify import verify
from tdsl.lang.tracer.primitives import as_dtype
from tdsl.lang.tracer.tracing import trace
from tdsl.passes.infer import infer_shapes
from tdsl.passes.legalize import legalize_broadcasts
from tdsl.passes.promote import promote_types
from tdsl.passes.simplify import expand_composites, simplify_graph

# Each pass, and the stage whose rules hold after it.
PASSES = {
    "traced": (lambda graph, sizes: graph, "traced"),
    "inferred": (infer_shapes, "inferred"),
    "promoted": (promote_types, "promoted"),
    "legalized": (legalize_broadcasts, "legalized"),
    "simplified": (simplify_graph, "legalized"),
    "expanded": (expand_composites, "legalized"),
}


def graphs_of(function, *arrays):
    """The graphs by name, and their Sizes. Every extent above 1 starts as a symbol of its own."""
    sizes = Sizes()

    def extent(length):
        if length < 2:
            return constant(length)
        name = symbol(f"n{len(sizes.hints)}", lowest=2)
        sizes.hints[name] = length
        return name

    arguments = []
    for number, array in enumerate(arrays):
        shape = tuple(map(extent, array.shape))
        strides = tuple(index.product(shape[k + 1 :]) for k in range(array.ndim))
        dtype = as_dtype(array.dtype)
        arguments.append(Argument(name=f"x{number}", shape=shape, strides=strides, dtype=dtype))
    graph = trace(function, arguments, {}, sizes, name="f").graph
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
