"""Fusion by placement: stages that agree on their parallel axes share a kernel's tiles."""

from __future__ import annotations

from tdsl.ir.expr.algebra import all_of, minimum
from tdsl.ir.expr.expression import ONE, TRUE, Expr
from tdsl.ir.expr.index import linear
from tdsl.ir.graph.nodes import Graph
from tdsl.ir.records import record
from tdsl.passes.infer import infer_shapes
from tdsl.passes.simplify import expand_composites
from tdsl.schedule import reshaping
from tdsl.schedule.axes import stride
from tdsl.schedule.context import SMALL_WORK, Context, gpu_rules, tiled_rules
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.options import cut_nodes
from tdsl.schedule.placement import Group, Members, overwrite_dying_buffers, place_buffers
from tdsl.schedule.stages import Stage, Storage, extent, volume
from tdsl.schedule.staging import build_stages
from tdsl.schedule.weights import pack_constants

_MOST_STAGES = 24
_STRIP_COLUMNS = 64  # the narrowest useful tile across the rows of an array
_THIN = 256  # a contraction with a side this short is limited by memory, not arithmetic


@record(eq=False)
class Fused:
    name: str
    groups: list[Group]
    storage: Storage


def fuse(graph: Graph, context: Context) -> Fused:
    known = len(context.sizes.replacements)
    is_tiled = context.device.kind == "tiled"
    (tiled_rules().fix_extents if is_tiled else reshaping.specialize_short_axes)(graph, context)
    if len(context.sizes.replacements) > known:
        graph = infer_shapes(graph, context.sizes)
    graph = expand_composites(graph, context.sizes)
    stages, storage = build_stages(graph, context, cut_nodes(graph, context.schedule))
    if is_tiled:
        tiled_rules().store_pages(stages, storage, graph, context)
    stages = reshaping.merge_siblings(stages)
    stages = reshaping.gather_operands(stages, storage)
    if context.device.kind == "host":
        stages = reshaping.mirror_symmetric(stages, storage, context)
        stages = pack_constants(stages, storage, context)
    stages = (tiled_rules() if is_tiled else reshaping).split_long_reductions(
        stages, storage, context
    )
    if context.device.kind == "gpu":
        stages = gpu_rules().split_long_scans(stages, storage, context)
    groups = _Grouping(storage, context).run(stages)
    place_buffers(groups, storage)
    if context.device.kind == "host":
        overwrite_dying_buffers(groups, storage)
    return Fused(graph.name, groups, storage)


