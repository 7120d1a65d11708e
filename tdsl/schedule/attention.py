"""Finding attention: the product of a softmax and a matrix, which needs no whole row of scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tdsl.ir.dtypes import DType
from tdsl.ir.expr.algebra import apply, maximum, swap, where
from tdsl.ir.expr.combiners import COMBINERS, Combiner, State
from tdsl.ir.expr.expression import TRUE, Expr, axis, constant, postorder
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
# The same, but where every score is masked the mean is 0, as in PyTorch, and not NaN.
SOFTMAX_MEAN_OR_ZERO = Combiner("softmax_mean_or_zero", _no_terms, _merge, _merge)


def is_attention(stage: Stage) -> bool:
    """Whether its terms are single scores, and not the states of chunks."""
    combiner = stage.parts[0].combiner
    return combiner in (SOFTMAX_MEAN, SOFTMAX_MEAN_OR_ZERO) and stage.values[1].is_constant


def merge_attention(
    stages: list[Stage],
    storage: Storage,
    pays: Callable[[Sequence[Stage]], bool],
    is_exact: bool = False,
) -> list[Stage]:
    """Make one stage of a product and the softmax that only weighs its terms.

    `pays` is asked about the new stages: the product that makes the scores, if any, and that one.
    Unless `is_exact`, the weights may lose a rounding to a narrower float on their way.
    """
    if not any(stage.parts[0].combiner is COMBINERS["max"] for stage in stages):
        return stages
    private = private_buffers(stages, storage) - storage.cuts
    updated = {storage.block_of(each) for each in updated_buffers(stages)}
    place, writers = -1, _writers(stages, private)
    while (place := place + 1) < len(stages):
        stage = stages[place]
        is_sum = stage.kind is Kind.REDUCE and len(stage.parts) == 1 and stage.parts[0].rounds
        if not (is_sum and len(stage.serial) == 1 and stage.values[0].op == "multiply"):
            continue
        for weight, term in (stage.values[0].args, stage.values[0].args[::-1]):
            matcher, later = _Matcher(writers, stage.serial[0], is_exact), stages[place + 1 :]
            score = matcher.score(*matcher.quotient(weight))
            if score is None and stage.written[0] in private:
                score, later = matcher.divided_later(stage, weight, later)
            if score is None or score.dtype is not term.dtype:
                continue
            new = _rewritten(stage, score, term, matcher, storage)
            changed = without_unused([*stages[:place], *new, *later], storage)
            # What it reads moves down to its place, so no update may come in between.
            first = min(map(stages.index, matcher.absorbed))
            written = (storage.block_of(x) for s in stages[first:place] for x in s.written)
            read = (storage.block_of(each.buffer) for s in new for each in s.reads)
            is_safe = updated.intersection(written).isdisjoint(read) and new[-1] in changed
            if is_safe and not any(each in changed for each in matcher.reductions) and pays(new):
                stages, place, writers = changed, changed.index(new[-1]), _writers(changed, private)
                break
    return stages


def _writers(stages: list[Stage], private: set[Expr]) -> dict[Expr, Stage]:
    return {each: stage for stage in stages for each in stage.written if each in private}


class _Matcher:
    """It looks through the stages that hold parts of a softmax along the axis `key`."""

    def __init__(self, writers: dict[Expr, Stage], key: Expr, is_exact: bool) -> None:
        self.writers, self.key, self.is_exact = writers, key, is_exact
        self.absorbed: dict[Stage, None] = {}
        self.reductions: list[Stage] = []
        self.combiner = SOFTMAX_MEAN

    def writer(self, access: Expr, kind: Kind) -> Stage | None:
        stage = self.writers.get(access.buffer) if access.op == "read" else None
        is_plain = stage and stage.kind is kind and len(stage.targets) == len(stage.values) == 1
        return stage if is_plain and access.mask is TRUE else None

    def opened(self, expr: Expr) -> Expr:
        """The operation that gives a value, whatever is stored or rounded on the way."""
        while stage := self.writer(expr := expr if self.is_exact else uncast(expr), Kind.MAP):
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

    def quotient(self, expr: Expr) -> tuple[Expr, Expr | None]:
        """The dividend and the divisor, if it divides or multiplies by a reciprocal."""
        expr = self.opened(expr)
        if expr.op == "divide":
            return expr.args[0], expr.args[1]
        for factor, other in (expr.args, expr.args[::-1]) if expr.op == "multiply" else ():
            inverse = self.opened(other)
            if inverse.op == "divide" and inverse.args[0] is constant(1, inverse.dtype):
                return factor, inverse.args[1]
        return expr, None

    def unguarded(self, expr: Expr, fill: int) -> tuple[Expr, Expr | None]:
        """The x of `where(m == -inf, fill, x)` and the m, or else `expr` alone."""
        guard = self.opened(expr)
        if self.is_exact and guard.op == "where" and guard.args[1] is constant(fill, guard.dtype):
            test = self.opened(guard.args[0])
            if test.op == "equal" and test.args[1] is constant(-math.inf, guard.dtype):
                return guard.args[2], test.args[0]
        return expr, None

    def score(self, raised: Expr, total: Expr | None) -> Expr | None:
        """The x for which `raised` is `exp(x - max(x))`, if `total` is the sum of those."""
        if total is None or (raised := self.opened(raised)).op != "exp":
            return None
        total, total_test = self.unguarded(total, 1)
        summed, shifted = self.terms(total, "sum"), self.opened(raised.args[0])
        if summed is None or self.opened(summed) is not raised or shifted.op != "subtract":
            return None
        peak, peak_test = self.unguarded(shifted.args[1], 0)
        if {peak_test, total_test} - {peak, None} or (compared := self.terms(peak, "max")) is None:
            return None
        self.combiner = SOFTMAX_MEAN if None in (peak_test, total_test) else SOFTMAX_MEAN_OR_ZERO
        rows = frozenset(each for each in shifted.free if each.op == "axis")
        score, compared = (self.inlined(each, rows) for each in (shifted.args[0], compared))
        is_same = _unwidened(score) is _unwidened(compared)
        return score if is_same and self.key in score.free else None

    def divided_later(
        self, product: Stage, weight: Expr, later: list[Stage]
    ) -> tuple[Expr | None, list[Stage]]:
        """The score, if each reader divides `product` by the total, and the stages that do not."""
        if self.opened(weight).op != "exp":
            return None, later
        own, key, (source,) = self.key, axis("key", extent(self.key)), product.written
        weights = replace(product, parts=(replace(product.parts[0], values=(weight,)),))
        score, changed, combiners = None, [], set()
        for stage in later:
            found = {}
            for expr in postorder(stage.values, lambda expr: source not in expr.free):
                sums, total = self.quotient(expr) if expr.op != "read" else (expr, None)
                if total is None or sums.op != "read" or sums.buffer is not source:
                    continue
                self.key = key
                if self.score(value_at(weights, sums.indices, {own: key}), total) is not None:
                    found[expr] = sums
                    combiners.add(self.combiner)
                self.key = own
            rest = stage.swap({each: constant(0, each.dtype) for each in found})
            if any(each.buffer is source for each in rest.reads):
                return None, later
            changed.append(stage.swap(found))
        if len(combiners) == 1:
            shifted = self.opened(self.opened(weight).args[0])
            score = self.inlined(
                shifted.args[0], frozenset(a for a in shifted.free if a.op == "axis")
            )
        return score, changed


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
    part = Part(tuple(stage.targets), (score, constant(1, score.dtype), term), matcher.combiner)
    softmax = (each for s in matcher.absorbed for each in s.sources)
    own = set(new[0].sources if new else ())
    sources = dict.fromkeys([*(each for each in softmax if each not in own), *stage.sources])
    return [*new, replace(stage, parts=(part,), sources=tuple(sources))]


def scores_of(stage: Stage, stages: Sequence[Stage]) -> Stage | None:
    """Among `stages`, the product that makes the scores of an attention stage."""
    return next(
        (s for s in stages if s.apart is SCORES and s.written[0] in stage.values[0].free), None
    )
