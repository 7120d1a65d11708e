"""Asking for memory before a vector loop gets to it, which hardware does only within a page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tdsl.ir.expr.algebra import substitute, where
from tdsl.ir.expr.expression import ZERO, Expr, lane
from tdsl.ir.expr.index import coefficient, polynomial
from tdsl.ir.loops.statements import Assign, For, If, Prefetch, Statement, Store
from tdsl.ir.records import record
from tdsl.ir.stages.stage import accesses
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.vectors import Statements

CACHE_LINE = 64


def prefetch(source: Expr, offset: Expr, elements: int = 1, level: int = 1) -> Statements:
    """A prefetch may point anywhere, but a load that gave its address could stray and fault."""
    lines = range(0, elements, CACHE_LINE // source.dtype.bytes)
    return [] if accesses([offset]) else [Prefetch(source, offset + k, level) for k in lines]


@record
class Prefetching:
    """Stores are included, because a cache reads a line before it writes to it.

    Lines are fetched only as far as L2, where many requests can be under way at once.
    """

    tuning: CpuTuning
    follows_streams: bool  # whether the hardware does better by itself with many long streams
    is_cached: bool  # and with a few of any length
    turn: Expr | None = None  # of a sliding window

    def block(self, body: Sequence[Statement], around: Sequence[For] = ()) -> tuple[Statement, ...]:
        result = []
        for each in body:
            if isinstance(each, For):
                requests = self._requests(each, around)
                each = replace(each, body=(*requests, *self.block(each.body, (*around, each))))
            elif isinstance(each, If):
                each = replace(each, body=self.block(each.body, around))
            result.append(each)
        return tuple(result)

    def _requests(self, loop: For, around: Sequence[For]) -> Statements:
        if loop.step == 1 or any(isinstance(each, Prefetch) for each in loop.body):
            return []
        streams, requests = _streams(loop, around, self.tuning), []
        are_many = len(streams) >= self.tuning.rows_at_once
        if self.is_cached and not are_many:
            return []
        touched = {_line(source, offset) for source, offset, _ in streams}
        for source, offset, stride in streams:
            if self.turn is None:
                later = offset + self._ahead(loop, around, source, offset, stride, len(streams))
            else:  # the next turn's row arrives while the other stages work
                later = substitute(offset, {self.turn: self.turn + 1})
            if self.turn is None or _line(source, later) not in touched:
                requests += prefetch(source, later, loop.step * abs(stride), level=2)
        requests = requests[: self.tuning.most_prefetches]
        if requests and self.follows_streams and are_many and self.turn is None:
            run = loop.stop * min(abs(step) * source.dtype.bytes for source, _, step in streams)
            return [If(run <= self.tuning.page_bytes, tuple(requests))]
        return requests

    def _ahead(
        self, loop: For, around: Sequence[For], source: Expr, offset: Expr, stride: int, count: int
    ) -> Expr | int:
        size, distance = source.dtype.bytes, self.tuning.prefetch_distance
        ahead = min(distance, 2 * distance // count) // size * (1 if stride > 0 else -1)
        across = coefficient(offset, around[-1].position) if around else None
        if across is None or across is ZERO:
            return ahead
        # What follows a short run is the next run, wherever that lies.
        run = loop.stop * abs(stride) * size
        runs = where(run * count <= distance, 4, 1) * around[-1].step
        return where(run <= self.tuning.page_bytes, across * runs, ahead)


def _line(source: Expr, offset: Expr) -> tuple[Expr, Expr]:
    """The same for accesses that are a few elements apart."""
    near = polynomial(offset).get((), 0) + CACHE_LINE // 2
    return source, offset - near % CACHE_LINE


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
        if first.width == 1 and 0 < abs(stride.value) <= tuning.short_row and not is_reused:
            streams.setdefault(_line(source, first), (source, first, stride.value))
    return list(streams.values())


def _touched(body: Sequence[Statement]) -> Iterator[tuple[Expr, Expr]]:
    """The buffer and offset of each access, apart from those in inner loops."""
    for each in body:
        if isinstance(each, If):
            if each.condition.op != "shuffle":  # or it looks at lanes of data, and may be rare
                yield from _touched(each.body)
        elif isinstance(each, Assign):
            yield from ((a.buffer, a.offset) for a in accesses(each.values))
        elif isinstance(each, Store):
            yield from ((a.buffer, a.offset) for a in accesses([each.value]))
            yield each.buffer, each.offset
