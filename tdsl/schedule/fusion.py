"""Fusion: stages that agree on their parallel axes share a kernel's tiles.

This module knows what is legal. Whether a legal join pays is for the target to say.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeAlias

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
from tdsl.schedule.slots import agreed_slots, keeps_updates_apart

_UPDATE = "an update in place comes between them"


@record
class Join:
    """A legal way for `stage`, and the stages that it has joined so far, to join `producer`."""

    stage: Stage
    producer: Group
    kernel: Group  # that it would make
    consumer: Group  # that `stage` is in so far
    narrows: bool  # whether its grid has fewer axes than one of the two had

    @property
    def members(self) -> Members:
        return self.kernel.members

    @property
    def work(self) -> Expr:
        return index.linear((1, stage.points) for stage in self.members)


Objection: TypeAlias = Callable[[Join, Storage, Context], str | None]


def first_unmet(needs: dict[str, Expr], unless: Expr, sizes: Sizes) -> str | None:
    """The reason beside the first condition that fails. One guard covers them all."""
    if sizes.prefer(unless | all_of(needs.values())):
        return None
    return next(reason for reason, holds in needs.items() if not sizes.hint(sizes.planned(holds)))


def group_stages(staged: Staged, objection: Objection, context: Context) -> Fused:
    """Nothing fuses across control flow."""
    storage, groups = staged.storage.copy(), []
    storage.pinned |= shared_by_blocks(staged.stages)

    def numbered(new: list[Group]) -> range:
        groups.extend(new)
        return range(len(groups) - len(new), len(groups))

    def group_run(stages: list[Stage]) -> range:
        return numbered(_group_block(stages, storage, objection, context))

    def group_routine(routine: Routine) -> range:
        return numbered([Group(dict.fromkeys(stages_in([routine]), ()), routine=routine)])

    steps = tuple(map_blocks(staged.stages, group_run, group_routine))
    return Fused(staged.name, groups, storage, steps, staged.verdicts)


def pin_shared_buffers(steps: list[Any], storage: Storage, context: Context) -> list[Any]:
    """So that a pass over one run of stages knows which buffers the others use."""
    storage.pinned |= shared_by_blocks(steps)
    return steps


def shared_by_blocks(steps: list[Step]) -> set[Expr]:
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


def _group_block(
    stages: list[Stage], storage: Storage, objection: Objection, context: Context
) -> list[Group]:
    """The kernels for stages that run in a row."""
    # A local buffer is written once, and has the axes of its stage.
    never_local = storage.visible.union(
        each.buffer
        for stage in stages
        for each in stage.targets
        if stage.kind is Kind.SCATTER or any(at.op == "sum" for at in each.indices)
    )
    no_halo = set(never_local)
    while True:
        grouping = _Grouping(no_halo, storage, objection, context)
        dependences = find_dependences(stages, storage)
        for position, stage in enumerate(stages):
            grouping.add(stage, next(dependences), position)
        groups = sorted(grouping.order, key=grouping.order.__getitem__)
        used = {g: {a.buffer for stage in g.members for a in stage.accesses} for g in groups}
        kernels = Counter(each for buffers in used.values() for each in buffers)
        in_memory = never_local.union(each for each, count in kernels.items() if count > 1)
        if not any(_overlaps_in(group, in_memory) for group in groups):
            return [replace(group, local=frozenset(used[group] - in_memory)) for group in groups]
        no_halo |= in_memory  # halos were granted in the hope that all the readers would follow


def _overlaps_in(group: Group, in_memory: set[Expr]) -> bool:
    """Whether two tiles would write the same element of memory."""
    return any(any(group.halos(s)) for s in group.members if not in_memory.isdisjoint(s.written))


class _Grouping:
    """Each stage in turn pulls its producers' kernels down to it, or moves up into the last."""

    def __init__(
        self, no_halo: set[Expr], storage: Storage, objection: Objection, context: Context
    ) -> None:
        self.no_halo, self.storage = no_halo, storage
        self.objection, self.context = objection, context
        self.order: dict[Group, int] = {}
        self.groups: dict[Stage, Group] = {}
        self.awaited: set[Group] = set()  # a later kernel depends on it, so it cannot move down

    def add(self, stage: Stage, dependences: Dependences, position: int) -> None:
        # An update also gains from sharing tiles with what has just read the old values.
        readers = (each for each in dependences.hazards if stage.written[0] not in each.written)
        writers = {self.groups[each] for each in dependences.writers.values()}
        producers = sorted(
            writers.union(map(self.groups.__getitem__, readers)), key=self.order.__getitem__
        )
        earlier = [*producers, *(self.groups[each] for each in dependences.hazards)]
        latest = max(earlier, key=self.order.__getitem__, default=None)
        group, is_awaited = Group({stage: stage.axes}), False
        for producer in reversed(producers):
            joined = self._join(group, stage, producer, producer in writers, producer is latest)
            if isinstance(joined, str):
                if producer in writers:
                    refusal = Refusal(stage, next(iter(producer.members)), joined)
                    group = Group(group.members, (*group.refusals, refusal))
                continue
            group = Group(joined.members, producer.refusals + group.refusals)
            place = self.order.pop(producer)
            if producer in self.awaited:
                position, is_awaited = place, True
        self.order[group] = position
        self.groups |= dict.fromkeys(group.members, group)
        self.awaited.update(earlier, [group] if is_awaited else [])

    def _temporaries_of(self, group: Group) -> int:
        """How many it reads that are as large as its result. They live until it runs."""
        layouts, written = self.storage.layouts, [x for s in group.members for x in s.written]
        read = {each.buffer for stage in group.members for each in stage.reads}
        others = read.difference(written, self.storage.visible)
        return sum(layouts[each].size is layouts[written[-1]].size for each in others)

    def _join(
        self, group: Group, stage: Stage, producer: Group, is_read: bool, latest: bool
    ) -> Group | str:
        """One kernel for both groups, or the reason why there is none."""
        tuning, stages = self.context.tuning, [*producer.members, *group.members]
        updates = [each for each in stages if each.kind is Kind.SCATTER]
        if updates and not (tuning.fuses_updates and self.context.schedule.fuse):
            return _UPDATE
        if updates and any(x in self.storage.checks for each in stages for x in each.written):
            return "a check has to pass before the update"
        cuts = self.storage.cuts.intersection(each.buffer for each in stage.reads)
        if any(not cuts.isdisjoint(each.written) for each in producer.members):
            is_sent = not cuts.isdisjoint(self.storage.exchanged)
            return "the chips exchange it" if is_sent else "the schedule cuts between them"
        if producer in self.awaited and not latest:
            return "another kernel has to run between them"
        if not latest and self._temporaries_of(producer) > tuning.most_held:
            return "it would keep too many temporaries alive"
        if len(stages) > tuning.most_stages:
            return "the kernel is large enough"
        slots = [
            slot
            for slot in agreed_slots(stage, group, producer)
            if all(keeps_updates_apart(slot, each) for each in updates)
        ]
        exact = [slot for slot in slots if len(set(map(extent, slot.values()))) == 1]
        options = [exact]
        if tuning.overlaps_tiles and len(exact) < len(slots):
            options.insert(0, slots)
        for option in options:
            kernel = Group({each: tuple(slot[each] for slot in option) for each in stages})
            narrows = len(option) < max(len(group.shared), len(producer.shared))
            # Many steps in place, each in a kernel of its own, can share their code.
            if narrows and (not is_read or any(each is not stage for each in updates)):
                reason: str | None = _UPDATE
            elif option is not exact and _overlaps_in(kernel, self.no_halo):
                continue
            else:
                join = Join(stage, producer, kernel, group, narrows)
                reason = self.objection(join, self.storage, self.context)
            if reason is None:
                return kernel
        return str(reason)
