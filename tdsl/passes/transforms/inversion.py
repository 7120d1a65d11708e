"""Inverting index maps, so that the transpose of a read is a read too and needs no scatter.

Given where each position of a domain reads a source, this finds the positions that read each
element of the source: one at most for a slice or a reshape, and for a broadcast or a window one
at each point of a few further axes.
"""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import all_of, ceil_divide, substitute
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, axis
from tdsl.ir.graph.nodes import Shape, axes_of
from tdsl.ir.records import record
from tdsl.passes.transforms.builder import Builder


@record
class Inverse:
    """At each point of `shape` where `mask` holds, the position of the domain is `indices`.

    `shape` is the source's, and then the axes over which the readers of one element differ.
    """

    shape: Shape
    indices: tuple[Expr, ...]
    mask: Expr
    bounded: frozenset[int]  # the axes of the domain that are in range only under the mask


def invert(
    builder: Builder, domain: Shape, source: Shape, indices: Sequence[Expr], mask: Expr
) -> Inverse | None:
    """None if the indices come from data, or are too irregular."""
    if any(name.name[0] == "$" for each in (*indices, mask) for name in each.free):
        return None
    # The domain's axes get other names, since the result's are i0, i1, ... too.
    unknowns = [ZERO if n is ONE else axis(f"u{k}", n) for k, n in enumerate(domain)]
    renamed = {
        old: new for old, new in zip(axes_of(domain), unknowns, strict=True) if old is not ZERO
    }
    solver = _Solver(builder, source, set(renamed.values()))
    equations = [
        (substitute(each, renamed), at, n)
        for each, at, n in zip(indices, axes_of(source), source, strict=True)
    ]
    if not all(solver.solve(*each) for each in solver.merged(equations)):
        return None
    found = tuple(ZERO if each is ZERO else solver.value_of(each) for each in unknowns)
    at = {old: new for old, new in zip(axes_of(domain), found, strict=True) if old is not ZERO}
    bounded = {k for k, each in enumerate(unknowns) if each in solver.bounded}
    bounded |= {k for k, each in enumerate(axes_of(domain)) if each in mask.free}
    if solver.conditions and mask is TRUE and len(solver.shape) == len(source):
        # Distinct places, as many as there are, must be all of them.
        is_onto = index.product(domain).equals(index.product(source))
        if builder.sizes.hint(is_onto) and builder.holds(is_onto):
            return Inverse(source, found, TRUE, frozenset())
    mask = all_of([*solver.conditions, substitute(mask, at)])
    return Inverse(tuple(solver.shape), found, mask, frozenset(bounded))


class _Solver:
    def __init__(self, builder: Builder, source: Shape, unknowns: set[Expr]) -> None:
        self.builder, self.shape, self.unknowns = builder, list(source), unknowns
        self.values: dict[Expr, Expr] = {}
        self.conditions: list[Expr] = []
        self.bounded: set[Expr] = set()

    def value_of(self, unknown: Expr) -> Expr:
        """One that no equation has settled takes every value."""
        if unknown not in self.values:
            self.values[unknown] = self._new_axis(unknown.args[0])
        return self.values[unknown]

    def _new_axis(self, extent: Expr) -> Expr:
        self.shape.append(extent)
        return axes_of(self.shape)[-1]

    def _steps(self, expr: Expr) -> dict[Expr, Expr] | None:
        """The coefficient of each unknown, if `expr` is affine in them."""
        steps = {}
        for name in sorted(expr.free & self.unknowns, key=lambda name: name.name):
            step = index.coefficient(expr, name)
            if step is None or not self.unknowns.isdisjoint(step.free):
                return None
            steps[name] = step
        return steps

    def merged(self, equations: list[tuple[Expr, Expr, Expr]]) -> list[tuple[Expr, Expr]]:
        """Join each run of `flat // n` and `flat % n`, which a reshape made, into one equation."""
        result, start = [], 0
        while start < len(equations):
            (left, right, _), stop = equations[start], start + 1
            flat, position = left, right
            for k in range(start + 1, len(equations)):
                if self._steps(left) is not None:
                    break
                other, at, extent = equations[k]
                flat, position = index.recombine(flat * extent + other), position * extent + at
                if self._steps(flat) is not None:
                    left, right, stop = flat, position, k + 1
            result.append((left, right))
            start = stop
        return result

    def solve(self, expr: Expr, target: Expr) -> bool:
        """Settle the unknowns in `expr == target`."""
        expr = substitute(expr, self.values)
        steps = self._steps(expr)
        if steps is None:
            return self._solve_division(expr, target)
        rest = target - substitute(expr, dict.fromkeys(steps, ZERO))
        digits = []
        for name, step in steps.items():
            is_forward = self.builder.holds(step > 0)
            if not (is_forward or self.builder.holds(step < 0)):
                return False
            rest = rest if is_forward else rest - step * (name.args[0] - 1)
            digits.append((step if is_forward else -step, name, is_forward))
        # The longest axes are solved for. A window's taps, which overlap them, are summed over.
        hint, chosen = self.builder.sizes.hint, list[tuple[Expr, Expr, bool]]()
        for digit in sorted(digits, key=lambda digit: -hint(digit[1].args[0])):
            wider = sorted([*chosen, digit], key=lambda digit: hint(digit[0]))
            if self._never_overlap(wider):
                chosen = wider
            else:
                step, name, is_forward = digit
                value = self.value_of(name)
                rest -= step * (value if is_forward else name.args[0] - 1 - value)
        for step, name, is_forward in reversed(chosen):
            value, rest = index.divide(rest, step)
            self.values[name] = value if is_forward else name.args[0] - 1 - value
            self._require(name, value >= 0, self._below(value, name.args[0]))
        if (exact := rest.equals(0)) is not TRUE:
            self.conditions.append(exact)
            self.bounded.update(name for _, name, _ in chosen)
        return True

    def _never_overlap(self, digits: list[tuple[Expr, Expr, bool]]) -> bool:
        span = ZERO
        for step, name, _ in digits:
            if not (self.builder.sizes.hint(span < step) and self.builder.holds(span < step)):
                return False
            span += step * (name.args[0] - 1)
        return True

    def _below(self, value: Expr, extent: Expr) -> Expr:
        """Two extents may be equal by a guard alone."""
        fits = value.args[0] <= extent if value.op == "axis" else None
        if fits is not None and self.builder.sizes.hint(fits) and self.builder.holds(fits):
            return TRUE
        return value < extent

    def _require(self, name: Expr, *conditions: Expr) -> None:
        if (condition := all_of(conditions)) is not TRUE:
            self.conditions.append(condition)
            self.bounded.add(name)

    def _solve_division(self, expr: Expr, target: Expr) -> bool:
        """`x // n` of a repeat, and `x % n` of a roll or a tile."""
        if expr.op not in ("floor_divide", "remainder"):
            return False
        dividend, divisor = expr.args
        if not (self.unknowns.isdisjoint(divisor.free) and self.builder.holds(divisor > 0)):
            return False
        if expr.op == "floor_divide":
            return self.solve(dividend, target * divisor + self._new_axis(divisor))
        steps = self._steps(dividend)
        if steps is None or list(steps.values()) != [ONE]:
            return False
        (name,) = steps
        laps = ONE if name.args[0] is divisor else ceil_divide(name.args[0], divisor)
        lap = ZERO if laps is ONE else self._new_axis(laps)
        self.values[name] = value = (target - (dividend - name)) % divisor + lap * divisor
        self._require(name, target < divisor, value < name.args[0])
        return True
