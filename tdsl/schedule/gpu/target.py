"""NVIDIA's GPUs."""

from __future__ import annotations

from tdsl.codegen.nvptx import emit_kernels
from tdsl.ir.device import Device
from tdsl.ir.errors import ScheduleError
from tdsl.ir.loops.statements import Barrier, LoopProgram
from tdsl.ir.records import record
from tdsl.ir.stages.program import Group
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.chunks import split_long_reductions
from tdsl.schedule.context import Context
from tdsl.schedule.direct import DirectTarget
from tdsl.schedule.gpu import contraction, elementwise, reduction, scan, tiles
from tdsl.schedule.gpu.tuning import GpuTuning
from tdsl.schedule.nest import Nest
from tdsl.schedule.options import Schedule, refuse_options
from tdsl.schedule.plan import Kernel
from tdsl.schedule.rewrites import gather_operands, merge_siblings
from tdsl.schedule.vectors import Statements


@record(eq=False)
class _BlockKernel(Kernel):
    def lower_nest(self, nest: Nest) -> Statements:
        """A nest reads what other threads stored in the one before."""
        return nest.statements() if nest is self.nests[0] else [Barrier(), *nest.statements()]


class GpuTarget(DirectTarget):
    kind = "gpu"
    executor = "cuda"
    local_memory = "shared memory"
    tuning = GpuTuning()
    stage_passes = (merge_siblings, gather_operands, split_long_reductions, scan.split_long_scans)
    objection = staticmethod(tiles.objection)
    plan_elementwise = staticmethod(elementwise.plan_elementwise)
    plan_reduction = staticmethod(reduction.plan_reduction)
    plan_scan = staticmethod(scan.plan_scan)
    plan_contraction = staticmethod(contraction.plan_contraction)
    choose_tiles = staticmethod(tiles.choose_tiles)

    def check_schedule(self, schedule: Schedule, device: Device) -> None:
        refuse_options(schedule, device, "grid", "depth", "row_wise", "block", "kernels")

    def plan_kernel(self, name: str, group: Group, storage: Storage, context: Context) -> Kernel:
        return _BlockKernel(**vars(super().plan_kernel(name, group, storage, context)))

    def emit(self, loops: LoopProgram, context: Context) -> str:
        count = max((len(each.parameters) + 1 for each in loops.functions), default=0)
        if count > (most := GpuTuning.of(context).most_parameters):
            raise ScheduleError(
                f"{loops.name}: one expression needs {count} addresses, extents and strides, and "
                f"a GPU's kernel takes {most}; pass contiguous arrays, or stack them into one"
            )
        return emit_kernels(loops.functions, context.processor)
