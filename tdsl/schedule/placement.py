"""Where the buffers of fused stages live: in a tile's scratch, or in memory of the program's."""

from __future__ import annotations

from dataclasses import dataclass, field

from tdsl.ir.expr.expression import TRUE, Expr
from tdsl.schedule.stages import Stage, Storage

# For each stage of a kernel, its own axis for each axis of the kernel's grid.
Members = dict[Stage, tuple[Expr, ...]]


@dataclass(eq=False)
class Group:
    """The stages of one kernel, in order."""

    members: Members
    # Why it did not join its producers: its own stage, one of the producer's, and the reason.
    refusals: list[tuple[Stage, Stage, str]] = field(default_factory=list)
    local: set[Expr] = field(default_factory=set)  # buffers that no other kernel sees


def _visible(storage: Storage) -> set[Expr]:
    return {*storage.arguments, *storage.constants, *storage.checks, *dict(storage.results)}


def place_buffers(groups: list[Group], storage: Storage) -> None:
    users: dict[Expr, set[Group]] = {}
    for group in groups:
        for stage in group.members:
            for access in (*stage.reads, *stage.targets):
                users.setdefault(access.args[0], set()).add(group)
    visible = _visible(storage)
    for group in groups:
        written = (each for stage in group.members for each in stage.written)
        group.local = {each for each in written if len(users[each]) == 1 and each not in visible}


def overwrite_dying_buffers(groups: list[Group], storage: Storage) -> None:
    """Let a map write over a buffer that it is the last to read, element for element.

    Tiles then hold more rows in the same cache, and a temporary can live in the result.
    """
    last_user = {
        access.args[0]: stage
        for group in groups
        for stage in group.members
        for access in (*stage.reads, *stage.targets)
    }
    kept = _visible(storage)
    successors: dict[Expr, Expr] = {}
    for group in groups:
        written = {each for stage in group.members for each in stage.written}
        for stage in (each for each in group.members if each.kind == "map"):
            target, _, *indices = stage.targets[0].args
            for source in dict.fromkeys(each.args[0] for each in stage.reads):
                # Another stage of this kernel might be reading it for some other tile.
                readers = group.members if source not in written else [stage]
                reads = {a for each in readers for a in each.reads if a.args[0] is source}
                if (
                    last_user[source] is stage
                    and source not in kept
                    and (source in group.local) == (target in group.local)
                    and source.dtype is target.dtype
                    and storage.layouts[source] == storage.layouts[target]
                    and sum(any(a in each.reads for a in reads) for each in readers) == 1
                    and all(a.op == "read" and a.args[1:] == (TRUE, *indices) for a in reads)
                ):
                    successors[source] = target
                    break
    # A whole chain takes the name of its last buffer, which may be a result.
    for source in reversed(successors):
        successors[source] = successors.get(successors[source], successors[source])
    stages = {stage: _renamed(stage, successors) for group in groups for stage in group.members}
    for group in groups:
        group.local -= successors.keys()
        group.members = {stages[stage]: axes for stage, axes in group.members.items()}
        group.refusals = [(stages[own], stages[other], why) for own, other, why in group.refusals]


def _renamed(stage: Stage, names: dict[Expr, Expr]) -> Stage:
    used = (access.args[0] for access in (*stage.reads, *stage.targets))
    changed = {each: names[each] for each in used if each in names}
    return stage.substitute(changed) if changed else stage
