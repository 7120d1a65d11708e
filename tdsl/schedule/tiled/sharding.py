"""Splits that leave each core with its own shard."""

from __future__ import annotations

import math

from tdsl.ir.device import Device
from tdsl.ir.expr.expression import TRUE, ZERO
from tdsl.ir.specs import physical_shape, tiles_in
from tdsl.schedule.grid import split_work
from tdsl.schedule.tiled.geometry import Lengths, length_of, padded
from tdsl.schedule.tiled.halos import Halo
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
    if column is not None and indices[-1] is not column:
        return None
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
        if shard >= whole:
            share.append(count)
            continue
        is_folded = any(each is not last for each in axes)
        if shard % step or (is_folded and count * step != whole):
            return None
        if last in tile and tile[last] < min(step, length_of(last)):
            return None  # a shard's length counts storage tiles, and these are only parts of one
        share.append(min(shard // step, count))
    memory = spec.memory
    assert memory.grid is not None
    row_wise, is_2d = memory.orientation == "row_major", memory.sharding == "block"
    return Rectangles(tile, memory.grid, row_wise, rows, columns, (share[0], share[1]), is_2d)


def is_at_home(transfer: Transfer, split: Split) -> bool:
    """Whether every core finds its part in its own L1, so that nothing crosses the network."""
    if transfer.in_dram or not isinstance(split, Rectangles) or split.outer:
        return False
    own = split_by_shards(transfer, {a: n for a, n in split.tile.items() if a in transfer.axes})
    if own is None or own.rows != split.rows or own.share[0] != split.share[0]:
        return False
    # A product's left operand has none of its columns, so a core has to have all of those.
    columns = (split.columns, split.share[1]) == (own.columns, own.share[1]) or (
        not own.columns and split.share[1] == split.folded[2]
    )
    return columns and (own.grid, own.row_wise, own.is_2d) == (
        split.grid,
        split.row_wise,
        split.is_2d,
    )


def own_bytes(halo: Halo, transfer: Transfer, split: Split) -> float:
    """How much of its halos the cores find in their own shards, if those are bands of rows."""
    spec, (rows, *columns) = transfer.spec, halo
    if spec is None or (spec.memory.buffer, spec.memory.sharding, spec.ndim) != ("l1", "height", 2):
        return 0
    if rows.along is None or split.units != split.counts[rows.along]:
        return 0
    assert spec.memory.grid is not None and spec.shard_shape is not None
    grid, height = spec.memory.grid, spec.shard_shape[0]
    shards, own = split_work(grid, math.prod(grid), spec.memory.orientation == "row_major"), 0
    for core, units in split.work().items():
        if core in shards:
            band = shards[core].start * height, shards[core].stop * height
            first, stop = rows.covered[:, units.start : units.stop].clip(*band)
            own += int((stop - first).sum())
    return own * math.prod(each.total for each in columns) * transfer.element_bytes


def holders(transfer: Transfer, device: Device) -> int:
    """How many cores have a part of a tensor in L1."""
    spec = transfer.spec
    assert spec is not None
    if spec.shard_shape is None:
        return max(min(spec.pages, device.cores), 1)
    return math.prod(map(tiles_in, physical_shape(spec), spec.shard_shape))
