"""Asking for memory before a vector loop gets to it, which hardware does only within a page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tdsl.ir.expr.algebra import substitute, where
from tdsl.ir.expr.expression import ZERO, Expr, lane
from tdsl.ir.expr.index import coefficient, polynomial
from tdsl.ir.loops.statements import Assign, For, If, Prefetch, Statement, Store
from tdsl.ir.stages.stage import accesses
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.vectors import Statements

CACHE_LINE = 64


def prefetch(source: Expr, offset: Expr, elements: int = 1, level: int = 1) -> Statements:
    """A prefetch may point anywhere, but a load that gave its address could stray and fault."""
    lines = range(0, elements, CACHE_LINE // source.dtype.bytes)
    return [] if accesses([offset]) else [Prefetch(source, offset + k, level) for k in lines]


def with_prefetches(
    body: Sequence[Statement], around: Sequence[For], tuning: CpuTuning
) -> Statements:
    """Stores are included, because a cache reads a line before it writes to it."""
    result: Statements = []
    for each in body:
        if isinstance(each, For):
            inner = with_prefetches(each.body, (*around, each), tuning)
            each = replace(each, body=(*_requests(each, around, tuning), *inner))
        elif isinstance(each, If):
            each = replace(each, body=tuple(with_prefetches(each.body, around, tuning)))
        result.append(each)
    return result


def _requests(loop: For, around: Sequence[For], tuning: CpuTuning) -> Statements:
    if loop.step == 1 or any(isinstance(each, Prefetch) for each in loop.body):
        return []
    outer = around[-1] if around else None
    streams, requests, distance = _streams(loop, around, tuning), [], tuning.prefetch_distance
    for source, offset, stride in streams:
        size = source.dtype.bytes
        ahead: Expr | int = min(distance, 2 * distance // len(streams)) // size
        ahead *= 1 if stride > 0 else -1
        across = None if outer is None else coefficient(offset, outer.position)
        if outer is not None and across is not None and across is not ZERO:
            # What follows a short run is the next run, wherever that lies.
            run = loop.stop * abs(stride) * size * len(streams)
            runs = where(run <= distance, 4, 1) * outer.step
            ahead = where(
                loop.stop <= tuning.page_bytes // size // abs(stride), across * runs, ahead
            )
        # Rows of one array can share a set of the L1 cache, and evict one another before use.
        level = 1 if sum(other is source for other, _, _ in streams) < tuning.l1_ways else 2
        requests += prefetch(source, offset + ahead, loop.step * abs(stride), level)
    return requests[: tuning.most_prefetches]


def _streams(loop: For, around: Sequence[For], tuning: CpuTuning) -> list[tuple[Expr, Expr, int]]:
    """The buffer, first offset and stride of each access that moves steadily through memory."""
    # A loop over the blocks of a row is part of that row: it is the next one out that repeats.
    repeating = [each.position for each in around if each.position not in loop.start.free]
    streams: dict[tuple[Expr, Expr], tuple[Expr, Expr, int]] = {}
    for source, offset in _touched(loop.body):
        stride = coefficient(offset, loop.position)
        if source.is_local or stride is None or not stride.is_constant:
            continue
        first = substitute(offset, {lane(offset.width): ZERO})
        is_reused = bool(repeating) and repeating[-1] not in first.free
        if first.width == 1 and 0 < abs(stride.value) <= tuning.short_axis and not is_reused:
            key = source, first - polynomial(first).get((), 0) % CACHE_LINE  # neighbours share
            streams.setdefault(key, (source, first, stride.value))
    return list(streams.values())


def _touched(body: Sequence[Statement]) -> Iterator[tuple[Expr, Expr]]:
    """The buffer and offset of each access, apart from those in inner loops."""
    for each in body:
        if isinstance(each, If):
            yield from _touched(each.body)
        elif isinstance(each, Assign):
            yield from ((a.buffer, a.offset) for a in accesses(each.values))
        elif isinstance(each, Store):
            yield from ((a.buffer, a.offset) for a in accesses([each.value]))
            yield each.buffer, each.offset
