"""Rewriting a function's loops, branches and jumps as calls of hooks.

Each block becomes an inner function that shares the variables, so a hook can run it as Python
would, or trace it into a region. A jump becomes that function's result, and what follows a
statement that may jump becomes a block too:

    for v in x:             def body(item):
        if v < 0:               v = item
            break               def if_true(): return hooks.BREAK
        total += v              def if_false(): total += v
                                return hooks.branch(v < 0, if_true, if_false)
                            hooks.for_loop(x, body)
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence
from typing import Any

from tdsl.ir.records import record
from tdsl.lang.control.liveness import NOTHING, Liveness, Names, compound_parts
from tdsl.lang.control.sources import function_definition, signature

HOOKS = "<hooks>"  # a constant that is replaced by the module of hooks, once compiled
GENERATED = "."  # starts every name that the user did not write


def location(node: Any) -> dict[str, Any]:
    line, column = node.lineno, node.col_offset
    return {"lineno": line, "end_lineno": line, "col_offset": column, "end_col_offset": column}


def hook(name: str, at: dict[str, Any], *args: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Constant(HOOKS, **at), name, ast.Load(), **at)
    return ast.Call(function, list(args), [], **at) if args else function


def is_hook(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "value", None) is HOOKS


def load(name: str, at: dict[str, Any]) -> ast.expr:
    return ast.Name(name, ast.Load(), **at)


def deferred(body: ast.expr, at: dict[str, Any], *parameters: str) -> ast.expr:
    """A lambda, marked by its last parameter as one that the user did not write."""
    arguments = signature([*parameters, GENERATED], at)
    arguments.defaults = [ast.Constant(None, **at)]
    return ast.Lambda(arguments, body, **at)


def can_be_deferred(*nodes: ast.AST) -> bool:
    tied = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
    return not any(isinstance(each, tied) for node in nodes for each in ast.walk(node))


@record
class _Position:
    """Where a block stands."""

    live: Names  # may be read after it
    jumped_to: Names = NOTHING  # may be read after a break or continue
    kept: Names = NOTHING  # may be read by an exception's handler
    is_inner: bool = False  # it is in a generated function, whose result is a jump
    may_jump_on_data: bool = True


class StatementRewriter:
    def __init__(self, function: ast.FunctionDef) -> None:
        self._liveness = liveness = Liveness()
        self._assigned = liveness.block(function.body).assigned
        self._own = self._assigned - liveness.globals - liveness.nonlocals
        self._numbers = itertools.count()
        # Variables that may hold a note in place of a value, so that each read must be checked.
        self.checked: set[str] = set()
        body, at = self._block(function.body, _Position(NOTHING)), location(function)
        # A bare annotation makes a name local, and is never evaluated.
        declared = [
            ast.AnnAssign(ast.Name(name, ast.Store(), **at), ast.Constant(0, **at), None, 1, **at)
            for name in sorted(self._own)
        ]
        start = ast.get_docstring(function, clean=False) is not None
        shared = self._declarations(liveness.globals, liveness.nonlocals, at)
        function.body = [*body[:start], *shared, *declared, *body[start:]]

    @staticmethod
    def _declarations(globals_: Any, nonlocals: Any, at: dict[str, Any]) -> list[ast.stmt]:
        kinds: Any = ((ast.Global, globals_), (ast.Nonlocal, nonlocals))
        return [kind(sorted(names), **at) for kind, names in kinds if names]

    def _block(self, statements: Sequence[ast.stmt], position: _Position) -> list[ast.stmt]:
        live, after = position.live, []
        for effects in map(self._liveness.of, reversed(statements)):
            live |= position.jumped_to if effects.jumps - {"return"} else NOTHING
            after.append(live)
            live = effects.exposed | (live - effects.certain)
        made: list[ast.stmt] = []
        for k, (node, live) in enumerate(zip(statements, reversed(after), strict=True)):
            here = _Position(live, position.jumped_to, position.kept, position.is_inner)
            effects = self._liveness.of(node)
            if effects.jumps and not isinstance(node, ast.Return | ast.Break | ast.Continue):
                self._jumping(node, statements[k + 1 :], here, position, made)
                break
            self._statement(node, here, made)
        return made

    def _statement(self, node: ast.stmt, position: _Position, made: list[ast.stmt]) -> None:
        at = location(node)
        if isinstance(node, ast.Assert) and can_be_deferred(node):
            error = ast.Call(hook("AssertionError", at), [node.msg] if node.msg else [], [], **at)
            failed = ast.UnaryOp(ast.Not(), node.test, **at)
            check = self._control(
                ast.If(failed, [ast.Raise(error, **at)], [], **at), position, made
            )
            made.append(ast.If(load("__debug__", at), [ast.Expr(check, **at)], [], **at))
        elif isinstance(node, ast.If | ast.For | ast.While):
            made.append(ast.Expr(self._control(node, position, made), **at))
        elif isinstance(node, ast.Break | ast.Continue):
            made.append(ast.Return(hook(type(node).__name__.upper(), at), **at))
        elif isinstance(node, ast.Return) and position.is_inner:
            value = node.value or ast.Constant(None, **at)
            made.append(ast.Return(hook("returning", at, value), **at))
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            value = node.value  # type: ignore[assignment]
            made.append(ast.Assign([node.target], value, **at) if value else ast.Pass(**at))
        elif isinstance(node, ast.Global | ast.Nonlocal):
            made.append(ast.Pass(**at))
        else:
            self._compound(node, position)
            made.append(node)

    def _compound(self, node: ast.stmt, position: _Position) -> None:
        is_try = isinstance(node, ast.Try | ast.TryStar)
        kept = self._assigned if is_try or isinstance(node, ast.With) else position.kept
        for part in compound_parts(node):
            for name in ("body", "orelse", "finalbody"):
                # Returning a jump that may not have happened would skip `else`, or end `finally`.
                is_free = name != "finalbody" and not (name == "body" and vars(part).get("orelse"))
                inside = _Position(
                    position.live, position.jumped_to, kept, position.is_inner, is_free
                )
                if block := vars(part).get(name):
                    setattr(part, name, self._block(block, inside))
        if isinstance(node, ast.Try | ast.TryStar) and node.handlers:
            at = location(node)
            node.body = [ast.With([ast.withitem(hook("CATCHING", at))], node.body, **at)]

    def _jumping(
        self,
        node: ast.stmt,
        rest: Sequence[ast.stmt],
        here: _Position,
        block: _Position,
        made: list[ast.stmt],
    ) -> None:
        """A statement that may jump, and the rest of its block."""
        at, effects = location(node), self._liveness.block([node, *rest])
        live = block.live | (block.jumped_to if effects.jumps - {"return"} else NOTHING)
        end = _Position(live, block.jumped_to, block.kept)
        if isinstance(node, ast.If) and rest:
            sides = [node.body, node.orelse]
            leaving = [self._liveness.block(side).always_jumps for side in sides]
            if any(leaving):
                sides[leaving[0]] = [*sides[leaving[0]], *rest]
                node, rest, here = ast.If(node.test, sides[0], sides[1], **at), [], end
        if isinstance(node, ast.If | ast.For | ast.While):
            jump = self._control(node, here, made)
        else:
            body: list[ast.stmt] = []
            assigned = self._liveness.of(node).assigned
            self._statement(node, _Position(here.live, here.jumped_to, here.kept, True), body)
            jump = ast.Call(self._define(body, assigned, at, made), [], [], **at)
        if rest:
            variables = self._variables(self._liveness.block(rest).assigned, end, at)
            jump = hook("then", at, jump, self._function(rest, end, at, made), variables)
        if not block.is_inner:
            made.append(ast.Return(hook("result", at, jump), **at))
            return
        jump = jump if block.may_jump_on_data else hook("certain", at, jump)
        named = ast.NamedExpr(ast.Name(".jump", ast.Store(), **at), jump, **at)
        made.append(ast.If(named, [ast.Return(load(".jump", at), **at)], [], **at))

    def _control(
        self, node: ast.If | ast.For | ast.While, position: _Position, made: list[ast.stmt]
    ) -> ast.expr:
        """The call of the hook, after the definitions that it needs."""
        at, liveness = location(node), self._liveness
        assigned = liveness.of(node).assigned
        if isinstance(node, ast.If):
            variables = self._variables(assigned, position, at)
            sides = [self._function(side, position, at, made) for side in (node.body, node.orelse)]
            return hook("branch", at, hook("truth", at, node.test), *sides, variables)
        live = position.live | liveness.trip(node).exposed | liveness.block(node.orelse).exposed
        inside = _Position(live, live, position.kept)
        if isinstance(node, ast.For):
            first = ast.Assign([node.target], load(".item", at), **at)
            body = self._function([first, *node.body], inside, at, made, ".item")
            name, head = "for_loop", hook("iterated", at, node.iter)
        else:
            body = self._function(node.body, inside, at, made)
            test: list[ast.stmt] = [ast.Return(hook("truth", at, node.test), **at)]
            name, head = "while_loop", self._define(test, liveness.of(node.test).assigned, at, made)
        orelse = self._function(node.orelse, position, at, made)
        return hook(name, at, head, body, orelse, self._variables(assigned, inside, at))

    def _variables(self, assigned: Names, position: _Position, at: dict[str, Any]) -> ast.expr:
        """Those that nothing reads afterwards, and those whose reads are checked."""
        own = assigned & self._own
        dead = own - position.live - position.kept - self._liveness.captured
        self.checked |= own - dead
        names: Any = (tuple(sorted(dead)), tuple(sorted(own - dead)))
        return ast.Constant(names, **at)

    def _function(
        self,
        statements: Sequence[ast.stmt],
        position: _Position,
        at: dict[str, Any],
        made: list[ast.stmt],
        *parameters: str,
    ) -> ast.expr:
        if not statements:
            return ast.Constant(None, **at)
        inside = _Position(position.live, position.jumped_to, position.kept, True)
        assigned = self._liveness.block(statements).assigned
        return self._define(self._block(statements, inside), assigned, at, made, *parameters)

    def _define(
        self,
        body: list[ast.stmt],
        assigned: Names,
        at: dict[str, Any],
        made: list[ast.stmt],
        *parameters: str,
    ) -> ast.expr:
        name, globals_ = f"{GENERATED}block{next(self._numbers)}", self._liveness.globals
        shared = self._declarations(globals_, assigned - globals_, at)
        made.append(function_definition(name, parameters, [*shared, *body], at))
        return load(name, at)
