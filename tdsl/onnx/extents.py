"""Between tensors and extents.

ONNX computes shapes with ordinary operators on small tensors. They are traced like any others, and
where an operator needs a shape, the graph is evaluated to expressions over the extents.
Nothing else reads those nodes, so they never reach a kernel.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.dtypes import BOOL, FLOAT64, INDEX, INT32, INT64, DType
from tdsl.ir.expr import algebra
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import ZERO, Expr, constant
from tdsl.ir.graph.nodes import (
    Constant,
    Iota,
    Map,
    Node,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    axes_of,
    operand,
)
from tdsl.ir.graph.rewriting import index_tensors_of
from tdsl.lang.tracer.context import current, decide
from tdsl.lang.tracer.primitives import iota
from tdsl.lang.tracer.shapes import integer
from tdsl.lang.tracer.symbolic import concrete, number
from tdsl.lang.tracer.tensor import Tensor
from tdsl.onnx.errors import UnsupportedError

Element: TypeAlias = tuple[Node, tuple[Expr, ...]]
# It yields the elements that it needs and is sent their values, so that nothing recurses.
Evaluation: TypeAlias = Generator[Element, Expr, Any]

_INDEX_OPS = {
    *("add", "subtract", "multiply", "negative", "abs", "floor_divide", "remainder"),
    *("minimum", "maximum", "less", "less_equal", "equal", "not_equal"),
}


def as_vector(extents: Sequence[Any]) -> Tensor:
    """Integers, symbolic or not, as an int64 tensor."""

    def value(position: Expr) -> Expr:
        result = integer(extents[-1]) if extents else ZERO
        for k, each in enumerate(extents[:-1]):
            result = algebra.where(position.equals(k), integer(each), result)
        return result

    return iota((constant(len(extents)),), value)


def numbers_in(value: Tensor | np.ndarray[Any, Any]) -> list[Any]:
    """The elements as Python numbers, which are symbolic where they depend on extents."""
    if not isinstance(value, Tensor):
        return list(value.ravel().tolist())
    node, known = value.node, dict[Element, Expr]()
    elements = [_evaluate((node, at), known) for at in _positions(node.shape)]
    if node.dtype is BOOL:
        return list(map(decide, elements))
    return [number(algebra.cast(e, FLOAT64 if node.dtype.is_float else INDEX)) for e in elements]


def literal_in(x: Tensor) -> Any:
    """The number that fills `x`, if that is plain from its node; otherwise None."""
    node = x.node
    return node.value.value if isinstance(node, Iota) and node.value.is_constant else None


def assume_at_most(value: Any, limit: Any) -> None:
    """Shrink the made-up sizes of named dimensions until `value <= limit`, if the guards allow.

    A model that slices a table of positions to its input's length is meant for inputs that fit.
    """
    sizes, excess = current().sizes, integer(value) - integer(limit)
    trial, names = sizes.copy(), sizes.assumed & integer(value).free
    while names and trial.hint(excess) > 0 and all(trial.hints[name] >= 4 for name in names):
        trial.hints |= {name: trial.hints[name] // 2 for name in names}
    if names and trial.hint(excess) <= 0 and all(map(trial.hint, sizes.guards)):
        sizes.hints |= trial.hints


def _positions(shape: Sequence[Expr]) -> Iterator[tuple[Expr, ...]]:
    return itertools.product(*[map(constant, range(concrete(number(n)))) for n in shape])


def _evaluate(wanted: Element, known: dict[Element, Expr]) -> Expr:
    stack: list[tuple[Element, Evaluation]] = [(wanted, _element(*wanted))]
    answer: Any = None
    while stack:
        element, evaluation = stack[-1]
        try:
            needed = evaluation.send(answer)
        except StopIteration as finished:
            answer = known[element] = _convert(finished.value, element[0].dtype)
            stack.pop()
            continue
        if (answer := known.get(needed)) is None:
            stack.append((needed, _element(*needed)))
    return known[wanted]


def _convert(value: Expr, dtype: DType) -> Expr:
    """Wide integers are held as indices, whose arithmetic simplifies."""
    if dtype not in (INT32, INT64):
        return algebra.cast(value, dtype)
    if value.dtype is BOOL:
        return constant(decide(value))
    is_exact = value.dtype is INDEX and not value.is_constant
    return value if is_exact else algebra.cast(algebra.cast(value, dtype), INDEX)


def _fetch(nodes: Sequence[Node], at: tuple[Expr, ...]) -> Evaluation:
    """An element of each node, broadcast."""
    values = []
    for node in nodes:
        pairs = zip(axes_of(node.shape), at[len(at) - len(node.shape) :], strict=True)
        values.append((yield node, tuple(ZERO if own is ZERO else k for own, k in pairs)))
    return values


def _at(exprs: Sequence[Expr], at: Sequence[Expr], operands: Sequence[Expr] = ()) -> list[Expr]:
    # An axis is found by its number, since its extent may have been resolved since it was made.
    axes = {n: at[int(n.name[1:])] for expr in exprs for n in expr.free if n.op == "axis"}
    return algebra.substitute_all(exprs, axes | {operand(k): v for k, v in enumerate(operands)})


def _element(node: Node, at: tuple[Expr, ...]) -> Evaluation:
    if isinstance(node, Iota):
        return _at([node.value], at)[0]
    if isinstance(node, Constant):
        return constant(node.array[tuple(concrete(number(k)) for k in at)], node.dtype)
    if isinstance(node, Map):
        values = yield from _fetch(node.inputs, at)
        return _apply(node, list(map(_convert, values, node.compute)))
    if isinstance(node, Reindex):
        operands = yield from _fetch(index_tensors_of(node), at)
        mask, *indices = _at([node.mask, *node.indices], at, operands)
        return (yield node.inputs[0], tuple(indices)) if decide(mask) else node.fill
    if isinstance(node, Scatter):
        return (yield from _scattered(node, at))
    if isinstance(node, Reduce | Scan):
        return (yield from _combined(node, at))
    raise UnsupportedError("tdsl lacks shapes that come from a tensor's data or a matrix product")


def _apply(node: Map, args: list[Expr]) -> Expr:
    op = str(node.op)
    if op == "cast":
        return args[0]
    if op == "where":
        return args[1] if decide(args[0]) else args[2]
    if op not in _INDEX_OPS or all(arg.is_constant for arg in args):
        args = list(map(algebra.cast, args, node.compute))
    return algebra.bitcast(args[0], node.dtype) if op == "bitcast" else algebra.apply(op, *args)


def _scattered(node: Scatter, at: tuple[Expr, ...]) -> Evaluation:
    base, update = node.inputs[:2]
    value = yield base, at
    for source in _positions(update.shape):
        operands = yield from _fetch(index_tensors_of(node), source)
        mask, *indices = _at([node.mask, *node.indices], source, operands)
        if decide(algebra.all_of([mask, *map(Expr.equals, indices, at)])):
            new = yield update, source
            value = COMBINERS[node.combiner].combine((value,), (new,))[0] if node.combiner else new
    return value


def _combined(node: Reduce | Scan, at: tuple[Expr, ...]) -> Evaluation:
    if isinstance(node, Scan):
        axes, lengths = (node.axis,), [at[node.axis] + 1]
        at = at[: node.axis] + at[node.axis + 1 :]
    else:
        axes, lengths = node.axes, [node.inputs[0].shape[axis] for axis in node.axes]  # type: ignore[assignment]
    combiner, state = COMBINERS[node.combiner], None
    identity = combiner.identity(node.compute)
    for inner in _positions(lengths):
        position = list(at)
        for axis, k in zip(axes, inner, strict=True):
            position.insert(axis, k)
        values = yield from _fetch(node.inputs, tuple(position))
        new = tuple(map(_convert, values, [part.dtype for part in identity]))
        state = new if state is None else combiner.combine(state, new)
    return (state or identity)[-1]
