"""The splits that are worth trying for a kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from tdsl.ir.expr.expression import Expr
from tdsl.ir.specs import TILE, tiles_in
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import Contraction
from tdsl.schedule.tiled.geometry import Lengths, length_of, spread, tiles_across
from tdsl.schedule.tiled.sharding import split_by_shards
from tdsl.schedule.tiled.splits import Rectangles, Split
from tdsl.schedule.tiled.streams import Step
from tdsl.schedule.tiled.tuning import TiledTuning


def leading_step(steps: Sequence[Step]) -> Step:
    """The stage that the kernel's tiles are shaped for."""
    return max(steps, key=lambda x: (x.geometry.contraction is not None, x.stage.points.value))


def smallest_tile(steps: Sequence[Step], shared: Sequence[Expr]) -> Lengths:
    granules = leading_step(steps).geometry.granules
    encoded = {each for step in steps for each in step.encoded_axes}
    return {a: min(max(granules[a], TILE * (a in encoded)), length_of(a)) for a in shared}


def candidate_splits(
    steps: Sequence[Step], smallest: Lengths, context: Context, block: Sequence[int] | None
) -> Iterator[Split]:
    schedule, lead, tuning = context.schedule, leading_step(steps), TiledTuning.of(context)
    grid, row_wise = schedule.grid or context.device.grid, schedule.row_wise
    tile, found = dict(smallest), lead.geometry.contraction
    if block is not None:
        for each, length in zip((lead.geometry.row, lead.geometry.column), block, strict=True):
            if each is not None and each in tile:
                tile[each] = min(length, length_of(each))
    if found is None:
        transfers = sorted((t for s in steps for t in s.transfers), key=lambda t: not t.is_write)
        owners = () if schedule.grid or row_wise else (split_by_shards(t, tile) for t in transfers)
        found_owners = [(t, split) for t, split in zip(transfers, owners, strict=False) if split]
        # The user's own shards say where the work goes. The planner's are only worth a try.
        given = [split for t, split in found_owners if t.access.buffer in lead.storage.visible]
        yield from given[:1] or (split for _, split in found_owners)
        if not given:
            yield Split(tile, grid, row_wise)
        column = lead.geometry.column
        if (
            lead.stage.parts[0].is_product
            and column is not None
            and column in tile
            and not (given or block)
        ):
            # A vector is multicast once for each unit, so a core's columns may go together.
            share = tiles_in(length_of(column), math.prod(grid) * tile[column])
            for count in _cuts(share, tuning.most_block_tiles)[:-1]:
                yield Split(tile | {column: count * tile[column]}, grid, row_wise)
        return

    def resized(sides: Sequence[tuple[Expr, ...]], tiles: Sequence[int]) -> Lengths:
        new = dict(tile)
        for side, count in zip(sides, tiles, strict=True):
            lengths = spread(side, count * TILE, lead.pads) if block is None else {}
            # An outer axis that is already a tile long has values that share exponents.
            free = [a for a in lengths if a in tile and (a is side[-1] or tile[a] == 1)]
            new |= {each: lengths[each] for each in free}
        return new

    sides = (found.rows, found.columns)
    if set(found.rows + found.columns) <= tile.keys():
        for cores, is_2d in _multicast_shapes(found, grid, row_wise, tuning)[
            : 1 if block else None
        ]:
            whole = [tiles_across([*map(length_of, side)], lead.pads) for side in sides]
            shares = map(tiles_in, whole, cores)
            for tiles in itertools.product(*(_cuts(n, tuning.most_block_tiles) for n in shares)):
                new = resized(sides, tiles)
                counts = [math.prod(tiles_in(length_of(a), new[a]) for a in x) for x in sides]
                down, across = map(tiles_in, counts, cores)
                yield Rectangles(new, grid, row_wise != is_2d, *sides, (down, across), is_2d)
                if block is not None:
                    break
        if len(tile) == len(found.rows + found.columns):
            return
    # Batches have no operand in common, so each core may as well fetch its own.
    tried = []
    for tiles in itertools.product(tuning.block_tiles, repeat=2):
        if (new := resized(sides, tiles)) not in tried:
            tried.append(new)
            yield Split(new, grid, row_wise)


def _multicast_shapes(
    found: Contraction, grid: tuple[int, int], transposed: bool, tuning: TiledTuning
) -> list[tuple[tuple[int, int], bool]]:
    """How many cores share the rows and how many the columns, and whether that is 2-D.

    The usual one for a product of this shape comes first.
    """
    rows, columns = (math.prod(map(length_of, side)) for side in (found.rows, found.columns))
    square = (grid if transposed else (grid[1], grid[0])), True
    strip = ((math.prod(grid), 1) if rows > columns else (1, math.prod(grid))), False
    if min(rows, columns) <= TILE:
        return [strip]
    is_oblong = max(rows, columns) > tuning.most_aspect * min(rows, columns)
    return [strip, square] if is_oblong else [square, strip]


def _cuts(tiles: int, most: int) -> list[int]:
    """The lengths of the blocks that a core's share can be cut into, largest first."""
    few = range(1, math.isqrt(tiles) + 2)
    lengths = {tiles_in(tiles, n) for n in few} | {n for n in few if n <= tiles}
    return sorted((n for n in lengths if n <= most), reverse=True)
