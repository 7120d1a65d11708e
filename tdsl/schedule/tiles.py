"""Tile sizes, and the split of tiles over cores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import add, mul

from tdsl.ir.device import as_grid, whole_number
from tdsl.ir.dtypes import INDEX, UINT64
from tdsl.ir.expr.algebra import cast, ceil_divide, maximum, minimum, substitute, where
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant, symbol, variable
from tdsl.ir.loops.statements import THREADS
from tdsl.ir.records import record
from tdsl.schedule.context import Context, gpu_rules
from tdsl.schedule.nest import Nest, Wish
from tdsl.schedule.reshaping import SHORT_AXIS
from tdsl.schedule.stages import extent

_UNIT_CYCLES = 1 << 13  # enough to hide what a unit costs to start
_FEW_UNITS = 16  # for each thread; with more, an odd one out costs less than shorter tiles do
_TILED_AXES = 3


@record
class GridAxis:
    """An axis that a kernel's stages share, and the names that its nests know its tiles by."""

    extent: Expr
    tile: Expr  # the length of a whole tile
    start: Expr  # where this tile begins
    count: Expr  # and its length, which is less at the far edge

    def named(self, length: Expr) -> dict[Expr, Expr]:
        """The substitution that makes the tile this long. One that is always 1 has no names."""
        return {} if self.tile is ONE else {self.tile: length, self.count: length}


def lay_grid(shared: Sequence[Expr], context: Context) -> dict[Expr, GridAxis]:
    """The axes that are cut into tiles. On real hardware, a tile has no loop that gains nothing."""
    shared, flat = list(shared), 0
    is_short = shared and (last := extent(shared[-1])).is_constant and last.value <= SHORT_AXIS
    if is_short and context.device.kind != "tiled":
        shared = shared[:-1] or shared
    if context.device.kind == "host":
        flat = len(shared) - _TILED_AXES
    return {
        each: GridAxis(
            extent(each),
            ONE if slot < flat else symbol(f"tile{slot}", lowest=1),
            variable(f"start{slot}", INDEX),
            ONE if slot < flat else variable(f"count{slot}", INDEX),
        )
        for slot, each in enumerate(shared)
    }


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


def choose_tiles(
    grid: Sequence[GridAxis],
    nests: Sequence[Nest],
    local: dict[Expr, Expr],
    cycles: Expr,
    context: Context,
) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """The length and number of tiles along each axis. No choice here changes a result."""
    if context.device.kind == "host":
        tiles = _HostTiles(grid, nests, local, cycles, context.device.l1_bytes).choose()
        if (block := context.schedule.block) is not None and grid:
            # One axis is the rows if the stages have others to themselves.
            is_rows = len(grid) == 1 and any(len(n.stage.axes + n.stage.serial) > 1 for n in nests)
            asked = block[:1] if is_rows else block[-len(grid) :]
            for slot, length in enumerate(asked, len(grid) - len(asked)):
                tiles[slot] = minimum(grid[slot].extent, min(length, 1 << 62))
    else:
        tiles = gpu_rules().choose_tiles(grid, nests, local, context)
    counts = [ceil_divide(each.extent, tile) for each, tile in zip(grid, tiles, strict=True)]
    return tuple(tiles), tuple(counts)


def plain(value: Expr | int) -> Expr:
    """As an unsigned integer, which divides cheaply and which the index simplifier leaves alone."""
    return cast(value, UINT64) if isinstance(value, Expr) else constant(value, UINT64)


def plain_product(factors: Sequence[Expr]) -> Expr:
    factors = [each for each in factors if each is not plain(1)]
    return reduce(mul, factors) if factors else plain(1)


