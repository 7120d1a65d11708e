"""Asking for memory before a vector loop gets to it, which hardware does only within a page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tdsl.ir.expr.algebra import substitute, where
from tdsl.ir.expr.expression import ZERO, Expr, lane
from tdsl.ir.expr.index import coefficient, polynomial
from tdsl.ir.loops.statements import Assign, For, If, Prefetch, Statement, Store
from tdsl.schedule.reshaping import SHORT_AXIS
from tdsl.schedule.stages import accesses
from tdsl.schedule.vectors import CACHE_LINE, Statements, prefetch

_AHEAD_BYTES = 2048  # about what memory delivers while one request is under way
_SHORT_RUN_BYTES = 4096
_MOST_REQUESTS = 32
_L1_WAYS = 8


def with_prefetches(body: Sequence[Statement], around: Sequence[For] = ()) -> Statements:
    """Stores are included, because a cache reads a line before it writes to it."""
    result: Statements = []
    for each in body:
        if isinstance(each, For):
            requests = _requests(each, around)
            each = replace(each, body=(*requests, *with_prefetches(each.body, (*around, each))))
        elif isinstance(each, If):
            each = replace(each, body=tuple(with_prefetches(each.body, around)))
        result.append(each)
    return result


def _requests(loop: For, around: Sequence[For]) -> Statements:
    if loop.step == 1 or any(isinstance(each, Prefetch) for each in loop.body):
        return []
    outer = around[-1] if around else None
    streams, requests = _streams(loop, around), []
    for source, offset, stride in streams:
        size = source.dtype.bytes
        ahead: Expr | int = min(_AHEAD_BYTES, 2 * _AHEAD_BYTES // len(streams)) // size
        ahead *= 1 if stride > 0 else -1
        across = None if outer is None else coefficient(offset, outer.position)
        if outer is not None and across is not None and across is not ZERO:
            # What follows a short run is the next run, wherever that lies.
            run = loop.stop * abs(stride) * size * len(streams)
            runs = where(run <= _AHEAD_BYTES, 4, 1) * outer.step
            ahead = where(
                loop.stop <= _SHORT_RUN_BYTES // size // abs(stride), across * runs, ahead
            )
        # Rows of one array can share a set of the L1 cache, and evict one another before use.
        level = 1 if sum(other is source for other, _, _ in streams) < _L1_WAYS else 2
        requests += prefetch(source, offset + ahead, loop.step * abs(stride), level)
    return requests[:_MOST_REQUESTS]


def _streams(loop: For, around: Sequence[For]) -> list[tuple[Expr, Expr, int]]:
    """The buffer, first offset and stride of each access that moves steadily through memory."""
    # A loop over the blocks of a row is part of that row: it is the next one out that repeats.
    repeating = [each.position for each in around if each.position not in loop.start.free]
    streams: dict[tuple[Expr, Expr], tuple[Expr, Expr, int]] = {}
    for source, offset in _touched(loop.body):
        stride = coefficient(offset, loop.position)
        if source.value[1] != "global" or stride is None or not stride.is_constant:
            continue
        first = substitute(offset, {lane(offset.width): ZERO})
        is_reused = bool(repeating) and repeating[-1] not in first.free
        if first.width == 1 and 0 < abs(stride.value) <= SHORT_AXIS and not is_reused:
            key = source, first - polynomial(first).get((), 0) % CACHE_LINE  # neighbours share
            streams.setdefault(key, (source, first, stride.value))
    return list(streams.values())


def _touched(body: Sequence[Statement]) -> Iterator[tuple[Expr, Expr]]:
    """The buffer and offset of each access, apart from those in inner loops."""
    for each in body:
        if isinstance(each, If):
            yield from _touched(each.body)
        elif isinstance(each, Assign):
            yield from ((a.args[0], a.args[2]) for a in accesses(each.values))
        elif isinstance(each, Store):
            yield from ((a.args[0], a.args[2]) for a in accesses([each.value]))
            yield each.buffer, each.offset
