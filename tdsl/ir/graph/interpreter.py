"""The meaning of a graph at any stage, in NumPy: for tests and constants, and never for data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.expr.algebra import evaluate
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import Expr, symbol
from tdsl.ir.expr.scalar_ops import SCALAR_OPS, ScalarFunction
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import (
    ENDLESS,
    Argument,
    Assert,
    Bind,
    Branch,
    Call,
    Carried,
    Constant,
    Graph,
    Iota,
    Loop,
    Map,
    Node,
    Output,
    Reduce,
    Region,
    Reindex,
    Scan,
    Scatter,
    Stack,
    operand,
)
from tdsl.ir.graph.operands import Arithmetic, operand_dtypes
from tdsl.ir.graph.rewriting import domain_of, expressions_of, index_tensors_of

Array: TypeAlias = np.ndarray[Any, Any]
_UFUNCS: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def interpret(graph: Graph, sizes: Sizes, arrays: Sequence[Array]) -> list[Array]:
    """The results for `arrays`, which are updated in place. Symbols have their hinted values."""
    values: dict[Node, Array] = dict(zip(graph.arguments, map(np.array, arrays), strict=True))
    names = {**sizes.hints, **{name: sizes.hint(name) for name in sizes.replacements}}
    with np.errstate(all="ignore"):
        _Interpreter(values, {name.name: value for name, value in names.items()}).run(graph.nodes)
    for check in graph.checks:
        if values[check.failed]:
            raise check.error(check.message)
    for update in graph.updates:
        arrays[graph.arguments.index(update.argument)][...] = values[update.value]
    return [values[result].copy() for result in graph.results]


class _Interpreter:
    def __init__(self, values: dict[Node, Any], symbols: dict[str, Any]) -> None:
        self.values, self.symbols = values, symbols | {ENDLESS.name: 0}

    def names(self, exprs: Iterable[Expr]) -> dict[Expr, Any]:
        used = (name for expr in exprs for name in expr.free if name.op == "symbol")
        return {name: self.symbols[name.name] for name in used if name.name[0] != "$"}

    def shape(self, extents: Sequence[Expr]) -> list[int]:
        return [evaluate(extent, self.names([extent])) for extent in extents]

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if not isinstance(node, Argument | Carried):
                self.values[node] = self._value(node, [self.values[x] for x in node.inputs])

    def _region(self, region: Region, given: Sequence[Array] = ()) -> list[Array]:
        self.values.update(zip(region.parameters, given, strict=True))
        self.run(region.nodes)
        return [self.values[each] for each in region.results]

    def _value(self, node: Node, inputs: list[Any]) -> Any:
        match node:
            case Loop():
                carried, limit = inputs[: len(node.initial)], self.shape(node.counter.args)
                for trip in range(*limit) if limit else itertools.count():
                    if node.going is not None and not carried[node.going]:
                        break
                    self.symbols[node.counter.name] = trip
                    carried = self._region(node.body, carried)
                return carried
            case Branch():
                return self._region(node.if_true if inputs[0] else node.if_false)
            case Call():
                return node.callee.function(*map(np.array, inputs))
            case Output() if isinstance(node.inputs[0], Call):
                return np.asarray(inputs[0][node.position], node.dtype.numpy)
            case Output():
                return inputs[0][node.position]
            case Bind():
                self.symbols[node.symbol.name] = int(inputs[0])
            case Assert() if inputs[0]:
                raise node.error(node.message)
            case Stack():
                return np.zeros(self.shape(node.shape), node.dtype.numpy)
            case _ if not isinstance(node, Assert):
                value = np.asarray(_run(node, inputs, self)).astype(node.dtype.numpy)
                is_stack = ENDLESS in node.shape
                return value if is_stack else np.broadcast_to(value, self.shape(node.shape))


def _run(node: Node, inputs: list[Array], state: _Interpreter) -> Any:
    if isinstance(node, Constant):
        return node.array
    if isinstance(node, Arithmetic):
        typed = zip(inputs, operand_dtypes(node), strict=True)
        return _compute(node, [each.astype(dtype.numpy) for each, dtype in typed])
    evaluated = _evaluate_all(node, inputs, state)
    if isinstance(node, Iota):
        return evaluated[0]
    mask, *indices = evaluated[: 1 + inputs[0].ndim]
    # The leading axis lets 0-d tensors be indexed like the others.
    at = (np.zeros(np.count_nonzero(mask), int), *(each[mask] for each in indices))
    assert all((each >= 0).all() for each in at), "a negative index"
    if isinstance(node, Reindex):
        result = np.array(evaluated[-1] if node.fill is not None else mask, node.dtype.numpy)
        result[mask] = inputs[0][None][at]
        return result
    assert isinstance(node, Scatter)
    result = inputs[0].copy()
    if ENDLESS in node.shape:
        rows = max(len(result), at[1].max(initial=0) + 1)
        result = np.resize(result, (rows, *result.shape[1:]))
    if node.combiner:
        _UFUNCS[node.combiner].at(result[None], at, inputs[1][mask])
    else:
        result[None][at] = inputs[1][mask]
    return result


def _evaluate_all(node: Node, inputs: list[Array], state: _Interpreter) -> list[Array]:
    """Each of the node's expressions, at every position."""
    shape = state.shape(domain_of(node))
    positions = np.indices(shape, sparse=True)
    exprs = expressions_of(node)
    names = state.names(exprs)
    for name in (name for expr in exprs for name in expr.free if name.op == "axis"):
        names[name] = positions[int(name.name[1:])]
    if isinstance(node, Reindex | Scatter):
        tensors = inputs[len(inputs) - len(index_tensors_of(node)) :]
        names.update((operand(number), tensor) for number, tensor in enumerate(tensors))
    return [np.broadcast_to(np.asarray(evaluate(e, names), e.dtype.numpy), shape) for e in exprs]


