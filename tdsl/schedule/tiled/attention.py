"""Finding attention: the product of a softmax and a matrix, which needs no whole row of scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.dtypes import DType
from tdsl.ir.expr.algebra import apply, masked, maximum, read, substitute, swap, where
from tdsl.ir.expr.combiners import COMBINERS, Combiner, State
from tdsl.ir.expr.expression import TRUE, Expr, axis, constant
from tdsl.ir.specs import tiles_in
from tdsl.ir.stages.stage import Kind, Part, Stage, accesses
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.chunks import reduce_in_chunks
from tdsl.schedule.context import Context
from tdsl.schedule.tiled.arithmetic import uncast
from tdsl.schedule.tiled.geometry import length_of
from tdsl.schedule.tiled.rewriting import private_buffers, updated_buffers, value_at, without_unused
from tdsl.schedule.tiled.tuning import TiledTuning

SCORES = "its scores are made a block at a time, where they are used"


def finite(largest: Expr) -> Expr:
    """What to subtract from scores, so that masked ones weigh nothing even if all are masked."""
    return where(largest.equals(-math.inf), 0, largest)


def _no_terms(dtype: DType) -> State:
    return constant(-math.inf, dtype), constant(0, dtype), constant(0, dtype)


def _merge(left: State, right: State) -> State:
    largest = maximum(left[0], right[0])
    weights = [apply("exp", top - finite(largest)) * total for top, total, _ in (left, right)]
    a, b = (
        where(total.equals(0), 0, weight * mean)
        for weight, (_, total, mean) in zip(weights, (left, right), strict=True)
    )
    return largest, weights[0] + weights[1], (a + b) / (weights[0] + weights[1])


# The state is the largest score, the sum of the weights relative to it, and the weighted mean.
SOFTMAX_MEAN = Combiner("softmax_mean", _no_terms, _merge, _merge)


def is_attention(stage: Stage) -> bool:
    """Whether its terms are single scores, and not the states of chunks."""
    return stage.parts[0].combiner is SOFTMAX_MEAN and stage.values[1].is_constant


def find_attention(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Make one stage of a product and the softmax over long rows that only weighs its terms."""
    tuning, device = TiledTuning.of(context), context.device
    if device.l1_bytes - device.l1_reserved_bytes < tuning.least_sweep_bytes:
        return stages
    private = private_buffers(stages, storage) - storage.cuts
    updated = updated_buffers(stages)
    for stage in list(stages):
        is_sum = stage.kind is Kind.REDUCE and len(stage.parts) == 1 and stage.parts[0].rounds
        if not (is_sum and len(stage.serial) == 1 and stage.values[0].op == "multiply"):
            continue
        if length_of(stage.serial[0]) <= tuning.keys_at_once or stage not in stages:
            continue
        place = stages.index(stage)
        writers = {each: s for s in stages[:place] for each in s.written if each in private}
        for weight, term in (stage.values[0].args, stage.values[0].args[::-1]):
            matcher = _Matcher(writers, stage.serial[0])
            if (score := matcher.score(weight)) is None or score.dtype is not term.dtype:
                continue
            new = _rewritten(stage, score, term, matcher, storage)
            changed = without_unused([*stages[:place], *new, *stages[place + 1 :]], storage)
            # What it reads moves down to its place, so no update may come in between.
            first = min(map(stages.index, matcher.absorbed))
            overtaken = updated.intersection(x for s in stages[first:place] for x in s.written)
            is_safe = overtaken.isdisjoint(each.buffer for s in new for each in s.reads)
            if is_safe and not any(each in changed for each in matcher.reductions):
                stages = changed
                break
    return stages


class _Matcher:
    """It looks through the stages that hold parts of a softmax along the axis `key`."""

    def __init__(self, writers: dict[Expr, Stage], key: Expr) -> None:
        self.writers, self.key = writers, key
        self.absorbed: dict[Stage, None] = {}
        self.reductions: list[Stage] = []

    def writer(self, access: Expr, kind: Kind) -> Stage | None:
        stage = self.writers.get(access.buffer) if access.op == "read" else None
        is_plain = stage and stage.kind is kind and len(stage.targets) == len(stage.values) == 1
        return stage if is_plain and access.mask is TRUE else None

    def opened(self, expr: Expr) -> Expr:
        """The operation that gives a value, whatever is stored or rounded on the way."""
        while stage := self.writer(expr := uncast(expr), Kind.MAP):
            self.absorbed[stage] = None
            expr = value_at(stage, expr.indices)
        return expr

    def inlined(self, expr: Expr, rows: frozenset[Expr]) -> Expr:
        """With the maps that are as large as the scores written out."""
        found = {}
        for each in accesses([expr]):
            if rows | {self.key} <= each.free and (stage := self.writer(each, Kind.MAP)):
                self.absorbed[stage] = None
                found[each] = self.inlined(value_at(stage, each.indices), rows)
        return swap(expr, found)

    def terms(self, expr: Expr, combiner: str) -> Expr | None:
        """Those of a reduction along the keys, if `expr` is the result of one."""
        access = self.opened(expr)
        stage = self.writer(access, Kind.REDUCE)
        if stage is None or stage.parts[0].combiner is not COMBINERS[combiner]:
            return None
        if self.key in access.free or [*map(length_of, stage.serial)] != [length_of(self.key)]:
            return None
        self.absorbed[stage] = None
        self.reductions.append(stage)
        return value_at(stage, access.indices, {stage.serial[0]: self.key})

    def score(self, weight: Expr) -> Expr | None:
        """The x for which `weight` is `exp(x - max(x)) / sum(exp(x - max(x)))`."""
        weight = self.opened(weight)
        if weight.op not in ("multiply", "divide"):
            return None
        raised, total = map(self.opened, weight.args)
        if weight.op == "multiply":
            raised, total = (total, raised) if total.op == "exp" else (raised, total)
            if total.op != "divide" or total.args[0] is not constant(1, total.dtype):
                return None
            total = total.args[1]
        summed = self.terms(total, "sum")
        if raised.op != "exp" or summed is None or self.opened(summed) is not raised:
            return None
        shifted = self.opened(raised.args[0])
        if shifted.op != "subtract" or (compared := self.terms(shifted.args[1], "max")) is None:
            return None
        rows = frozenset(each for each in shifted.free if each.op == "axis")
        score, compared = (self.inlined(each, rows) for each in (shifted.args[0], compared))
        is_same = _unwidened(score) is _unwidened(compared)
        return score if is_same and self.key in score.free else None