class _Grouping:
    def __init__(self, storage: Storage, context: Context) -> None:
        self.storage, self.context = storage, context
        self.order: dict[Group, int] = {}
        self.writers: dict[Expr, Stage] = {}
        self.groups: dict[Stage, Group] = {}
        self.awaited: set[Group] = set()  # read by a later kernel, so unable to move past it
        self.barrier = -1  # memory is overwritten in place here, so nothing moves across

    def run(self, stages: list[Stage]) -> list[Group]:
        for position, stage in enumerate(stages):
            self._add(stage, position)
            if stage.kind == "scatter":
                self.barrier = position
        return sorted(self.order, key=self.order.__getitem__)

    def _add(self, stage: Stage, position: int) -> None:
        writers = (self.writers.get(each.args[0]) for each in stage.reads)
        producers = list({self.groups[each]: None for each in writers if each is not None})
        producers.sort(key=self.order.__getitem__, reverse=True)
        group = Group({stage: stage.axes})
        for producer in producers:
            joined = self._join(group, stage, producer, latest=producer is producers[0])
            if isinstance(joined, str):
                group.refusals.append((stage, next(iter(producer.members)), joined))
                self.awaited.add(producer)
                continue
            group.members, group.refusals = joined, producer.refusals + group.refusals
            place = self.order.pop(producer)
            if producer in self.awaited:
                position = place
                self.awaited.add(group)
        self.order[group] = position
        self.groups |= dict.fromkeys(group.members, group)
        self.writers |= dict.fromkeys(stage.written, stage)

    def _join(self, group: Group, stage: Stage, producer: Group, latest: bool) -> Members | str:
        """The members of one kernel for both groups, or the reason why there is none."""
        if stage.kind == "scatter" or self.order[producer] <= self.barrier:
            return "an update in place comes between them"
        if stage.apart and self.context.device.kind == "host":
            return stage.apart
        cut = (each.args[0] for each in stage.reads if each.args[0] in self.storage.cuts)
        if any(self.writers.get(each) in producer.members for each in cut):
            return "the schedule cuts between them"
        if producer in self.awaited and not latest:
            return "another kernel has to run between them"
        if len(group.members) + len(producer.members) > _MOST_STAGES:
            return "the kernel is large enough"
        agreed = self._agreed_axes(stage, producer)
        slots = [(k, agreed[a]) for k, a in enumerate(group.members[stage]) if a in agreed]
        members = {
            **{each: tuple(axes[k] for _, k in slots) for each, axes in producer.members.items()},
            **{each: tuple(axes[k] for k, _ in slots) for each, axes in group.members.items()},
        }
        if self.context.device.kind == "gpu":
            return gpu_rules().objection(members, self.storage, self.context) or members
        if all(len(slots) == len(next(iter(g.members.values()))) for g in (group, producer)):
            return members
        if self.context.device.kind == "tiled":
            return tiled_rules().objection(members, self.storage, self.context) or members
        return self._objection(members, producer) or members

    def _agreed_axes(self, stage: Stage, producer: Group) -> dict[Expr, int]:
        """The axes along which `stage` reads just its own position, and their grid slots."""
        seen: dict[int, set[Expr | None]] = {}
        for access in stage.reads:
            writer = self.writers.get(access.args[0])
            if writer is None or writer not in producer.members:
                continue
            for slot, shared in enumerate(producer.members[writer]):
                target = writer.targets[writer.written.index(access.args[0])]
                at = access.args[target.args.index(shared)] if access.op == "read" else None
                same = at in stage.axes and extent(at) is extent(shared)
                seen.setdefault(slot, set()).add(at if same else None)
        only = {slot: found.pop() for slot, found in seen.items() if len(found) == 1}
        return {at: slot for slot, at in only.items() if at is not None}

    def _objection(self, members: Members, producer: Group) -> str | None:
        """Why it would not pay to share so few axes."""
        sizes = self.context.sizes
        work = linear((1, stage.points) for stage in members)
        grid = volume(next(iter(members.values())))
        needs = {"they share too little to keep the cores busy": grid >= reshaping.FEWEST_UNITS}
        for stage, shared in members.items():
            if (efficient := self._keeps_reuse(stage, shared)) is not None:
                needs[f"the tiles of {stage.name} would lose too much reuse"] = efficient
            elif self._cuts_rows(stage, shared):
                # The tile is a strip of columns. That only pays if it stays in the cache.
                strip = stage.points * _STRIP_COLUMNS * stage.values[0].dtype.bytes
                saved = linear((1, each.points) for each in producer.members)
                needs[f"a strip of {stage.name} would be too long or save too little"] = (
                    (strip <= grid * self.context.device.l1_bytes)
                    & (grid >= reshaping.FEWEST_UNITS * _STRIP_COLUMNS)
                    & (4 * saved >= stage.points)
                )
        if sizes.decide((work < 16 * SMALL_WORK) | all_of(needs.values())):
            return None
        return next(reason for reason, holds in needs.items() if not sizes.hint(holds))

    def _cuts_rows(self, stage: Stage, shared: tuple[Expr, ...]) -> bool:
        """Whether a tile would hold pieces of many rows of what the stage streams through."""
        private = [each for each in (*stage.axes, *stage.serial) if each not in shared]
        whole = [a for a in (*stage.reads, *stage.targets) if not a.free.isdisjoint(private)]
        return any(stride(a, each) is ONE for a in self.storage.flatten(whole) for each in shared)

    def _keeps_reuse(self, stage: Stage, shared: tuple[Expr, ...]) -> Expr | None:
        """For a contraction, the condition under which its tiles stay efficient."""
        found = find_contraction(stage)
        if found is None:
            return None
        cut = [not set(side).isdisjoint(shared) for side in (found.rows, found.columns)]
        if cut[0] == cut[1]:
            return TRUE
        whole = found.columns if cut[0] else found.rows
        depth, width = volume(stage.serial), volume(whole)
        # Every tile streams all of the other operand.
        cached = depth * width * stage.values[0].dtype.bytes <= self.context.device.l1_bytes // 8
        short = minimum(depth, width)
        return cached | ((short <= _THIN) & (volume(shared) >= short))
