"""Finding contractions: reductions in which each row of one side meets each column of another.

Matrix products, convolutions and all-pairs distances are all found here, by what they read.
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import dropwhile, takewhile

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.expression import ACCESSES, Expr, postorder
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Kind, Stage, calls_user_code


@record
class Contraction:
    """The stage's other parallel axes are batches."""

    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]  # the stage's last axes
    left: tuple[Expr, ...]  # the largest subexpressions that vary by row and not by column
    right: tuple[Expr, ...]

    def is_cut_by(self, shared: Collection[Expr]) -> tuple[bool, bool]:
        """Whether tiles over the axes `shared` cut the rows, and the columns."""
        return not set(self.rows).isdisjoint(shared), not set(self.columns).isdisjoint(shared)


def find_contraction(stage: Stage) -> Contraction | None:
    if stage.kind is not Kind.REDUCE or len(stage.axes) < 2 or len(stage.values) > 1:
        return None
    streamed = stage.streamed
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
