"""Checking transformations against the plain function in NumPy: differences, and a loop."""

import numpy as np

import tdsl
from tdsl.ir.graph.interpreter import interpret
from tdsl.ir.graph.verify import verify
from tdsl.passes.complex import split_complex
from tdsl.passes.infer import infer_shapes
from tdsl.passes.legalize import legalize_broadcasts
from tdsl.passes.promote import promote_types
from tdsl.passes.simplify import simplify_graph
from tests.lang.harness import Leaves, traced_with

STEP = 1e-6


def normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(shape)) for shape in shapes]


def interpreted(function, *arrays):
    """The results of the verified graph, in NumPy, which is quicker than compiling it."""
    traced, sizes = traced_with(Leaves, function, arrays)
    graph = traced.graph
    verify(graph, "traced")
    graph = split_complex(promote_types(infer_shapes(graph, sizes), sizes))
    graph = simplify_graph(legalize_broadcasts(graph, sizes), sizes)
    verify(graph, "legalized")
    given = [
        np.array(x) for x in traced.script.gather(arrays) if isinstance(x, np.ndarray | np.generic)
    ]
    return interpret(graph, sizes, given)


def compiled(function, *arrays):
    return tdsl.op(function)(*arrays)


def difference(f, args, directions):
    def at(step):
        return np.asarray(
            f(*[np.array(x + step * v) for x, v in zip(args, directions, strict=True)])
        )

    return (at(STEP) - at(-STEP)) / (2 * STEP)


def check_derivatives(f, *args, run=compiled, oracle=None):
    """Forward mode must match float64 differences, and reverse mode must be its transpose."""
    count, oracle = len(args), oracle or f
    directions = normal(*[x.shape for x in args], seed=1)
    expected = difference(oracle, args, directions)
    (weights,) = normal(expected.shape, seed=2)

    def both(weights, *arrays):
        value, pullback = tdsl.vjp(f, *arrays[:count])
        return value, tdsl.jvp(f, arrays[:count], arrays[count:])[1], *pullback(weights)

    value, tangent, *gradients = run(both, weights, *args, *directions)
    scale = 1 + np.abs(expected).max(initial=0) + np.abs(value).max(initial=0)
    np.testing.assert_allclose(value, oracle(*[x.copy() for x in args]), rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(tangent, expected, rtol=1e-5, atol=1e-6 * scale)
    assert [each.shape for each in gradients] == [each.shape for each in args]
    transposed = sum(np.sum(g * v) for g, v in zip(gradients, directions, strict=True))
    np.testing.assert_allclose(transposed, np.sum(tangent * weights), rtol=1e-9, atol=1e-10 * scale)


def check_batching(f, *args, run=compiled, oracle=None, mapped=None):
    """`vmap` over the arguments at `mapped` must match a loop."""
    axes = [0 if mapped is None or k in mapped else None for k in range(len(args))]
    examples = [
        [x if a is None else np.array(x * s) for x, a in zip(args, axes, strict=True)]
        for s in (1, 0.7, 0.4)
    ]
    batches = [
        x if a is None else np.stack([e[k] for e in examples])
        for k, (x, a) in enumerate(zip(args, axes, strict=True))
    ]
    expected = np.stack([(oracle or f)(*[x.copy() for x in each]) for each in examples])
    (found,) = run(lambda *arrays: [tdsl.vmap(f, axes)(*arrays)], *batches)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)
