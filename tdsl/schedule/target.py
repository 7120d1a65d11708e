"""What the compiler needs to know of a kind of hardware."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeAlias

from tdsl.codegen.functions import emit_functions
from tdsl.ir.device import Device
from tdsl.ir.graph.nodes import Graph
from tdsl.ir.loops.statements import LoopProgram
from tdsl.ir.stages.program import Fused
from tdsl.ir.stages.stage import Stage
from tdsl.ir.stages.storage import Storage
from tdsl.passes.simplify import expand_composites
from tdsl.schedule.context import Context, Tuning
from tdsl.schedule.costs import Cost, count_flops, roofline
from tdsl.schedule.fusion import Join
from tdsl.schedule.nominal import choose_nominal_sizes
from tdsl.schedule.options import Schedule
from tdsl.schedule.plan import Kernel, Plan
from tdsl.schedule.rewrites import specialize_short_axes
from tdsl.schedule.text import format_plan

# It may declare buffers in the storage, which is its own copy. Its name is the pass's name.
StagePass: TypeAlias = Callable[[list[Stage], Storage, Context], list[Stage]]


class Target(ABC):
    """The methods are in the order in which a compilation asks. A target has no state."""

    kind: ClassVar[str]  # of the devices that it compiles for
    executor: ClassVar[str] = "cpu"  # the part of the runtime that runs its programs
    is_modeled: ClassVar[bool] = False  # whether the host only stands in for the device
    local_memory: ClassVar[str]  # what a report calls the memory that is a core's own
    cost_basis: ClassVar[str] = "roofline with nominal rates"
    tuning: ClassVar[Tuning]
    # Between staging and fusion: on all the steps, and then on each run of stages among them.
    program_passes: ClassVar[tuple[StagePass, ...]] = ()
    stage_passes: ClassVar[tuple[StagePass, ...]]

    @abstractmethod
    def check_schedule(self, schedule: Schedule, device: Device) -> None:
        """Raise a ScheduleError for what the device cannot honour, whatever the program."""

    def specialize(self, graph: Graph, context: Context) -> None:
        """Fix the extents whose values are worth a compilation each."""
        specialize_short_axes(graph, context)
        if not self.is_modeled:  # its plans and estimates are for the very sizes
            choose_nominal_sizes(graph, context)

    def expand(self, graph: Graph, context: Context) -> Graph:
        """The graph as staging takes it."""
        return expand_composites(graph, context.sizes)

    @abstractmethod
    def objection(self, join: Join, storage: Storage, context: Context) -> str | None:
        """Why a legal fusion would not pay, or None if it would."""

    def reuse_buffers(self, fused: Fused, context: Context) -> Fused:
        """Let stages write over buffers that are dead."""
        return fused

    @abstractmethod
    def plan(self, fused: Fused, context: Context) -> Plan:
        """Each kernel's tiles, scratch and loop nests."""

    def format_plan(self, plan: Plan, context: Context) -> str:
        return format_plan(plan, context)

    def emit(self, loops: LoopProgram, context: Context) -> str:
        """The kernels as LLVM IR."""
        return emit_functions(loops.functions, context.processor)

    def cost(self, kernel: Kernel, storage: Storage, context: Context) -> Cost:
        cycles = count_flops(kernel, context) / self.flops_per_cycle(context)
        return roofline(kernel, cycles, storage, context)

    def flops(self, kernel: Kernel, context: Context) -> int:
        return count_flops(kernel, context)

    def flops_per_cycle(self, context: Context) -> float:
        """The nominal peak of one core."""
        return context.device.matrix_flops_per_cycle

    def residents(self, storage: Storage, context: Context) -> dict[str, int]:
        """The bytes of local memory that each tensor holds for the whole of a call."""
        return {}
