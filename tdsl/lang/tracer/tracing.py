"""Opening a trace, and closing it into a graph."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tdsl.ir.errors import Error
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Argument, Graph, Node, Scatter, Source, Update, axes_of
from tdsl.ir.records import record
from tdsl.lang.tracer.context import Trace, active, current, emit, is_traced, located
from tdsl.lang.tracer.tensor import Tensor


@record
class Slot:
    """Stands for `graph.results[position]` in what a function returned."""

    position: int


def is_tracing() -> bool:
    return active.trace is not None


@contextmanager
def recording(sizes: Sizes, promotion: str) -> Iterator[Trace]:
    outer, active.trace = active.trace, Trace(sizes, promotion)
    try:
        yield active.trace
    except Error as error:
        frames = [each for each in traceback.walk_tb(error.__traceback__) if is_traced(each[0])]
        located(error, Source(frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None)
        raise
    except ValueError as error:
        # NumPy hides the real cause behind "setting an array element with a sequence".
        if isinstance(error.__cause__, Error):
            raise error.__cause__ from None
        raise
    finally:
        active.trace = outer


def graph_of(
    name: str,
    arguments: Sequence[Argument],
    results: Sequence[Tensor],
    updated: Sequence[tuple[Argument, Tensor]],
) -> Graph:
    nodes = tuple(each.node for each in results)
    updates = tuple(_update(argument, tensor.node) for argument, tensor in updated)
    graph = Graph(
        name,
        tuple(arguments),
        (*arguments, *current().nodes),
        nodes,
        updates,
        tuple(current().checks),
        tuple(k for k, each in enumerate(results) if each.link is None and each.origin is not None),
    )
    return current().finish(graph)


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
