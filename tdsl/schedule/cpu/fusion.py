"""When fusion pays on a CPU."""

from __future__ import annotations

import math
from dataclasses import replace

from tdsl.ir.dtypes import BOOL
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import minimum
from tdsl.ir.expr.expression import TRUE, Expr, constant
from tdsl.ir.stages.stage import Kind, Stage, cost, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.attention import is_attention
from tdsl.schedule.axes import cuts_rows
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import Contraction, find_contraction
from tdsl.schedule.cpu.accumulation import is_accumulation
from tdsl.schedule.cpu.attention import queries_of
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.fusion import Join, first_unmet
from tdsl.schedule.vectors import widest_element


def objection(join: Join, storage: Storage, context: Context) -> str | None:
    if (reason := join.stage.apart or _halo_objection(join, context)) or not join.narrows:
        return reason
    tuning, grid = CpuTuning.of(context), volume(join.kernel.shared)
    needs = {"they share too little to keep the cores busy": grid >= tuning.enough_units}
    for stage, shared in join.members.items():
        summed = replace(stage, kind=Kind.REDUCE) if is_accumulation(stage) else stage
        if (found := find_contraction(summed)) is not None:
            efficient = _keeps_reuse(stage, found, shared, context)
            needs[f"the tiles of {stage.name} would lose too much reuse"] = efficient
        elif is_attention(stage):
            needs["they would not share out its queries"] = constant(
                queries_of(stage)[-1] in shared, BOOL
            )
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


def _halo_objection(join: Join, context: Context) -> str | None:
    """Wider halos repeat more work, which has to cost less than a trip to memory and back."""
    tuning, wasted = CpuTuning.of(context), 0.0
    halos = {stage: join.kernel.halos(stage) for stage in join.members}
    for stage in (each for each in join.members if any(halos[each])):
        if find_contraction(stage) or is_attention(stage):
            return f"{stage.name} needs whole blocks, and cannot have a halo"
        element = widest_element(stage.values)
        before = join.producer.halos(stage) if stage in join.producer.members else halos[stage]
        # A tile has the cache for a few buffers, and is about square across its rows.
        rows = context.device.local_memory_bytes / (6 * element * tuning.halo_row)
        side = max(rows, 1) ** (1 / max(sum(map(bool, halos[stage][:-1])), 1))
        repeated = [
            math.prod(1 + halo / side for halo in each[:-1])
            * (1 + sum(each[-1:]) / tuning.halo_row)
            for each in (before, halos[stage])
        ]
        cycles = (cost(stage.values) + 2) * element / context.processor.vector_bytes
        wasted += (repeated[1] - repeated[0]) * cycles
    saved = 2 * join.stage.values[0].dtype.bytes / tuning.memory_bytes_per_cycle
    return "their halos would repeat too much work" if wasted > saved else None
