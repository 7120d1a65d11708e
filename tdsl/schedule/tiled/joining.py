"""Whether a fusion pays: the cost model compares one kernel with the two that it would replace."""

from __future__ import annotations

import math
from dataclasses import replace

from tdsl.ir.specs import Memory, l1_bytes_of
from tdsl.ir.stages.program import Group
from tdsl.ir.stages.stage import Kind, Stage
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.attention import SCORES, is_attention, scores_of
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.fusion import Join
from tdsl.schedule.options import Schedule
from tdsl.schedule.tiled.geometry import geometry_of
from tdsl.schedule.tiled.placement import free_l1, intermediates, likely_home, with_homes
from tdsl.schedule.tiled.search import Search
from tdsl.schedule.tiled.tuning import TiledTuning


def count_readers(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Note how many stages use each buffer, which tells whether a fusion would keep it in L1."""
    for stage in stages:
        for each in {access.buffer for access in stage.accesses}:
            storage.users[each] = storage.users.get(each, 0) + 1
    return stages


def objection(join: Join, storage: Storage, context: Context) -> str | None:
    stage, members = join.stage, list(join.members)
    if stage.apart == SCORES:
        return SCORES
    if sum(map(is_attention, members)) > 1:
        return "each attention sweeps over keys of its own"
    if not join.narrows and stage.kind is Kind.MAP and len(join.consumer.members) == 1:
        return None
    if _keeps_cores_busy(join, storage, context):
        return None
    # A schedule's blocks are for the kernels that there are, and do not choose them.
    context = replace(context, schedule=Schedule(grid=context.schedule.grid))
    together = _seconds(join.kernel, storage, context)
    if together < math.inf and is_attention(stage) and scores_of(stage, [*join.producer.members]):
        return None
    apart = _seconds(join.producer, storage, context) + _seconds(join.consumer, storage, context)
    if together <= TiledTuning.of(context).as_fast * apart:
        return None
    if together == math.inf:
        return "they do not fit L1 together"
    ratio = f"by the cost model, one kernel would take {together / apart:.1f} times as long"
    for product, shared in join.members.items():
        if (found := find_contraction(product)) and not {*found.rows, *found.columns} <= {*shared}:
            return f"{product.name} is better multicast over the whole grid; {ratio}"
    return f"they share too little to keep the cores busy; {ratio}" if join.narrows else ratio


def _keeps_cores_busy(join: Join, storage: Storage, context: Context) -> bool:
    """Stages without products, such as a softmax's, gain from sharing rows if there are enough.

    That shows only once all of them have joined, so the cost of each step would mislead.
    """
    tuning = TiledTuning.of(context)
    for stage, shared in join.members.items():
        geometry = geometry_of(stage, storage)
        if geometry.contraction or stage.parts[0].is_product or is_attention(stage):
            return False
        units, alone, tiles = map(
            geometry.tiles_over, (shared, stage.axes, (*stage.axes, *stage.serial))
        )
        is_starved = min(alone, context.device.cores) >= tuning.most_idle * units
        if is_starved and tiles > tuning.few_tiles * units:
            return False
    return True


def _seconds(group: Group, storage: Storage, context: Context) -> float:
    used = [{access.buffer for access in stage.accesses} for stage in group.members]
    local = {x for x in set().union(*used) if sum(x in each for each in used) == storage.users[x]}
    group = replace(group, local=frozenset(local - storage.visible))
    room = free_l1(storage, context)
    homes = {x: likely_home(x, room, storage, context) for x in intermediates(group, storage)}
    while True:
        sizes = {x: l1_bytes_of(spec, context.device) for x, spec in homes.items()}
        search = Search(group, with_homes(storage, homes).copy(), context)
        if best := search.best(room - sum(sizes.values())):
            return best.seconds
        if not any(sizes.values()):
            return math.inf
        largest = max(sizes, key=sizes.__getitem__)
        homes[largest] = replace(homes[largest], memory=Memory())
