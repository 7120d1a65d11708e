"""Between tensors and extents.

ONNX computes shapes with ordinary operators on small tensors. They are traced like any others, and
where an operator needs a shape, the graph is evaluated to expressions over the extents.
Nothing else reads those nodes, so they never reach a kernel. An element that comes from data is
computed as the model runs, and is a dynamic number in those expressions.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.dtypes import BOOL, FLOAT64, INDEX, INT32, INT64, DType
from tdsl.ir.expr import algebra
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import FALSE, TRUE, ZERO, Expr, constant
from tdsl.ir.graph.nodes import (
    Argument,
    Carried,
    Constant,
    Iota,
    Map,
    Matmul,
    Node,
    Output,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    axes_of,
    operand,
)
from tdsl.ir.graph.rewriting import index_tensors_of
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import current, decide, emit
from tdsl.lang.tracer.primitives import reindex
from tdsl.lang.tracer.shapes import integer
from tdsl.lang.tracer.symbolic import concrete, number
from tdsl.lang.tracer.tensor import Tensor

Element: TypeAlias = tuple[Node, tuple[Expr, ...]]
# It yields the elements that it needs and is sent their values, so that nothing recurses.
Evaluation: TypeAlias = Generator[Element, Expr, Any]

_MOST_EXTENTS = 8  # a tensor from data that has more elements is not taken for a shape
_LONGEST = 1 << 40  # of an extent from data, so that its multiples need no check for overflow
_INDEX_OPS = {
    *("add", "subtract", "multiply", "negative", "abs", "floor_divide", "remainder"),
    *("minimum", "maximum", "less", "less_equal", "equal", "not_equal"),
}


def as_vector(extents: Sequence[Any]) -> Tensor:
    """Integers, symbolic or not, as an int64 tensor."""
    shape = (constant(len(extents)),)
    (position,), value = axes_of(shape), integer(extents[-1]) if extents else ZERO
    for k, each in enumerate(extents[:-1]):
        value = algebra.where(position.equals(k), integer(each), value)
    # Not `iota`, which would spell an extent from data as operations, and lose its symbol.
    return Tensor(emit(Iota, shape=shape, dtype=INT64, value=algebra.cast(value, INT64)))


def numbers_in(value: Tensor | np.ndarray[Any, Any]) -> list[Any]:
    """The elements as Python numbers, which are symbolic where they depend on extents or data."""
    if not isinstance(value, Tensor):
        return list(value.ravel().tolist())
    node, known = value.node, dict[Element, Expr]()
    elements = [_evaluate((node, at), known) for at in _positions(node.shape)]
    if node.dtype is BOOL:
        return [number(_settled(each)) for each in elements]
    return [number(algebra.cast(e, FLOAT64 if node.dtype.is_float else INDEX)) for e in elements]


def as_length(value: Any) -> Any:
    """`max(value, 0)`. One from data becomes a single symbol, which keeps later extents simple."""
    length = integer(value)
    if not length.is_dynamic or dynamic.lies_within(length, 0, _LONGEST):
        return value
    dynamic.require(length <= _LONGEST, MemoryError, "an extent from data is too large")
    return number(dynamic.as_index(algebra.maximum(length, 0), (0, _LONGEST)))


def surely(condition: Any, *numbers: Any) -> bool:
    """Whether `condition` holds of the numbers, whatever data they may come from."""
    return _settled(condition(*map(integer, numbers))) is TRUE


def literal_in(x: Tensor) -> Any:
    """The number that fills `x`, if that is plain from its node; otherwise None."""
    node = x.node
    return node.value.value if isinstance(node, Iota) and node.value.is_constant else None


def assume_at_most(value: Any, limit: Any) -> None:
    """Shrink the made-up sizes of named dimensions until `value <= limit`, if the guards allow.

    A model that slices a table of positions to its input's length is meant for inputs that fit.
    """
    sizes, excess = current().sizes, integer(value) - integer(limit)
    if excess.is_dynamic:
        return
    trial, names = sizes.copy(), sizes.assumed & integer(value).free
    while names and trial.hint(excess) > 0 and all(trial.hints[name] >= 4 for name in names):
        trial.hints |= {name: trial.hints[name] // 2 for name in names}
    if names and trial.hint(excess) <= 0 and all(map(trial.hint, sizes.guards)):
        sizes.hints |= trial.hints


def _settled(condition: Expr) -> Expr:
    """A constant, unless it depends on data."""
    if not condition.is_dynamic:
        return TRUE if decide(condition) else FALSE
    if dynamic.is_certain(condition):
        return TRUE
    return FALSE if dynamic.is_certain(~condition) else condition


def is_data(root: Node) -> bool:
    known, pending = current().scope.known, [root]
    while pending:
        node = pending[-1]
        is_source = isinstance(node, Argument | Carried | Matmul | Output)
        found = [known.get(("is data", each)) for each in node.inputs]
        if is_source or True in found or None not in found:
            is_sized = isinstance(node, Reduce | Scan | Scatter) and any(
                n.is_dynamic for each in node.inputs for n in each.shape
            )
            known["is data", pending.pop()] = is_source or is_sized or True in found
        else:
            pending.append(node.inputs[found.index(None)])
    return bool(known["is data", root])


def _is_shape_arithmetic(node: Node) -> bool:
    """Whether a node from data is worth looking through, for elements that are not from data."""
    tensors = (node, *node.inputs)
    return (
        isinstance(node, Map | Reindex)
        and not (isinstance(node, Reindex) and any(map(is_data, index_tensors_of(node))))
        and all(each.dtype in (BOOL, INT32, INT64) for each in tensors)
        and all(n.is_constant and n.value <= _MOST_EXTENTS for x in tensors for n in x.shape)
    )


def _from_data(node: Node, at: tuple[Expr, ...]) -> Expr:
    scope = current().scope
    if (known := scope.recall(("element", node, at))) is None:
        element = reindex(Tensor(node), "element", (), lambda: at)
        known = scope.known["element", node, at] = dynamic.from_node(element.node)
    return known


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
        return dynamic.select(_settled(value), constant(1), ZERO)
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
    is_dynamic = any(k.is_dynamic for k in at)
    if is_dynamic or (is_data(node) and not _is_shape_arithmetic(node)):
        return _from_data(node, at)
    if isinstance(node, Constant):
        return constant(node.array[tuple(concrete(number(k)) for k in at)], node.dtype)
    if isinstance(node, Map):
        values = yield from _fetch(node.inputs, at)
        return _apply(node, list(map(_convert, values, node.compute)))
    if isinstance(node, Reindex):
        operands = yield from _fetch(index_tensors_of(node), at)
        mask, *indices = _at([node.mask, *node.indices], at, operands)
        if not (mask := _settled(mask)).is_constant:
            return _from_data(node, at)
        return (yield node.inputs[0], tuple(indices)) if mask is TRUE else node.fill
    if isinstance(node, Scatter):
        return (yield from _scattered(node, at))
    assert isinstance(node, Reduce | Scan)
    return (yield from _combined(node, at))


def _apply(node: Map, args: list[Expr]) -> Expr:
    op = str(node.op)
    if op == "cast":
        return args[0]
    if op == "where":
        return dynamic.select(_settled(args[0]), args[1], args[2])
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
