"""Nests for stages that write every point: maps and scatters."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.expr.algebra import load, minimum, substitute
from tdsl.ir.expr.expression import TRUE, Expr, axis
from tdsl.ir.loops.statements import If
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, cost, extent
from tdsl.schedule.axes import is_contiguous, stride
from tdsl.schedule.cpu.folding import plan_folded
from tdsl.schedule.cpu.lanes import (
    VectorLoop,
    best_axis,
    fitted_width,
    has_masks,
    masked_loop,
    narrowing_loop,
    overlapping_loop,
    unrolled_width,
    usual_loop,
)
from tdsl.schedule.cpu.transposing import TRANSPOSE_BLOCK, transposing_copy
from tdsl.schedule.cpu.tuning import CpuNest, CpuTuning
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Statements, loop, loops, store

_ROW_PADDING = 16  # rows a power of two apart would share a few cache sets


def plan_elementwise(stage: Stage, site: Site) -> Nest:
    lanes, tuning = site.lanes(stage), CpuTuning.of(site.context)
    if not stage.axes or lanes == 1:
        return Sweep(stage, tuning, None, 1, masked_loop)
    if (folded := plan_folded(stage, site)) is not None:
        return folded
    (target,), inner = stage.targets, stage.axes[-1]
    length = extent(inner)
    if not is_contiguous(target, inner) or (length.is_constant and length.value < lanes // 2):
        inner = best_axis(site, stage, stage.axes)
    rows = _sharing_rows(stage, inner, site)
    sweep = Sweep(stage, tuning, inner, *_vectors(stage, inner, rows, site), rows)
    return _transposing(sweep, inner, site) or sweep


def _vectors(stage: Stage, along: Expr, rows: Expr | None, site: Site) -> tuple[int, VectorLoop]:
    """The lanes of one turn of the loop, and how the loop ends."""
    tuning, lanes, length = CpuTuning.of(site.context), site.lanes(stage), site.whole(extent(along))
    width = fitted_width(site, along, unrolled_width(site, stage, along, 2))
    if cost(stage.values, along if rows is None else rows) >= tuning.heavy_cost:
        if width > lanes and site.matters(TRUE):
            return unrolled_width(site, stage, along, tuning.heavy_vectors), narrowing_loop(lanes)
        if has_masks(site) or not site.is_repeated:
            return width, masked_loop
    # Without mask registers, part of a vector is slow to store, and most so if it is of bytes.
    is_narrow = min(each.dtype.bytes for each in stage.accesses) < 4
    target, value = _written(stage)
    may_overlap = not (has_masks(site) or target.buffer in value.free)
    pays = TRUE if is_narrow else length <= tuning.longest_joined_row
    if not (may_overlap and site.matters(pays)):
        return width, usual_loop(site)
    while width > 2 and site.matters(length < width):
        width //= 2
    return width, overlapping_loop


def _sharing_rows(stage: Stage, along: Expr, site: Site) -> Expr | None:
    """An axis of short rows that are all gathered from the same positions."""
    if stage.serial or len(stage.axes) < 2 or along is not stage.axes[-1]:
        return None
    rows, tuning = stage.axes[-2], CpuTuning.of(site.context)
    gathers = [each for each in stage.reads if stride(each, along) is None]
    if not gathers or stage.is_ragged(along) or any(stride(x, rows) is None for x in gathers):
        return None
    return rows if site.matters(extent(along) <= tuning.longest_joined_row) else None


def _written(stage: Stage) -> list[Expr]:
    """The target, and the value to store there."""
    return [stage.targets[0], stage.parts[0].stored_value]


@record
class Sweep(CpuNest):
    along: Expr | None
    width: int
    vector_loop: VectorLoop
    rows: Expr | None = None  # an axis inside the vector loop, so that its rows share indices

    @property
    def wishes(self) -> list[Wish]:
        return [] if self.along is None else [Wish(self.along, *self.tuning.sweep_tile, self.width)]

    @property
    def outer(self) -> list[Expr]:
        return [each for each in (*self.stage.serial, *self.stage.axes) if each is not self.along]

    def describe(self) -> str:
        return "scalar" if self.along is None else f"{self.width} lanes along {self.along}"

    def lower(self) -> Statements:
        (target, value), needed = _written(self.stage), TRUE
        if self.along is None:
            return loops(self.outer, store(target, value))
        inner = [] if self.rows is None else [self.rows]
        outer = [each for each in self.outer if each not in inner]
        is_update = value.op == "where" and value.args[2] is target
        if is_update and value.args[0].free.isdisjoint([self.along, *inner]):
            needed, value, _ = value.args  # the other rows are left as they are
        row = self.vector_loop(
            self.along, self.width, lambda at: loops(inner, store(*at.of([target, value])))
        )
        return loops(outer, row if needed is TRUE else [If(needed, tuple(row))])


def _transposing(sweep: Sweep, columns: Expr, site: Site) -> Nest | None:
    stage, tuning = sweep.stage, sweep.tuning
    for rows in reversed([] if stage.serial else stage.axes):
        crossing = [
            each
            for each in stage.reads
            if rows is not columns
            and each not in stage.targets  # or the result would go to the turned copy
            and is_contiguous(each, rows)
            and each.mask is TRUE
            and (step := stride(each, columns)) is not None
            and not (step.is_constant and abs(step.value) <= tuning.short_axis)
        ]
        if crossing and (site.whole(extent(rows)) < TRANSPOSE_BLOCK // 2) is not TRUE:
            scratch: dict[Expr, Expr] = {}
            size = tuning.transposed_rows * (tuning.transposed_columns + _ROW_PADDING)
            blocks = {
                each: site.declare(scratch, each.dtype, size)
                for each in crossing[: tuning.most_transposed]
            }
            return Transposing(stage, tuning, sweep, rows, columns, blocks, scratch=scratch)
    return None


@record
class Transposing(CpuNest):
    """Operands that lie across the result are turned in registers, a small block at a time."""

    sweep: Sweep
    rows: Expr
    columns: Expr
    blocks: dict[Expr, Expr]  # the scratch for each such load

    @property
    def wishes(self) -> list[Wish]:
        return [
            Wish(self.columns, self.tuning.transposed_columns, 32, 32),
            Wish(self.rows, self.tuning.transposed_rows, 16, 16),
        ]

    def describe(self) -> str:
        names = ", ".join(each.buffer.name for each in self.blocks)
        return f"{self.sweep.describe()}, {names} transposed in registers"

    def lower(self) -> Statements:
        stage, rows, columns = self.stage, self.rows, self.columns
        height, width = self.tuning.transposed_rows, self.tuning.transposed_columns
        row = axis(f"{rows.name}_in", minimum(extent(rows) - rows, height))
        column = axis(f"{columns.name}_in", minimum(extent(columns) - columns, width))
        inside = {rows: rows + row, columns: columns + column}
        body: Statements = []
        turned = {}
        for access, block in self.blocks.items():
            source = substitute(access, inside)
            turned[source] = load(block, row * (width + _ROW_PADDING) + column)
            body += transposing_copy(source, row, column, extent(column), turned[source])
        block_stage = replace(stage.substitute(inside).swap(turned), axes=(row, column))
        body += replace(self.sweep, stage=block_stage, along=column, rows=None).lower()
        outer = [each for each in stage.axes if each is not rows and each is not columns]
        return loops(outer, loop(rows, loop(columns, body, width), height))
