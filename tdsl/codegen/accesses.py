"""Loads and stores whose lanes lie close together, as contiguous ones and shuffles."""

from __future__ import annotations

from itertools import accumulate

from tdsl.codegen.lanes import any_on, conjuncts, split, threshold
from tdsl.codegen.primitives import pattern, rarely
from tdsl.ir.device import Processor
from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr.algebra import load, shuffle, swap_all, where
from tdsl.ir.expr.expression import FALSE, TRUE, ZERO, Expr, lane, make, postorder
from tdsl.ir.expr.index import bounds, divide
from tdsl.ir.loops.statements import Store


def contiguous_base(offset: Expr) -> Expr | None:
    """Where the first lane is, if the others follow it one by one."""
    base, steps, rest = split(offset)
    return base if rest is ZERO and steps == tuple(range(offset.width)) else None


def expand_load(expr: Expr, processor: Processor) -> Expr | None:
    source, mask, offset = expr.args
    if offset.width == 1:
        return None if mask.width == 1 else where(mask, load(source, offset, any_on(mask)), 0)
    # The loads and shuffles must cost less than one step for each lane.
    spread = max(4, processor.vector_bytes // (4 * source.dtype.bytes))
    found = _window(offset, spread)
    if found is None:
        return _within_one_period(expr)
    window, places = found
    if (window_mask := _readable(mask, places, window.width)) is None:
        return None
    picked = shuffle(places, load(source, window, window_mask))
    return picked if mask.width == 1 else where(mask, picked, 0)


def _within_one_period(expr: Expr) -> Expr | None:
    """Where an offset divides the position, most vectors share one quotient, and need no gather."""
    source, mask, offset = expr.args
    simpler: dict[Expr, Expr] = {}
    fits = TRUE
    for each in postorder([offset], lambda each: each.width == 1):
        if each.op in ("floor_divide", "remainder") and each.dtype is INDEX:
            dividend, divisor = each.args[0], each.args[1]
            base, steps, rest = split(swap_all([dividend], simpler)[0])
            is_short = bounds(divisor)[1] <= 2 * (max(steps) - min(steps))
            if rest is not ZERO or divisor.width > 1 or bounds(divisor)[0] < 0 or is_short:
                return None
            whole, left = divide(base + min(steps), divisor)
            fits &= left + max(steps) - min(steps) < divisor
            within = swap_all([dividend], simpler)[0] - base - min(steps) + left
            simpler[each] = whole if each.op == "floor_divide" else within
    (steady,) = swap_all([offset], simpler)
    if not simpler or split(steady).rest is not ZERO:
        return None
    crosses = ~fits
    if any(each is crosses for each in postorder([mask])):
        return None  # this is the gather itself
    return rarely(crosses, load(source, offset, mask & crosses), load(source, steady, mask & fits))


def expand_store(store: Store, processor: Processor) -> Store:
    found = _window(store.offset, 4) if store.offset.width > 1 else None
    if found is None:
        return store
    window, places = found
    lane_at = {place: number for number, place in enumerate(places)}
    has_gaps = window.width > len(places)
    if len(lane_at) < len(places) or (has_gaps and not processor.has("avx512bw")):
        return store
    order = [lane_at.get(place, 0) for place in range(window.width)]
    mask = shuffle(order, store.mask)
    if has_gaps:
        mask &= pattern([place in lane_at for place in range(window.width)], BOOL)
    return Store(store.buffer, window, shuffle(order, store.value), mask)


def _window(offset: Expr, spread: int) -> tuple[Expr, list[int]] | None:
    """The contiguous offsets from the least lane to the greatest, and each lane's place there."""
    base, steps, rest = split(offset)
    least, span = min(steps), max(steps) - min(steps) + 1
    if rest is not ZERO or span > spread * offset.width or contiguous_base(offset) is not None:
        return None
    return base + least + lane(span), [step - least for step in steps]


def _readable(mask: Expr, places: list[int], span: int) -> Expr | None:
    """A mask for the window that covers the lanes that are on, and nothing beyond them."""
    scalar, vectors = conjuncts(mask)
    if span == 1:
        return any_on(mask)
    if not vectors:
        return scalar
    if len(vectors) == 1 and (known := threshold(vectors[0])):
        # An element may be read if a lane is on at or before it, and one at or after it.
        keys = [max(known.keys)] * span
        for place, key in zip(places, known.keys, strict=True):
            keys[place] = min(keys[place], key)
        before, after = accumulate(keys, min), list(accumulate(keys[::-1], min))[::-1]
        return scalar & make("less", BOOL, (pattern(map(max, before, after)), known.limit))
    if len(set(places)) == len(places):
        lane_at = {place: number for number, place in enumerate(places)}
        return shuffle([lane_at.get(place, len(places)) for place in range(span)], mask, FALSE)
    return None
