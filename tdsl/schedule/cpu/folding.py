"""Nests for maps whose rows are too short to fill a vector, as the colours of a pixel are."""

from __future__ import annotations

import itertools
import math

from tdsl.ir.expr.algebra import cast, minimum, shuffle, where
from tdsl.ir.expr.expression import TRUE, Expr, constant, lane, variable
from tdsl.ir.loops.statements import Assign, For
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, cost, extent, volume
from tdsl.schedule.axes import positions_in, stride
from tdsl.schedule.cpu.tuning import CpuNest, CpuTuning
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Statements, at, loops, store


def plan_folded(stage: Stage, site: Site) -> Nest | None:
    tuning, lanes = CpuTuning.of(site.context), site.lanes(stage)
    (target,), size, split, most = stage.targets, 1, len(stage.axes), tuning.short_row
    while split > 1:
        length, step = extent(stage.axes[split - 1]), stride(target, stage.axes[split - 1])
        short = length.is_constant and length.value <= most and size < most
        if not short or step is not constant(size) or size * length.value > 2 * most:
            break
        size, split = size * length.value, split - 1
    row, *within = stage.axes[split - 1 :]
    if size == 1 or stage.serial or stride(target, row) is not constant(size):
        return None

    def is_shuffled(along: Expr) -> bool:
        """Whether every load is a shuffle of a few contiguous ones."""
        steps = [stride(each, along) for each in stage.reads]
        return all(n is not None and n.is_constant and abs(n.value) <= 4 * size for n in steps)

    if target.mask is not TRUE or not is_shuffled(row):
        return None
    is_repeatable = split > 1 and target.buffer not in stage.parts[0].stored_value.free
    overlaps = is_repeatable and site.matters(extent(row) <= tuning.longest_joined_row)
    if all(map(is_shuffled, within)) and all(each.mask is TRUE for each in stage.reads):
        return Folded(stage, tuning, split - 1, lanes // math.gcd(lanes, size), overlaps)
    nest = Interleaved(stage, tuning, split - 1, lanes, overlaps)
    pays = size <= tuning.short_axis and site.matters(TRUE)
    return nest if pays and cost(nest.columns(row)) < tuning.most_split_cost else None


@record
class Folded(CpuNest):
    """A vector holds several whole rows."""

    split: int  # the axis that counts the rows; those after it make up one row
    rows: int
    overlaps: bool  # whether the last vector ends with the axis, and so repeats some rows

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(self.stage.axes[self.split], *self.tuning.folded_tile, self.rows)]

    def describe(self) -> str:
        return f"{self.rows} rows of {volume(self.stage.axes[self.split + 1 :])} at a time"

    def lower(self) -> Statements:
        stage, (row, *within) = self.stage, self.stage.axes[self.split :]
        lanes = lane(self.rows * volume(within).value)
        first, *places = positions_in(lanes, [row, *within])
        start, stop = row, extent(row) // self.rows * self.rows
        if self.overlaps:
            start, stop = minimum(row, extent(row) - self.rows), where(stop > 0, extent(row), 0)
        positions = {row: start + first, **dict(zip(within, places, strict=True))}
        rest = loops(within, store(stage.targets[0], stage.parts[0].stored_value))
        body: Statements = [
            For(row, stop, tuple(self.whole_rows(start, positions)), step=self.rows),
            For(row, extent(row), tuple(rest), start=stop),
        ]
        return loops(stage.axes[: self.split], body)

    def whole_rows(self, start: Expr, positions: dict[Expr, Expr]) -> Statements:
        return store(*at([self.stage.targets[0], self.stage.parts[0].stored_value], positions))


@record
class Interleaved(Folded):
    """For columns with formulas of their own, as those of a `stack` have. Each is a vector."""

    def describe(self) -> str:
        return f"{super().describe()}, a column to a vector"

    def columns(self, start: Expr) -> list[Expr]:
        row, *within = self.stage.axes[self.split :]
        value = cast(self.stage.parts[0].stored_value, self.stage.targets[0].dtype)
        places = itertools.product(*(map(constant, range(extent(a).value)) for a in within))
        rows = {row: start + lane(self.rows)}
        return [at([value], rows | dict(zip(within, p, strict=True)))[0] for p in places]

    def whole_rows(self, start: Expr, positions: dict[Expr, Expr]) -> Statements:
        (target,), columns = at(self.stage.targets, positions), tuple(self.columns(start))
        # Through variables, which are whole vectors even if a column is all alike.
        names = (f"{self.stage.name}_column{number}" for number in range(len(columns)))
        joined = held = tuple(variable(name, target.dtype, self.rows) for name in names)
        while len(joined) > 1:
            pairs = zip(joined[::2], (*joined[1::2], joined[-1]), strict=False)
            joined = tuple(shuffle(range(2 * pair[0].width), *pair) for pair in pairs)
        order = [k * self.rows + row for row in range(self.rows) for k in range(len(columns))]
        return [Assign(held, columns), *store(target, shuffle(order, joined[0]))]
