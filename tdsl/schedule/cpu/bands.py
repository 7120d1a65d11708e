"""Reducing a large matrix along its rows and its columns, as `A.T @ (A @ x)` does, in one read.

Both reductions are cut into the same bands of rows, so that they can share a kernel, in which the
second finds each band in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tdsl.ir.expr.algebra import ceil_divide, masked, maximum, substitute
from tdsl.ir.expr.expression import Expr, axis
from tdsl.ir.stages.stage import Kind, Stage, calls_user_code, extent, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.axes import is_contiguous
from tdsl.schedule.chunks import in_chunks, reduce_in_chunks
from tdsl.schedule.context import Context
from tdsl.schedule.cpu.tuning import CpuTuning


def share_bands(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    cut: dict[Stage, list[Stage]] = {}
    for down in (each for each in stages if each.kind is Kind.REDUCE and each not in cut):
        for across in _row_reductions(down, stages, storage):
            if across not in cut and (rows := _band_rows(down, context)) is not None:
                cut |= _in_bands(down, across, stages, rows, storage)
                break
    return [new for stage in stages for new in cut.get(stage, [stage])]


def _row_reductions(down: Stage, stages: list[Stage], storage: Storage) -> Iterator[Stage]:
    """The stages that reduce each row of a matrix whose columns `down` reduces."""
    if len(down.axes) != 1 or len(down.serial) != 1:
        return
    (column,), (row,) = down.axes, down.serial
    for access in (each for each in down.reads if each.free.issuperset([row, column])):
        if not is_contiguous(storage.flatten([access])[0], column):
            continue
        for other in stages:
            if other.kind is Kind.REDUCE and len(other.axes) == len(other.serial) == 1:
                (own_row,), (own_column,) = other.axes, other.serial
                is_alike = extent(own_row) is extent(row) and extent(own_column) is extent(column)
                if (
                    is_alike
                    and substitute(access, {row: own_row, column: own_column}) in other.reads
                ):
                    yield other


def _band_rows(down: Stage, context: Context) -> Expr | None:
    tuning, rows, columns = CpuTuning.of(context), volume(down.serial), volume(down.axes)
    fitting = tuning.band_bytes // down.values[0].dtype.bytes // maximum(columns, 1)
    size = maximum(fitting // tuning.rows_at_once * tuning.rows_at_once, tuning.fewest_band_rows)
    if down.points.is_dynamic or not context.sizes.prefer(rows >= 2 * tuning.enough_units * size):
        return None
    return context.sizes.name("band_rows", size)


def _in_bands(
    down: Stage, across: Stage, stages: list[Stage], size: Expr, storage: Storage
) -> dict[Stage, list[Stage]]:
    row, length = axis("row", volume(down.serial)), volume(down.serial)
    band, within = axis("band", ceil_divide(length, size)), axis(row.name, size)
    position = band * size + within

    def banded(stage: Stage) -> Stage:
        (own,) = stage.axes
        stage = stage.substitute({own: position}, axes=(band, within))
        return stage.transform(lambda roots: masked(roots, position < length))

    # What lies between the two, such as a function of each row's total, has to keep in step.
    cut, carried = {across: [banded(across)]}, set(across.written)
    for stage in stages[stages.index(across) + 1 : stages.index(down)]:
        follows = stage.kind is Kind.MAP and [*map(extent, stage.axes)] == [length]
        if (
            follows
            and not calls_user_code(stage.values)
            and carried & {a.buffer for a in stage.reads}
        ):
            cut[stage] = [banded(stage)]
            carried.update(stage.written)
    chunked = in_chunks(down.renamed({down.serial[0]: row}), row, band, size, padded=False)
    cut[down] = reduce_in_chunks(down, chunked, band, storage)
    first, second = (cut[each] for each in sorted([across, down], key=stages.index))
    if first[0].written[0] not in {each.buffer for each in second[0].reads}:
        second[0] = replace(second[0], beside=first[0].targets[0])
    return cut
