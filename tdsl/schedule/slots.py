"""Along which axes stages can share tiles, so that each tile needs nothing from another."""

from __future__ import annotations

from typing import TypeAlias

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.ir.stages.program import Group
from tdsl.ir.stages.stage import Kind, Stage, extent

# One axis of a kernel's grid, as each of the stages knows it.
Slot: TypeAlias = dict[Stage, Expr]


def agreed_slots(stage: Stage, group: Group, producer: Group) -> list[Slot]:
    """The slots of both groups along which `stage` needs only its own position, or a halo."""
    own: dict[Expr, list[Expr]] = {}
    for access in (*stage.inputs, *stage.targets):
        own.setdefault(access.buffer, []).append(access)
    links = [
        (access, other, theirs)
        for other in producer.members
        for theirs in (other.accesses if stage.kind is Kind.SCATTER else other.targets)
        for access in own.get(theirs.buffer, ())
        if theirs in other.targets or access in stage.targets
    ]
    agreed: dict[Expr, Slot] = {}
    for slot in _slots_of(producer):
        axes = {_follower(access, stage, theirs, slot[other]) for access, other, theirs in links}
        if len(axes) == 1 and (along := axes.pop()) is not None:
            agreed[along] = slot
    return [agreed[slot[stage]] | slot for slot in _slots_of(group) if slot[stage] in agreed]


def _slots_of(group: Group) -> list[Slot]:
    columns = zip(*group.members.values(), strict=True)
    return [dict(zip(group.members, axes, strict=True)) for axes in columns]


def _follower(access: Expr, stage: Stage, theirs: Expr, leader: Expr) -> Expr | None:
    """The axis of `stage` along which `access` stays within the halo of `theirs` along `leader`."""
    if access.op != "read" or theirs.op != "read":
        return None
    if leader in stage.axes and (
        access is stage.beside or _is_same_point(access, stage, theirs, leader)
    ):
        return leader
    for there, here in zip(theirs.indices, access.indices, strict=True):
        for along in here.free.intersection(stage.axes) if _is_spread(there, leader) else ():
            shift, halo = here - substitute(there, {leader: along}), extent(leader) - extent(along)
            if shift.is_constant and halo.is_constant and 0 <= shift.value <= halo.value:
                return along
    return None


def _is_same_point(access: Expr, stage: Stage, theirs: Expr, leader: Expr) -> bool:
    """Whether both have one index of several axes, as bands do; the stage's may be shorter."""
    own = {each.name: each for each in (*stage.axes, *stage.serial)}
    for there, here in zip(theirs.indices, access.indices, strict=True):
        names = {a: own.get(a.name, a) for a in there.free if a.op == "axis"}
        if len(names) > 1 and leader in names and here is substitute(there, names):
            lengths = [(extent(a), extent(b)) for a, b in names.items()]
            return all(a is b or (b.op == "minimum" and a in b.args) for a, b in lengths)
    return False


def _is_spread(position: Expr, along: Expr) -> bool:
    """Whether an index depends on one axis alone, and has another value at each point of it."""
    step = index.coefficient(position, along)
    others = position.free - {along}
    is_steady = step is not None and step.is_constant and step is not ZERO
    return is_steady and all(each.op == "symbol" for each in others)


def keeps_updates_apart(slot: Slot, update: Stage) -> bool:
    """Whether each tile has a slice of the updated buffer to itself, in all the stages."""
    (updated,) = update.written
    touches = [(a, slot[s]) for s in slot for a in s.accesses if a.buffer is updated]
    if len(touches) == sum(each.buffer is updated for each in update.accesses):
        return True  # a scatter's own points never conflict
    if any(access.op != "read" for access, _ in touches):
        return False
    own = slot[update]
    return any(
        _is_spread(position, own)
        and all(
            extent(along) is extent(own) and a.indices[k] is substitute(position, {own: along})
            for a, along in touches
        )
        for k, position in enumerate(update.targets[0].indices)
    )
