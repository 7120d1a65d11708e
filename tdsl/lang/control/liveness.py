"""What each statement reads and assigns, and how control may leave it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tdsl.ir.records import record

Names: TypeAlias = frozenset[str]

NOTHING: Names = frozenset()
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_JUMPS: dict[type, str] = {ast.Break: "break", ast.Continue: "continue", ast.Return: "return"}


@record
class Effects:
    exposed: Names = NOTHING  # may be read before it is assigned
    assigned: Names = NOTHING  # on some path
    certain: Names = NOTHING  # assigned on every path that reaches the end
    jumps: Names = NOTHING  # "break", "continue" and "return", if they may leave the statement
    always_jumps: bool = False

    def then(self, later: Effects) -> Effects:
        return Effects(
            self.exposed | (later.exposed - self.certain),
            self.assigned | later.assigned,
            self.certain | later.certain,
            self.jumps | later.jumps,
            self.always_jumps or later.always_jumps,
        )

    def otherwise(self, other: Effects) -> Effects:
        return Effects(
            self.exposed | other.exposed,
            self.assigned | other.assigned,
            self.certain & other.certain,
            self.jumps | other.jumps,
            self.always_jumps and other.always_jumps,
        )


class Liveness:
    """The effects of one function's statements. The sets fill as `block` sees them."""

    def __init__(self) -> None:
        self.captured: set[str] = set()  # by an inner scope, which may read them at any time
        self.globals: set[str] = set()
        self.nonlocals: set[str] = set()
        self._known: dict[ast.AST, Effects] = {}

    def block(self, nodes: Iterable[ast.AST]) -> Effects:
        effects = Effects()
        for node in nodes:
            effects = effects.then(self.of(node))
        return effects

    def of(self, node: ast.AST) -> Effects:
        if node not in self._known:
            self._known[node] = self._find(node)
        return self._known[node]

    def trip(self, loop: ast.For | ast.While) -> Effects:
        return self.block([loop.target if isinstance(loop, ast.For) else loop.test, *loop.body])

    def _find(self, node: ast.AST) -> Effects:
        if isinstance(node, ast.If):
            return self.of(node.test).then(self.block(node.body).otherwise(self.block(node.orelse)))
        if isinstance(node, ast.For | ast.While):
            trip = self.trip(node)
            inner = Effects(trip.exposed, trip.assigned, jumps=trip.jumps & {"return"})
            first = self.of(node.iter if isinstance(node, ast.For) else node.test)
            return first.then(inner.otherwise(self.block(node.orelse)))
        if parts := compound_parts(node):
            effects = self._simple([getattr(node, name, None) for name in ("items", "subject")])
            for part in parts:
                header = [getattr(part, name, None) for name in ("type", "pattern", "guard")]
                effects = effects.then(self._simple(header).otherwise(Effects()))
                if isinstance(part, ast.ExceptHandler) and part.name:
                    effects = effects.then(Effects(assigned=frozenset([part.name])))
                for name in ("body", "orelse", "finalbody"):
                    effects = effects.then(self.block(getattr(part, name, ())).otherwise(Effects()))
            return effects
        effects = self._simple([node])
        if type(node) in _JUMPS:
            return effects.then(Effects(jumps=frozenset([_JUMPS[type(node)]]), always_jumps=True))
        return effects

    def _simple(self, pending: list[object]) -> Effects:
        read: set[str] = set()
        certain: set[str] = set()
        possible: set[str] = set()
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Name):
                (certain if isinstance(node.ctx, ast.Store) else read).add(node.id)
                if isinstance(node.ctx, ast.Del):
                    certain.add(node.id)
            elif isinstance(node, list):
                pending += node
            elif isinstance(node, ast.NamedExpr):
                possible.add(node.target.id)
                pending.append(node.value)
            elif isinstance(node, ast.comprehension):
                pending += [node.iter, node.ifs]
            elif isinstance(node, ast.Global | ast.Nonlocal):
                (self.globals if isinstance(node, ast.Global) else self.nonlocals).update(
                    node.names
                )
            elif isinstance(node, _SCOPES):
                inside = list(ast.walk(node))
                self.captured.update(each.id for each in inside if isinstance(each, ast.Name))
                possible.update(_leaked(node, inside))
            elif isinstance(node, ast.AnnAssign) and node.value is None:
                possible.update(self._simple([node.target]).assigned)
            elif isinstance(node, ast.AST):
                if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                    read.add(node.target.id)
                elif isinstance(node, ast.alias):
                    certain.add(node.asname or node.name.partition(".")[0])
                elif isinstance(node, ast.pattern):
                    possible.update(filter(None, map(vars(node).get, ("name", "rest"))))
                pending += [getattr(node, name, None) for name in node._fields]
        return Effects(frozenset(read), frozenset(certain | possible), frozenset(certain))


def _leaked(scope: ast.AST, inside: Sequence[ast.AST]) -> list[str]:
    """The names that an inner scope binds in the function around it."""
    if isinstance(scope, ast.GeneratorExp):
        return [each.target.id for each in inside if isinstance(each, ast.NamedExpr)]
    return [] if isinstance(scope, ast.Lambda) else [vars(scope)["name"]]


def compound_parts(node: ast.AST) -> list[ast.AST]:
    """What holds the blocks of a `try`, `with` or `match`; nothing for any other node."""
    if isinstance(node, ast.Try | ast.TryStar):
        return [node, *node.handlers]
    if isinstance(node, ast.Match):
        return list(node.cases)
    return [node] if isinstance(node, ast.With) else []
