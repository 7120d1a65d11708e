"""The one list of passes, from a traced graph to assembly."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from tdsl.codegen.machine import assembly
from tdsl.ir.errors import OptionError
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Graph
from tdsl.ir.graph.regions import all_nodes
from tdsl.ir.graph.text import format_graph
from tdsl.ir.graph.verify import verify
from tdsl.ir.loops.statements import LoopProgram
from tdsl.ir.loops.text import format_loops
from tdsl.ir.loops.verify import verify_loops
from tdsl.ir.records import record
from tdsl.ir.stages.program import Fused, Staged
from tdsl.ir.stages.steps import map_blocks
from tdsl.ir.stages.text import format_fused, format_staged
from tdsl.ir.stages.verify import verify_stages
from tdsl.passes.formats import insert_conversions
from tdsl.passes.infer import infer_shapes
from tdsl.passes.legalize import legalize_broadcasts
from tdsl.passes.promote import promote_types
from tdsl.passes.simplify import simplify_graph
from tdsl.schedule.context import Context
from tdsl.schedule.control.lifting import lift_loops
from tdsl.schedule.control.placing import place_loops
from tdsl.schedule.control.regions import build_stages
from tdsl.schedule.fusion import group_stages
from tdsl.schedule.lowering import lower
from tdsl.schedule.plan import Plan
from tdsl.schedule.target import StagePass, Target
from tdsl.schedule.targets import target_for
from tdsl.schedule.text import format_driver

verify_passes = False  # the tests switch this on

# The passes that every target has and that the inspector shows: `Program.stages`.
STAGES = (
    *("traced", "inferred", "promoted", "legalized"),
    *("fused", "scheduled", "loops", "llvm", "asm"),
)


@record
class Pass:
    """`run` and `format` take the IR and the Context; `verify` also takes the name."""

    name: str
    run: Callable[[Any, Context], Any]
    format: Callable[[Any, Context], str] = lambda text, context: text
    verify: Callable[[Any, Context, str], None] = lambda ir, context, name: None


@cache
def passes_for(target: Target) -> dict[str, Pass]:
    """By name, in order."""

    def specialize(graph: Graph, context: Context) -> Graph:
        context.sizes.estimates = True  # from here on, sizes only decide what is fastest
        known = len(context.sizes.replacements)
        target.specialize(graph, context)
        is_changed = len(context.sizes.replacements) > known
        return infer_shapes(graph, context.sizes) if is_changed else graph

    def group(staged: Staged, context: Context) -> Fused:
        return group_stages(staged, target.objection, context)

    def format_plan(plan: Plan, context: Context) -> str:
        return target.format_plan(plan, context) + format_driver(plan)

    passes = (
        _graph_pass("traced"),
        _graph_pass("inferred", infer_shapes),
        _graph_pass("promoted", promote_types, _split_complex),
        _graph_pass("legalized", legalize_broadcasts, simplify_graph, insert_conversions),
        Pass("specialized", specialize, _format_graph),
        Pass("expanded", target.expand, _format_graph),
        Pass("staged", build_stages, _format_staged, _verify_stages),
        Pass("lifted", lift_loops, _format_staged, _verify_stages),
        Pass("placed", place_loops, _format_staged, _verify_stages),
        *(_stage_pass(each, is_whole=True) for each in target.program_passes),
        *map(_stage_pass, target.stage_passes),
        Pass("grouped", group, _format_fused, _verify_stages),
        Pass("fused", target.reuse_buffers, _format_fused, _verify_stages),
        Pass("scheduled", target.plan, format_plan),
        Pass("loops", lower, lambda loops, context: format_loops(loops), _verify_loops),
        Pass("llvm", target.emit),
        Pass("asm", lambda text, context: assembly(text, context.processor)),
    )
    return {each.name: each for each in passes}


def _split_complex(graph: Graph, sizes: Sizes) -> Graph:
    if not any(node.dtype.is_complex for node in all_nodes(graph.nodes)):
        return graph
    from tdsl.passes.complex import split_complex  # few programs need it

    return split_complex(graph)


def _graph_pass(name: str, *rewrites: Callable[[Graph, Sizes], Graph]) -> Pass:
    def run(graph: Graph, context: Context) -> Graph:
        for rewrite in rewrites:
            graph = rewrite(graph, context.sizes)
        return graph

    return Pass(name, run, _format_graph, lambda graph, _, name: verify(graph, name))


def _stage_pass(rewrite: StagePass, is_whole: bool = False) -> Pass:
    def run(staged: Staged, context: Context) -> Staged:
        storage = staged.storage.copy()

        def change(stages: list[Any]) -> list[Any]:
            return rewrite(stages, storage, context)

        steps = change(staged.stages) if is_whole else map_blocks(staged.stages, change)
        return replace(staged, stages=steps, storage=storage)

    return Pass(rewrite.__name__, run, _format_staged, _verify_stages)


def _format_graph(graph: Graph, context: Context) -> str:
    return format_graph(graph, context.sizes)


def _format_staged(staged: Staged, context: Context) -> str:
    return format_staged(staged, context.sizes)


def _format_fused(fused: Fused, context: Context) -> str:
    return format_fused(fused, context.sizes)


def _verify_stages(staged: Any, context: Context, name: str) -> None:
    verify_stages(staged, name)


def _verify_loops(loops: LoopProgram, context: Context, name: str) -> None:
    verify_loops(loops, [each for each in context.sizes.hints if not each.is_dynamic])


class Compilation:
    """One graph on its way through the passes, each of which runs when it is first needed."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.passes = graph, passes_for(target_for(context.device))
        self._start = graph, context
        self._reached: dict[str, tuple[Any, Context]] = {}

    @property
    def passes_done(self) -> int:
        """Of those in STAGES."""
        return sum(name in self._reached for name in STAGES)

    def after(self, name: str) -> tuple[Any, Context]:
        """The IR that a pass makes, and the context with the guards made up to there."""
        if name not in self.passes:
            raise OptionError(f"there is no stage {name!r}; choose from {', '.join(self.passes)}")
        for each in list(self.passes.values())[len(self._reached) :]:
            if name in self._reached:
                break
            ir, context = next(reversed(self._reached.values()), self._start)
            # A copy, so that a pass that is interrupted leaves nothing behind.
            context = replace(context, sizes=context.sizes.copy())
            ir = each.run(ir, context)
            if verify_passes:
                each.verify(ir, context, each.name)
            self._reached[each.name] = ir, context
        return self._reached[name]

    def text(self, name: str) -> str:
        ir, context = self.after(name)
        return self.passes[name].format(ir, context)
