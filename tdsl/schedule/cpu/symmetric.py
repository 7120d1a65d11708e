"""Products of a matrix with its own transpose."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.expr.algebra import minimum, read, substitute, where
from tdsl.ir.stages.stage import Stage, extent, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import Contraction, find_contraction
from tdsl.schedule.cpu.tuning import CpuTuning


def mirror_symmetric(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Compute one triangle of a product of a matrix with its own transpose, and copy the other."""
    result = []
    for stage in stages:
        found = find_contraction(stage)
        if found is None or not _is_symmetric(stage, found, context):
            result.append(stage)
            continue
        (row,), (column,), (part,) = found.rows, found.columns, stage.parts
        triangle = storage.declare_over(part.targets[0].dtype, stage.axes)
        upper = replace(part, targets=(read(triangle, stage.axes, row <= column),))
        direct = read(triangle, stage.axes)
        whole = where(row <= column, direct, substitute(direct, {row: column, column: row}))
        result.append(replace(stage, parts=(upper,)))
        result.append(Stage.map(part.targets[0], whole, stage.sources))
    return result


def _is_symmetric(stage: Stage, found: Contraction, context: Context) -> bool:
    (value,), row, column = stage.values, found.rows[0], found.columns[0]
    shortest = minimum(extent(row), volume(stage.serial))
    return (
        len(found.rows) == len(found.columns) == 1
        and extent(row) is extent(column)
        and value.op == "multiply"
        and substitute(value.args[0], {row: column, column: row}) is value.args[1]
        and context.sizes.prefer(shortest >= CpuTuning.of(context).smallest_mirrored)
    )
