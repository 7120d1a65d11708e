"""What only a large kernel is worth: prefetches, and branches around work that is not needed."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.expr import index
from tdsl.ir.expr.expression import ONE, Expr, postorder
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Kind, cost
from tdsl.ir.stages.steps import trips_around
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context
from tdsl.schedule.cpu.prefetch import Prefetching
from tdsl.schedule.cpu.skipping import Skipping
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.nest import Nest
from tdsl.schedule.plan import Kernel, Plan
from tdsl.schedule.vectors import Statements


def refine_large_kernels(plan: Plan, context: Context) -> Plan:
    tuning, trips, kernels = CpuTuning.of(context), trips_around(plan.steps), list(plan.kernels)
    for number, kernel in enumerate(kernels):
        least = tuning.small_work if trips[number] is ONE else tuning.cached_points
        stages = () if kernel.group.routine else kernel.group.members
        if any(context.sizes.prefer(each.points >= least) for each in stages):
            turn = next((each.turn for each in kernel.grid if each.slides), None)
            is_zen = context.processor.name.startswith("znver")
            is_cached = is_zen and _is_cached(kernel, plan.storage, context)
            prefetching = Prefetching(tuning, is_zen, is_cached, turn)
            kernels[number] = _LargeKernel(**vars(kernel), prefetching=prefetching)
    return replace(plan, kernels=kernels)


def _is_cached(kernel: Kernel, storage: Storage, context: Context) -> bool:
    touched = {each.buffer: None for stage in kernel.group.members for each in stage.accesses}
    sizes = (
        (a.dtype.bytes, storage.layouts[a].size) for a in touched if a not in kernel.group.local
    )
    return context.sizes.prefer(index.linear(sizes) < CpuTuning.of(context).followed_bytes)


@record(eq=False)
class _LargeKernel(Kernel):
    prefetching: Prefetching

    def particulars(self, buffers: list[Expr]) -> object:
        return super().particulars(buffers), self.prefetching.is_cached

    def lower_nest(self, nest: Nest) -> Statements:
        body, values, tuning = tuple(nest.statements()), nest.stage.values, self.prefetching.tuning
        may_skip = cost(values) > tuning.heavy_cost or nest.stage.kind is Kind.SCATTER
        if may_skip and any(each.op == "where" for each in postorder(values)):
            body = Skipping(tuning).block(body)
        return list(self.prefetching.block(body))
