"""Reusing buffers inside and between kernels."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tdsl.ir.expr.algebra import read
from tdsl.ir.expr.expression import TRUE, Expr
from tdsl.ir.stages.program import Fused, Refusal
from tdsl.ir.stages.stage import Kind, Part, Stage, extent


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
    return _renamed(fused, dict.fromkeys(fused.stages, successors), successors)


def read_through_copies(fused: Fused) -> Fused:
    """Once a temporary is copied whole into an argument, let its later readers go there."""
    storage, stages = fused.storage, fused.stages
    last_writer = {each: stage for stage in stages for each in stage.written}
    kept, homes, names = storage.visible, dict[Expr, Expr](), {}
    groups = []
    for group in fused.groups:
        local = set(group.local)
        for stage in group.members:
            names[stage] = homes
            (target, *_), (value, *_) = stage.targets, stage.values
            if (
                stage.kind is Kind.SCATTER
                and not group.routine
                and value.op == "read"
                and last_writer.get(value.buffer) in group.members
                and last_writer[value.buffer].kind is not Kind.SCATTER
                and last_writer[target.buffer] is stage
                and target.buffer in storage.arguments
                and value.buffer not in kept
                and value.buffer not in local
                and storage.layouts[value.buffer] == storage.layouts[target.buffer]
                and stage.parts
                == (Part((read(target.buffer, stage.axes),), (read(value.buffer, stage.axes),)),)
                and tuple(map(extent, stage.axes)) == storage.layouts[target.buffer].shape
            ):
                homes = homes | {value.buffer: target.buffer}
                local.add(value.buffer)
        groups.append(replace(group, local=frozenset(local)))
    return _renamed(replace(fused, groups=groups), names, ()) if homes else fused


def _renamed(fused: Fused, names: dict[Stage, dict[Expr, Expr]], gone: Collection[Expr]) -> Fused:
    stages = {}
    for stage, new in names.items():
        stages[stage] = stage.renamed(
            {a.buffer: new[a.buffer] for a in stage.accesses if a.buffer in new}
        )
    groups = [
        replace(
            group,
            members={stages[stage]: axes for stage, axes in group.members.items()},
            refusals=tuple(
                Refusal(stages[r.stage], stages[r.producer], r.reason) for r in group.refusals
            ),
            local=group.local.difference(gone),
        )
        for group in fused.groups
    ]
    return replace(fused, groups=groups)