class _HostTiles:
    """Sizes are expressions that each call evaluates, so one kernel serves every shape."""

    def __init__(
        self,
        grid: Sequence[GridAxis],
        nests: Sequence[Nest],
        local: dict[Expr, Expr],
        cycles: Expr,
        cache_bytes: int,
    ) -> None:
        self.flat = [each for each in grid if each.tile is ONE]  # these come first
        self.grid = grid = grid[len(self.flat) :]
        self.local, self.cache_bytes = local, cache_bytes
        self.repeats = plain_product([plain(each.extent) for each in self.flat])
        self.cycles = plain(cycles)
        self.extents = [plain(each.extent) for each in grid]
        # The strongest wish for each axis, and how much of the nest's axis one position covers.
        self.wishes: dict[int, tuple[Wish, Expr]] = {}
        self.multiples = [1] * len(grid)  # always honoured: packed constants depend on it
        # A stage with one value for each row has no say beside one that goes through the rows.
        large = [n for n in nests if len(n.stage.axes + n.stage.serial) > len(grid)]
        for nest in sorted(large or nests, key=lambda nest: -len(nest.wishes)):
            for wish in nest.wishes:
                length = extent(wish.axis)
                for slot, each in enumerate(grid):
                    if each.count in length.free and wish.axis in nest.stage.axes:
                        ones = {other.count: ONE for other in grid}
                        self.wishes.setdefault(slot, (wish, substitute(length, ones)))
                        if length is each.count:
                            self.multiples[slot] = math.lcm(self.multiples[slot], wish.multiple)
                        break

    def _wished(self, slot: int, amount: str) -> Expr:
        if slot not in self.wishes:
            return plain(1)
        wish, covered = self.wishes[slot]
        return minimum(plain(ceil_divide(getattr(wish, amount), covered)), self.extents[slot])

    def choose(self) -> list[Expr]:
        tiles = [self._wished(slot, "best") for slot in range(len(self.grid))]
        self._grow(tiles)
        self._fit_cache(tiles)
        return [ONE] * len(self.flat) + self._balance(tiles)

    def _grow(self, tiles: list[Expr]) -> None:
        """Take in more, from the innermost axis outwards, until a tile is worth a unit."""
        points = plain_product([self.repeats, *self.extents]) * _UNIT_CYCLES // (self.cycles + 1)
        for slot in reversed(range(len(tiles))):
            room = points // plain_product(tiles[:slot] + tiles[slot + 1 :])
            tiles[slot] = maximum(tiles[slot], minimum(room, self.extents[slot]))

    def _fit_cache(self, tiles: list[Expr]) -> None:
        """Shrink from the outermost axis inwards until the local buffers stay in the cache."""
        if not self.local:
            return
        ones = {each.tile: ONE for each in self.grid}
        sizes = [substitute(size, ones) * each.dtype.bytes for each, size in self.local.items()]
        points = self.cache_bytes // 2 // plain(reduce(add, sizes, ZERO))
        for slot in range(len(tiles)):
            room = points // plain_product(tiles[:slot] + tiles[slot + 1 :])
            tiles[slot] = minimum(tiles[slot], maximum(room, self._wished(slot, "least")))

    def _balance(self, tiles: list[Expr]) -> list[Expr]:
        """Make the tiles equal, and when there are few, a multiple of the threads."""
        counts = [ceil_divide(*pair) for pair in zip(self.extents, tiles, strict=True)]
        are_few = plain_product([self.repeats, *counts]) < plain(THREADS) * _FEW_UNITS
        threads = where((self.cycles > 4 * _UNIT_CYCLES) & are_few, plain(THREADS), 1)
        for slot in self.wishes:
            others = plain_product([self.repeats, *counts[:slot], *counts[slot + 1 :]])
            wanted = ceil_divide(ceil_divide(counts[slot] * others, threads) * threads, others)
            most = self.extents[slot] // self._wished(slot, "least")
            counts[slot] = maximum(counts[slot], minimum(wanted, most))
        balanced = []
        for slot, (length, count) in enumerate(zip(self.extents, counts, strict=True)):
            tile = ceil_divide(length, count)
            if (multiple := self.multiples[slot]) > 1:
                tile = ceil_divide(tile, multiple) * multiple
            balanced.append(cast(tile, INDEX))
        return balanced
