"""When fusion pays on a CPU."""

from __future__ import annotations

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import minimum
from tdsl.ir.expr.expression import TRUE, Expr
from tdsl.ir.stages.stage import Stage, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.axes import cuts_rows
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import Contraction, find_contraction
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.fusion import Join, first_unmet


def objection(join: Join, storage: Storage, context: Context) -> str | None:
    if join.stage.apart or not join.narrows:
        return join.stage.apart
    tuning, grid = CpuTuning.of(context), volume(join.grid)
    needs = {"they share too little to keep the cores busy": grid >= tuning.enough_units}
    for stage, shared in join.members.items():
        if (found := find_contraction(stage)) is not None:
            efficient = _keeps_reuse(stage, found, shared, context)
            needs[f"the tiles of {stage.name} would lose too much reuse"] = efficient
        elif cuts_rows(stage, shared, storage):
            # The tile is a strip of columns. That only pays if it stays in the cache.
            strip = stage.points * tuning.strip_columns * stage.values[0].dtype.bytes
            saved = index.linear((1, each.points) for each in join.producer.members)
            needs[f"a strip of {stage.name} would be too long or save too little"] = (
                (strip <= grid * context.device.local_memory_bytes)
                & (grid >= tuning.enough_units * tuning.strip_columns)
                & (4 * saved >= stage.points)
            )
    return first_unmet(needs, join.work < 16 * tuning.small_work, context.sizes)


def _keeps_reuse(
    stage: Stage, found: Contraction, shared: tuple[Expr, ...], context: Context
) -> Expr:
    """The condition under which a contraction's tiles stay efficient."""
    rows_cut, columns_cut = found.is_cut_by(shared)
    if rows_cut == columns_cut:
        return TRUE
    depth, width = volume(stage.serial), volume(found.columns if rows_cut else found.rows)
    # Every tile streams all of the other operand.
    cached = depth * width * stage.values[0].dtype.bytes <= context.device.local_memory_bytes // 8
    short = minimum(depth, width)
    return cached | ((short <= context.tuning.thin_product) & (volume(shared) >= short))
