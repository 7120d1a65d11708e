"""Fusion, tiling and the split over cores: from a graph to loops."""

from tdsl.schedule.context import Context
from tdsl.schedule.fusion import fuse
from tdsl.schedule.lowering import lower
from tdsl.schedule.plan import plan_kernels
from tdsl.schedule.text import describe_kernels, format_fused, format_plan
from tdsl.schedule.tiles import split_work

__all__ = [
    "Context",
    "describe_kernels",
    "format_fused",
    "format_plan",
    "fuse",
    "lower",
    "plan_kernels",
    "split_work",
]
