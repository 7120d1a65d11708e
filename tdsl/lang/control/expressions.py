"""Rewriting the expressions that Python gives an object no say in: calls, `and`, `is` and so on."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from tdsl.lang.control.liveness import compound_parts
from tdsl.lang.control.sources import Definition
from tdsl.lang.control.statements import (
    GENERATED,
    StatementRewriter,
    can_be_deferred,
    deferred,
    hook,
    is_hook,
    load,
    location,
)

_FOLDS = ("sum", "min", "max", "any", "all")
_CONTROL = (ast.If, ast.For, ast.While, ast.Assert, ast.Try, ast.TryStar)


def _has_control(block: Sequence[ast.stmt]) -> bool:
    return any(
        isinstance(node, _CONTROL) or any(_has_control(vars(part)["body"]) for part in parts)
        for node, parts in zip(block, map(compound_parts, block), strict=True)
    )


class Rewriter(ast.NodeTransformer):
    """Rewrites a function and those defined in it. `suspends` has the lines of the generators."""

    def __init__(self, suspends: set[int]) -> None:
        self._suspends = suspends
        self._checked: frozenset[str] = frozenset()
        self._first_parameter: str | None = None

    def function(self, node: Definition) -> Definition:
        outer = self._checked, self._first_parameter
        parameters = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        if not any(
            name.startswith(GENERATED) for name in (*parameters, vars(node).get("name", ""))
        ):
            self._first_parameter = parameters[0] if parameters else None
            first = (vars(node).get("decorator_list") or [node])[0].lineno
            is_plain = isinstance(node, ast.FunctionDef) and first not in self._suspends
            if is_plain and _has_control(vars(node)["body"]):
                self._checked |= StatementRewriter(node).checked  # type: ignore[arg-type]
        if isinstance(node, ast.Lambda):
            node.body = self.visit(node.body)
        else:
            node.body = self.generic_visit(ast.Module(node.body, [])).body  # type: ignore[attr-defined]
        self._checked, self._first_parameter = outer
        return node

    def visit_FunctionDef(self, node: Definition) -> Definition:
        node.args.defaults = list(map(self.visit, node.args.defaults))
        node.args.kw_defaults = [each and self.visit(each) for each in node.args.kw_defaults]
        return self.function(node)

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        """Only its methods: an inner function could not see the names of the class's body."""
        node.body = [self.function(n) if isinstance(n, ast.FunctionDef) else n for n in node.body]  # type: ignore[misc]
        return node

    def visit_Constant(self, node: ast.AST) -> ast.AST:
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.generic_visit(node)
        node.subject = hook("matched", location(node), node.subject)
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        node.guard = node.guard and self.visit(node.guard)
        node.body = self.generic_visit(ast.Module(node.body, [])).body  # type: ignore[attr-defined]
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._checked and isinstance(node.ctx, ast.Load):
            return hook("read", location(node), node)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or node.target.id not in self._checked:
            return node
        at = location(node)
        return [ast.Assign([node.target], hook("read", at, load(node.target.id, at)), **at), node]

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        is_deferred = node.exc is not None and can_be_deferred(node.exc)
        self.generic_visit(node)
        if node.exc is not None and is_deferred:
            node.exc = hook("exception", location(node), deferred(node.exc, location(node)))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and not isinstance(node.slice, ast.Constant | ast.Slice):
            node.value = hook("indexed", location(node), node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        at, name = location(node), getattr(node.func, "id", None)
        if is_hook(node.func):
            meaning = vars(node.func)["attr"]
            if meaning in ("truth", "iterated"):
                return (self._test if meaning == "truth" else self._iterated)(node.args[0])
            return self.generic_visit(node)  # type: ignore[return-value]
        if name == "super" and not node.args and self._first_parameter:
            node.args = [load("__class__", at), load(self._first_parameter, at)]
        only = node.args[0] if len(node.args) == 1 and not node.keywords else None
        if name in _FOLDS and isinstance(only, ast.GeneratorExp) and _is_simple(only):
            return hook("fold", at, node.func, *self._comprehension(only))
        is_print = name == "print" and can_be_deferred(node)
        self.generic_visit(node)
        if not (name or "").startswith(GENERATED):
            node.func = ast.copy_location(hook("callee", at, node.func), node.func)
        return hook("describing", at, deferred(node, at)) if is_print else node

    def _iterated(self, node: ast.expr) -> ast.expr:
        """What a loop runs over. Nothing else can see it, so it need not be a real iterator."""
        if not isinstance(node, ast.Call):
            return self.visit(node)
        if getattr(node.func, "id", None) not in ("enumerate", "zip", "reversed"):
            node = self.visit(node)
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Call):
                vars(node.func.func)["attr"] = "iterated_callee"
            return node
        node.args = list(map(self._iterated, node.args))
        node.keywords = list(map(self.visit, node.keywords))
        node.func = hook("iterated_callee", location(node), self.visit(node.func))
        return node

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and can_be_deferred(*node.values[1:]):
            return _joined(node.op, list(map(self._test, node.values)))
        return hook("truth", location(node), self.visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        is_deferred = can_be_deferred(*node.values[1:])
        self.generic_visit(node)
        return _joined(node.op, node.values) if is_deferred else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return hook("negate", location(node), self._test(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not can_be_deferred(node.body, node.orelse):
            return self.generic_visit(node)
        at = location(node)
        sides = [deferred(self.visit(side), at) for side in (node.body, node.orelse)]
        return hook("choose", at, self._test(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        at = location(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot) and len(node.ops) == 1:
            left, right = node.left, node.comparators[0]
            if isinstance(left, ast.Name) and getattr(right, "value", 0) is None:
                same = hook("is_none", at, left)
                return same if isinstance(node.ops[0], ast.Is) else hook("negate", at, same)
        is_deferred = can_be_deferred(*node.comparators[1:])
        self.generic_visit(node)
        if len(node.ops) == 1:
            return _compared(node.left, node.ops[0], node.comparators[0], at)
        if not is_deferred:
            return node
        pair = load(".left", at), load(".right", at)
        links = [
            deferred(_compared(pair[0], op, pair[1], at), at, ".left", ".right") for op in node.ops
        ]
        later = [deferred(each, at) for each in node.comparators[1:]]
        parts = [ast.Tuple(each, ast.Load(), **at) for each in (links, later)]
        return hook("chain", at, node.left, node.comparators[0], *parts)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        if not _is_simple(node):
            return self.generic_visit(node)
        return hook("collect", location(node), *self._comprehension(node))

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> list[ast.expr]:
        """The first iterable, and a function that runs over it and appends to a list."""
        at = location(node)
        append = ast.Attribute(load(".list", at), "append", ast.Load(), **at)
        step: ast.expr = ast.Call(append, [self.visit(node.elt)], [], **at)
        for generator in reversed(node.generators):
            for test in reversed(generator.ifs):
                step = hook("branch", at, self._test(test), deferred(step, at))
            # A comprehension of one trip is the only expression that unpacks a target.
            items = ast.Tuple([load(".item", at)], ast.Load(), **at)
            once = ast.ListComp(step, [ast.comprehension(generator.target, items, [], 0)], **at)
            body = deferred(
                ast.Subscript(once, ast.Constant(0, **at), ast.Load(), **at), at, ".item"
            )
            is_first = generator is node.generators[0]
            iterable = self._iterated(generator.iter)
            step = hook("each", at, load(".items", at) if is_first else iterable, body)
        both = ast.Tuple([step, load(".list", at)], ast.Load(), **at)
        return [iterable, deferred(both, at, ".items", ".list")]


def _is_simple(node: ast.ListComp | ast.GeneratorExp) -> bool:
    """Whether nothing in a comprehension could tell if each trip had variables of its own."""
    closures = [each for each in ast.walk(node.elt) if isinstance(each, ast.Lambda)]
    is_async = any(generator.is_async for generator in node.generators)
    is_lazy = isinstance(node.elt, ast.GeneratorExp)
    return can_be_deferred(node) and not (closures or is_async or is_lazy)


def _joined(op: ast.boolop, values: Sequence[ast.expr]) -> ast.expr:
    result = values[-1]
    for value in reversed(values[:-1]):
        at = location(value)
        result = hook(
            "both" if isinstance(op, ast.And) else "either", at, value, deferred(result, at)
        )
    return result


def _compared(left: ast.expr, op: ast.cmpop, right: ast.expr, at: dict[str, Any]) -> ast.expr:
    if not isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
        return ast.Compare(left, [op], [right], **at)
    holds = hook("identical" if isinstance(op, ast.Is | ast.IsNot) else "is_in", at, left, right)
    return holds if isinstance(op, ast.Is | ast.In) else hook("negate", at, holds)
