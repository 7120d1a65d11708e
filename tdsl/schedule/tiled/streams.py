"""A stage as a stream of blocks through a core's L1: the blocks, and the buffers they need."""

from __future__ import annotations

import math
from dataclasses import field, replace
from functools import cached_property

from tdsl.ir.device import Device
from tdsl.ir.expr.expression import Expr, buffer
from tdsl.ir.records import record
from tdsl.ir.specs import TILE, BlockFloat, TensorSpec, tiles_in
from tdsl.ir.stages.stage import Kind, Stage, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.accumulators import empty_total
from tdsl.schedule.tiled.arithmetic import Arithmetic, element_bytes
from tdsl.schedule.tiled.geometry import (
    Geometry,
    Lengths,
    geometry_of,
    has_tile_layout,
    length_of,
    padded,
    plane_of,
    spread,
)
from tdsl.schedule.tiled.halos import Halo, elements_in, halo_of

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
    element_bytes: float
    bytes: float  # if each element that it touches moves once, with its padding
    tensor_bytes: int

    @property
    def in_dram(self) -> bool:
        return self.spec is None or self.spec.memory.buffer == "dram"

    @property
    def halo(self) -> Expr:
        """The buffer for its halo, if it has one."""
        assert self.circular is not None
        return buffer(f"{self.circular.name}_halo", self.circular.dtype, "local")

    @property
    def is_tiled(self) -> bool:
        return self.spec is not None and self.spec.layout == "tile"


