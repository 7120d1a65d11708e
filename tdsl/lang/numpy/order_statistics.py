"""The elements of given ranks. A few of a long row do not need all of it sorted."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from tdsl.ir.dtypes import INT64
from tdsl.ir.expr.expression import constant
from tdsl.ir.graph.nodes import operand
from tdsl.lang.numpy.elementwise import fmin, where
from tdsl.lang.numpy.joining import concat, stack
from tdsl.lang.numpy.numerics import nearest
from tdsl.lang.numpy.ordering import gather, partition, sort
from tdsl.lang.numpy.selection import true_positions
from tdsl.lang.tracer.context import current, decide
from tdsl.lang.tracer.primitives import fresh, iota, reindex
from tdsl.lang.tracer.shapes import broadcast_shapes, count
from tdsl.lang.tracer.tensor import Tensor

_SHORTEST = 1 << 15  # of a row that is not simply sorted
_MOST_RANKS = 5
_SAMPLE = 1 << 13
_MARGIN = math.isqrt(3 * _SAMPLE)  # 3.5 standard deviations of a rank in the sample


def order_statistics(x: Tensor, ranks: list[Tensor]) -> list[Tensor]:
    """Along the last axis, with NaN last. Each of `ranks` is at most one above the first."""
    length, wanted, trace = x.extents[-1], count(ranks[0].extents), current()
    is_few = wanted.is_constant and 0 < wanted.value <= _MOST_RANKS
    is_plain = trace.is_on_host() and not trace.derive and x.element.kind in "iuf"
    if not (is_few and is_plain) or length.is_dynamic or decide(length < _SHORTEST):
        ordered = sort(x)
    elif x.ndim == 1:
        return _between_pivots(x, ranks)
    else:
        ordered = partition(x, concat(ranks, None))
    return [_at(ordered, each) for each in ranks]


def _at(ordered: Tensor, ranks: Tensor) -> Tensor:
    shape = broadcast_shapes(ranks.extents, ordered.extents[:-1])
    first = len(shape) - ordered.ndim + 1
    return reindex(
        ordered, "gather", shape, lambda *at: (*at[first:], operand(0)), index_tensors=[ranks]
    )


def _between_pivots(x: Tensor, ranks: list[Tensor]) -> list[Tensor]:
    """As Floyd and Rivest do: a sample gives two pivots that very likely enclose each rank, and
    only what lies strictly between them is sorted. If a pair turns out not to, everything is."""
    step, dtype = x.shape[0] // _SAMPLE, x.element
    at = iota((constant(_SAMPLE),), lambda i: i)
    sample = sort(gather(x, at * step + (at * at * 0x9E3779B1 >> 16) % step))
    sample = fmin(sample, math.inf) if dtype.is_float else sample
    wanted = stack(ranks, -1).reshape(-1, len(ranks))
    middle = (wanted[:, 0] * (_SAMPLE / x.shape[0])).astype(INT64.numpy)
    lows = where(middle < _MARGIN, dtype.lowest, nearest(sample, middle - _MARGIN))
    highs = where(middle + _MARGIN >= _SAMPLE, dtype.highest, nearest(sample, middle + _MARGIN))
    pairs = list(zip(lows, highs, strict=True))

    def counts(compare: Any, among: Tensor, pivots: Tensor) -> Tensor:
        return stack([compare(among, each).sum() for each in pivots])[:, None]

    below, to_low = counts(operator.lt, x, lows), counts(operator.le, x, lows)
    under_high, to_high = counts(operator.lt, x, highs), counts(operator.le, x, highs)
    is_missed = ((wanted < below) | (wanted >= to_high)).any()
    is_kept = functools.reduce(operator.or_, [(x > a) & (x < b) for a, b in pairs], is_missed)
    kept = sort(gather(x, true_positions(is_kept)))
    found = nearest(kept, wanted - to_low + counts(operator.le, kept, lows))
    found = where((wanted >= below) & (wanted < to_low), lows[:, None], found)
    found = where((wanted >= under_high) & (wanted < to_high), highs[:, None], found)
    return [fresh(found[:, k].reshape(each.shape)) for k, each in enumerate(ranks)]
