"""Nests for stages that write every point: maps and scatters."""

from __future__ import annotations

import math
from dataclasses import replace

from tdsl.ir.expr.algebra import load, minimum, substitute
from tdsl.ir.expr.expression import TRUE, Expr, axis, constant, lane
from tdsl.ir.loops.statements import For, If
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, cost, extent, volume
from tdsl.schedule.axes import is_contiguous, positions_in, stride
from tdsl.schedule.cpu.lanes import (
    VectorLoop,
    best_axis,
    fitted_width,
    has_masks,
    masked_loop,
    overlapping_loop,
    unrolled_width,
    usual_loop,
)
from tdsl.schedule.cpu.transposing import TRANSPOSE_BLOCK, transposing_copy
from tdsl.schedule.cpu.tuning import CpuNest, CpuTuning
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Statements, at, loop, loops, store

_ROW_PADDING = 16  # rows a power of two apart would share a few cache sets


def plan_elementwise(stage: Stage, site: Site) -> Nest:
    lanes, tuning = site.lanes(stage), CpuTuning.of(site.context)
    if not stage.axes or lanes == 1:
        return Sweep(stage, tuning, None, 1, masked_loop)
    if (folded := _folded(stage, lanes, tuning)) is not None:
        return folded
    (target,), inner = stage.targets, stage.axes[-1]
    length = extent(inner)
    if not is_contiguous(target, inner) or (length.is_constant and length.value < lanes // 2):
        inner = best_axis(site, stage, stage.axes)
    width = fitted_width(site, inner, unrolled_width(site, stage, inner, 2))
    vector_loop, length = _vector_loop(stage, inner, site), site.whole(extent(inner))
    while vector_loop is overlapping_loop and width > 2 and site.matters(length < width):
        width //= 2
    sweep = Sweep(stage, tuning, inner, width, vector_loop)
    return _transposing(sweep, inner, site) or sweep


def _vector_loop(stage: Stage, along: Expr, site: Site) -> VectorLoop:
    is_heavy = cost(stage.values, along) >= CpuTuning.of(site.context).heavy_cost
    if is_heavy and (has_masks(site) or not site.is_repeated):
        return masked_loop
    # Without mask registers, no instruction moves just some of a vector's bytes.
    is_narrow = min(each.dtype.bytes for each in stage.accesses) < 4
    if is_narrow and not has_masks(site) and not extent(along).is_constant:
        target, value = _written(stage)
        if site.matters(TRUE) and target.buffer not in value.free:
            return overlapping_loop
    return usual_loop(site)


def _written(stage: Stage) -> list[Expr]:
    """The target, and the value to store there."""
    return [stage.targets[0], stage.parts[0].stored_value]


@record
class Sweep(CpuNest):
    along: Expr | None
    width: int
    vector_loop: VectorLoop

    @property
    def wishes(self) -> list[Wish]:
        return [] if self.along is None else [Wish(self.along, *self.tuning.sweep_tile, self.width)]

    @property
    def outer(self) -> list[Expr]:
        return [each for each in (*self.stage.serial, *self.stage.axes) if each is not self.along]

    def describe(self) -> str:
        return "scalar" if self.along is None else f"{self.width} lanes along {self.along}"

    def lower(self) -> Statements:
        stage, outer = self.stage, self.outer
        if self.along is None:
            return loops(outer, store(*_written(stage)))

        (target, value), needed = _written(stage), TRUE
        if value.op == "where" and value.args[2] is target and self.along not in value.args[0].free:
            needed, value, _ = value.args  # the other rows are left as they are
        row = self.vector_loop(self.along, self.width, lambda at: store(*at.of([target, value])))
        return loops(outer, row if needed is TRUE else [If(needed, tuple(row))])


def _folded(stage: Stage, lanes: int, tuning: CpuTuning) -> Nest | None:
    (target,), size, split, most = stage.targets, 1, len(stage.axes), tuning.short_axis
    while split > 1:
        length, step = extent(stage.axes[split - 1]), stride(target, stage.axes[split - 1])
        short = length.is_constant and length.value <= most and size < most
        if not short or step is not constant(size) or size * length.value > 2 * most:
            break
        size, split = size * length.value, split - 1
    folded = stage.axes[split - 1 :]
    if size == 1 or stage.serial or stride(target, folded[0]) is not constant(size):
        return None
    # Every load has to be a shuffle of a few contiguous ones.
    steps = [stride(each, along) for each in stage.reads for along in folded]
    if any(step is None or not step.is_constant or abs(step.value) > 4 * size for step in steps):
        return None
    if any(each.mask is not TRUE for each in (target, *stage.reads)):
        return None
    return Folded(stage, tuning, split - 1, lanes // math.gcd(lanes, size))


@record
class Folded(CpuNest):
    """A vector holds several whole rows, because one is too short to fill it."""

    split: int  # the axis that counts the rows; those after it make up one row
    rows: int

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(self.stage.axes[self.split], *self.tuning.folded_tile, self.rows)]

    def describe(self) -> str:
        return f"{self.rows} rows of {volume(self.stage.axes[self.split + 1 :])} at a time"

    def lower(self) -> Statements:
        stage = self.stage
        outer, (row, *within) = stage.axes[: self.split], stage.axes[self.split :]
        lanes = lane(self.rows * volume(within).value)
        first, *places = positions_in(lanes, [row, *within])
        positions = {row: row + first, **dict(zip(within, places, strict=True))}
        stop = extent(row) // self.rows * self.rows
        whole = store(*at(_written(stage), positions))
        rest = loops(within, store(*_written(stage)))
        body: Statements = [
            For(row, stop, tuple(whole), step=self.rows),
            For(row, extent(row), tuple(rest), start=stop),
        ]
        return loops(outer, body)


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
        body += replace(self.sweep, stage=block_stage, along=column).lower()
        outer = [each for each in stage.axes if each is not rows and each is not columns]
        return loops(outer, loop(rows, loop(columns, body, width), height))
