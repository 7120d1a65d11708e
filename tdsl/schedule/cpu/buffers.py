"""Reusing buffers inside and between kernels."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.expr.expression import TRUE, Expr
from tdsl.ir.stages.program import Fused, Group, Refusal
from tdsl.ir.stages.stage import Kind, Stage


def overwrite_dying_buffers(fused: Fused) -> Fused:
    """Let a map write over a buffer that it is the last to read, element for element.

    Tiles then hold more rows in the same cache, and a temporary can live in the result.
    """
    storage, kept = fused.storage, fused.storage.visible
    last_user = {access.buffer: stage for stage in fused.stages for access in stage.accesses}
    successors: dict[Expr, Expr] = {}
    for group in (each for each in fused.groups if not each.routine):
        written = {each for stage in group.members for each in stage.written}
        for stage in (each for each in group.members if each.kind is Kind.MAP):
            target, indices = stage.written[0], stage.targets[0].indices
            for source in dict.fromkeys(each.buffer for each in stage.reads):
                # Another stage of this kernel might be reading it for some other tile.
                readers = group.members if source not in written else [stage]
                reads = {a for each in readers for a in each.reads if a.buffer is source}
                if (
                    last_user[source] is stage
                    and source not in kept
                    and (source in group.local) == (target in group.local)
                    and source.dtype is target.dtype
                    and storage.layouts[source] == storage.layouts[target]
                    and sum(any(a in each.reads for a in reads) for each in readers) == 1
                    and all(
                        a.op == "read" and a.mask is TRUE and a.indices == indices for a in reads
                    )
                ):
                    successors[source] = target
                    break
    # A whole chain takes the name of its last buffer, which may be a result.
    for source in reversed(successors):
        successors[source] = successors.get(successors[source], successors[source])
    stages = {stage: _renamed(stage, successors) for stage in fused.stages}
    groups = [
        Group(
            {stages[stage]: axes for stage, axes in group.members.items()},
            tuple(Refusal(stages[r.stage], stages[r.producer], r.reason) for r in group.refusals),
            group.local.difference(successors),
            group.routine,
        )
        for group in fused.groups
    ]
    return replace(fused, groups=groups)


def _renamed(stage: Stage, names: dict[Expr, Expr]) -> Stage:
    used = {access.buffer for access in stage.accesses}
    return stage.renamed({each: names[each] for each in used if each in names})
