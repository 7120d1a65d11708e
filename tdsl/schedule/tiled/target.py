"""Tenstorrent's grids of cores, as the host models them."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.device import Device
from tdsl.ir.errors import ScheduleError
from tdsl.ir.graph.nodes import Graph
from tdsl.ir.specs import TILE, tiles_in
from tdsl.ir.stages.storage import Storage
from tdsl.passes.formats import round_when_stored
from tdsl.schedule.context import Context
from tdsl.schedule.costs import Cost, stage_flops
from tdsl.schedule.options import Schedule
from tdsl.schedule.plan import Kernel
from tdsl.schedule.rewrites import gather_operands, merge_siblings
from tdsl.schedule.target import Target
from tdsl.schedule.tiled import fusing, joining, placement, planning, text
from tdsl.schedule.tiled.attention import find_attention, split_long_attention
from tdsl.schedule.tiled.costs import cost_of, traffic_of
from tdsl.schedule.tiled.distribution import distribute
from tdsl.schedule.tiled.folding import fold_images
from tdsl.schedule.tiled.narrowing import inline_padding, narrow_intermediates
from tdsl.schedule.tiled.tuning import TiledTuning


class TiledTarget(Target):
    kind = "tiled"
    executor = "tiled"
    is_modeled = True
    local_memory = "L1"
    cost_basis = "tile model"
    tuning = TiledTuning()
    program_passes = (fusing.store_pages,)
    stage_passes = (
        merge_siblings,
        find_attention,
        narrow_intermediates,
        inline_padding,
        distribute,
        fold_images,
        gather_operands,
        split_long_attention,
        fusing.split_long_reductions,
        joining.count_readers,
    )
    specialize = staticmethod(fusing.fix_extents)
    objection = staticmethod(joining.objection)
    plan = staticmethod(planning.plan_kernels)
    format_plan = staticmethod(text.format_plan)
    residents = staticmethod(placement.residents)

    def expand(self, graph: Graph, context: Context) -> Graph:
        return round_when_stored(super().expand(graph, context), context.result_formats)

    def check_schedule(self, schedule: Schedule, device: Device) -> None:
        for _, own in schedule.kernels:
            self.check_schedule(own, device)
        if schedule.grid and any(a > b for a, b in zip(schedule.grid, device.grid, strict=True)):
            raise ScheduleError(
                f"grid={schedule.grid} does not fit the {device.grid[0]} x {device.grid[1]} cores "
                f"of {device.name}; grid={tuple(map(min, schedule.grid, device.grid))} would"
            )
        if schedule.block and any(length % TILE for length in schedule.block):
            whole = tuple(TILE * tiles_in(length) for length in schedule.block)
            raise ScheduleError(
                f"block={schedule.block} is not made of whole {TILE} x {TILE} tiles, as "
                f"{device.name} needs; block={whole} would be"
            )
        if schedule.depth and schedule.depth % TILE:
            raise ScheduleError(
                f"depth={schedule.depth} is not a whole number of tiles, as {device.name} needs; "
                f"depth={TILE * tiles_in(schedule.depth)} would be"
            )

    def cost(self, kernel: Kernel, storage: Storage, context: Context) -> Cost:
        assert isinstance(kernel, planning.TiledKernel)
        streams, split = kernel.choice.streams, kernel.choice.split
        cost = cost_of(streams, split, context.device, kernel.fidelity)
        chips = kernel.chips
        return replace(
            cost,
            dram_bytes=chips * cost.dram_bytes,
            noc_bytes=chips * cost.noc_bytes,
            link_bytes=chips * cost.link_bytes,
            traffic=tuple(replace(x, bytes=chips * x.bytes) for x in traffic_of(streams, split)),
        )

    def flops(self, kernel: Kernel, context: Context) -> int:
        """Skipped blocks of a sweep do not count."""
        assert isinstance(kernel, planning.TiledKernel)
        return kernel.chips * round(
            sum(
                each.share_of(each.step.axes) * stage_flops(each.step.stage, context)
                for each in kernel.choice.streams
            )
        )
