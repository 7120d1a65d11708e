"""What one compilation knows and assumes about its symbols."""

from __future__ import annotations

from typing import Any

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import evaluate, substitute
from tdsl.ir.expr.expression import TRUE, Expr, Operand, constant, symbol, wrap


class Sizes:
    """The values that symbols have in the call being compiled, and the guards on later calls.

    A hint may shape a decision only through `decide`, `specialize` or `equate`, which record a
    guard, or where every choice gives the same bits.
    """

    def __init__(self) -> None:
        self.hints: dict[Expr, Any] = {}
        self.guards: dict[Expr, None] = {}  # an ordered set of conditions
        self.replacements: dict[Expr, Expr] = {}  # symbols that the guards make redundant
        # Named extents of a TensorSpec. Their hints are made up, so `equate` may change them.
        self.assumed: set[Expr] = set()
        self.named: dict[Expr, Expr] = {}

    def copy(self) -> Sizes:
        other = Sizes()
        other.hints, other.guards = dict(self.hints), dict(self.guards)
        other.replacements, other.assumed = dict(self.replacements), set(self.assumed)
        other.named = dict(self.named)
        return other

    def hint(self, expr: Operand) -> Any:
        return evaluate(self.resolve(expr), self.hints) if isinstance(expr, Expr) else expr

    def resolve(self, expr: Expr) -> Expr:
        """`expr` without the symbols that are known to equal something else."""
        if self.replacements.keys().isdisjoint(expr.free):
            return expr
        return substitute(expr, self.replacements)

    def name(self, prefix: str, expr: Expr) -> Expr:
        """A symbol that stands for a positive index, to keep the expressions that use it short."""
        if expr.is_constant:
            return expr
        if expr not in self.named:
            self.named[expr] = symbol(f"{prefix}{len(self.named)}", lowest=1)
            self.replacements[self.named[expr]] = self.resolve(expr)
        return self.named[expr]

    def decide(self, condition: Expr) -> bool:
        """Whether `condition` holds now; later calls must agree."""
        condition = self.resolve(condition)
        holds = bool(self.hint(condition))
        self._guard(condition if holds else ~condition)
        return holds

    def specialize(self, expr: Expr) -> Any:
        """The value of an integer `expr` now; later calls must have the same."""
        value = self.hint(expr)
        self.equate(expr, constant(value, expr.dtype))
        return value

    def equate(self, left: Operand, right: Operand) -> bool:
        """Demand that two integers be equal. If they are not, change nothing and return False."""
        left, right = self.resolve(wrap(left)), self.resolve(wrap(right))
        if left is right:
            return True
        candidates = _solutions(left, right)
        # Drop a made-up extent before a real one, and otherwise the one declared last.
        order = list(self.hints) if len(candidates) > 1 else None
        if order:
            candidates.sort(key=lambda pair: (pair[0] in self.assumed, order.index(pair[0])))
        if candidates and candidates[-1][0] in self.assumed:
            self.hints[candidates[-1][0]] = self.hint(candidates[-1][1])
        if self.hint(left) != self.hint(right):
            return False
        self._guard(left.equals(right))
        if candidates:
            name, value = candidates[-1]
            for other, known in self.replacements.items():
                if name in known.free:
                    self.replacements[other] = substitute(known, {name: value})
            self.replacements[name] = value
        return True

    def _guard(self, condition: Expr) -> None:
        if condition is not TRUE:
            self.guards[condition] = None


def _solutions(left: Expr, right: Expr) -> list[tuple[Expr, Expr]]:
    """Symbols that `left == right` determines, each with its value."""
    sides = ((left, right), (right, left))
    found = [
        (name, value) for name, value in sides if name.op == "symbol" and name not in value.free
    ]
    if found or left.dtype is not INDEX:
        return found
    difference = left - right
    for name in difference.free:
        step = index.coefficient(difference, name)
        if step is not None and step.is_constant:
            value = index.exact_quotient(step * name - difference, step)
            if value is not None:
                found.append((name, value))
    return found
