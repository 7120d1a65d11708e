"""A kernel's grid of tiles, and its split over cores."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import mul

from tdsl.ir.device import as_grid, whole_number
from tdsl.ir.dtypes import INDEX, UINT64
from tdsl.ir.expr.algebra import cast, ceil_divide, maximum, minimum
from tdsl.ir.expr.expression import ONE, Expr, axis, constant, symbol, variable
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, extent


@record
class GridAxis:
    """An axis that a kernel's stages share, and the names that its nests know its tiles by."""

    extent: Expr
    tile: Expr  # the length of a whole tile
    start: Expr  # where this tile begins
    count: Expr  # and its length, which is less at the far edge
    halo: int = 0  # the furthest that any stage runs beyond it
    slides: bool = False  # whether the stages take turns along it, one position at a time

    @staticmethod
    def over(along: Expr, slot: int, is_tiled: bool = True, halo: int = 0) -> GridAxis:
        """A unit of work takes a single position of an axis that is not tiled."""
        start = variable(f"start{slot}", INDEX)
        if not is_tiled:
            return GridAxis(extent(along), ONE, start, ONE)
        tile, count = symbol(f"tile{slot}", lowest=1), variable(f"count{slot}", INDEX)
        return GridAxis(extent(along), tile, start, count, halo)

    @property
    def turn(self) -> Expr:
        """If it slides, the position of the stages with the widest halo. The others lag behind."""
        return axis("row", self.count + self.halo)

    def named(self, length: Expr) -> dict[Expr, Expr]:
        """The substitution that makes the tile this long. One that is always 1 has no names."""
        return {} if self.tile is ONE else {self.tile: length, self.count: length}


def halo_of(stage: Stage, along: Expr) -> int:
    """How far a stage runs beyond an axis of the grid, which it knows by the same name."""
    own = next((each for each in stage.axes if each.name == along.name), along)
    return int((extent(own) - extent(along)).value)


def split_work(
    grid: tuple[int, int], units: int, row_wise: bool = False
) -> dict[tuple[int, int], range]:
    """Share `units` evenly among the cores of an x by y grid: {(x, y): range of units}.

    The first cores take one more if they must. Cores are counted down each column, or along each
    row if `row_wise`; those left without work are not listed.
    """
    (across, down), units = as_grid(grid), whole_number(units, "units", least=0)
    cores = min(units, across * down)
    work, start = {}, 0
    for core in range(cores):
        stop = start + units // cores + (core < units % cores)
        place = (core % across, core // across) if row_wise else divmod(core, down)
        work[place], start = range(start, stop), stop
    return work


def unsigned(value: Expr | int) -> Expr:
    """As an unsigned integer, which divides cheaply and which the index simplifier leaves alone."""
    return cast(value, UINT64) if isinstance(value, Expr) else constant(value, UINT64)


def count_tiles(along: GridAxis, tile: Expr) -> Expr:
    """Opaque to the simplifier, which would multiply out the product of several."""
    if tile.is_constant or tile is along.extent:
        return ceil_divide(along.extent, tile)
    return cast(ceil_divide(unsigned(maximum(along.extent, 0)), unsigned(tile)), INDEX)


def unsigned_product(factors: Sequence[Expr]) -> Expr:
    factors = [each for each in factors if each is not unsigned(1)]
    return reduce(mul, factors) if factors else unsigned(1)


def shrink_tiles(tiles: list[Expr], points: Expr, least: Sequence[Expr]) -> None:
    """Shrink unsigned lengths, from the outermost inwards, until a tile has at most `points`."""
    for slot in range(len(tiles)):
        room = points // unsigned_product(tiles[:slot] + tiles[slot + 1 :])
        tiles[slot] = minimum(tiles[slot], maximum(room, least[slot]))
