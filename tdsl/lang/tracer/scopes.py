"""The part of a trace that one region takes up, and undoing what it did to the tensors outside."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tdsl.ir.expr.expression import Expr
from tdsl.ir.graph.nodes import Node


class Scope:
    """Scopes are numbered as they open, so a tensor with a lower number was made outside."""

    def __init__(self, parent: Scope | None, number: int, is_region: bool) -> None:
        self.parent, self.number = parent, number
        # One that is not a region is an attempt, whose nodes may yet join those of its parent.
        self.region: Scope = self if is_region or parent is None else parent.region
        self.is_open = True
        self.is_trial = False  # of whether a loop ends in Python, which may be abandoned
        self.nodes: list[Node] = []
        self.facts: list[Expr] = list(parent.facts) if parent else []
        self.known: dict[Any, Any] = {}  # answers that hold here and in the scopes inside
        self.changed: dict[int, tuple[Any, Any]] = {}  # outer tensors, each with its other state

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    @property
    def is_visible(self) -> bool:
        return self.parent is None or all(scope.is_open for scope in self.outwards())

    @property
    def is_in_region(self) -> bool:
        return self.region.parent is not None

    def recall(self, key: Any) -> Any:
        return next((each.known[key] for each in self.outwards() if key in each.known), None)

    def toggle(self) -> None:
        """Close the scope and undo its changes, or open it again and redo them."""
        self.is_open = not self.is_open
        for key, (tensor, state) in self.changed.items():
            self.changed[key] = tensor, tensor._state
            tensor._state = state

    def merge(self) -> None:
        """Keep what an open attempt did."""
        assert self.parent is not None
        self.parent.nodes += self.nodes
        self.parent.facts[:] = self.facts
        self.parent.known |= self.known
        for key, entry in self.changed.items():
            if entry[0]._scope.number < self.parent.number:
                self.parent.changed.setdefault(key, entry)
