"""Online softmax: a unit of attention sweeps over the keys, a block at a time.

It keeps the largest score so far, and rescales its running sums when that grows. The size of the
block depends on no device and no schedule, so neither changes a bit.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import all_of, apply, evaluate, maximum, read, substitute
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis, constant, variable
from tdsl.ir.records import record
from tdsl.ir.specs import tiles_in
from tdsl.ir.stages.stage import Kind, Part, Stage, accesses
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.attention import finite, is_attention, scores_of
from tdsl.schedule.rewriting import uncast
from tdsl.schedule.tiled.chips import is_chip
from tdsl.schedule.tiled.geometry import Lengths, length_of
from tdsl.schedule.tiled.splits import Split
from tdsl.schedule.tiled.streams import Visits


@record
class Sweep:
    axis: Expr
    size: int  # the keys in a block
    margins: tuple[Expr, ...]  # a score is masked unless all of these are at least 0
    steps: range  # the positions of the stages that run for each block
    buffers: frozenset[Expr]  # that cannot leave L1
    # The position of the stage that weighs the terms, a term, and the running sum that it joins.
    mixing: tuple[int, Expr, Expr] | None = None

    @property
    def blocks(self) -> int:
        return tiles_in(length_of(self.axis), self.size)

    def needed(self, starts: Mapping[Expr, Expr], tile: Lengths) -> Expr:
        """Whether a block may hold a score that is not masked."""

        def best(margin: Expr) -> Expr:
            corner = {}
            for each in (name for name in margin.free if name.op == "axis"):
                step = index.coefficient(margin, each)
                assert step is not None
                last = tile.get(each, length_of(each)) - 1
                corner[each] = starts.get(each, ZERO) + (last if step.value > 0 else 0)
            return substitute(margin, corner)

        return all_of(best(each) >= 0 for each in self.margins)

    def uneven_axis(self, split: Split) -> Expr | None:
        """The axis of the grid along which some units skip more than others."""
        skewed = (a for a in reversed(split.tile) if any(a in each.free for each in self.margins))
        return next((each for each in skewed if split.counts[each] > 2), None)

    def visits(self, split: Split) -> Visits:
        tile, counts = split.tile | {self.axis: self.size}, split.counts | {self.axis: self.blocks}
        numbers = {each: variable(f"{each.name}_tile", INDEX) for each in tile}
        needed = self.needed({each: numbers[each] * tile[each] for each in tile}, tile)
        if needed is TRUE:
            return Visits(self.axis, self.blocks, self.blocks, 1)
        chips = {each: each.args[0].value for each in needed.free if is_chip(each)}
        used = {numbers[a]: counts[a] for a in split.tile if numbers[a] in needed.free}
        sizes = {**(chips or {ZERO: 1}), **used, numbers[self.axis]: self.blocks}
        grids = np.meshgrid(*map(np.arange, sizes.values()), indexing="ij", sparse=True)
        values = {name: grid for name, grid in zip(sizes, grids, strict=True) if name is not ZERO}
        visited = np.broadcast_to(evaluate(needed, values), tuple(sizes.values())).sum(-1)
        by_chip = visited.reshape(len(visited), -1)
        mean, most = float(by_chip.mean()), max(by_chip.mean(1).max(), by_chip.max() / split.most)
        return Visits(self.axis, self.blocks, mean, float(most) / mean if mean else 1)


def expand_sweep(
    stages: list[Stage], private: Collection[Expr], size: int, storage: Storage
) -> tuple[list[Stage], Sweep | None]:
    """The stages of a kernel, with the steps of an online softmax in the place of attention."""
    found = next(filter(is_attention, stages), None)
    if found is None:
        return stages, None
    product = scores_of(found, [each for each in stages if each.written[0] in private])
    key = axis("key", length_of(found.serial[0]))
    stage = found.renamed({found.serial[0]: key})
    (score, _, term), dtype, own = stage.values, stage.values[0].dtype, set()
    rows = tuple(each for each in stage.axes if each in score.free)

    def declare(name: str, axes: tuple[Expr, ...], like: Expr = score) -> Expr:
        own.add(new := storage.declare_over(like.dtype, axes, f"{stage.written[-1].name}_{name}"))
        return read(new, axes)

    def assign(target: Expr, value: Expr) -> Stage:
        return Stage.map(target, value, stage.sources)

    def reduce(target: Expr, value: Expr, combiner: str, is_product: bool = False) -> Stage:
        part = Part((target,), (value,), COMBINERS[combiner], is_product)
        return Stage(Kind.REDUCE, target.indices, (key,), (part,), stage.sources)

    top, total, new_top, scale, block_total = (
        declare(name, rows) for name in ("top", "total", "new_top", "scale", "block_total")
    )
    mixed, block_mixed = declare("mixed", stage.axes), declare("block_mixed", stage.axes)
    starts = zip((top, total, mixed), (-math.inf, 0, 0), strict=True)
    before = [assign(target, constant(value, dtype)) for target, value in starts]
    inside, scores = [], None
    if product is not None:
        (scores,) = (each for each in accesses([score]) if each.buffer is product.written[0])
        made = product.renamed(dict(zip(product.targets[0].indices, scores.indices, strict=True)))
        own.add(scores.buffer)
        queries = {}
        for access in (x for x in made.reads if key not in x.free and x.buffer not in private):
            axes = tuple(each for each in (*made.axes, *made.serial) if each in access.free)
            queries[access] = declare("queries", axes, access)
            before.append(Stage.map(queries[access], access, made.sources))
        inside.append(made.swap(queries))
    if scores is None or scores.dtype is not dtype:
        scores = declare("scores", (*rows, key))
    inside += [assign(scores, score)] * (scores is not score)
    inside += [
        reduce(new_top, scores, "max"),
        assign(new_top, maximum(top, new_top)),
        assign(scale, apply("exp", top - finite(new_top))),
        assign(top, new_top),
        assign(scores, apply("exp", scores - finite(top))),
        reduce(block_total, scores, "sum"),
        reduce(block_mixed, scores * term, "sum", is_product=True),
        assign(total, total * scale + block_total),
        assign(mixed, mixed * scale + block_mixed),
    ]
    results = zip(reversed(stage.targets), (mixed / total, total, top), strict=False)
    after = [replace(assign(*pair), axes=stage.axes) for pair in results]
    others = [each for each in stages if each is not product]
    place = others.index(found)
    steps = range(place + len(before), place + len(before) + len(inside))
    mixing = steps[-3], term, mixed
    margins = tuple(_margins(score))
    sweep = Sweep(key, min(size, length_of(key)), margins, steps, frozenset(own), mixing)
    return [*others[:place], *before, *inside, *after, *others[place + 1 :]], sweep


def busiest_share(attention: Stage, size: int) -> float:
    """The share of its blocks of scores that the busiest chip does not skip."""
    (key,), margins = attention.serial, tuple(_margins(attention.values[0]))
    rows = {each: size for each in attention.axes if any(each in x.free for x in margins)}
    visits = Sweep(key, size, margins, range(0), frozenset()).visits(Split(rows, (1, 1), False))
    return visits.mean * visits.peak / visits.blocks


def _margins(score: Expr) -> Iterator[Expr]:
    """Of the masks by position that make a score minus infinity."""
    score = uncast(score)
    if score.op in ("multiply", "divide") and score.args[1].is_constant:
        if 0 < score.args[1].value < math.inf:
            yield from _margins(score.args[0])
    elif score.op == "where":
        condition, *sides = score.args
        for holds, kept, other in ((condition, *sides), (~condition, *sides[::-1])):
            if other.is_constant and other.value == -math.inf:
                yield from _inequalities(holds)
                yield from _margins(kept)


def _inequalities(condition: Expr) -> Iterator[Expr]:
    is_denied = condition.op == "invert"
    test = condition.args[0] if is_denied else condition
    if test.op == ("bitwise_or" if is_denied else "bitwise_and"):
        for each in test.args:
            yield from _inequalities(~each if is_denied else each)
    elif test.op == "less" and test.args[0].dtype is INDEX:
        left, right = test.args
        margin = left - right if is_denied else right - left - 1
        steps = [index.coefficient(margin, each) for each in margin.free]
        is_known = all(each.op == "axis" or is_chip(each) for each in margin.free)
        if is_known and all(step is not None and step.is_constant for step in steps):
            yield margin
