"""The plan for a GPU: a tile is a block of threads, and local buffers are its shared memory."""

from tdsl.schedule.gpu.contraction import plan_contraction
from tdsl.schedule.gpu.elementwise import plan_elementwise
from tdsl.schedule.gpu.reduction import plan_reduction
from tdsl.schedule.gpu.scan import plan_scan, split_long_scans
from tdsl.schedule.gpu.tiles import choose_tiles, objection
from tdsl.schedule.nest import Planners

PLANNERS = Planners(plan_elementwise, plan_reduction, plan_scan, plan_contraction)

__all__ = ["PLANNERS", "choose_tiles", "objection", "split_long_scans"]
