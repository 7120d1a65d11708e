"""What every differentiation does on the way forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self, TypeAlias

from tdsl.ir.graph.nodes import Branch, Loop, Node
from tdsl.passes.transforms.activity import Activity
from tdsl.passes.transforms.builder import Builder
from tdsl.passes.transforms.copying import Copier
from tdsl.passes.transforms.markers import Custom, CustomResult

# For each node that is on a tape, how to read it back on the trip that a copier is at.
Kept: TypeAlias = dict[Node, Callable[[Copier], Node]]


class Differentiation(Copier):
    def __init__(self, builder: Builder, active: Activity) -> None:
        super().__init__(builder)
        self.active = active
        self.kept: Kept = {}

    def visit(self, node: Node) -> None:
        is_used_up = isinstance(node, CustomResult) and node.inputs[1] in self.active
        if node in self.kept:
            self.values[node] = self.kept[node](self)
        elif is_used_up or node in self.active.unstopped:
            self.values[node] = self[node.inputs[0]]
        elif not (isinstance(node, Loop | Branch | Custom) and node in self.active):
            super().visit(node)
        if node in self.active:
            self.differentiate(node)

    def differentiate(self, node: Node) -> None:
        """Also gives a loop or a branch its values."""
        raise NotImplementedError


class Primal(Differentiation):
    """Values alone, without the custom rules that this differentiation uses up."""

    @classmethod
    def of(cls, sweep: Differentiation) -> Self:
        """One that adds its values to those of `sweep`."""
        new = cls(sweep.builder, sweep.active)
        new.values, new.symbols, new.kept = sweep.values, sweep.symbols, sweep.kept
        new.is_inside = True
        return new

    def differentiate(self, node: Node) -> None:
        if isinstance(node, Loop | Branch):
            Copier.visit(self, node)
