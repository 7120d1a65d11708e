"""A stage as a stream of blocks through a core's L1: the blocks, and the buffers they need."""

from __future__ import annotations

import math
from functools import cached_property

from tdsl.ir.expr.expression import Expr, buffer
from tdsl.ir.records import record
from tdsl.ir.specs import TILE, BlockFloat, TensorSpec, tiles_in
from tdsl.ir.stages.stage import Kind, Stage, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.accumulators import empty_total
from tdsl.schedule.tiled.geometry import (
    Geometry,
    Lengths,
    geometry_of,
    has_tile_layout,
    length_of,
    plane_of,
    spread,
)

BLOCKS_DEEP = 2  # the reader fills one block of a circular buffer while the other is in use


@record
class Transfer:
    """One access to memory beyond the core's scratch."""

    access: Expr
    axes: tuple[Expr, ...]  # that it varies along, in the order in which a block holds them
    plane: tuple[Expr | None, Expr | None]
    spec: TensorSpec | None
    is_write: bool
    circular: Expr | None  # a scatter's writes and a reduction's results need no buffer

    @property
    def is_tiled(self) -> bool:
        return self.spec is not None and self.spec.layout == "tile"


class Step:
    """What is known of one stage of a kernel before its blocks are chosen."""

    def __init__(self, stage: Stage, local: set[Expr], storage: Storage, number: int) -> None:
        self.stage, self.storage = stage, storage
        self.geometry: Geometry = geometry_of(stage, storage)
        self.pads = has_tile_layout(storage)
        deep = self.geometry.deep
        # The order of the loops over blocks, outermost first.
        self.axes = (*stage.axes, *sorted(stage.serial, key=lambda each: each is deep))
        self.along = self.geometry.row if self.geometry.column is None else self.geometry.column
        self.transfers: list[Transfer] = []
        for accesses, is_write in ((stage.reads, False), (stage.targets, True)):
            for access in accesses:
                if access.buffer not in local:
                    self._add_transfer(access, is_write, number)
        is_long_sum = stage.parts[0].is_compensated and volume(stage.serial).value > TILE
        is_product = self.geometry.contraction is not None and not is_long_sum
        self.compensates = stage.kind is Kind.REDUCE and not is_product
        # A product adds straight into its result if that is in L1.
        self.in_place = is_product and stage.written[0] in local
        self.totals: list[list[Expr]] = []
        for part in (
            stage.parts if stage.kind in (Kind.REDUCE, Kind.SCAN) and not self.in_place else ()
        ):
            name = part.targets[0].buffer.name
            state = enumerate(empty_total(part) if self.compensates else part.identity)
            self.totals.append([buffer(f"{name}_total{k}", x.dtype, "local") for k, x in state])

    def in_block_order(self, axes: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(sorted(axes, key=lambda each: each is self.along))

    def _add_transfer(self, access: Expr, is_write: bool, number: int) -> None:
        source = access.buffer
        earlier = sum(each.access.buffer is source for each in self.transfers)
        name = f"{source.name}_{'out' if is_write else 'in'}{number}" + "_" * earlier
        is_direct = is_write and self.stage.kind in (Kind.REDUCE, Kind.SCATTER)
        self.transfers.append(
            Transfer(
                access,
                self.in_block_order(tuple(each for each in self.axes if each in access.free)),
                plane_of(access, self.stage, self.storage),
                self.storage.stored.get(source),
                is_write,
                None if is_direct else buffer(name, source.dtype, "local"),
            )
        )

    @cached_property
    def encoded_axes(self) -> set[Expr | None]:
        """Axes that cannot be cut inside a tile, since their values share exponents."""
        written = (each for each in self.transfers if each.is_write and each.spec)
        return {t.plane[1] for t in written if t.spec and isinstance(t.spec.dtype, BlockFloat)}

    def stream(self, tile: Lengths, shared_blocks: Lengths, depth: int) -> Stream:
        """Over one tile of the grid, `depth` tiles at a time along the axes that it has whole."""
        geometry, found = self.geometry, self.geometry.contraction
        blocks = geometry.granules | {a: TILE for a in self.encoded_axes if a is not None}
        if found is not None:
            for side in (found.rows, found.columns, self.stage.serial):
                blocks |= spread(side, depth * TILE, self.pads)
        elif geometry.deep is not None:
            blocks[geometry.deep] = max(
                depth * geometry.granules[geometry.deep], blocks[geometry.deep]
            )
        blocks |= tile if found else shared_blocks
        lengths = {each: tile.get(each) or length_of(each) for each in self.axes}
        return Stream(self, lengths, {each: min(blocks[each], lengths[each]) for each in self.axes})


@record
class Stream:
    step: Step
    lengths: Lengths  # what one unit covers of each axis
    blocks: Lengths  # and what one turn of its loops covers

    def block_elements(self, axes: tuple[Expr, ...]) -> int:
        return math.prod(self.blocks[each] for each in axes)

    def turns(self, along: Expr) -> int:
        return tiles_in(self.lengths[along], self.blocks[along])

    def loops_around(self, transfer: Transfer) -> tuple[Expr, ...]:
        """A block moves inside the last loop that changes it, and stays for the loops within."""
        axes = self.step.axes
        changing = (k for k, a in enumerate(axes) if a in transfer.axes and self.turns(a) > 1)
        return axes[: max(changing, default=-1) + 1]

    def buffers(self) -> dict[Expr, int]:
        """The elements of each buffer that it needs in L1."""
        step = self.step
        circular = {
            each.circular: BLOCKS_DEEP * self.block_elements(each.axes)
            for each in step.transfers
            if each.circular is not None
        }
        totals = (each for state in step.totals for each in state)
        return circular | dict.fromkeys(totals, self.block_elements(step.stage.axes))
