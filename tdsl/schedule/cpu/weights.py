"""Constant operands of contractions, which are packed once instead of in every call."""

from __future__ import annotations

from tdsl.ir.expr.algebra import ceil_divide, read, substitute
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, constant
from tdsl.ir.expr.index import coefficient
from tdsl.ir.loops.statements import Panels
from tdsl.ir.stages.stage import Stage, extent
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.cpu.contraction import panel_width
from tdsl.schedule.vectors import widest_element


def pack_constants(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    if not storage.constants or context.schedule.block is not None:
        return stages  # blocks of the user's choosing might start inside a panel
    return [_with_packed_operand(stage, storage, context) for stage in stages]


def _with_packed_operand(stage: Stage, storage: Storage, context: Context) -> Stage:
    found = find_contraction(stage)
    if found is None or (len(found.right), len(found.columns), len(stage.serial)) != (1, 1, 1):
        return stage
    (operand,), (column,), (term,) = found.right, found.columns, stage.serial
    if operand.op != "read" or operand.buffer not in storage.constants or operand.mask is not TRUE:
        return stage
    source, width = operand.buffer, panel_width(context.processor, widest_element(stage.values))
    offset = storage.layouts[source].offset(operand.indices)
    figures: list[Expr | None] = [substitute(offset, {term: ZERO, column: ZERO})]
    figures += [
        extent(term),
        extent(column),
        coefficient(offset, term),
        coefficient(offset, column),
    ]
    numbers = [each.value for each in figures if each is not None and each.is_constant]
    if len(numbers) < len(figures) or extent(column).value < width:
        return stage
    layout = Layout.dense([ceil_divide(extent(column), width), extent(term), constant(width)])
    packed = storage.declare(source.dtype, layout, f"{source.name}_packed")
    storage.constants[packed] = storage.constants[source]
    storage.packed[packed] = Panels._make([*numbers, width])
    return stage.swap({operand: read(packed, [column // width, term, column % width])})
