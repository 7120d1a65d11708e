"""Operators that choose elements by their values."""

from __future__ import annotations

from typing import Any, Literal

import tdsl
from tdsl import Tensor
from tdsl.lang.nn.operands import along, per_channel
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.library import FUNCTIONS
from tdsl.lang.tracer.shapes import integer
from tdsl.lang.tracer.symbolic import is_dynamic
from tdsl.onnx.operators.table import Numbers, operator


@operator("TopK")
def top_k(x: Tensor, k: Numbers, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    count = k[0] if isinstance(k, list) else k  # an attribute before opset 10
    if not (is_dynamic(count) or is_dynamic(x.shape[axis])):
        return tdsl.top_k(x, count, axis, largest=bool(largest))
    fits = (integer(count) >= 0) & (integer(count) <= integer(x.shape[axis]))
    dynamic.require(fits, tdsl.ShapeError, "the axis does not have k elements")
    positions = tdsl.argsort(x, axis, descending=bool(largest))[along(x, axis, slice(count))]
    return tdsl.take_along_axis(x, positions, axis), positions


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Any:
    if opset < 13:
        rows = x.reshape(*x.shape[: 1 if axis is None else axis], -1)
        return hardmax(rows, opset=13).reshape(x.shape)
    axis = -1 if axis is None else axis
    positions = per_channel(tdsl.arange(x.shape[axis]), x.ndim, axis)
    return (positions == x.argmax(axis, keepdims=True)).astype(x.dtype)


@operator("NonZero")
def nonzero(x: Tensor) -> Any:
    return tdsl.stack(tdsl.nonzero(x)) if x.ndim else tdsl.argwhere(x).T


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Any:
    return FUNCTIONS["compress"](condition, x, axis)


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Any:
    values, firsts, inverse, counts = tdsl.unique(x, True, True, True, axis)
    if sorted:
        return values, firsts, inverse.ravel(), counts
    order = tdsl.argsort(firsts)
    values = tdsl.take(values, order, axis or 0)
    return values, firsts[order], tdsl.argsort(order)[inverse.ravel()], counts[order]


@operator("NonMaxSuppression")
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Any:
    """Each trip takes the best box that is left, for all images and classes at once."""
    first, second = boxes[:, None, :, :2], boxes[:, None, :, 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows = tdsl.unstack(tdsl.minimum(first, second), axis=-1)
    highs = tdsl.unstack(tdsl.maximum(first, second), axis=-1)
    areas = (highs[0] - lows[0]) * (highs[1] - lows[1])
    limit, allowed = (0 if each is None else each.reshape(()) for each in (most, overlap))
    count, positions = scores.shape[2], tdsl.arange(scores.shape[2])

    def trip(state: Any) -> Any:
        taken, is_left, chosen = state
        peak = tdsl.where(is_left, scores, -tdsl.inf).max(-1, initial=-tdsl.inf, keepdims=True)
        best = tdsl.where(is_left & (scores == peak), positions, count).min(-1, initial=count)

        def of_best(x: Any) -> Any:
            return tdsl.take_along_axis(x, tdsl.minimum(best, count - 1)[..., None], -1)

        height, width = (
            tdsl.maximum(tdsl.minimum(high, of_best(high)) - tdsl.maximum(low, of_best(low)), 0)
            for low, high in zip(lows, highs, strict=True)
        )
        overlaps = height * width / (areas + of_best(areas) - height * width) > allowed
        chosen[:, :, taken] = best
        return taken + 1, is_left & ~overlaps & (positions != best[..., None]), chosen

    is_left = scores == scores if threshold is None else scores > threshold.reshape(())
    start = 0, is_left, tdsl.full(scores.shape, count)
    chosen = tdsl.while_loop(lambda state: (state[0] < limit) & state[1].any(), trip, start)[2]
    images, classes, ranks = tdsl.nonzero(chosen < count)
    return tdsl.stack([images, classes, chosen[images, classes, ranks]], 1)


@operator("TfIdfVectorizer")
def count_ngrams(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Any,
    ngram_indexes: Any,
    pool_int64s: Any,
    weights: Any = None,
) -> Any:
    totals, done = tdsl.zeros((*x.shape[:-1], max(ngram_indexes) + 1), tdsl.float32), 0
    stops = [*ngram_counts[1:], len(pool_int64s)]
    for n, (start, stop) in enumerate(zip(ngram_counts, stops, strict=True), 1):
        grams = tdsl.asarray(pool_int64s[start:stop], tdsl.int64).reshape((stop - start) // n, n)
        columns, done = ngram_indexes[done : done + grams.shape[0]], done + grams.shape[0]
        for gap in range(1, max_skip_count + 2 if n > 1 else 2):
            span = (n - 1) * gap + 1
            if columns and min_gram_length <= n <= max_gram_length and span <= x.shape[-1]:
                seen = tdsl.sliding_window_view(x, span, -1)[..., None, ::gap]
                totals[..., columns] += (seen == grams).all(-1).sum(-2, dtype=tdsl.float32)
    totals = tdsl.minimum(totals, 1) if mode == "IDF" else totals
    return totals * tdsl.asarray(weights, tdsl.float32) if weights and mode != "TF" else totals
