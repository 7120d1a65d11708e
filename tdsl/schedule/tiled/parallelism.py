"""Which axis of each stage a mesh shares out: a search over the whole program, by a rough cost.

Sharing out rows is data parallelism. Sharing out a product's columns, and the terms of the next
one, is tensor parallelism. A stage that is not shared out is computed whole by every chip.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis
from tdsl.ir.mesh import Mesh
from tdsl.ir.records import record
from tdsl.ir.specs import TILE, Home
from tdsl.ir.stages.stage import Kind, Stage
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.attention import SCORES, is_attention, scores_of
from tdsl.schedule.context import Context
from tdsl.schedule.rewriting import updated_buffers
from tdsl.schedule.tiled.arithmetic import APPROXIMATE, Arithmetic, element_bytes
from tdsl.schedule.tiled.chips import chip_among, exchange_seconds
from tdsl.schedule.tiled.costs import INTERLEAVED_DRAM
from tdsl.schedule.tiled.geometry import geometry_of, has_tile_layout, length_of
from tdsl.schedule.tiled.sweeps import busiest_share
from tdsl.schedule.tiled.tuning import TiledTuning

# The dimension along which a tensor is shared out, or None if each chip has it all.
Cut = int | None


@record
class Way:
    along: Expr | None  # the axis of the stage that is shared out
    cut: Cut  # of what it writes


def on_chip(stage: Stage, along: Expr | None, chips: int) -> Stage:
    """The stage over one chip's share of an axis. Its indices are still those of whole tensors."""
    if along is None:
        return stage
    length = length_of(along) // chips
    own = axis(along.name, length) if length > 1 else ZERO
    axes, serial = (
        tuple(own if a is along else a for a in each if a is not along or length > 1)
        for each in (stage.axes, stage.serial)
    )
    return stage.substitute({along: chip_among(chips) * length + own}, axes=axes, serial=serial)


def is_within(access: Expr, cut: int, storage: Storage, chips: int) -> bool:
    """Whether a chip reads only its own share of a tensor."""
    length = storage.layouts[access.buffer].shape[cut].value // chips
    position = access.indices[cut] - chip_among(chips) * length
    least, most = index.bounds(substitute(position, _narrowed(access.mask)))
    return bool(least >= 0 and most < length)


def _narrowed(mask: Expr) -> dict[Expr, Expr]:
    """The axes that a mask compares with a number, over just the positions where it holds."""
    if mask.op == "bitwise_and":
        return _narrowed(mask.args[0]) | _narrowed(mask.args[1])
    if mask.op == "less":
        left, right = mask.args
        if left.op == "axis" and right.is_constant:
            return {left: axis(left.name, right.value)}
        if right.op == "axis" and left.is_constant:
            return {right: left + 1 + axis(right.name, length_of(right) - left.value - 1)}
    return {}


def choose_ways(stages: list[Stage], storage: Storage, mesh: Mesh, context: Context) -> list[Way]:
    """A beam search. Its state is how the tensors that are still needed are cut."""
    costs, width = _Costs(stages, storage, mesh, context), TiledTuning.of(context).beam_width
    last_read = {each.buffer: k for k, stage in enumerate(stages) for each in stage.reads}
    beam: dict[frozenset[tuple[Expr, int]], tuple[float, list[Way]]] = {frozenset(): (0, [])}
    for number, stage in enumerate(stages):
        following: dict[frozenset[tuple[Expr, int]], tuple[float, list[Way]]] = {}
        product = scores_of(stage, stages) if is_attention(stage) else None
        for way in costs.ways(stage):
            spread = on_chip(stage, way.along, mesh.chips)
            own, within = costs.seconds(stage, spread, way), {}
            for state, (seconds, ways) in beam.items():
                cuts = dict(state)
                if product and ways[stages.index(product)].along is not _twin(way, stage, product):
                    continue
                for access in spread.reads:
                    if (cut := cuts.get(access.buffer)) is None:
                        continue
                    if (access, cut) not in within:
                        within[access, cut] = is_within(access, cut, storage, mesh.chips)
                    if not within[access, cut]:
                        seconds += costs.collective(costs.size(access.buffer) / mesh.chips)
                        del cuts[access.buffer]
                cuts |= {} if way.cut is None else dict.fromkeys(stage.written, way.cut)
                new = frozenset(x for x in cuts.items() if last_read.get(x[0], -1) > number)
                if new not in following or seconds + own < following[new][0]:
                    following[new] = seconds + own, [*ways, way]
        beam = dict(sorted(following.items(), key=lambda each: each[1][0])[:width])
    return next(iter(beam.values()))[1]


def _twin(way: Way, attention: Stage, product: Stage) -> Expr | None:
    """The axis of its scores that goes with an attention stage's."""
    (scores,) = (each for each in attention.reads if each.buffer is product.written[0])
    return dict(zip(scores.indices, product.axes, strict=True)).get(way.along)  # type: ignore[arg-type]


