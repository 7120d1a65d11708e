"""What one compilation knows and assumes about its symbols."""

from __future__ import annotations

from typing import Any

from tdsl.ir.dtypes import INDEX
from tdsl.ir.errors import TraceError
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import evaluate, maximum, substitute
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, Operand, constant, symbol, wrap
from tdsl.ir.expr.inequalities import requirements
from tdsl.ir.expr.ranges import ceiling

_TYPICAL = 64  # stands for a dynamic symbol that has no range


class Undecided(TraceError):
    """The answer would differ from one trip of a loop to the next, or with the data."""


class Sizes:
    """The values that symbols have in the call being compiled, and the guards on later calls.

    A hint may shape a decision only through `decide`, `specialize` or `equate`, which record a
    guard, or where every choice gives the same bits. A choice of speed alone asks `prefer`.

    A dynamic symbol has no one value, so those three raise Undecided unless one answer is right
    for all. Scheduling only weighs costs, so it sets `estimates` and is told of a typical value.
    """

    def __init__(self) -> None:
        self.hints: dict[Expr, Any] = {}
        self.guards: dict[Expr, None] = {}  # an ordered set of conditions
        self.replacements: dict[Expr, Expr] = {}  # symbols that the guards make redundant
        # Named extents of a TensorSpec. Their hints are made up, so `equate` may change them.
        self.assumed: set[Expr] = set()
        self.named: dict[Expr, Expr] = {}
        # While tracing a region: `0 < trips` for each loop around it, and each branch's condition.
        self.facts: list[Expr] = []
        self.estimates = False
        # Extents that a front end expects to change between calls, and what plans take them for.
        self.varying: set[Expr] = set()
        self.nominal: dict[Expr, Expr] = {}

    def copy(self) -> Sizes:
        other = Sizes()
        other.hints, other.guards = dict(self.hints), dict(self.guards)
        other.replacements, other.assumed = dict(self.replacements), set(self.assumed)
        other.named, other.facts = dict(self.named), list(self.facts)
        other.varying, other.nominal = set(self.varying), dict(self.nominal)
        other.estimates = self.estimates
        return other

    def hint(self, expr: Operand) -> Any:
        if not isinstance(expr, Expr):
            return expr
        return evaluate(typical(self.resolve(expr)), self.hints)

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
        if condition.is_dynamic and not self.estimates:
            if (holds := self.always(condition)) or self.always(~condition):
                return holds
            raise _undecided(condition)
        condition = typical(condition)
        holds = bool(self.hint(condition))
        self._guard(condition if holds else ~condition)
        return holds

    def prefer(self, condition: Expr) -> bool:
        """As `decide`, where either answer is correct. An extent counts as its nominal size."""
        return self.decide(self.planned(condition))

    def planned(self, expr: Expr) -> Expr:
        return substitute(typical(self.resolve(expr)), self.nominal) if self.nominal else expr

    def always(self, condition: Expr) -> bool:
        """True only if `condition` holds for all values of its dynamic symbols, given the facts."""
        exclusions = []
        for case in requirements(map(self.resolve, [*self.facts, ~condition])):
            unmet = [each for each in case if self.hint(each) < 0]
            if not unmet:
                return False
            # Any will do, but a relation between sizes outlasts the bound of one.
            exclusions.append(min(unmet, key=lambda each: (-len(each.free), each.digest)))
        return all([self.decide(each < 0) for each in exclusions])

    def never_exceeds(self, expr: Expr, limit: Operand) -> bool:
        """As `decide`, where correctness depends on it and a typical value would not do."""
        most = ceiling(self.resolve(expr))
        return most is not None and self.decide(most <= limit)

    def specialize(self, expr: Expr) -> Any:
        """The value of an integer `expr` now; later calls must have the same."""
        if expr.is_dynamic:
            raise _undecided(expr)
        value = self.hint(expr)
        self.equate(expr, constant(value, expr.dtype))
        return value

    def equate(self, left: Operand, right: Operand) -> bool:
        """Demand that two integers be equal. If they are not, change nothing and return False."""
        left, right = self.resolve(wrap(left)), self.resolve(wrap(right))
        if left is right:
            return True
        if left.is_dynamic or right.is_dynamic:
            if not (left - right).is_dynamic:
                return self.equate(left - right, ZERO)
            if self.always(left.equals(right)):
                return True
            raise _undecided(left.equals(right))
        candidates = _solutions(left, right)
        # Drop a made-up extent before a real one, a number of unknown sign before an extent, and
        # otherwise the one declared last.
        order = list(self.hints) if len(candidates) > 1 else None
        if order:
            candidates.sort(key=lambda pair: (-index.bounds(pair[0])[0], order.index(pair[0])))
            candidates.sort(key=lambda pair: pair[0] in self.assumed)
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


def typical(expr: Expr) -> Expr:
    """`expr` with each dynamic symbol in the middle of its range."""
    if not expr.is_dynamic:
        return expr
    names = [name for name in expr.free if name.op == "symbol" and name.is_dynamic]
    middles = {n: maximum(typical(n.args[0]), 0) // 2 if n.args else wrap(_TYPICAL) for n in names}
    return substitute(expr, middles)


def _undecided(expr: Expr) -> Undecided:
    return Undecided(f"`{expr}` is needed now, but it depends on a loop's counter or on data")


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
