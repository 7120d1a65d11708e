"""Replaying nodes on other inputs. Each transformation is this, with something more for a node."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, Self, TypeAlias

from tdsl.ir.errors import TraceError
from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import Expr
from tdsl.ir.graph.nodes import (
    ENDLESS,
    Assert,
    Bind,
    Branch,
    Carried,
    Constant,
    Loop,
    Node,
    Output,
    Region,
    Shape,
    Stack,
    axes_of,
)
from tdsl.ir.graph.regions import regions_of
from tdsl.ir.graph.rewriting import changed, domain_of, expressions_of, substituted
from tdsl.passes.transforms.builder import Builder
from tdsl.passes.transforms.markers import Custom, make_custom, runs_once

Key: TypeAlias = Node | tuple[Node, int]

_CANNOT_REPEAT = (
    "a derivative would have to make this call again. Make it before the loop or the branch, or "
    "if it is a callback without effects, inside a function with a tdsl.custom_vjp rule"
)


def failure(node: Node, message: str) -> TraceError:
    """An error at the user's line for `node`."""
    place = f'\n  File "{node.source.file}", line {node.source.line}' if node.source else ""
    error = TraceError(message + place)
    vars(error)["source"] = node.source
    return error


def key_of(node: Node) -> Key:
    """An Output goes by its place, since several may stand for one value, or none."""
    return (node.inputs[0], node.position) if isinstance(node, Output) else node


class Copier:
    """The original nodes stay where they are, and die if nothing uses them."""

    # The originals have raised and made their calls already, unless a transformation removes them.
    keeps_effects = False

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.values: dict[Key, Node] = {}
        self.symbols: dict[str, Expr] = {}  # by name, since the range of one may be stale
        self.is_inside = False  # of a new region, where no original node can be reused

    def __getitem__(self, node: Node) -> Node:
        return self.values.get(key_of(node), node)

    def inside(self, region: Region, given: Sequence[Node] = ()) -> Self:
        inner = copy(self)
        inner.values = self.values | dict(zip(region.parameters, given, strict=False))
        inner.symbols, inner.is_inside = dict(self.symbols), True
        return inner

    def on_trip(self, loop: Loop, counter: Expr, given: Sequence[Node]) -> Self:
        inner = self.inside(loop.body, given)
        inner.symbols[loop.counter.name] = counter
        return inner

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if not isinstance(node, Carried):
                self.builder.source = node.source
                self.visit(node)

    def results(self, region: Region) -> list[Node]:
        self.run(region.nodes)
        return [self[each] for each in region.results]

    def visit(self, node: Node) -> None:
        builder = self.builder
        if not self.keeps_effects:
            if isinstance(node, Assert) or runs_once(node):
                return
            if isinstance(node, Output) and runs_once(node.inputs[0]) and self.is_inside:
                raise failure(node, _CANNOT_REPEAT)
        if isinstance(node, Constant) or not self._must_copy(node):
            return
        if isinstance(node, Loop):
            initial = [self[each] for each in node.initial]

            def trip(counter: Expr, *carried: Node) -> list[Node]:
                return self.on_trip(node, counter, carried).results(node.body)

            self.set_outputs(node, builder.loop(self.trips(node), initial, trip, node.going))
        elif isinstance(node, Branch):
            condition, sides = self[node.inputs[0]], regions_of(node)
            outputs = builder.branch(condition, sides, lambda x: self.inside(x).results(x))
            self.set_outputs(node, outputs)
        elif isinstance(node, Bind):
            limit = self.extents(node.symbol.args)
            symbol = builder.bind(self[node.inputs[0]], node.symbol.value[1], *limit)
            self.symbols[node.symbol.name] = symbol
        elif isinstance(node, Stack) and ENDLESS.name in self.symbols:
            self.values[node] = self.zeros_like(node)
        elif isinstance(node, Custom):
            self.values[node] = self._copied_rule(node)
        elif not (isinstance(node, Output) and regions_of(node.inputs[0])):
            new = self.rebound(node)
            self.values[key_of(node)] = builder.place(copy(node) if new is node else new)

    def _must_copy(self, node: Node) -> bool:
        if self.is_inside or any(key_of(each) in self.values for each in node.inputs):
            return True
        return bool(self.symbols) and self._uses_symbols(node)

    def _uses_symbols(self, node: Node) -> bool:
        names = (name for each in (*node.shape, *expressions_of(node)) for name in each.free)
        regions = (node.pullback,) if isinstance(node, Custom) else regions_of(node)
        return any(name.name in self.symbols for name in names) or any(
            self._uses_symbols(each) for region in regions for each in region.nodes
        )

    def _copied_rule(self, node: Custom) -> Node:
        like = [self.rebound(each) for each in node.pullback.parameters]
        region = self.builder.region(lambda *given: self.apply_rule(node, given), like)
        return self.builder.place(
            make_custom([self[x] for x in node.arguments], region, node.source)
        )

    def apply_rule(self, node: Custom, cotangents: Sequence[Node]) -> list[Node]:
        replay = Copier(self.builder)
        replay.values, replay.symbols, replay.keeps_effects = self.values, self.symbols, True
        return replay.inside(node.pullback, cotangents).results(node.pullback)

    def set_outputs(self, control: Node, outputs: Iterable[Node]) -> None:
        self.values.update(((control, k), each) for k, each in enumerate(outputs))

    def trips(self, loop: Loop) -> Expr | None:
        return self.extents(loop.counter.args)[0] if loop.counter.args else None

    def _renamed(self, name: Expr) -> Expr:
        return self.builder.sizes.resolve(self.symbols.get(name.name, name))

    def extents(self, shape: Sequence[Expr]) -> Shape:
        return tuple(substitute(n, {name: self._renamed(name) for name in n.free}) for n in shape)

    def zeros_like(self, node: Node) -> Node:
        """Of the shape that the copy of `node` has."""
        return self.builder.full(self.extents(node.shape), node.dtype)

    def rebound(self, node: Any) -> Any:
        """`node` on the new inputs and symbols, with fresh extents. It is not placed."""
        inputs = tuple([self[each] for each in node.inputs])
        node = changed(node, inputs=inputs, shape=self.extents(node.shape))
        if not expressions_of(node):
            return node
        axes = axes_of(tuple(map(self.builder.sizes.resolve, domain_of(node))))
        values = self.renaming(node, axes)
        return substituted(node, values) if values else node

    def renaming(self, node: Node, axes: Sequence[Expr]) -> dict[Expr, Expr]:
        """What the names in the node's expressions become. An axis is known by its number."""
        names = {name for expr in expressions_of(node) for name in expr.free}
        values = {n: axes[int(n.name[1:])] if n.op == "axis" else self._renamed(n) for n in names}
        return {old: new for old, new in values.items() if old is not new}