def _unwidened(value: Expr) -> Expr:
    while value.op == "cast" and value.args[0].dtype.bits < value.dtype.bits:
        value = value.args[0]
    return value


def _rewritten(
    stage: Stage, score: Expr, term: Expr, matcher: _Matcher, storage: Storage
) -> list[Stage]:
    """The attention stage, after a product for its scores that has the same axes."""
    (key,) = stage.serial
    new: list[Stage] = []
    axes = (*(each for each in stage.axes if each in score.free), key)
    for access in accesses([score]):
        product = matcher.writer(access, Kind.REDUCE)
        if product and access.free.issuperset(axes) and not new:
            serial = tuple(axis(f"k{n}", length_of(each)) for n, each in enumerate(product.serial))
            value = value_at(
                product, access.indices, dict(zip(product.serial, serial, strict=True))
            )
            target = storage.new_target(access.dtype, axes)
            part = replace(product.parts[0], targets=(target,), values=(value,))
            new.append(Stage(Kind.REDUCE, axes, serial, (part,), product.sources, SCORES))
            score, matcher.absorbed[product] = swap(score, {access: target}), None
    part = Part(tuple(stage.targets), (score, constant(1, score.dtype), term), SOFTMAX_MEAN)
    softmax = (each for s in matcher.absorbed for each in s.sources)
    own = set(new[0].sources if new else ())
    sources = dict.fromkeys([*(each for each in softmax if each not in own), *stage.sources])
    return [*new, replace(stage, parts=(part,), sources=tuple(sources))]


def scores_of(stage: Stage, stages: Sequence[Stage]) -> Stage | None:
    """Among `stages`, the product that makes the scores of an attention stage."""
    return next(
        (s for s in stages if s.apart is SCORES and s.written[0] in stage.values[0].free), None
    )


def split_long_attention(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Share out the keys where the queries are too few for the cores, as in decoding."""
    result, tuning = [], TiledTuning.of(context)
    for stage in stages:
        result.append(stage)
        if not is_attention(stage):
            continue
        (key,), (score, one, term) = stage.serial, stage.values
        queries = [each for each in stage.axes if each in score.free]
        own = math.prod(length_of(each) for each in queries if each not in term.free)
        units = tiles_in(own) * math.prod(length_of(each) for each in queries if each in term.free)
        size = tiles_in(length_of(key), max(tuning.most_chunks // units, 1) * tuning.keys_at_once)
        size *= tuning.keys_at_once
        if units > tuning.enough_units or size >= length_of(key):
            continue
        chunk, within = axis("chunk", tiles_in(length_of(key), size)), axis(key.name, size)
        position = {key: chunk * size + within}
        is_real = position[key] < length_of(key)
        product, result = scores_of(stage, result), result[:-1]
        score, term = (substitute(each, position) for each in (score, term))
        if product is not None:
            (access,) = (each for each in accesses([score]) if each.buffer is product.written[0])
            axes = (chunk, *queries, within)
            target = storage.new_target(access.dtype, axes)
            values = tuple(masked([value_at(product, access.indices)], is_real))
            part = replace(product.parts[0], targets=(target,), values=values)
            result[result.index(product)] = replace(product, axes=axes, parts=(part,))
            score = swap(score, {access: target})
        score, term = masked([score, term], is_real)
        if product is not None:
            score = swap(score, {read(target.buffer, target.indices, is_real): target})
        values = where(is_real, score, -math.inf), one, where(is_real, term, 0)
        chunked = replace(stage, serial=(within,), parts=(replace(stage.parts[0], values=values),))
        result += reduce_in_chunks(stage, chunked, chunk, storage)
    return result
