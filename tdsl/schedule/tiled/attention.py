"""When a modeled device takes a softmax online, and how it shares out few queries."""

from __future__ import annotations

import math
from dataclasses import replace

from tdsl.ir.expr.algebra import masked, read, substitute, swap, where
from tdsl.ir.expr.expression import axis
from tdsl.ir.specs import tiles_in
from tdsl.ir.stages.stage import Stage, accesses
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.attention import is_attention, merge_attention, scores_of
from tdsl.schedule.chunks import reduce_in_chunks
from tdsl.schedule.context import Context
from tdsl.schedule.rewriting import (
    value_at,
)
from tdsl.schedule.tiled.geometry import length_of
from tdsl.schedule.tiled.tuning import TiledTuning


def find_attention(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Make one stage of a product and the softmax over long rows that only weighs its terms."""
    tuning, device = TiledTuning.of(context), context.device
    if device.l1_bytes - device.l1_reserved_bytes < tuning.least_sweep_bytes:
        return stages
    return merge_attention(
        stages, storage, lambda new: length_of(new[-1].serial[0]) > tuning.keys_at_once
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
