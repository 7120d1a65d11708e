"""Differentiating a call after it has returned: its graph is traced again, on its saved inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tdsl.ir.expr.expression import Expr
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Argument, Constant, Graph, Node
from tdsl.ir.records import record
from tdsl.lang.tracer.primitives import as_tensor
from tdsl.lang.tracer.shapes import equate, integer
from tdsl.lang.tracer.symbolic import as_float
from tdsl.lang.transforms.calls import at_order, builder
from tdsl.passes.transforms.copying import Copier
from tdsl.passes.transforms.reverse import pull_back


@record(eq=False)
class Saved:
    """A trace whose graph still has its markers."""

    graph: Graph
    sizes: Sizes
    inputs: Sequence[Node] = ()
    outputs: Sequence[Node] = ()


class Replayed:
    """`leaves` holds the value of each of the graph's arguments, and of each number's symbol."""

    def __init__(self, saved: Saved, leaves: dict[Node | Expr, Any]) -> None:
        own = builder()
        copier = self.copier = Copier(own)
        copier.is_inside = True
        for name, value in leaves.items():
            if isinstance(name, Expr):
                copier.symbols[name.name] = (
                    as_float(value) if name.dtype.is_float else integer(value)
                )
        equal = list(saved.sizes.replacements.items())
        start = len(own.recording.nodes)
        self.arguments: dict[Node, Node] = {}
        for argument in saved.graph.arguments:
            self.arguments[argument] = node = as_tensor(leaves[argument], argument.dtype).node
            for old, new in zip(argument.shape, node.shape, strict=True):
                if old.op != "symbol" or copier.symbols.setdefault(old.name, new) is not new:
                    equate(copier.extents([old])[0], new)
        for pair in equal:
            equate(*copier.extents(pair))
        copier.values |= {old: own.variable(new) for old, new in self.arguments.items()}
        for node in saved.graph.nodes:
            if isinstance(node, Constant):
                own.place(node)
        copier.run(each for each in saved.graph.nodes if not isinstance(each, Argument))
        self.nodes = own.recording.nodes[start:]

    def gradients(
        self, inputs: Sequence[Node], outputs: Sequence[Node], cotangents: Sequence[Node]
    ) -> list[Node]:
        own = builder()
        inputs, outputs = ([self.copier[each] for each in nodes] for nodes in (inputs, outputs))
        nodes = [each for each in self.nodes if each not in inputs]
        with at_order(own.order + 1):
            return pull_back(own, nodes, inputs, outputs, cotangents)
