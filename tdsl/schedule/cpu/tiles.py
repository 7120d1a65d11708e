"""Tile sizes on a CPU. No choice here changes a result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import cast, ceil_divide, maximum, minimum, substitute, where
from tdsl.ir.expr.expression import ONE, ZERO, Expr, constant
from tdsl.ir.loops.statements import THREADS
from tdsl.ir.stages.stage import extent
from tdsl.schedule.context import Context
from tdsl.schedule.cpu.elementwise import Sweep
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.grid import GridAxis, shrink_tiles, unsigned, unsigned_product
from tdsl.schedule.nest import Nest, Wish


def choose_tiles(
    grid: Sequence[GridAxis],
    nests: Sequence[Nest],
    local: dict[Expr, Expr],
    cycles: Expr,
    context: Context,
) -> list[Expr]:
    if _is_one_unit(grid, nests, cycles, context):
        tiles = [each.extent for each in grid]
    else:
        tiles = _Tiles(grid, nests, local, cycles, context).choose()
    if (block := context.schedule.block) is not None and grid:
        # One axis is the rows if the stages have others to themselves.
        is_rows = len(grid) == 1 and any(len(n.stage.axes + n.stage.serial) > 1 for n in nests)
        asked = block[:1] if is_rows else block[-len(grid) :]
        for slot, length in enumerate(asked, len(grid) - len(asked)):
            tiles[slot] = minimum(grid[slot].extent, min(length, 1 << 62))
    return tiles


def _is_one_unit(
    grid: Sequence[GridAxis], nests: Sequence[Nest], cycles: Expr, context: Context
) -> bool:
    """A small, light map would never be shared out, and its tiles cost more to compile than it."""
    tuning, points = CpuTuning.of(context), index.product(each.extent for each in grid)
    if len(nests) != 1 or not isinstance(nests[0], Sweep) or cycles.is_dynamic:
        return False
    if len(nests[0].outer) >= len(grid) or any(each.tile is ONE for each in grid):
        return False
    is_light = nests[0].cycles(nests[0].width) * tuning.small_work <= tuning.unit_cycles
    return is_light and not context.sizes.prefer(points >= tuning.small_work)


class _Tiles:
    """Sizes are expressions that each call evaluates, so one kernel serves every shape."""

    def __init__(
        self,
        grid: Sequence[GridAxis],
        nests: Sequence[Nest],
        local: dict[Expr, Expr],
        cycles: Expr,
        context: Context,
    ) -> None:
        self.flat = [each for each in grid if each.tile is ONE]  # these come first
        self.grid = grid = grid[len(self.flat) :]
        self.slides = any(each.slides for each in grid)  # along the first of the others
        self.local, self.cache_bytes = local, context.device.local_memory_bytes
        self.tuning = CpuTuning.of(context)
        self.repeats = unsigned_product([unsigned(each.extent) for each in self.flat])
        self.cycles = unsigned(cycles)
        self.extents = [unsigned(each.extent) for each in grid]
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
                        covered = substitute(length - substitute(length, {each.count: ZERO}), ones)
                        self.wishes.setdefault(slot, (wish, covered))
                        if length is each.count:
                            self.multiples[slot] = math.lcm(self.multiples[slot], wish.multiple)
                        break

    def _wished(self, slot: int, least: bool = False) -> Expr:
        lengths = []
        if halo := self.grid[slot].halo:
            lengths.append(constant(halo * self.tuning.halo_tile[least]))
        if slot in self.wishes:
            wish, covered = self.wishes[slot]
            lengths.append(ceil_divide(wish.least if least else wish.best, covered))
        if not lengths:
            return unsigned(1)
        return minimum(unsigned(reduce(maximum, lengths)), self.extents[slot])

    def choose(self) -> list[Expr]:
        tiles = [self._wished(slot) for slot in range(len(self.grid))]
        if self.slides:
            tiles[1:] = self.extents[1:]
        self._grow(tiles)
        self._fit_cache(tiles)
        return [ONE] * len(self.flat) + self._balance(tiles)

    def _grow(self, tiles: list[Expr]) -> None:
        """Take in more, from the innermost axis outwards, until a tile is worth a unit."""
        total = unsigned_product([self.repeats, *self.extents])
        points = total * self.tuning.unit_cycles // (self.cycles + 1)
        for slot in reversed(range(len(tiles))):
            room = points // unsigned_product(tiles[:slot] + tiles[slot + 1 :])
            tiles[slot] = maximum(tiles[slot], minimum(room, self.extents[slot]))

    def _fit_cache(self, tiles: list[Expr]) -> None:
        """Shrink from the outermost axis inwards until the local buffers stay in the cache."""
        if not self.local:
            return
        # The bytes for each point, as in the smallest tile that is worth its halos.
        first = int(self.slides)  # a ring's size does not depend on the tile
        grid, least = self.grid[first:], self.tuning.halo_tile[1]
        small = {each.tile: max(each.halo * least, 1) for each in grid}
        lengths = {name: constant(length) for name, length in small.items()}
        sizes = [(each.dtype.bytes, substitute(n, lengths)) for each, n in self.local.items()]
        points = self.cache_bytes // 2 * math.prod(small.values()) // unsigned(index.linear(sizes))
        rest = tiles[first:]
        shrink_tiles(rest, points, [self._wished(k, least=True) for k in range(first, len(tiles))])
        tiles[first:] = rest

    def _balance(self, tiles: list[Expr]) -> list[Expr]:
        """Make the tiles equal, and when there are few, a multiple of the threads."""
        counts = [ceil_divide(*pair) for pair in zip(self.extents, tiles, strict=True)]
        are_few = (
            unsigned_product([self.repeats, *counts]) < unsigned(THREADS) * self.tuning.few_units
        )
        is_long = self.cycles > 4 * self.tuning.unit_cycles
        threads = where(is_long & are_few, unsigned(THREADS), 1)
        overlapped = [slot for slot, each in enumerate(self.grid) if each.halo]
        for slot in dict.fromkeys([*overlapped[:1], *self.wishes]):
            others = unsigned_product([self.repeats, *counts[:slot], *counts[slot + 1 :]])
            wanted = ceil_divide(ceil_divide(counts[slot] * others, threads) * threads, others)
            most = self.extents[slot] // self._wished(slot, least=True)
            counts[slot] = maximum(counts[slot], minimum(wanted, most))
        balanced = []
        for slot, (length, count) in enumerate(zip(self.extents, counts, strict=True)):
            tile = ceil_divide(length, count)
            if (multiple := self.multiples[slot]) > 1:
                tile = ceil_divide(tile, multiple) * multiple
            balanced.append(cast(tile, INDEX))
        return balanced
