"""Running a Python function on tensors, to record its graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tdsl.ir.errors import Error, TraceError
from tdsl.ir.expr.expression import Expr
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Argument, Graph, Node, Scatter, Update, axes_of
from tdsl.ir.records import record
from tdsl.lang.numpy import constructors
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import Trace, active, emit, located
from tdsl.lang.tracer.primitives import as_tensor
from tdsl.lang.tracer.symbolic import SymbolicComplex, is_number, number
from tdsl.lang.tracer.tensor import Tensor


@record
class Slot:
    """Stands for `graph.results[position]` in what a function returned."""

    position: int


@record
class Traced:
    graph: Graph
    structure: Any


def is_tracing() -> bool:
    return active.trace is not None


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    sizes: Sizes,
    *,
    name: str,
    promotion: str = "numpy",
) -> Traced:
    """Record `function`. Among the arguments, nodes become tensors and expressions numbers."""
    outer, inputs, untouched = active.trace, (tuple(args), dict(kwargs)), sizes.copy()
    try:
        first = active.trace = Trace(sizes, promotion)
        try:
            return _record(first, function, inputs, name)
        except (TypeError, ValueError):
            if not first.needs_tensors:
                raise
        vars(sizes).update(vars(untouched))
        second = active.trace = Trace(sizes, promotion)
        with constructors.redirected(second, function):
            return _record(second, function, inputs, name)
    except Error as error:
        located(error)
        raise
    except ValueError as error:
        # NumPy hides the real cause behind "setting an array element with a sequence".
        if isinstance(error.__cause__, Error):
            raise error.__cause__ from None
        raise
    finally:
        active.trace = outer


def _record(recording: Trace, function: Callable[..., Any], inputs: Any, name: str) -> Traced:
    arguments: dict[Argument, Tensor] = {}
    results: list[Node] = []

    def enter(leaf: Any) -> Any:
        if isinstance(leaf, Argument):
            tensor = arguments.setdefault(leaf, Tensor(leaf))
            tensor.is_argument = True
            return tensor
        if type(leaf) is SymbolicComplex:
            return SymbolicComplex(enter(leaf.real), enter(leaf.imag))
        return number(leaf) if isinstance(leaf, Expr) else leaf

    any_order: list[int] = []

    def leave(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, str):
            return leaf
        if not (
            is_number(leaf) or hasattr(leaf, "__array_ufunc__") or isinstance(leaf, np.generic)
        ):
            raise TraceError(
                f"{name} returned a {type(leaf).__name__}; an op returns arrays and numbers, or "
                "tuples, lists and dicts of them"
            )
        result = as_tensor(leaf)
        results.append(result.node)
        if result.link is None and result.origin is not None:
            any_order.append(len(results) - 1)
        return Slot(len(results) - 1)

    args, kwargs = nested.map_leaves(enter, inputs)
    structure = nested.map_leaves(leave, function(*args, **kwargs))
    updates = [_update(node, x.node) for node, x in arguments.items() if x.node is not node]
    graph = Graph(
        name,
        tuple(arguments),
        (*arguments, *recording.nodes),
        tuple(results),
        tuple(updates),
        tuple(recording.checks),
        tuple(any_order),
    )
    return Traced(graph, structure)


def _update(argument: Argument, value: Node) -> Update:
    start = value
    while isinstance(start, Scatter):
        start = start.inputs[0]
    if start is not argument:
        value = emit(
            Scatter,
            shape=argument.shape,
            dtype=argument.dtype,
            inputs=(argument, value),
            indices=axes_of(value.shape),
        )
    return Update(argument, value)