def _compute(node: Arithmetic, inputs: list[Array]) -> Any:
    if isinstance(node, Reduce):
        return _reduce(node, np.broadcast_arrays(*inputs))
    if isinstance(node, Scan):
        return _UFUNCS[node.combiner].accumulate(inputs[0], node.axis, node.compute.numpy)
    if not isinstance(node, Map):
        return np.matmul(*inputs)
    if isinstance(node.op, ScalarFunction):
        return np.vectorize(node.op.reference, otypes=[node.op.result.numpy])(*inputs)
    if node.op == "complex":
        return np.stack(inputs, -1).view(node.dtype.numpy)[..., 0]
    if node.op in ("real", "imag"):
        return getattr(inputs[0], node.op)
    if node.op == "bitcast":
        return inputs[0].view(node.dtype.numpy)
    return inputs[0] if node.op == "cast" else SCALAR_OPS[node.op].reference(*inputs)


def _reduce(node: Reduce, inputs: Sequence[Array]) -> Array:
    """Combine neighbours with the combiner's own expressions, until one is left."""
    combiner = COMBINERS[node.combiner]
    identity = combiner.identity(node.compute)
    left, right = (
        tuple(symbol(f"{side}{k}", part.dtype) for k, part in enumerate(identity)) for side in "lr"
    )
    combined = combiner.combine(left, right)
    length = math.prod(inputs[0].shape[axis] for axis in node.axes)
    state = []
    for each, neutral in zip(inputs, identity, strict=True):
        moved = np.moveaxis(each, node.axes, range(len(node.axes)))
        kept = moved.shape[len(node.axes) :]
        padded = np.full((1 << length.bit_length(), *kept), neutral.value, each.dtype)
        padded[:length] = moved.reshape(length, *kept)
        state.append(padded)
    while len(state[0]) > 1:
        halves = [part[0::2] for part in state] + [part[1::2] for part in state]
        names = dict(zip(left + right, halves, strict=True))
        state = [evaluate(part, names) for part in combined]
    return state[-1][0]
