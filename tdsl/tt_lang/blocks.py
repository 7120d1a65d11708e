"""The blocks that each step works on, and the buffers that pass them on as queues.

These are the plan's blocks, but for two rules of TT-Lang. All blocks of a buffer have one shape,
so an axis is cut into equal parts. And a block cannot be cut or joined, so the steps that share a
buffer share their blocks too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import ZERO, Expr, axis
from tdsl.ir.specs import TILE, tiles_in
from tdsl.schedule.tiled.geometry import length_of
from tdsl.schedule.tiled.splits import Rectangles, Split
from tdsl.tt_lang.layouts import Tiled, moves_elements
from tdsl.tt_lang.steps import Launch, Step
from tdsl.tt_lang.tensors import Classes, Frame, Tensor, driver


class Blocks:
    """Lengths are in tiles along an axis that runs through tiles, and in elements along others."""

    def __init__(
        self, launch: Launch, tiled: Tiled, tensors: Mapping[Expr, Tensor], leading: tuple[int, ...]
    ) -> None:
        choice, steps = launch.choice, launch.steps
        self.steps, self.tiled, self.tensors, self.sweep = steps, tiled, tensors, choice.sweep
        self.leading = leading  # the ones in front of every block's shape
        common = {a: self.granule(x, a) for x in steps for a in x.axes if a in choice.tile}
        self.split = _in_whole_tiles(choice.split, common)
        self.counts = {a: tiles_in(length_of(a), size) for a, size in common.items()}
        self.spans = {a: tiles_in(n, common[a]) for a, n in self.split.tile.items()}
        if sweep := self.sweep:
            most = tiles_in(sweep.size, common[sweep.axis])
            self.spans[sweep.axis] = _divisors(self.counts[sweep.axis], most)[0]
        self.granules, self.planned = common, choice
        self.held = [each for each in choice.local if self._is_read_as_written(each)]
        self.queues: list[Expr] = []
        self.sizes: dict[tuple[Step, Expr], int] = {}
        for step in steps:
            if not all(self._is_aligned(step, each, {}) for each in step.stage.accesses):
                raise moves_elements(step)

    def granule(self, step: Step, along: Expr) -> int:
        return TILE if along in self.tiled[step] else 1

    def count(self, step: Step, along: Expr) -> int:
        return tiles_in(length_of(along), self.granule(step, along))

    def span(self, step: Step, along: Expr) -> int:
        """What a unit covers of an axis, or of the keys what one turn of its sweep does."""
        return self.spans.get(along) or self.count(step, along)

    def turns(self, step: Step, along: Expr) -> int:
        return self.span(step, along) // self.sizes[step, along]

    def shape(self, step: Step, frame: Frame) -> tuple[int, ...]:
        return *self.leading, *(1 if each is None else self.sizes[step, each] for each in frame)

    def loops(self, step: Step) -> list[Expr]:
        return [each for each in step.axes if self.turns(step, each) > 1]

    def uses(self, source: Expr) -> list[tuple[Step, Expr]]:
        return [(x, each) for x in self.steps for each in x.stage.accesses if each.buffer is source]

    def choose(self, most: int, most_in_products: int, spilled: Collection[Expr]) -> None:
        """Smaller blocks take less L1, but those of a product make it read its operands again."""
        self.queues = [each for each in self.held if each not in spilled]
        while True:
            self._size_blocks(most, most_in_products)
            if (late := next((x for x in self.queues if not self._is_in_order(x)), None)) is None:
                return
            self.queues.remove(late)

    def departures(self) -> Iterator[str]:
        """Each way in which it moves other bytes than the plan counts."""
        planned = self.planned
        if planned.streams and self.split != planned.split:
            yield "units are widened to whole tiles"
        if any(self.counts[each] % span for each, span in self.spans.items()):
            yield "the last unit along an axis overlaps the one before"
        if (sweep := self.sweep) and sweep.margins and self.spans[sweep.axis] * TILE < sweep.size:
            yield f"masked keys are skipped {self.spans[sweep.axis] * TILE} at a time"
        for source in (each for each in planned.local if each not in self.queues):
            yield f"{self.tensors[source].name} goes through DRAM"
        for step, stream in zip(self.steps, planned.streams, strict=False):
            for access in (each for each in step.stage.reads if each.buffer not in planned.local):
                own = _repeats(step, access, partial(self.turns, step))
                if own != (before := _repeats(step, access, stream.turns)):
                    name = self.tensors[access.buffer].name
                    yield f"a unit reads {name} {own} times over, and not {before}"

    def _size_blocks(self, most: int, most_in_products: int) -> None:
        classes, whole = Classes(), set[tuple[Step, Expr]]()
        for source in self.queues:
            uses = self.uses(source)
            for place in range(len(self.tensors[source].shape)):
                if members := [
                    (x, at) for x, each in uses if (at := each.indices[place]) is not ZERO
                ]:
                    classes.join(members)
                    whole.update(members if self.outlasts_sweep(source) else ())
        groups: dict[Hashable, list[tuple[Step, Expr]]] = {}
        for member in ((step, each) for step in self.steps for each in step.axes):
            groups.setdefault(classes.find(member), []).append(member)
        for members in groups.values():
            (first, along), size = members[0], 1
            if along in self.tiled[first]:
                is_product = any(
                    x.stage.parts[0].is_product and a in x.stage.axes for x, a in members
                )
                planned = max(tiles_in(step.blocks[each]) for step, each in members)
                limit = min(planned, most_in_products if is_product else most)
                span = self.span(first, along)
                sizes = _divisors(span, limit if whole.isdisjoint(members) else span)
                size = next(n for n in sizes if all(self._allows(*x, n) for x in members))
            self.sizes |= dict.fromkeys(members, size)

    def outlasts_sweep(self, source: Expr) -> bool:
        """Whether it is written before a sweep, and read in each turn."""
        swept = [step.stage for step, _ in self.uses(source) if step.is_swept]
        return bool(swept) and not any(source in each.written for each in swept)

    def _is_read_as_written(self, source: Expr) -> bool:
        """Whether each access covers just what a unit holds of a buffer."""
        (writer, first), *others = uses = self.uses(source)

        def form(step: Step, access: Expr) -> list[object]:
            own = (at in self.spans or at.op != "axis" for at in access.indices)
            return [
                at if is_own else length_of(at)
                for at, is_own in zip(access.indices, own, strict=True)
            ]

        is_plain = all(at is ZERO or at.op == "axis" for _, each in uses for at in each.indices)
        return is_plain and all(form(*each) == form(writer, first) for each in others)

    def _is_in_order(self, source: Expr) -> bool:
        """Whether every step goes through its blocks from first to last, once or over and over."""
        orders, uses = set(), self.uses(source)
        for step, access in uses:
            loops = self.loops(step)
            own = [each for each in loops if each in access.free]
            orders.add(tuple(access.indices.index(each) for each in own))
            start = loops.index(own[0]) if own else 0
            is_alone = sum(each.buffer is source for each in step.stage.reads) <= 1
            if loops[start : start + len(own)] != own or (own and not is_alone):
                return False
        is_one_block = orders == {()}
        is_read = any(access in step.stage.reads for step, access in uses)
        return len(orders) == 1 and is_read and (is_one_block or not self.outlasts_sweep(source))

    def _allows(self, step: Step, along: Expr, size: int) -> bool:
        accesses = (each for each in step.stage.accesses if along in each.free)
        return size == 1 or all(self._is_aligned(step, each, {along: size}) for each in accesses)

    def _is_aligned(self, step: Step, access: Expr, sizes: Mapping[Expr, int]) -> bool:
        """Whether each block is a rectangle of whole tiles, either inside the tensor or outside."""
        tensor, positions, offsets = self.tensors[access.buffer], {}, {}
        frame = tensor.frame(access)
        for each in self.tiled[step] & access.free:
            size, count = sizes.get(each, 1), self.count(step, each)
            stride = math.gcd(size, count - self.span(step, each))
            offsets[each] = axis(f"{each.name}.offset", min(size * TILE, length_of(each)))
            start = axis(f"{each.name}.start", (count - size) // stride + 1) * stride * TILE
            positions[each] = start + offsets[each]
        for place, position in enumerate(access.indices):
            along = driver(position) if place in tensor.sides else None
            corner = substitute(position, positions) - (ZERO if along is None else offsets[along])
            if not corner.free.isdisjoint(offsets.values()):
                return False
            if place in tensor.sides:
                length = tensor.shape[place]
                size = sizes.get(along, 1) if along is not None and strays(position, length) else 1
                if corner % (size * TILE) is not ZERO or tiles_in(length) % size:
                    return False
        return frame[0] is None or frame[0] is not frame[1]


def strays(position: Expr, length: int) -> bool:
    """Whether an index can leave its tensor, as one under a mask does."""
    low, high = index.bounds(position)
    return low < 0 or high >= length


def _repeats(step: Step, access: Expr, turns: Callable[[Expr], int]) -> int:
    """The turns of the loops around a block's read that do not change the block."""
    loops = [each for each in step.axes if turns(each) > 1]
    level = max((k for k, each in enumerate(loops) if each in access.free), default=0)
    return math.prod(turns(each) for each in loops[:level] if each not in access.free)


def _divisors(length: int, most: int) -> list[int]:
    return [each for each in range(min(most, length), 0, -1) if length % each == 0]


def _in_whole_tiles(split: Split, granules: Mapping[Expr, int]) -> Split:
    """The plan's own split, unless it gives the rows of one tile to different units."""
    tile = {
        a: min(tiles_in(n, granules[a]) * granules[a], length_of(a)) for a, n in split.tile.items()
    }
    if tile == split.tile:
        return split
    if isinstance(split, Rectangles):
        wider = replace(split, tile=tile)
        shares = zip(wider.folded[1:], split.folded[1:], split.share, strict=True)
        down, across = (tiles_in(new, tiles_in(old, share)) for new, old, share in shares)
        return replace(wider, share=(down, across))
    return replace(split, tile=tile)
