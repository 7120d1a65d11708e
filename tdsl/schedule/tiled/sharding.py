"""Splits that leave each core with its own shard."""

from __future__ import annotations

import math

from tdsl.ir.expr.expression import TRUE, ZERO
from tdsl.ir.specs import physical_shape, tiles_in
from tdsl.schedule.tiled.geometry import Lengths, length_of, padded
from tdsl.schedule.tiled.splits import Rectangles, Split
from tdsl.schedule.tiled.streams import Transfer


def split_by_shards(transfer: Transfer, tile: Lengths) -> Rectangles | None:
    """The split that gives each tile to the core whose L1 holds that part of a tensor, if any."""
    spec, (row, column) = transfer.spec, transfer.plane
    if spec is None or spec.memory.buffer != "l1" or spec.shard_shape is None:
        return None
    mask, indices = transfer.access.mask, transfer.access.indices
    rows = tuple(each for each in indices if each is not ZERO and each is not column)
    columns = (column,) if column is not None and column in tile else ()
    if mask is not TRUE or {*rows, *columns} != tile.keys():
        return None
    if any(tile[each] != 1 for each in rows if each is not row):
        return None
    share = []
    for axes, last, shard, whole in zip(
        (rows, columns), (row, column), spec.shard_shape, physical_shape(spec), strict=True
    ):
        step = padded(1 if last is None else tile.get(last, whole))
        count = math.prod(tiles_in(length_of(each), tile[each]) for each in axes)
        if shard % step or count * step != whole:
            return None
        share.append(min(shard // step, count))
    memory = spec.memory
    assert memory.grid is not None
    row_wise, is_2d = memory.orientation == "row_major", memory.sharding == "block"
    return Rectangles(tile, memory.grid, row_wise, rows, columns, (share[0], share[1]), is_2d)


def is_at_home(transfer: Transfer, split: Split) -> bool:
    """Whether every core finds its part in its own L1, so that nothing crosses the network."""
    return isinstance(split, Rectangles) and split_by_shards(transfer, split.tile) == split
