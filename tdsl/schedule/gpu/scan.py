"""The nests for scans on a GPU."""

from __future__ import annotations

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import ceil_divide, load, read, shuffle, where
from tdsl.ir.expr.expression import ZERO, Expr, axis, constant, variable
from tdsl.ir.loops.statements import BLOCK, THREAD, WARP, Assign, Barrier, Exchange, For, Store
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Kind, Part, Stage, extent, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.accumulators import doublings, scan_identity, scan_lanes, scan_step
from tdsl.schedule.axes import is_contiguous
from tdsl.schedule.chunks import in_chunks
from tdsl.schedule.context import Context
from tdsl.schedule.gpu.reduction import team_for_rows
from tdsl.schedule.gpu.threads import Items, along_parallel_axis, lanes_along
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Statements, loop, store


def split_long_scans(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Cut a scan with few lines into chunks, and add to each the total of those before it."""
    result = []
    for stage in stages:
        if stage.kind is Kind.SCAN and not stage.parts[0].is_ordered:
            loads = storage.flatten(stage.reads)
            is_row = any(is_contiguous(each, stage.serial[0]) for each in loads)
            size, lines = (16 * BLOCK, 1) if is_row else (BLOCK // 2, BLOCK)
            few = volume(stage.axes) < context.device.cores * lines
            is_large = stage.points >= 2 * context.tuning.small_work
            if context.sizes.prefer(few & ((volume(stage.serial) >= 4 * size) & is_large)):
                result += _split(stage, storage, size)
                continue
        result.append(stage)
    return result


def _split(stage: Stage, storage: Storage, size: int) -> list[Stage]:
    (part,), (scanned,), (target,) = stage.parts, stage.serial, stage.targets
    chunk = axis("chunk", ceil_divide(extent(scanned), size))
    chunked = in_chunks(stage, scanned, chunk, constant(size), padded=True)
    (within,), (value,) = chunked.serial, chunked.values

    def indices(*pieces: Expr) -> list[Expr]:
        return [at for each in target.indices for at in (pieces if each is scanned else [each])]

    def scan(axes: tuple[Expr, ...], along: Expr, result: Expr, value: Expr) -> Stage:
        return Stage(
            Kind.SCAN, axes, (along,), (Part((result,), (value,), part.combiner),), stage.sources
        )

    partial = storage.declare_over(target.dtype, indices(chunk, within))
    totals = storage.declare_over(target.dtype, indices(chunk))
    last, own = (
        read(partial, indices(*at))
        for at in [(chunk, constant(size - 1)), index.divide(scanned, constant(size))]
    )
    earlier = read(totals, indices(scanned // size - 1), scanned >= size)
    joined = where(scanned >= size, scan_step(part, earlier, own), own)
    return [
        scan((*stage.axes, chunk), within, read(partial, indices(chunk, within)), value),
        scan(stage.axes, chunk, read(totals, indices(chunk)), last),
        Stage.map(target, joined, stage.sources),
    ]


def plan_scan(stage: Stage, site: Site) -> Nest:
    if along_parallel_axis(stage):
        return ThreadScan(stage, lanes_along(stage, stage.axes[-1]))
    width = lanes_along(stage, stage.serial[0])
    if stage.parts[0].is_ordered or (team := team_for_rows(stage, site, width)) == 1:
        return ThreadScan(stage, 1)
    scratch: dict[Expr, Expr] = {}
    totals = site.declare(scratch, stage.values[0].dtype, BLOCK // WARP) if team > WARP else None
    return TeamScan(stage, width, totals, scratch=scratch)


@record
class _Scan(Nest):
    width: int

    @property
    def nothing(self) -> Expr:
        return scan_identity(self.stage.parts[0])

    def _combine(self, earlier: Expr, later: Expr) -> Expr:
        return scan_step(self.stage.parts[0], earlier, later)

    def _variable(self, role: str, width: int = 1) -> Expr:
        return variable(f"{self.stage.name}_{role}", self.stage.values[0].dtype, width)


@record
class ThreadScan(_Scan):
    """Each thread runs down lines of its own."""

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(each, BLOCK * self.width, self.width) for each in self.stage.axes[-1:]]

    def describe(self) -> str:
        return f"{self.width} lines in each of {BLOCK} threads"

    def lower(self) -> Statements:
        lines = Items.over(self.stage.axes, self.width)
        number = lines.counter("line")
        line = lines.at(number)
        terms = Items.over(self.stage.serial, within=line)
        step = terms.counter("term")
        target, value = (line | terms.at(step)).of(self.stage.expressions)
        carry = self._variable("carry", self.width)
        advance = [Assign((carry,), (self._combine(carry, value),)), *store(target, carry)]
        body = (Assign((carry,), (self.nothing,)), *loop(step, advance))
        return [For(number, extent(number), body, THREAD, BLOCK)]


@record
class TeamScan(_Scan):
    """A warp or a whole block runs along a row: within vectors, then threads, then warps."""

    totals: Expr | None  # a buffer for the total of each warp, if the team is the block

    @property
    def team(self) -> int:
        return WARP if self.totals is None else BLOCK

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(each, BLOCK // self.team, 1) for each in self.stage.axes[-1:]]

    def describe(self) -> str:
        return f"teams of {self.team} threads along rows, {self.width} terms at a time"

    def lower(self) -> Statements:
        width, team, place = self.width, self.team, THREAD % WARP
        rows = Items.over(self.stage.axes)
        number = rows.counter("row")
        row = rows.at(number)
        terms = Items.over(self.stage.serial, width, within=row)
        first = terms.counter("first")
        term = terms.at(first + THREAD % team)
        target, value = (row | term).of(self.stage.expressions)
        own = self._variable("own", width)
        total, other, before, carry = map(self._variable, ("total", "other", "before", "carry"))

        body: Statements = [Assign((own,), (where(term.mask, value, self.nothing),))]
        body.append(Assign((own,), (scan_lanes(self.stage.parts[0], own),)))
        body.append(Assign((total,), (shuffle([width - 1], own),)))
        for distance in doublings(WARP):
            body.append(Exchange((other,), (total,), place - distance))
            joined = where(place >= distance, self._combine(other, total), total)
            body.append(Assign((total,), (joined,)))
        body.append(Exchange((before,), (total,), place - 1))
        earlier = where(place > 0, before, self.nothing)
        if self.totals is None:
            body.append(Exchange((other,), (total,), constant(WARP - 1)))
            whole = other
        else:
            body += [Store(self.totals, THREAD // WARP, total, place.equals(WARP - 1)), Barrier()]
            whole, warps_before = load(self.totals, ZERO), self.nothing
            for warp in range(1, BLOCK // WARP):
                warps_before = where(warp <= THREAD // WARP, whole, warps_before)
                whole = self._combine(whole, load(self.totals, constant(warp)))
            earlier = self._combine(warps_before, earlier)
        running = self._combine(self._combine(carry, earlier), own)
        body += [Assign((own, carry), (running, self._combine(carry, whole))), *store(target, own)]
        body += [] if self.totals is None else [Barrier()]
        along_row = (Assign((carry,), (self.nothing,)), *loop(first, body, team))
        return [For(number, extent(number), along_row, THREAD // team, BLOCK // team)]
