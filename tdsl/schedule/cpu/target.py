"""The host's own cores."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.device import Device
from tdsl.ir.expr.expression import TRUE, Expr
from tdsl.ir.graph.nodes import Graph
from tdsl.ir.stages.program import Fused, Group
from tdsl.ir.stages.stage import Stage, extent, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.attention import is_attention
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.costs import Cost, roofline
from tdsl.schedule.cpu import contraction, fusion, reduction, scan, tiles
from tdsl.schedule.cpu.accumulation import is_accumulation, plan_accumulation
from tdsl.schedule.cpu.attention import features_of, find_attention
from tdsl.schedule.cpu.bands import share_bands
from tdsl.schedule.cpu.buffers import overwrite_dying_buffers, read_through_copies
from tdsl.schedule.cpu.decoding import decode_in_products, specialize_packed_weights
from tdsl.schedule.cpu.integers import narrow_products
from tdsl.schedule.cpu.large import refine_large_kernels
from tdsl.schedule.cpu.online import plan_online_softmax
from tdsl.schedule.cpu.pieces import cuts_along, plan_pieces
from tdsl.schedule.cpu.routines import plan_routine
from tdsl.schedule.cpu.runs import plan_runs
from tdsl.schedule.cpu.search import split_long_reductions
from tdsl.schedule.cpu.sliding import sliding_axis
from tdsl.schedule.cpu.symmetric import mirror_symmetric
from tdsl.schedule.cpu.thin import gather_operands, plan_thin_product
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.cpu.weights import pack_constants
from tdsl.schedule.cpu.words import in_words
from tdsl.schedule.direct import DirectTarget
from tdsl.schedule.fusion import pin_shared_buffers
from tdsl.schedule.grid import GridAxis
from tdsl.schedule.nest import Nest, Site
from tdsl.schedule.options import Schedule, refuse_options
from tdsl.schedule.plan import Kernel, Plan
from tdsl.schedule.rewrites import merge_siblings


class CpuTarget(DirectTarget):
    kind = "host"
    local_memory = "the L2 cache"
    tuning = CpuTuning()
    program_passes = (pin_shared_buffers,)
    stage_passes = (
        decode_in_products,
        narrow_products,
        merge_siblings,
        gather_operands,
        mirror_symmetric,
        pack_constants,
        share_bands,
        split_long_reductions,
        find_attention,
    )
    objection = staticmethod(fusion.objection)
    group_terms = staticmethod(in_words)
    plan_scan = staticmethod(scan.plan_scan)
    plan_contraction = staticmethod(contraction.plan_contraction)
    choose_tiles = staticmethod(tiles.choose_tiles)

    def check_schedule(self, schedule: Schedule, device: Device) -> None:
        remedy = "; tdsl.set_num_threads sets the host's cores"
        refuse_options(schedule, device, "grid", "depth", "row_wise", remedy=remedy)
        refuse_options(schedule, device, "kernels")

    def specialize(self, graph: Graph, context: Context) -> None:
        specialize_packed_weights(graph, context)
        super().specialize(graph, context)

    def plan_elementwise(self, stage: Stage, site: Site) -> Nest:
        plan = plan_accumulation if is_accumulation(stage) else plan_pieces
        return plan_runs(stage, site) or plan(stage, site)

    def plan_reduction(self, stage: Stage, site: Site) -> Nest:
        if is_attention(stage):
            return plan_online_softmax(stage, site)
        return plan_thin_product(stage, site) or reduction.plan_reduction(stage, site)

    def reuse_buffers(self, fused: Fused, context: Context) -> Fused:
        return overwrite_dying_buffers(read_through_copies(fused))

    def lay_grid(
        self, shared: list[Expr], stages: list[Stage], group: Group, context: Context
    ) -> dict[Expr, GridAxis]:
        if group.local and any(stage.apart for stage in stages):
            # Columns on several axes run on as one in scratch, if only the first is cut.
            whole = {a for each in map(find_contraction, stages) if each for a in each.columns[1:]}
            shared = [each for each in shared if each not in whole]
        features = [each for stage in stages for each in features_of(stage)]
        tuning, shared = CpuTuning.of(context), [each for each in shared if each not in features]
        lengths = [extent(each) <= tuning.short_axis for each in shared[-2:]]
        if len(shared) > 2 and set(lengths) == {TRUE} and any(map(find_contraction, stages)):
            shared = shared[:-2]  # a small matrix is one micro-kernel
        if (sliding := sliding_axis(shared, stages, context)) is not None:
            grid = super().lay_grid(shared, stages, group, context)
            for slot, each in enumerate(shared[: shared.index(sliding)]):
                grid[each] = GridAxis.over(each, slot, is_tiled=False)
            return grid | {sliding: replace(grid[sliding], slides=True)}
        is_cut = [any(cuts_along(each, along, ()) for each in stages) for along in shared[-2:]]
        if is_cut == [True, False]:  # a piece's rows can run on as one, if no tile cuts them
            is_short = extent(shared[-1]) <= tuning.longest_joined_row
            if context.sizes.prefer(is_short & (volume(shared) >= tuning.small_work)):
                shared = shared[:-1]
        grid = super().lay_grid(shared, stages, group, context)
        for slot, each in enumerate(list(grid)[: -tuning.tiled_axes]):
            if grid[each].halo:
                break
            grid[each] = GridAxis.over(each, slot, is_tiled=False)
        return grid

    def plan(self, fused: Fused, context: Context) -> Plan:
        return refine_large_kernels(super().plan(fused, context), context)

    def plan_kernel(self, name: str, group: Group, storage: Storage, context: Context) -> Kernel:
        if group.routine:
            return plan_routine(name, group, storage, context, self._plan_nest)
        return super().plan_kernel(name, group, storage, context)

    def cost(self, kernel: Kernel, storage: Storage, context: Context) -> Cost:
        return roofline(kernel, context.sizes.hint(kernel.cycles), storage, context)

    def flops_per_cycle(self, context: Context) -> float:
        """A core starts two multiply-adds of float32 vectors in a cycle."""
        return context.processor.vector_bytes
