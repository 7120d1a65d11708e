"""How much one block of threads takes on, and what may be fused into it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import all_of, cast, ceil_divide, maximum, minimum, substitute
from tdsl.ir.expr.expression import ONE, ZERO, Expr
from tdsl.ir.loops.statements import WARP
from tdsl.schedule.axes import stride
from tdsl.schedule.context import SMALL_WORK, Context
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.gpu.contraction import SMALL_SQUARE
from tdsl.schedule.nest import Nest, Wish
from tdsl.schedule.reshaping import SHORT_AXIS
from tdsl.schedule.stages import Stage, Storage, extent, volume
from tdsl.schedule.tiles import GridAxis, plain, plain_product

_LEAST_POINTS = 2048  # two vectors for each thread
_BLOCKS_PER_CORE = 32
# Of shared memory, what the nests may need for themselves and for aligning the local buffers.
_RESERVED_BYTES = 30 << 10


def _local_bytes(context: Context) -> int:
    return max(context.device.l1_bytes - _RESERVED_BYTES, 0)


def choose_tiles(
    grid: Sequence[GridAxis], nests: Sequence[Nest], local: dict[Expr, Expr], context: Context
) -> list[Expr]:
    """What the nests wish for, grown to be worth a block, and shrunk to fit shared memory."""
    ones = {name: ONE for each in grid for name in (each.tile, each.count)}
    ones |= {each.start: ZERO for each in grid}
    wished = [ONE] * len(grid)
    # The nests that do most for each point of the grid have the last word.
    for nest in sorted(nests, key=lambda nest: (len(nest.stage.serial) > 0, len(nest.wishes))):
        for wish in nest.wishes:
            _grant(wish, grid, ones, wished)
    extents, steps = [plain(each.extent) for each in grid], [plain(each) for each in wished]
    tiles = list(map(minimum, steps, extents))
    points = reduce(maximum, [plain(substitute(nest.stage.points, ones)) for nest in nests])
    # Longer blocks start less often, while there are enough to go round and to share a core.
    share = points * plain_product(extents) // (_BLOCKS_PER_CORE * context.device.cores)
    wanted = minimum(maximum(share, _LEAST_POINTS), (2 if local else 8) * _LEAST_POINTS)
    times = maximum(wanted // (points * plain_product(tiles)), 1)
    for slot in reversed(range(len(grid))):
        tiles[slot] = minimum(times * steps[slot], extents[slot])
        times = maximum(times // ceil_divide(extents[slot], steps[slot]), 1)
    if local:
        sizes = [(each.dtype.bytes, substitute(size, ones)) for each, size in local.items()]
        room = _local_bytes(context) // plain(index.linear(sizes))
        for slot in range(len(grid)):
            others = plain_product(tiles[:slot] + tiles[slot + 1 :])
            tiles[slot] = minimum(tiles[slot], maximum(room // others, 1))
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


def objection(
    members: Mapping[Stage, tuple[Expr, ...]], storage: Storage, context: Context
) -> str | None:
    """Why these stages, which share the given axes, should not be one kernel."""
    *producers, _ = members
    visible = {*storage.arguments, *storage.checks, *dict(storage.results)}
    # For each point of the grid, the bytes that would pass through shared memory.
    held = index.linear(
        (target.dtype.bytes, volume([a for a in target.args[2:] if a not in members[stage]]))
        for stage in producers
        for target in stage.targets
        if target.args[0] not in visible
    )
    grid, room = next(iter(members.values())), _local_bytes(context)
    # A tile may have to take the whole of a short axis.
    short = [n.value for n in map(extent, grid) if n.is_constant and n.value <= SHORT_AXIS]
    if not context.sizes.decide(held * min(math.prod(short), SHORT_AXIS) <= room):
        return "what passes between them would not fit in shared memory"
    least = max(_least_tile(stage, shared, storage) for stage, shared in members.items())
    needs = {"a tile that fits in shared memory would be too small": held * least <= room}
    work = index.linear((1, stage.points) for stage in members)
    if any(len(shared) < len(stage.axes) for stage, shared in members.items()):
        # Idle cores cost less than another launch if no block has much to do.
        blocks = ceil_divide(volume(grid), least)
        is_busy = (blocks >= context.device.cores) | (work <= blocks * SMALL_WORK)
        needs["they share too little to keep the cores busy"] = is_busy
    if context.sizes.decide((work < SMALL_WORK) | all_of(needs.values())):
        return None
    return next(reason for reason, holds in needs.items() if not context.sizes.hint(holds))


def _least_tile(stage: Stage, shared: tuple[Expr, ...], storage: Storage) -> int:
    """The fewest points of the grid with which a block does this stage efficiently."""
    if (found := find_contraction(stage)) is not None:
        cut = [not set(side).isdisjoint(shared) for side in (found.rows, found.columns)]
        return int(SMALL_SQUARE ** sum(cut))
    moved = storage.flatten([*stage.reads, *stage.targets])
    private = [each for each in (*stage.axes, *stage.serial) if each not in shared]
    streamed = [each for each in moved if not each.free.isdisjoint(private)]
    return WARP if any(stride(a, each) is ONE for a in streamed for each in shared) else 1
