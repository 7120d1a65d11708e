"""Finding the loops to unroll, when Python needs a value that a compiled loop would give."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tdsl.ir.expr.expression import Expr
from tdsl.ir.graph.nodes import Argument, Branch, Carried, Loop, Node, Output, Source
from tdsl.ir.graph.regions import all_nodes, regions_of
from tdsl.ir.graph.rewriting import expressions_of
from tdsl.lang.tracer.context import Trace


class Unroll(BaseException):
    """A loop must run as Python, and what has been traced cannot be undone: trace it all again."""

    def __init__(self, site: Source) -> None:
        self.site = site


class Abandoned(BaseException):
    """Running a loop's trips as Python was tried, and will not do."""


def _ancestors(start: Node | Expr, nodes: Iterable[Node], trace: Trace) -> Iterator[Node]:
    """What a value is worked out from. A parameter of a loop that is not in `nodes` ends a path."""
    loops = [node for node in all_nodes(nodes) if isinstance(node, Loop)]
    owners = {x: (loop, k) for loop in loops for k, x in enumerate(loop.body.parameters)}
    pending, seen = [start], set()
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        if isinstance(item, Expr):
            origins = [trace.origins.get(name.name) for name in item.free if name.is_dynamic]
            pending += [origin.node for origin in origins if origin and origin.node]
            continue
        if item not in owners:
            yield item
        if isinstance(item, Output) or item in owners:
            control, k = (
                (item.inputs[0], item.position) if isinstance(item, Output) else owners[item]
            )
            pending += [control, *(region.results[k] for region in regions_of(control))]
            pending += [control.initial[k]] if isinstance(control, Loop) else []
        elif isinstance(item, Loop):
            pending += [
                item.counter,
                *([] if item.going is None else [item.body.parameters[item.going]]),
            ]
        elif isinstance(item, Branch):
            pending.append(item.inputs[0])
        else:
            pending += [*item.inputs, *expressions_of(item)]


def depends_on_data(value: Node | Expr, nodes: Iterable[Node], trace: Trace) -> bool:
    return any(isinstance(each, Argument | Carried) for each in _ancestors(value, nodes, trace))


def loops_to_unroll(trace: Trace) -> set[Source]:
    """For a trace that failed: the loops without which it might not have."""
    needed = trace.needed
    if needed is None or isinstance(needed, Source):
        return trace.could_unroll & {needed}
    ancestors = list(_ancestors(needed, trace.nodes, trace))
    is_readable = trace.outside.arrays.is_readable
    if any(isinstance(each, Argument) and not is_readable(each) for each in ancestors):
        return set()
    return trace.could_unroll & {each.source for each in ancestors if isinstance(each, Loop)}
