"""Plans for modeled devices, whose cores see memory only as tiles that pass through their L1."""

from tdsl.schedule.tiled.fusing import fix_extents, objection, split_long_reductions, store_pages
from tdsl.schedule.tiled.planning import kernel_cost, plan_kernels, residents
from tdsl.schedule.tiled.text import format_plan

__all__ = [
    "fix_extents",
    "format_plan",
    "kernel_cost",
    "objection",
    "plan_kernels",
    "residents",
    "split_long_reductions",
    "store_pages",
]
