"""Tracing a function and interpreting its graph, which is much cheaper than compiling it."""

import numpy as np

import tdsl
from tdsl.ir.dtypes import FLOAT64, FROM_NUMPY, INDEX
from tdsl.ir.expr.algebra import evaluate
from tdsl.ir.expr.expression import constant, symbol
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.interpreter import interpret
from tdsl.ir.graph.nodes import Argument
from tdsl.ir.graph.verify import verify
from tdsl.lang.tracer.nested import leaves, map_leaves
from tdsl.lang.tracer.tracing import Slot, trace
from tdsl.passes.infer import infer_shapes
from tdsl.passes.legalize import legalize_broadcasts
from tdsl.passes.promote import promote_types


def describe(args):
    """What the runtime makes of arguments: placeholders, the values of their symbols, arrays."""
    sizes, arrays = Sizes(), []

    def named(name, value, dtype=INDEX, lowest=None):
        sizes.hints[symbol(name, dtype, lowest)] = value
        return symbol(name, dtype, lowest)

    def placeholder(name, value):
        if type(value) in (int, float):
            return named(name, value, INDEX if type(value) is int else FLOAT64)
        if not isinstance(value, np.ndarray | np.generic):
            return value
        value = np.asarray(value)
        arrays.append(value)
        return Argument(
            name=name,
            dtype=FROM_NUMPY[value.dtype],
            shape=tuple(
                constant(n) if n < 2 else named(f"{name}_{k}", n, lowest=2)
                for k, n in enumerate(value.shape)
            ),
            strides=tuple(
                named(f"{name}_stride{k}", step // value.itemsize)
                for k, step in enumerate(value.strides)
            ),
        )

    return [placeholder(f"a{k}", value) for k, value in enumerate(args)], sizes, arrays


class Recording:
    def __init__(self, function, *args, promotion="numpy"):
        self.placeholders, self.sizes, _ = describe(args)
        traced = trace(function, self.placeholders, {}, self.sizes, name="f", promotion=promotion)
        self.graph, self.structure = traced.graph, traced.structure

    def accepts(self, *args):
        hints = describe(args)[1].hints
        same_kind = hints.keys() == self.sizes.hints.keys()
        return same_kind and all(evaluate(guard, hints) for guard in self.sizes.guards)

    def __call__(self, *args):
        _, given, arrays = describe(args)
        graph, sizes = self.graph, self.sizes.copy()
        verify(graph, "traced")
        for step in (infer_shapes, promote_types, legalize_broadcasts):
            graph = step(graph, sizes)
        verify(graph, "legalized")
        sizes.hints = given.hints
        results = interpret(graph, sizes, arrays)
        return map_leaves(
            lambda leaf: results[leaf.position] if isinstance(leaf, Slot) else leaf, self.structure
        )


def run(function, *args, promotion="numpy"):
    return Recording(function, *args, promotion=promotion)(*args)


def dtype_of(function, *args, promotion="numpy"):
    return Recording(function, *args, promotion=promotion).graph.results[0].dtype.numpy


def clone(value):
    """A copy with the same strides."""
    if not isinstance(value, np.ndarray):
        return value
    if value.base is None or not value.size:
        return value.copy("K")
    base = value.base.copy("K")
    return np.ndarray(
        value.shape, value.dtype, base, value.ctypes.data - value.base.ctypes.data, value.strides
    )


def assert_same(actual, expected, rtol=0.0):
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        if wanted is None:
            assert got is None
            continue
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "fV":
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=rtol)
        elif wanted.dtype.kind == "c":
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=rtol)
        else:
            np.testing.assert_array_equal(got, wanted)


def check(function, *args, rtol=0.0, runner=None):
    """The results, and the arguments afterwards, must be NumPy's."""
    theirs, ours = list(map(clone, args)), list(map(clone, args))
    with np.errstate(all="ignore"):
        expected = function(*theirs)
    assert_same(runner(*ours) if runner else run(function, *ours), expected, rtol)
    arrays = [k for k, value in enumerate(args) if isinstance(value, np.ndarray)]
    assert_same([ours[k] for k in arrays], [theirs[k] for k in arrays], rtol)


def compiled(function, *args, rtol=0.0):
    """As `check`, in machine code."""
    check(function, *args, rtol=rtol, runner=tdsl.op(function))


def sample(*shape, dtype="float64"):
    values = np.random.default_rng(sum(shape)).standard_normal(shape) * 4
    if np.dtype(dtype).kind == "c":
        values = values + 4j * np.random.default_rng(1).standard_normal(shape)
    return (
        np.array(values).astype(dtype) if np.dtype(dtype).kind != "u" else abs(values).astype(dtype)
    )
