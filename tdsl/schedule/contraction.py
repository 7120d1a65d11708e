"""Finding contractions: reductions in which each row of one side meets each column of another.

Matrix products, convolutions and all-pairs distances are all found here, by what they read.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import dropwhile, takewhile

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.algebra import rebuild
from tdsl.ir.expr.expression import Expr, postorder
from tdsl.ir.records import record
from tdsl.schedule.stages import ACCESSES, Stage, calls_user_code


@record
class Contraction:
    """The stage's other parallel axes are batches."""

    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]  # the stage's last axes
    left: tuple[Expr, ...]  # the largest subexpressions that vary by row and not by column
    right: tuple[Expr, ...]

    @staticmethod
    def with_operands(stage: Stage, operands: Mapping[Expr, Expr]) -> Stage:
        if not operands:
            return stage
        (part,) = stage.parts
        return replace(stage, parts=(replace(part, values=(swap(part.values[0], operands),)),))


def swap(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replace whole subexpressions."""
    done = dict(replacements)
    for expr in postorder([root], replacements.__contains__):
        done[expr] = rebuild(expr, [done[arg] for arg in expr.args])
    return done[root]


def find_contraction(stage: Stage) -> Contraction | None:
    if stage.kind != "reduce" or len(stage.axes) < 2 or len(stage.values) > 1:
        return None
    streamed = [each for each in stage.reads if not each.free.isdisjoint(stage.serial)]
    readers = {each: {access for access in streamed if each in access.free} for each in stage.axes}
    last = readers[stage.axes[-1]]
    inward = stage.axes[::-1]
    columns = tuple(takewhile(lambda each: readers[each] == last, inward))[::-1]

    def is_row(each: Expr) -> bool:
        return bool(readers[each]) and readers[each].isdisjoint(last)

    rows = tuple(takewhile(is_row, dropwhile(lambda each: not is_row(each), inward)))[::-1]
    if not last or not rows or calls_user_code(stage.values):
        return None
    if any(map(stage.is_ragged, (*rows, *columns))):
        return None

    def one_sided(expr: Expr) -> bool:
        return expr.free.isdisjoint(rows) or expr.free.isdisjoint(columns)

    left: dict[Expr, None] = {}
    right: dict[Expr, None] = {}
    for expr in postorder(stage.values, one_sided):
        if expr.op in ACCESSES or any(arg.dtype is INDEX for arg in expr.args):
            return None
        for arg in filter(one_sided, expr.args):
            if not arg.free.isdisjoint(rows):
                left[arg] = None
            elif not arg.free.isdisjoint(columns):
                right[arg] = None
    return Contraction(rows, columns, tuple(left), tuple(right))
