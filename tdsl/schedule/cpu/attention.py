"""Attention on a CPU: which softmax is taken online, and how one stage holds its scores too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.expr.expression import TRUE, Expr, make, postorder
from tdsl.ir.stages.stage import Stage, calls_user_code, extent, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.attention import SCORES, is_attention, merge_attention
from tdsl.schedule.context import Context
from tdsl.schedule.cpu.tuning import CpuTuning


def find_attention(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """The product that makes the scores becomes an `inner_sum` in them, and is never stored."""

    def pays(new: Sequence[Stage]) -> bool:
        if len(new) < 2 or new[0].points.is_dynamic or new[1].points.is_dynamic:
            return False
        if not (new[0].parts[0].rounds and len(new[0].serial) == 1):
            return False
        stage = _with_scores(*new)
        queries, factors = queries_of(stage), inner_sum_of(stage).args[1]
        if not queries or len(features_of(stage)) != 1 or calls_user_code(stage.values):
            return False
        if factors.op != "multiply" or stage.targets[0].mask is not TRUE:
            return False
        own, other = sorted(factors.args, key=lambda each: stage.serial[0] in each.free)
        if stage.serial[0] in own.free or not other.free.isdisjoint(queries):
            return False
        least = CpuTuning.of(context).fewest_queries
        return context.sizes.prefer(
            (volume(queries[-1:]) >= least)
            & (extent(stage.serial[0]) >= least)
            & (stage.points >= context.tuning.small_work)
        )

    result: list[Stage] = []
    for stage in merge_attention(stages, storage, pays, is_exact=True):
        result.append(_with_scores(result.pop(), stage) if is_attention(stage) else stage)
    return result


def _with_scores(product: Stage, stage: Stage) -> Stage:
    assert product.apart is SCORES
    scores = make("inner_sum", product.values[0].dtype, (*product.serial, *product.values))
    stage = stage.swap({product.targets[0]: scores})
    reason = "each of its tiles goes through all the keys"
    return replace(stage, sources=product.sources + stage.sources, apart=reason)


def inner_sum_of(stage: Stage) -> Expr:
    return next(each for each in postorder(stage.values) if each.op == "inner_sum")


def queries_of(stage: Stage) -> list[Expr]:
    """The axes along which the scores vary, and the values do not."""
    score, _, value = stage.values
    return [each for each in stage.axes if each in score.free and each not in value.free]


def features_of(stage: Stage) -> list[Expr]:
    """The axes along which one row of scores serves, if it is an attention stage."""
    return [a for a in stage.axes if a not in stage.values[0].free] if is_attention(stage) else []
