"""Nodes that say how a value is differentiated, and are gone by the time a trace ends."""

from __future__ import annotations

import weakref

from tdsl.ir.dtypes import BOOL
from tdsl.ir.expr.expression import FALSE
from tdsl.ir.graph.nodes import Call, Callee, Graph, Iota, Map, Node, Region, Reindex, Source
from tdsl.ir.graph.regions import captured_by
from tdsl.ir.graph.rewriting import rewrite_graph
from tdsl.ir.records import record


@record(eq=False, kw_only=True)
class Variable(Reindex):
    """An identity by which something is differentiated, so nothing may look through it."""


@record(eq=False, kw_only=True)
class Stopped(Map):
    """A cast to the same dtype, through which no derivative flows."""


@record(eq=False, kw_only=True)
class Custom(Node):
    """A user's rule for one call. `pullback` takes the results' cotangents to the arguments'.

    The function itself saw each argument through one of the Stopped `arguments`. The
    differentiation that uses the rule removes those, so that the next one looks inside.
    """

    pullback: Region

    @property
    def arguments(self) -> tuple[Node, ...]:
        return self.inputs[: len(self.pullback.results)]


@record(eq=False, kw_only=True)
class CustomResult(Node):
    """The value `inputs[0]`, as one of the results of the Custom `inputs[1]`."""

    position: int


# The callbacks within the users' rules, which are taken to be pure.
REPEATABLE: weakref.WeakSet[Callee] = weakref.WeakSet()


def runs_once(node: Node) -> bool:
    """Whether it is a call that the program must make exactly as often as the function does."""
    if not isinstance(node, Call):
        return False
    return node.callee.has_effects and not (node.callee.is_trusted or node.callee in REPEATABLE)


def make_custom(arguments: list[Node], pullback: Region, source: Source | None) -> Custom:
    inputs = (*arguments, *captured_by([pullback]))
    return Custom(shape=(), dtype=BOOL, inputs=inputs, pullback=pullback, source=source)


def without_markers(graph: Graph) -> Graph:
    def rule(node: Node) -> Node:
        if isinstance(node, Custom):
            return Iota(shape=(), dtype=BOOL, value=FALSE)
        return node.inputs[0] if isinstance(node, Variable | Stopped | CustomResult) else node

    return rewrite_graph(graph, rule)
