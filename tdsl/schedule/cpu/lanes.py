"""Which axis a CPU's vectors run along, how wide they are, and how their loop ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, constant
from tdsl.ir.expr.index import bounds
from tdsl.ir.loops.statements import For, If
from tdsl.ir.stages.stage import Stage, cost, extent
from tdsl.schedule.axes import stride
from tdsl.schedule.nest import Site
from tdsl.schedule.vectors import Lanes, Statements, loop

Body: TypeAlias = Callable[[Lanes], Statements]
VectorLoop: TypeAlias = Callable[[Expr, int, Body], Statements]


def masked_loop(along: Expr, width: int, body: Body) -> Statements:
    """One copy of the body serves whole vectors and the last, partial one."""
    if extent(along) is constant(width):  # then the lanes' positions are known, and can be shuffled
        return body(Lanes(along, ZERO, width))
    return loop(along, body(Lanes.clipped(along, width)), width)


def tail(along: Expr, width: int, body: Body) -> Statements:
    """The partial vector that whole ones leave at the end of an axis."""
    start = extent(along) // width * width
    needed = start < extent(along)
    if needed.is_constant and not needed.value:
        return []
    return [If(needed, tuple(body(Lanes.clipped(along, width, start))))]


def split_loop(along: Expr, width: int, body: Body, last: VectorLoop = tail) -> Statements:
    """Whole vectors with no mask, and then the `last` one."""
    if extent(along) is constant(width):
        return masked_loop(along, width, body)
    stop = extent(along) // width * width
    whole = For(along, stop, tuple(body(Lanes(along, along, width))), step=width)
    return [*([] if stop is ZERO else [whole]), *last(along, width, body)]


def overlapping_loop(along: Expr, width: int, body: Body) -> Statements:
    """The last vector ends with the axis, and so repeats some of the one before."""

    def last(along: Expr, width: int, body: Body) -> Statements:
        length = extent(along)
        whole = body(Lanes(along, length - width, width))
        short = body(Lanes.clipped(along, width, ZERO))
        if length.is_constant:
            return (whole if length.value >= width else short) if length.value % width else []
        return [If(length % width > 0, (If(length >= width, tuple(whole), tuple(short)),))]

    return split_loop(along, width, body, last)


def narrowing_loop(lanes: int) -> VectorLoop:
    """Whole vectors, and then what is left `lanes` at a time, which is less code to compile."""

    def last(along: Expr, width: int, body: Body) -> Statements:
        start, rest = extent(along) // width * width, tuple(body(Lanes.clipped(along, lanes)))
        return [] if start is extent(along) else [For(along, extent(along), rest, start, lanes)]

    return partial(split_loop, last=last)


def usual_loop(site: Site) -> VectorLoop:
    """With mask registers a mask is cheap, so only a large stage has its body compiled twice."""
    return masked_loop if has_masks(site) and not site.matters(TRUE) else split_loop


def has_masks(site: Site) -> bool:
    return site.context.processor.vector_bytes > 32


def unrolled_width(site: Site, stage: Stage, along: Expr, vectors: int) -> int:
    """Lanes for a loop that is unrolled `vectors` times, unless its axis is too short."""
    lanes = site.lanes(stage)
    length = site.whole(extent(along))
    if lanes == 1 or vectors == 1 or (bounds(length)[1] < 6 * lanes and not length.is_constant):
        return lanes
    if length.is_dynamic and any(stride(each, along) is None for each in stage.reads):
        return lanes  # a gather costs as much for idle lanes, and a sparse row has few
    if length.is_constant:
        while vectors > 1 and length.value % (lanes * vectors) and length.value < 6 * lanes:
            vectors //= 2
        return lanes * vectors
    return lanes if site.matters(length < 6 * lanes) else lanes * vectors


def fitted_width(site: Site, along: Expr, width: int) -> int:
    """No more lanes than an axis of constant length has, since the others would need a mask."""
    length = site.whole(extent(along))
    return min(width, length.value) if length.is_constant and length.value > 1 else width


def best_axis(site: Site, stage: Stage, candidates: Sequence[Expr]) -> Expr:
    """The axis along which vectors load and store most cheaply; of equals, the last."""
    lanes, short_row = site.lanes(stage), site.context.tuning.short_row
    arithmetic = cost(stage.values)

    def price(along: Expr, is_short: bool = False) -> float:
        total, length = float(arithmetic), site.whole(extent(along))
        is_one_vector = length.is_constant and length.value <= min(lanes, short_row)
        for access in stage.accesses:
            step = stride(access, along)
            if step is not None and step.is_constant and abs(step.value) <= short_row:
                total += abs(step.value)
            elif step is not None or along in access.offset.free:
                moved = access.offset - substitute(access.offset, {along: ZERO})
                is_shuffle = is_one_vector and step is None and moved.free == {along}
                total += 2 if is_shuffle else 2 * lanes
        used = min(length.value, lanes) if length.is_constant else lanes
        if along in stage.serial and length.is_constant:
            total += 16 * lanes / max(length.value, lanes)  # for combining the lanes
        elif along in stage.serial:
            total += 0.5
        return total / (lanes / 4 if is_short else used)

    options = [each for each in reversed(candidates) if not stage.is_ragged(each)]
    best = min(options, key=price)
    other = min(options, key=lambda each: price(each, each is best))
    is_open = other is not best and not site.whole(extent(best)).is_constant
    return other if is_open and site.matters(extent(best) <= lanes // 2) else best
