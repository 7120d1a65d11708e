"""Tenstorrent's grids of cores, as the host models them."""

from __future__ import annotations

from tdsl.ir.device import Device
from tdsl.ir.errors import ScheduleError
from tdsl.ir.specs import TILE, tiles_in
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context
from tdsl.schedule.costs import Cost
from tdsl.schedule.options import Schedule
from tdsl.schedule.plan import Kernel
from tdsl.schedule.rewrites import gather_operands, merge_siblings
from tdsl.schedule.target import Target
from tdsl.schedule.tiled import fusing, planning, text
from tdsl.schedule.tiled.costs import cost_of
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
        gather_operands,
        fusing.split_long_reductions,
    )
    specialize = staticmethod(fusing.fix_extents)
    objection = staticmethod(fusing.objection)
    plan = staticmethod(planning.plan_kernels)
    format_plan = staticmethod(text.format_plan)
    residents = staticmethod(planning.residents)

    def check_schedule(self, schedule: Schedule, device: Device) -> None:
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
        return cost_of(kernel.choice.streams, kernel.choice.split, context.device, context.fidelity)
