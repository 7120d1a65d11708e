"""The one list of passes, from a traced graph to assembly."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tdsl.codegen.functions import emit_functions
from tdsl.codegen.machine import assembly
from tdsl.ir.graph.nodes import Graph
from tdsl.ir.graph.text import format_graph
from tdsl.ir.graph.verify import verify
from tdsl.ir.loops.statements import LoopProgram
from tdsl.ir.loops.text import format_loops
from tdsl.ir.records import record
from tdsl.passes.formats import insert_conversions
from tdsl.passes.infer import infer_shapes
from tdsl.passes.legalize import legalize_broadcasts
from tdsl.passes.promote import promote_types
from tdsl.passes.simplify import simplify_graph
from tdsl.schedule.context import Context
from tdsl.schedule.fusion import fuse
from tdsl.schedule.lowering import lower
from tdsl.schedule.plan import plan_kernels
from tdsl.schedule.text import format_fused, format_plan

verify_graphs = False  # the tests switch this on


@record
class Pass:
    """Both functions take the IR and the Context."""

    stage: str  # the name of what it makes
    run: Callable[[Any, Context], Any]
    format: Callable[[Any, Context], str] = lambda text, context: text


def _graph_pass(stage: str, *rewrites: Callable[..., Graph]) -> Pass:
    def run(graph: Graph, context: Context) -> Graph:
        for rewrite in rewrites:
            graph = rewrite(graph, context.sizes)
        if verify_graphs:
            verify(graph, stage)
        return graph

    return Pass(stage, run, lambda graph, context: format_graph(graph, context.sizes))


def _emit(loops: LoopProgram, context: Context) -> str:
    if context.device.kind != "gpu":
        return emit_functions(loops.functions, context.processor)
    from tdsl.codegen.nvptx import emit_kernels

    return emit_kernels(loops.functions, context.processor)


PASSES = (
    _graph_pass("traced"),
    _graph_pass("inferred", infer_shapes),
    _graph_pass("promoted", promote_types),
    _graph_pass("legalized", legalize_broadcasts, simplify_graph, insert_conversions),
    Pass("fused", fuse, format_fused),
    Pass("scheduled", plan_kernels, format_plan),
    Pass("loops", lower, lambda loops, context: format_loops(loops)),
    Pass("llvm", _emit),
    Pass("asm", lambda text, context: assembly(text, context.processor)),
)
STAGES = tuple(each.stage for each in PASSES)


class Compilation:
    """One graph on its way through the passes, each of which runs when it is first needed."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph = graph
        self._reached: list[tuple[Any, Context]] = [(graph, context)]

    @property
    def passes_done(self) -> int:
        return len(self._reached) - 1

    def after(self, stage: str) -> tuple[Any, Context]:
        """The IR of a stage, and the context with the guards made up to there."""
        if stage not in STAGES:
            raise ValueError(f"there is no stage {stage!r}; choose from {', '.join(STAGES)}")
        for each in PASSES[self.passes_done : STAGES.index(stage) + 1]:
            ir, context = self._reached[-1]
            # A copy, so that a pass that is interrupted leaves nothing behind.
            context = replace(context, sizes=context.sizes.copy())
            self._reached.append((each.run(ir, context), context))
        return self._reached[STAGES.index(stage) + 1]

    def text(self, stage: str) -> str:
        ir, context = self.after(stage)
        return PASSES[STAGES.index(stage)].format(ir, context)
