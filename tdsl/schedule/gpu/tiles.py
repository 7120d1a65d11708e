"""How much one block of threads takes on, and what may be fused into it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import cast, ceil_divide, maximum, minimum, substitute
from tdsl.ir.expr.expression import ONE, ZERO, Expr
from tdsl.ir.loops.statements import WARP
from tdsl.ir.stages.stage import Stage, extent, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.axes import cuts_rows
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.fusion import Join, first_unmet
from tdsl.schedule.gpu.contraction import SMALL_SQUARE
from tdsl.schedule.gpu.tuning import GpuTuning
from tdsl.schedule.grid import GridAxis, shrink_tiles, unsigned, unsigned_product
from tdsl.schedule.nest import Nest, Wish


def _local_bytes(context: Context) -> int:
    return max(context.device.local_memory_bytes - GpuTuning.of(context).reserved_bytes, 0)


def choose_tiles(
    grid: Sequence[GridAxis],
    nests: Sequence[Nest],
    local: dict[Expr, Expr],
    cycles: Expr,
    context: Context,
) -> list[Expr]:
    """What the nests wish for, grown to be worth a block, and shrunk to fit shared memory."""
    tuning = GpuTuning.of(context)
    ones = {name: ONE for each in grid for name in (each.tile, each.count)}
    ones |= {each.start: ZERO for each in grid}
    wished = [ONE] * len(grid)
    # The nests that do most for each point of the grid have the last word.
    for nest in sorted(nests, key=lambda nest: (len(nest.stage.serial) > 0, len(nest.wishes))):
        for wish in nest.wishes:
            _grant(wish, grid, ones, wished)
    extents, steps = [unsigned(each.extent) for each in grid], [unsigned(each) for each in wished]
    tiles = list(map(minimum, steps, extents))
    points = reduce(maximum, [unsigned(substitute(nest.stage.points, ones)) for nest in nests])
    # Longer blocks start less often, while there are enough to go round and to share a core.
    share = points * unsigned_product(extents) // (tuning.blocks_per_core * context.device.cores)
    wanted = minimum(maximum(share, tuning.least_points), (2 if local else 8) * tuning.least_points)
    times = maximum(wanted // (points * unsigned_product(tiles)), 1)
    for slot in reversed(range(len(grid))):
        tiles[slot] = minimum(times * steps[slot], extents[slot])
        times = maximum(times // ceil_divide(extents[slot], steps[slot]), 1)
    if local:
        sizes = [(each.dtype.bytes, substitute(size, ones)) for each, size in local.items()]
        room = _local_bytes(context) // unsigned(index.linear(sizes))
        shrink_tiles(tiles, room, [unsigned(1)] * len(tiles))
    return [cast(each, INDEX) for each in tiles]


def _grant(
    wish: Wish, grid: Sequence[GridAxis], ones: dict[Expr, Expr], wished: list[Expr]
) -> None:
    length = extent(wish.axis)
    for slot, each in enumerate(grid):
        if each.count in length.free:
            covered = substitute(length, ones) * wish.multiple
            wished[slot] = ceil_divide(wish.best, covered) * wish.multiple
            return


def objection(join: Join, storage: Storage, context: Context) -> str | None:
    members, tuning, visible = join.members, context.tuning, storage.visible
    if _parameters(join, storage) > GpuTuning.of(context).most_parameters:
        return "the kernel would have too many parameters"
    *producers, _ = members
    # For each point of the grid, the bytes that would pass through shared memory.
    held = index.linear(
        (target.dtype.bytes, volume([a for a in target.indices if a not in members[stage]]))
        for stage in producers
        for target in stage.targets
        if target.buffer not in visible
    )
    grid, room = join.kernel.shared, _local_bytes(context)
    # A tile may have to take the whole of a short axis.
    short = [n.value for n in map(extent, grid) if n.is_constant and n.value <= tuning.short_axis]
    if not context.sizes.never_exceeds(held * min(math.prod(short), tuning.short_axis), room):
        return "what passes between them would not fit in shared memory"
    least = max(_least_tile(stage, shared, storage) for stage, shared in members.items())
    needs = {"a tile that fits in shared memory would be too small": held * least <= room}
    if any(len(shared) < len(stage.axes) for stage, shared in members.items()):
        # Idle cores cost less than another launch if no block has much to do.
        blocks = ceil_divide(volume(grid), least)
        is_busy = (blocks >= context.device.cores) | (join.work <= blocks * tuning.small_work)
        needs["they share too little to keep the cores busy"] = is_busy
    return first_unmet(needs, join.work < tuning.small_work, context.sizes)


def _parameters(join: Join, storage: Storage) -> int:
    """At most: each symbol, each buffer and its offset, and a tile's length and count by axis."""
    roots = [x for stage in join.members for x in (*stage.expressions, *stage.axes, *stage.serial)]
    names = {name for each in storage.flatten(roots) for name in each.free}
    named = sum({"symbol": 1, "buffer": 2}.get(each.op, 0) for each in names)
    return named + 2 * len(join.kernel.shared) + 1  # the last is for reporting a failure


def _least_tile(stage: Stage, shared: tuple[Expr, ...], storage: Storage) -> int:
    """The fewest points of the grid with which a block does this stage efficiently."""
    if (found := find_contraction(stage)) is not None:
        return int(SMALL_SQUARE ** sum(found.is_cut_by(shared)))
    return WARP if cuts_rows(stage, shared, storage) else 1
