"""Tracing a function and interpreting its graph, which is much cheaper than compiling it."""

from types import SimpleNamespace

import numpy as np

import tdsl
from tdsl.ir.dtypes import FLOAT64, FROM_NUMPY, INDEX
from tdsl.ir.expr.algebra import evaluate
from tdsl.ir.expr.expression import constant, symbol
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.interpreter import interpret
from tdsl.ir.graph.nodes import Argument
from tdsl.ir.graph.verify import verify
from tdsl.lang.state.guards import Memory
from tdsl.lang.state.tracing import trace
from tdsl.lang.tracer.nested import leaves, map_leaves
from tdsl.passes.infer import infer_shapes
from tdsl.passes.legalize import legalize_broadcasts
from tdsl.passes.promote import promote_types


class Leaves:
    """What the runtime makes of a call's leaves: nodes, and the values of their symbols."""

    def __init__(self):
        self.sizes, self.arrays, self.count = Sizes(), [], 0

    def is_array(self, value):
        return False

    def _named(self, name, value, dtype=INDEX, lowest=None):
        self.sizes.hints[symbol(name, dtype, lowest)] = value
        return symbol(name, dtype, lowest)

    def fixed(self, value, name):
        self.count += 1
        return f"a{self.count - 1}"

    def executor(self):
        return "cpu"

    def number(self, value, name):
        return self._named(self.fixed(value, name), value, INDEX if type(value) is int else FLOAT64)

    def array(self, value, name, is_fixed=False):
        name, value = self.fixed(value, name), np.asarray(value)
        self.arrays.append(value)
        shape = tuple(self.extent(f"{name}_{k}", n) for k, n in enumerate(value.shape))
        dtype = FROM_NUMPY[value.dtype.newbyteorder("=")]
        return Argument(
            name=name, dtype=dtype, shape=shape, strides=self.strides(name, value, shape)
        )

    def extent(self, name, length):
        return constant(length) if length < 2 else self._named(name, length, lowest=2)

    def strides(self, name, value, shape):
        steps = enumerate(value.strides)
        return tuple(self._named(f"{name}_stride{k}", n // value.itemsize) for k, n in steps)


def describe(values):
    leaves = Leaves()
    for value in values:
        is_array = isinstance(value, np.ndarray | np.number | np.bool_)
        is_number = type(value) is float or (type(value) is int and -(2**63) <= value < 2**63)
        add = leaves.number if is_number else leaves.fixed
        (leaves.array if is_array else add)(value, "")
    return leaves


def traced_with(new_leaves, function, args, promotion="numpy"):
    """The trace, and its Sizes."""
    parameters = SimpleNamespace(
        is_variadic=False,
        names=lambda count: [f"a{k}" for k in range(count)],
        spread=lambda row: (row, {}),
    )
    options = {"parameters": parameters, "memory": Memory(), "name": "f", "promotion": promotion}
    traced, leaves = trace(function, args, new_leaves, **options)
    return traced, leaves.sizes


class Recording:
    def __init__(self, function, *args, promotion="numpy"):
        self.traced, self.sizes = traced_with(Leaves, function, args, promotion)
        self.graph = self.traced.graph

    def accepts(self, *args):
        if isinstance(values := self.traced.script.gather(args), str):
            return False
        hints = describe(values).sizes.hints
        same_kind = hints.keys() == self.sizes.hints.keys()
        return same_kind and all(evaluate(guard, hints) for guard in self.sizes.guards)

    def _launch(self, variants, out, placement, *values):
        given, graph, sizes = describe(values), self.graph, self.sizes.copy()
        verify(graph, "traced")
        for step in (infer_shapes, promote_types, legalize_broadcasts):
            graph = step(graph, sizes)
        verify(graph, "legalized")
        sizes.hints = given.sizes.hints
        results = interpret(graph, sizes, given.arrays)
        return map_leaves(lambda slot: slot and results[slot.position], self.traced.structure)

    def __call__(self, *args):
        script = self.traced.script
        launch = self._launch if script.is_empty else script.bind(self._launch, None)
        return launch(None, None, None, *args)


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
