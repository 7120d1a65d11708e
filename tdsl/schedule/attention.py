"""Finding attention: the product of a softmax and a matrix, which needs no whole row of scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tdsl.ir.dtypes import DType
from tdsl.ir.expr.algebra import apply, maximum, swap, where
from tdsl.ir.expr.combiners import COMBINERS, Combiner, State
from tdsl.ir.expr.expression import TRUE, Expr, axis, constant
from tdsl.ir.stages.stage import Kind, Part, Stage, accesses, extent
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.rewriting import (
    private_buffers,
    uncast,
    updated_buffers,
    value_at,
    without_unused,
)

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


def merge_attention(
    stages: list[Stage], storage: Storage, pays: Callable[[Sequence[Stage]], bool]
) -> list[Stage]:
    """Make one stage of a product and the softmax that only weighs its terms.

    `pays` is asked about the new stages: the product that makes the scores, if any, and that one.
    """
    private = private_buffers(stages, storage) - storage.cuts
    updated = updated_buffers(stages)
    for stage in list(stages):
        is_sum = stage.kind is Kind.REDUCE and len(stage.parts) == 1 and stage.parts[0].rounds
        if not (is_sum and len(stage.serial) == 1 and stage.values[0].op == "multiply"):
            continue
        if stage not in stages:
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
            if is_safe and not any(each in changed for each in matcher.reductions) and pays(new):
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
        if self.key in access.free or [*map(extent, stage.serial)] != [extent(self.key)]:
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
            serial = tuple(axis(f"k{n}", extent(each)) for n, each in enumerate(product.serial))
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
