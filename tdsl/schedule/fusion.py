"""Fusion: stages that agree on their parallel axes share a kernel's tiles.

This module knows what is legal. Whether a legal join pays is for the target to say.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeAlias

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import all_of
from tdsl.ir.expr.expression import Expr
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.records import record
from tdsl.ir.stages.dependences import Dependences, find_dependences
from tdsl.ir.stages.program import Fused, Group, Members, Refusal, Staged
from tdsl.ir.stages.stage import Kind, Stage, extent
from tdsl.ir.stages.steps import Routine, Step, expressions_of, map_blocks, stages_in, walk
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context


@record
class Join:
    """A legal way for `stage`, and the stages that it has joined so far, to join `producer`."""

    stage: Stage
    producer: Group
    members: Members  # of the kernel that it would make
    narrows: bool  # whether its grid has fewer axes than one of the two had

    @property
    def grid(self) -> tuple[Expr, ...]:
        return self.members[self.stage]

    @property
    def work(self) -> Expr:
        return index.linear((1, stage.points) for stage in self.members)


Objection: TypeAlias = Callable[[Join, Storage, Context], str | None]


def first_unmet(needs: dict[str, Expr], unless: Expr, sizes: Sizes) -> str | None:
    """The reason beside the first condition that fails. One guard covers them all."""
    if sizes.decide(unless | all_of(needs.values())):
        return None
    return next(reason for reason, holds in needs.items() if not sizes.hint(holds))


def group_stages(staged: Staged, objection: Objection, context: Context) -> Fused:
    """Nothing fuses across control flow."""
    storage, groups = staged.storage.copy(), []
    storage.pinned |= _shared_by_blocks(staged.stages)

    def numbered(new: list[Group]) -> range:
        groups.extend(new)
        return range(len(groups) - len(new), len(groups))

    def group_block(stages: list[Stage]) -> range:
        grouping, dependences = (
            _Grouping(storage, objection, context),
            find_dependences(stages, storage),
        )
        for position, stage in enumerate(stages):
            grouping.add(stage, next(dependences), position)
        return numbered(sorted(grouping.order, key=grouping.order.__getitem__))

    def group_routine(routine: Routine) -> range:
        return numbered([Group(dict.fromkeys(stages_in([routine]), ()), routine=routine)])

    steps = tuple(map_blocks(staged.stages, group_block, group_routine))
    return Fused(staged.name, _with_local_buffers(groups, storage), storage, steps, staged.verdicts)


def _shared_by_blocks(steps: list[Step]) -> set[Expr]:
    """The buffers that a routine or a condition uses, or several runs of stages do."""

    def buffers(steps: Iterable[Step]) -> set[Expr]:
        return {x for s in steps for e in expressions_of(s) for x in e.free if x.op == "buffer"}

    if all(isinstance(step, Stage) for step in steps):
        return set()
    blocks: Counter[Expr] = Counter()
    map_blocks(steps, lambda stages: blocks.update(buffers(stages)) or ())
    controls = [step for step in walk(steps) if not isinstance(step, Stage)]
    inside = walk(step for step in controls if isinstance(step, Routine))
    return {each for each, count in blocks.items() if count > 1} | buffers([*controls, *inside])


def _with_local_buffers(groups: list[Group], storage: Storage) -> list[Group]:
    used = [{a.buffer for stage in group.members for a in stage.accesses} for group in groups]
    kernels = Counter(each for buffers in used for each in buffers)
    private = {each for each, count in kernels.items() if count == 1} - storage.visible
    pairs = zip(groups, used, strict=True)
    return [replace(group, local=frozenset(buffers & private)) for group, buffers in pairs]


class _Grouping:
    """Each stage in turn pulls its producers' kernels down to it, or moves up into the last."""

    def __init__(self, storage: Storage, objection: Objection, context: Context) -> None:
        self.storage, self.objection, self.context = storage, objection, context
        self.order: dict[Group, int] = {}
        self.groups: dict[Stage, Group] = {}
        self.awaited: set[Group] = set()  # a later kernel depends on it, so it cannot move down

    def add(self, stage: Stage, dependences: Dependences, position: int) -> None:
        producers = list({self.groups[each]: None for each in dependences.writers.values()})
        producers.sort(key=self.order.__getitem__, reverse=True)
        self.awaited.update(self.groups[each] for each in dependences.hazards)
        group, is_awaited = Group({stage: stage.axes}), False
        for producer in producers:
            writers = {b: s for b, s in dependences.writers.items() if s in producer.members}
            joined = self._join(group, stage, producer, writers, latest=producer is producers[0])
            if isinstance(joined, str):
                refusal = Refusal(stage, next(iter(producer.members)), joined)
                group = Group(group.members, (*group.refusals, refusal))
                self.awaited.add(producer)
                continue
            group = Group(joined, producer.refusals + group.refusals)
            place = self.order.pop(producer)
            if producer in self.awaited:
                position, is_awaited = place, True
        self.order[group] = position
        self.groups |= dict.fromkeys(group.members, group)
        if is_awaited:
            self.awaited.add(group)

    def _join(
        self, group: Group, stage: Stage, producer: Group, writers: dict[Expr, Stage], latest: bool
    ) -> Members | str:
        """The members of one kernel for both groups, or the reason why there is none."""
        if any(each.kind is Kind.SCATTER for each in (stage, *producer.members)):
            return "an update in place comes between them"
        if not self.storage.cuts.isdisjoint(writers):
            return "the schedule cuts between them"
        if producer in self.awaited and not latest:
            return "another kernel has to run between them"
        if len(group.members) + len(producer.members) > self.context.tuning.most_stages:
            return "the kernel is large enough"
        agreed = _agreed_axes(stage, producer, writers)
        slots = [(k, agreed[a]) for k, a in enumerate(group.members[stage]) if a in agreed]
        members = {
            **{each: tuple(axes[k] for _, k in slots) for each, axes in producer.members.items()},
            **{each: tuple(axes[k] for k, _ in slots) for each, axes in group.members.items()},
        }
        narrows = len(slots) < max(len(group.shared), len(producer.shared))
        join = Join(stage, producer, members, narrows)
        return self.objection(join, self.storage, self.context) or members


def _agreed_axes(stage: Stage, producer: Group, writers: dict[Expr, Stage]) -> dict[Expr, int]:
    """The axes along which `stage` reads just its own position, and their slots in the grid."""
    seen: dict[int, set[Expr | None]] = {}
    for access in stage.reads:
        if (writer := writers.get(access.buffer)) is None:
            continue
        target = writer.targets[writer.written.index(access.buffer)]
        for slot, shared in enumerate(producer.members[writer]):
            at = access.indices[target.indices.index(shared)] if access.op == "read" else None
            same = at in stage.axes and extent(at) is extent(shared)
            seen.setdefault(slot, set()).add(at if same else None)
    only = {slot: found.pop() for slot, found in seen.items() if len(found) == 1}
    return {at: slot for slot, at in only.items() if at is not None}
