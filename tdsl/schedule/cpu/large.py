"""What only a large kernel is worth: prefetches, and branches around work that is not needed."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.expr.expression import ONE, postorder
from tdsl.ir.records import record
from tdsl.ir.stages.stage import cost
from tdsl.ir.stages.steps import trips_around
from tdsl.schedule.context import Context
from tdsl.schedule.cpu.prefetch import with_prefetches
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
            kernels[number] = _LargeKernel(**vars(kernel), tuning=tuning)
    return replace(plan, kernels=kernels)


@record(eq=False)
class _LargeKernel(Kernel):
    tuning: CpuTuning

    def lower_nest(self, nest: Nest) -> Statements:
        body = with_prefetches(nest.statements(), (), self.tuning)
        values = nest.stage.values
        if cost(values) > self.tuning.heavy_cost and any(
            e.op == "where" for e in postorder(values)
        ):
            return list(Skipping(self.tuning).block(body))
        return body
