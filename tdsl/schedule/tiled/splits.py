"""Which core takes which tile of a kernel's grid."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import cached_property

from tdsl.ir.expr.algebra import minimum, where
from tdsl.ir.expr.expression import ZERO, Expr, axis, constant
from tdsl.ir.records import record
from tdsl.ir.specs import tiles_in
from tdsl.schedule.axes import positions_in
from tdsl.schedule.grid import split_work
from tdsl.schedule.tiled.geometry import Lengths, length_of

Core = tuple[int, int]


@record
class Split:
    """The tiles are numbered in row-major order, and `split_work` shares them evenly."""

    tile: Lengths  # for each axis of the grid
    grid: tuple[int, int]
    row_wise: bool

    @cached_property
    def counts(self) -> Lengths:
        return {each: tiles_in(length_of(each), length) for each, length in self.tile.items()}

    @cached_property
    def units(self) -> int:
        return math.prod(self.counts.values())

    @property
    def most(self) -> int:
        """The units of the busiest core."""
        return tiles_in(self.units, math.prod(self.grid))

    def work(self) -> dict[Core, range]:
        return split_work(self.grid, self.units, self.row_wise)

    def tile_numbers(self, unit: Expr) -> dict[Expr, Expr]:
        return self.unfold(unit, tuple(self.tile))

    def unit_of(self, core: Expr, turn: Expr) -> tuple[Expr, Expr]:
        """The unit that a core has in a round, and whether it has one then."""
        each, extra = divmod(self.units, min(self.units, math.prod(self.grid)))
        unit = core * each + minimum(core, extra) + turn
        return unit, (turn < each) | (core < extra)

    def sender(self, core: Expr, axes: Collection[Expr]) -> Expr:
        """The first of the cores that need the same block of an operand as this one."""
        return ZERO

    def receivers(self, axes: Collection[Expr]) -> float:
        """How many cores, on average, need each block of an operand over `axes` at one time."""
        return self.units / self.most if self.tile.keys().isdisjoint(axes) else 1

    def unfold(self, number: Expr, axes: Sequence[Expr]) -> dict[Expr, Expr]:
        """The tile along each of some axes, from its number in row-major order."""
        pieces = [axis(each.name, self.counts[each]) for each in axes]
        return dict(zip(axes, positions_in(number, pieces), strict=False))


@record
class Zigzag(Split):
    """Tiles come from the two ends of one axis in turn, so that cores share a triangle evenly."""

    along: Expr

    def tile_numbers(self, unit: Expr) -> dict[Expr, Expr]:
        numbers = super().tile_numbers(unit)
        turn, last = numbers[self.along], self.counts[self.along] - 1
        return numbers | {self.along: where((turn % 2).equals(0), turn // 2, last - turn // 2)}


@record
class Rectangles(Split):
    """Each core owns a rectangle of tiles, and goes through any other axes on its own.

    Units are numbered core by core. If `is_2d`, rectangles lie on the cores as they do in the
    tensor, or transposed if not `row_wise`; if not, they are a strip laid along the cores.
    """

    rows: tuple[Expr, ...]  # the axes that fold into the height
    columns: tuple[Expr, ...]
    share: tuple[int, int]  # the most tiles in a core's rectangle, down and across
    is_2d: bool

    @cached_property
    def outer(self) -> tuple[Expr, ...]:
        return tuple(each for each in self.tile if each not in self.rows + self.columns)

    @cached_property
    def folded(self) -> list[int]:
        """The number of tiles along the outer axes, the height and the width."""
        groups = self.outer, self.rows, self.columns
        return [math.prod(self.counts[each] for each in group) for group in groups]

    @property
    def most(self) -> int:
        return self.folded[0] * math.prod(self.share)

    def work(self) -> dict[Core, range]:
        (repeats, height, width), (down, across) = self.folded, self.share
        strip = list(split_work(self.grid, math.prod(self.grid), self.row_wise))
        work, start = {}, 0
        for y, top in enumerate(range(0, height, down)):
            for x, left in enumerate(range(0, width, across)):
                stop = start + repeats * min(down, height - top) * min(across, width - left)
                core = ((x, y) if self.row_wise else (y, x)) if self.is_2d else strip[x + y]
                work[core], start = range(start, stop), stop
        return work

    def tile_numbers(self, unit: Expr) -> dict[Expr, Expr]:
        (repeats, height, width), (down, across) = self.folded, self.share
        band = repeats * down * width
        top, rest = unit // band * down, unit % band
        rows = _clipped(down, height, top)
        rectangle = repeats * across * rows
        left, rest = rest // rectangle * across, rest % rectangle
        columns = _clipped(across, width, left)
        return {
            **self.unfold(rest // columns // rows, self.outer),
            **self.unfold(top + rest // columns % rows, self.rows),
            **self.unfold(left + rest % columns, self.columns),
        }

    def _place(self, core: Expr) -> tuple[Expr, Expr, int]:
        """Which rectangle it has, down and across, and how many there are across."""
        across = tiles_in(self.folded[2], self.share[1])
        return core // across, core % across, across

    def unit_of(self, core: Expr, turn: Expr) -> tuple[Expr, Expr]:
        """In a round, all are at one place in their rectangles. Those at an edge may lack it."""
        (repeats, height, width), (down, across) = self.folded, self.share
        y, x, _ = self._place(core)
        rows, columns = _clipped(down, height, y * down), _clipped(across, width, x * across)
        repeat, row, column = turn // (down * across), turn // across % down, turn % across
        first = repeats * (y * down * width + x * across * rows)
        return first + (repeat * rows + row) * columns + column, (row < rows) & (column < columns)

    def sender(self, core: Expr, axes: Collection[Expr]) -> Expr:
        y, x, across = self._place(core)
        down, along = (not set(side).isdisjoint(axes) for side in (self.rows, self.columns))
        return y * (across * down) + x * int(along)

    def receivers(self, axes: Collection[Expr]) -> float:
        sides = zip((self.rows, self.columns), self.folded[1:], self.share, strict=True)
        return math.prod(count / own for side, count, own in sides if set(side).isdisjoint(axes))


def _clipped(size: int, whole: int, start: Expr) -> Expr:
    return minimum(size, whole - start) if whole % size else constant(size)
