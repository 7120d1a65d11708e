"""Branching around a costly side of a `where` when no lane selects it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr.algebra import any_lane, load, swap_all, where
from tdsl.ir.expr.expression import Expr, constant, postorder, variable
from tdsl.ir.loops.statements import Assign, For, If, Statement, Store
from tdsl.ir.stages.stage import cost
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.vectors import Statements


class Skipping:
    """A sparse mask then costs little more than reading it, and `x ** p` no more than `p` needs."""

    def __init__(self, tuning: CpuTuning) -> None:
        self.tuning, self.count = tuning, 0

    def block(self, body: Sequence[Statement]) -> tuple[Statement, ...]:
        return tuple(new for each in body for new in self._statement(each))

    def _statement(self, statement: Statement) -> tuple[Statement, ...]:
        match statement:
            case For(body=body):
                return (replace(statement, body=self.block(body)),)
            case If(condition, body, otherwise):
                return (If(condition, self.block(body), self.block(otherwise)),)
            case Assign(variables, values) if found := self._branch(values):
                before, changed = found
                return self.block([*before, Assign(variables, tuple(changed))])
            case Store(value=value) if _is_masked_update(statement):
                return (If(any_lane(value.args[0]), self._store(statement)),)
            case Store():
                return self._store(statement)
        return (statement,)

    def _store(self, statement: Store) -> tuple[Statement, ...]:
        if found := self._branch([statement.value]):
            before, (value,) = found
            return self.block([*before, replace(statement, value=value)])
        return (statement,)

    def _branch(self, roots: Sequence[Expr]) -> tuple[Statements, list[Expr]] | None:
        """Statements for the outermost `where` that is worth them, and the roots without it."""
        if (total := cost(roots)) < self.tuning.heavy_cost:
            return None
        selects = [each for each in postorder(roots) if each.op == "where" and each.width > 1]
        selects = [
            each for each in selects if each.dtype is not INDEX and each.width.bit_count() == 1
        ]
        for select in reversed(selects[-self.tuning.most_selects :]):
            condition, *sides = select.args
            # A test of the data itself tends to go both ways within one vector.
            is_given = condition.width == 1 or condition.op == "load"
            least = self.tuning.heavy_cost if is_given else self.tuning.skipped_cost
            result = variable(f"selected{self.count}", select.dtype, select.width)
            rest = swap_all(roots, {select: result})
            for is_taken, (costly, other) in ((True, sides), (False, sides[::-1])):
                always = cost([condition, other]) + cost(rest)
                # What the statements have in common is computed again in each.
                saved, repeated = total - always, always + cost([costly]) - total
                if saved >= least and 4 * repeated <= saved:
                    self.count += 1
                    taken = condition if is_taken else ~condition
                    return _choose(result, taken, costly, other), rest
        return None


def _is_masked_update(store: Store) -> bool:
    """Whether it is `x[mask] = value` with a given mask, which may well be sparse."""
    value = store.value
    is_given = value.op == "where" and value.args[0].op == "load" and value.args[0].width > 1
    return is_given and value.args[2] is load(store.buffer, store.offset, store.mask)


def _choose(result: Expr, taken: Expr, costly: Expr, other: Expr) -> Statements:
    if taken.width == 1:
        sides = ((Assign((result,), (each,)),) for each in (costly, other))
        return [Assign((result,), (constant(0, result.dtype),)), If(taken, *sides)]
    lanes, held = (
        variable(f"{result.name}_{a}", b, result.width)
        for a, b in (("by", BOOL), ("new", result.dtype))
    )
    compute = Assign((held,), (costly,)), Assign((result,), (where(lanes, held, result),))
    return [Assign((lanes, result), (taken, other)), If(any_lane(lanes), compute)]