class Step:
    """What is known of one stage of a kernel before its blocks are chosen."""

    def __init__(
        self,
        stage: Stage,
        local: set[Expr],
        storage: Storage,
        number: int,
        is_swept: bool,
        approximates: bool,
    ) -> None:
        self.stage, self.storage, self.is_swept = stage, storage, is_swept
        self.approximates = approximates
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

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.stage, self.geometry, self.storage, self.pads, self.approximates)

    def in_block_order(self, axes: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(sorted(axes, key=lambda each: each is self.along))

    def _add_transfer(self, access: Expr, is_write: bool, number: int) -> None:
        source = access.buffer
        earlier = sum(each.access.buffer is source for each in self.transfers)
        name = f"{source.name}_{'out' if is_write else 'in'}{number}" + "_" * earlier
        is_direct = is_write and self.stage.kind in (Kind.REDUCE, Kind.SCATTER)
        axes = self.in_block_order(tuple(each for each in self.axes if each in access.free))
        plane, spec = plane_of(access, self.stage, self.storage), self.storage.stored.get(source)
        is_tiled = spec is not None and spec.layout == "tile"
        elements = math.prod(
            padded(length_of(a)) if is_tiled and a in plane else length_of(a) for a in axes
        )
        if is_tiled and is_write and self.stage.kind is not Kind.SCATTER:
            elements *= TILE ** plane.count(None)
        each_bytes, size = element_bytes(access, self.storage), self.storage.layouts[source].size
        whole = spec.nbytes if spec else size.value * each_bytes if size.is_constant else 0
        circular = None if is_direct else buffer(name, source.dtype, "local")
        sizes = each_bytes, elements * each_bytes, int(whole)
        self.transfers.append(Transfer(access, axes, plane, spec, is_write, circular, *sizes))

    @cached_property
    def windows(self) -> list[Transfer]:
        """The reads whose terms are those of neighbouring results too."""
        sides = self.stage.axes, self.stage.serial

        def overlaps(access: Expr, axes: tuple[Expr, ...]) -> bool:
            slides = any(not any(map(at.free.isdisjoint, sides)) for at in access.indices)
            size = self.storage.layouts[access.buffer].size
            return slides and size.is_constant and 2 * volume(axes).value >= 3 * size.value

        if self.stage.kind is not Kind.REDUCE or self.is_swept:
            return []
        return [each for each in self.transfers if overlaps(each.access, each.axes)]

    @cached_property
    def encoded_axes(self) -> set[Expr | None]:
        """Axes that cannot be cut inside a tile, since their values share exponents."""
        written = (each for each in self.transfers if each.is_write and each.spec)
        return {t.plane[1] for t in written if t.spec and isinstance(t.spec.dtype, BlockFloat)}

    def stream(
        self, tile: Lengths, shared_blocks: Lengths, depth: int, visits: Visits | None = None
    ) -> Stream:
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
        blocks |= (
            {a: n for a, n in tile.items() if a in self.stage.axes} if found else shared_blocks
        )
        lengths = {each: tile.get(each) or length_of(each) for each in self.axes}
        blocks = {each: min(blocks[each], lengths[each]) for each in self.axes}
        return Stream(self, lengths, blocks, visits if self.is_swept else None)


@record
class Visits:
    """How many of the blocks along a swept axis a unit goes through."""

    axis: Expr
    blocks: int
    mean: float
    peak: float  # the busiest core's, as a multiple of the mean


@record
class Stream:
    step: Step
    lengths: Lengths  # what one unit covers of each axis
    blocks: Lengths  # and what one turn of its loops covers
    visits: Visits | None = None  # if it runs for each block of a sweep
    halos: dict[Expr, Halo] = field(default_factory=dict)  # by the read that each one serves

    def with_halos(self, tile: Lengths) -> Stream:
        """Wherever they are smaller than the windows."""
        halos = {}
        for each in self.step.windows:
            halo = halo_of(each.access, self.step.storage.layouts[each.access.buffer].shape, tile)
            if halo and elements_in(halo) < math.prod(self.lengths[a] for a in each.axes):
                halos[each.access] = halo
        return replace(self, halos=halos) if halos else self

    @property
    def repeats(self) -> float:
        return self.visits.mean if self.visits else 1

    @property
    def peak(self) -> float:
        return self.visits.peak if self.visits else 1

    @property
    def in_step(self) -> bool:
        """Whether all cores go through the same blocks, so that they can share them."""
        return self.visits is None or self.visits.mean == self.visits.blocks

    def share_of(self, axes: tuple[Expr, ...]) -> float:
        """How often a sweep repeats what spans `axes`, or how much of that it does not skip."""
        if self.visits is None:
            return 1
        return self.repeats / (self.visits.blocks if self.visits.axis in axes else 1)

    def cycles(self, device: Device, fidelity: str | None) -> float:
        return self.step.arithmetic.cycles(self.lengths, device, fidelity)

    def page_bytes(self, transfer: Transfer) -> float:
        """What one request moves: a tile, or the part of a row that is in a block."""
        column, halo = transfer.plane[1], self.halos.get(transfer.access)
        elements = 1 if column is None else halo[-1].length if halo else self.blocks[column]
        if not halo and any(each is transfer for each in self.step.windows):  # they start anywhere
            width = self.step.storage.layouts[transfer.access.buffer].shape[-1].value
            elements = min(elements, TILE if transfer.is_tiled else width, width)
        elif transfer.is_tiled:
            elements = TILE**2
        return elements * transfer.element_bytes

    def blocks_of(self, transfer: Transfer) -> int:
        """How many blocks it moves for one unit."""
        if transfer.access in self.halos:
            return 1
        return math.prod(map(self.turns, self.loops_around(transfer)))

    @cached_property
    def _turns(self) -> Lengths:
        return {each: tiles_in(n, self.blocks[each]) for each, n in self.lengths.items()}

    @property
    def all_turns(self) -> int:
        return math.prod(self._turns.values())

    def block_elements(self, axes: tuple[Expr, ...]) -> int:
        return math.prod(self.blocks[each] for each in axes)

    def turns(self, along: Expr) -> int:
        return self._turns[along]

    def loops_around(self, transfer: Transfer) -> tuple[Expr, ...]:
        """A block moves inside the last loop that changes it, and stays for the loops within."""
        axes, turns = self.step.axes, self._turns
        for count in range(len(axes), 0, -1):
            if turns[axes[count - 1]] > 1 and axes[count - 1] in transfer.axes:
                return axes[:count]
        return ()

    def buffers(self) -> dict[Expr, int]:
        """The elements of each buffer that it needs in L1."""
        step = self.step
        circular = {
            each.circular: BLOCKS_DEEP * self.block_elements(each.axes)
            for each in step.transfers
            if each.circular is not None
        }
        for each in (each for each in step.windows if each.access in self.halos):
            circular[each.halo] = elements_in(self.halos[each.access])
        totals = (each for state in step.totals for each in state)
        return circular | dict.fromkeys(totals, self.block_elements(step.stage.axes))