class _Costs:
    def __init__(self, stages: list[Stage], storage: Storage, mesh: Mesh, context: Context) -> None:
        self.stages, self.storage, self.mesh = stages, storage, mesh
        self.given, self.tuning = storage.visible, TiledTuning.of(context)
        # What is updated, or seen by control flow, is whole on every chip.
        self.whole = {*updated_buffers(stages), *storage.pinned, *storage.aliases, *storage.checks}

    def size(self, tensor: Expr) -> int:
        return int(self.storage.layouts[tensor].size.value) * tensor.dtype.bytes

    def ways(self, stage: Stage) -> Iterator[Way]:
        target, chips = stage.targets[0], self.mesh.chips
        if (split := self.storage.placed.get(target.buffer, Home()).split) is not None:
            yield self._pinned(stage, len(target.indices) + split)
            return
        yield Way(None, None)
        is_free = self.whole.isdisjoint(stage.written) or self._is_first_touch(stage)
        if not is_free or any(x.indices != target.indices for x in stage.targets):
            return
        axes = [each for each in stage.axes if each in target.indices]
        if stage.apart == SCORES:
            axes.pop()
        elif is_attention(stage):
            axes = [each for each in axes if each in stage.values[0].free]
        cuts = [target.indices.index(each) for each in axes]
        cuts = [cut for cut in cuts if all(self._can_cut(each, cut) for each in stage.targets)]
        yield from (Way(target.indices[cut], cut) for cut in cuts)
        is_simple = stage.kind is Kind.REDUCE and len(stage.values) == 1 and target.mask is TRUE
        if is_simple and stage.apart != SCORES and not stage.parts[0].is_ordered:
            for each in stage.serial:
                if length_of(each) % chips == 0 and length_of(each) > chips:
                    yield from (Way(each, cut) for cut in (None, *cuts))

    def _is_first_touch(self, stage: Stage) -> bool:
        """Whether it is the one update of an argument, such as a cache, that is read only later."""
        tensor, place = stage.written[0], self.stages.index(stage)
        if tensor not in self.storage.arguments or tensor in self.storage.pinned:
            return False
        is_read = any(x.buffer is tensor for each in self.stages[: place + 1] for x in each.reads)
        return not is_read and sum(tensor in each.written for each in self.stages) == 1

    def _pinned(self, stage: Stage, cut: int) -> Way:
        (target,), chips = stage.targets, self.mesh.chips
        if target.buffer in self.whole:
            problem = "the tensor is updated or crosses control flow, so each chip has it whole"
        elif not self._can_cut(target, cut):
            problem = (
                f"{chips} chips cannot share out an axis of {length_of(target.indices[cut])}; "
                f"pad it to a multiple of {self._granule(target, cut)}"
            )
        else:
            return Way(target.indices[cut], cut)
        raise ScheduleError(f"tdsl.place(split=) at {stage.sources[-1].place}: {problem}")

    def _granule(self, target: Expr, cut: int) -> int:
        is_coded = self.storage.block_float(target.buffer) and cut == len(target.indices) - 1
        return self.mesh.chips * (TILE if is_coded else 1)

    def _can_cut(self, target: Expr, cut: int) -> bool:
        length = length_of(target.indices[cut])
        is_whole = self.storage.layouts[target.buffer].shape[cut].value == length
        return is_whole and length % self._granule(target, cut) == 0

    def collective(self, share: float) -> float:
        """Of one in which each chip gets so many bytes from every other."""
        return self.mesh.launch_seconds + exchange_seconds(share * (self.mesh.chips - 1), self.mesh)

    def seconds(self, stage: Stage, spread: Stage, way: Way) -> float:
        """A roofline, in which only arguments, results and large intermediates are in DRAM."""
        mesh, storage, axes = self.mesh, self.storage, (*spread.axes, *spread.serial)
        geometry = geometry_of(spread, storage)
        lengths = {each: length_of(each) for each in axes}
        arithmetic = Arithmetic(spread, geometry, storage, has_tile_layout(storage), False)
        cycles = arithmetic.cycles(lengths, mesh, None)
        if is_attention(spread):
            scores = {a: n for a, n in lengths.items() if a in spread.values[0].free}
            columns = math.prod(n for a, n in lengths.items() if a not in scores)
            # Each column of values meets a tile of weights in both products, at two passes each.
            products = 4 * columns * 2 * TILE**2 / mesh.matrix_flops_per_cycle
            cycles = geometry.tiles(scores) * (APPROXIMATE + products)
            cycles *= busiest_share(spread, self.tuning.keys_at_once)
        compute = cycles / min(geometry.tiles(lengths), mesh.cores) / (mesh.clock_ghz * 1e9)
        moved = 0.0
        for access in spread.accesses:
            touched = math.prod(lengths[each] for each in axes if each in access.free)
            size = touched * element_bytes(access, storage)
            is_large = size > self.tuning.l1_share * mesh.cores * mesh.l1_bytes
            is_swept = stage.apart == SCORES or is_attention(stage)
            moved += size * (access.buffer in self.given or (is_large and not is_swept))
        seconds = max(compute, moved / (INTERLEAVED_DRAM * mesh.dram_gb_per_second * 1e9))
        if way.along in stage.serial:
            shares = 1 if way.cut is None else mesh.chips
            seconds += self.collective(self.size(stage.written[0]) / shares)
        return seconds
