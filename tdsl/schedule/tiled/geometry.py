"""How a stage lies on 32 x 32 tiles, and how its operands broadcast inside one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr import index
from tdsl.ir.expr.expression import ONE, ZERO, Expr, postorder
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.records import record
from tdsl.ir.specs import TILE, tiles_in
from tdsl.ir.stages.stage import Kind, Stage, extent
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.contraction import Contraction, find_contraction

Lengths = dict[Expr, int]  # a number for each of some axes

_SHAPE_NAMES = {(False, False): "scalar", (False, True): "row", (True, False): "column"}


def length_of(position: Expr) -> int:
    """The extent of an axis, which on a modeled device is always a number."""
    return int(extent(position).value)


def padded(length: int) -> int:
    return tiles_in(length) * TILE


def has_tile_layout(storage: Storage) -> bool:
    """Whether any argument has. How intermediates are laid out never changes a stage's shape."""
    return any(storage.stored[a].layout == "tile" for a in storage.arguments if a in storage.stored)


def logical_indices(access: Expr, storage: Storage) -> tuple[Expr, ...]:
    """The indices of a read, with those of extent 1 that a result's buffer leaves out."""
    source, indices = access.buffer, access.indices
    shape = dict(storage.results).get(source, ())
    if tuple(n for n in shape if n is not ONE) != storage.layouts[source].shape or not shape:
        return indices
    remaining = iter(indices)
    return tuple(ZERO if n is ONE else next(remaining) for n in shape)


def plane_of(access: Expr, stage: Stage, storage: Storage) -> tuple[Expr | None, Expr | None]:
    """The axes of a stage that run down and across the tiles of what it reads or writes."""

    def driver(position: Expr, taken: Expr | None) -> Expr | None:
        def rank(each: Expr) -> tuple[bool, int]:
            step = index.coefficient(position, each)
            return step is None or not step.is_constant or abs(step.value) < TILE, length_of(each)

        moving = [a for a in (*stage.axes, *stage.serial) if a in position.free and a is not taken]
        return max(reversed(moving), key=rank, default=None)

    down, across = (ZERO, ZERO, *logical_indices(access, storage))[-2:]
    column = driver(across, None)
    return driver(down, column), column


@record
class Geometry:
    row: Expr | None
    column: Expr | None
    granules: Lengths  # of each axis, how much one tile covers
    deep: Expr | None  # the axis that is streamed several tiles at a time
    contraction: Contraction | None

    def tiles(self, lengths: Lengths) -> int:
        return math.prod(tiles_in(n, self.granules[each]) for each, n in lengths.items())

    def tiles_over(self, axes: Sequence[Expr]) -> int:
        return self.tiles({each: length_of(each) for each in axes})


def geometry_of(stage: Stage, storage: Storage) -> Geometry:
    axes = (*stage.axes, *stage.serial)
    granules = dict.fromkeys(axes, 1)
    if (found := find_contraction(stage)) is not None:
        sides = found.rows[-1], found.columns[-1], stage.serial[-1]
        return Geometry(*sides[:2], granules | dict.fromkeys(sides, TILE), sides[2], found)

    row = column = None
    size = TILE
    models = {Kind.REDUCE: stage.reads, Kind.SCATTER: []}.get(stage.kind, stage.targets)
    if models:
        model = max(
            models, key=lambda each: math.prod(length_of(a) for a in axes if a in each.free)
        )
        row, column = plane_of(model, stage, storage)
        is_vector = sum(each is not ZERO for each in model.indices) == 1
        if is_vector and not has_tile_layout(storage):
            size = TILE * TILE  # nothing pads it, so a vector fills whole tiles
    if row is None and column is None:
        row, column = (None, None, *(stage.axes if stage.kind is Kind.SCATTER else axes))[-2:]
    granules |= {each: size for each in (row, column) if each is not None}
    in_plane = [each for each in (row, column) if each in stage.serial]
    deep = (column, *stage.serial, *in_plane)[-1]
    if stage.kind is Kind.SCATTER and stage.serial:
        granules[stage.serial[-1]] = TILE
    return Geometry(row, column, granules, deep, None)


def spread(axes: Sequence[Expr], elements: int, pads: bool) -> Lengths:
    """A block of at most `elements` points of some axes, filled from the last axis outwards."""
    lengths = {}
    for each in reversed(axes):
        lengths[each] = max(min(length_of(each), elements), 1)
        elements //= padded(length_of(each)) if pads and each is axes[-1] else length_of(each)
    return lengths


def tiles_across(lengths: Sequence[int], pads: bool) -> int:
    """The tiles that a run of axes takes along one side of a matrix."""
    *outer, last = lengths
    return math.prod(outer) * tiles_in(last) if pads else tiles_in(math.prod(lengths))


def broadcast_classes(stage: Stage, geometry: Geometry) -> list[str]:
    """For each operation on two tensors, which of them repeats inside a tile."""
    found: dict[str, None] = {}
    for expr in postorder([] if geometry.contraction else stage.values):
        tensors = [arg for arg in expr.args if any(name.op == "buffer" for name in arg.free)]
        if expr.op in SCALAR_OPS and expr.dtype is not INDEX and len(tensors) > 1:
            a, b = ((geometry.row in x.free, geometry.column in x.free) for x in tensors[-2:])
            found[f"{expr.op}: {_broadcast_class(a, b)}"] = None
    return list(found)


def _broadcast_class(a: tuple[bool, bool], b: tuple[bool, bool]) -> str:
    """Each operand is given by whether it varies down a tile, and across it."""
    if a == b:
        return "none"
    names = [f"{_SHAPE_NAMES[x]} {side}" for x, side in ((a, "a"), (b, "b")) if x in _SHAPE_NAMES]
    return next((name for name in names if name.startswith("scalar")), ", ".join(names))
