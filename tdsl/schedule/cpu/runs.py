"""Nests for work that has no lanes: a library's ufunc, or a scatter to indices from data.

The operands of a run of points are still computed in lanes, and wait in scratch.
"""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.dtypes import INDEX, INT64
from tdsl.ir.expr.algebra import cast, load, minimum, substitute
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, axis
from tdsl.ir.loops.statements import Foreign
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Kind, Part, Stage, accesses, cost, extent
from tdsl.schedule.axes import is_contiguous, stride
from tdsl.schedule.cpu.elementwise import plan_elementwise
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Lanes, Statements, loop, loops, store

_RUN = 512  # points, whose operands stay in the L1 cache
_SCALAR_COST = 4  # of an operand that is as quickly computed where it is used


def plan_runs(stage: Stage, site: Site) -> Nest | None:
    (target, *_), (value, *_) = stage.targets, stage.values
    if value.op == "call" and value.value.is_foreign and stage.axes and not stage.serial:
        is_plain = not stage.parts[0].combiner and value.dtype is target.dtype
        return _foreign(stage, site) if is_plain and _is_strided(target, stage.axes[-1]) else None
    is_serial = stage.kind is Kind.SCATTER and not target.free.isdisjoint(stage.serial)
    is_indirect = is_serial and accesses([target.offset])
    return _scatter(stage, site) if is_indirect and site.lanes(stage) > 1 else None


def _is_strided(value: Expr, along: Expr) -> bool:
    is_whole = value.op == "load" and value.mask is TRUE
    return is_whole and (step := stride(value, along)) is not None and along not in step.free


class _Operands:
    """Those of the run that starts at `along`."""

    def __init__(self, along: Expr, site: Site) -> None:
        self.along, self.site = along, site
        self.within = axis("within", minimum(extent(along) - along, _RUN))
        self.scratch: dict[Expr, Expr] = {}
        self.fills: list[Nest] = []

    def in_run(self, value: Expr) -> Expr:
        return substitute(value, {self.along: self.along + self.within})

    def held(self, value: Expr) -> Expr:
        dtype = INT64 if value.dtype is INDEX else value.dtype
        target = load(self.site.declare(self.scratch, dtype, _RUN), self.within)
        part = Part((target,), (cast(self.in_run(value), dtype),))
        own = replace(self.site, name=target.buffer.name, points=ZERO)
        self.fills.append(plan_elementwise(Stage(Kind.MAP, (self.within,), (), (part,)), own))
        self.scratch |= self.fills[-1].scratch
        return cast(target, value.dtype)

    def nest(self, stage: Stage, outer: list[Expr], body: Statements, name: str) -> Nest:
        return Runs(stage, outer, self.along, self.fills, body, name, scratch=self.scratch)


def _foreign(stage: Stage, site: Site) -> Nest:
    (target, value), (*outer, along) = stage.expressions, stage.axes
    operands = _Operands(along, site)
    arrays = [
        operands.in_run(each) if _is_strided(each, along) else operands.held(each)
        for each in (*value.args[2:], target)
    ]
    starts = tuple(substitute(each, {operands.within: ZERO}) for each in arrays)
    strides = [(x.dtype.bytes, stride(x, operands.within)) for x in arrays]
    steps = tuple(size * step for size, step in strides if step is not None)
    assert len(steps) == len(arrays)
    function, data = (cast(each, INDEX) for each in value.args[:2])
    call = Foreign(function, (starts, (extent(operands.within),), steps, data))
    return operands.nest(stage, outer, [call], value.value.name)


def _scatter(stage: Stage, site: Site) -> Nest | None:
    (target, value), (part,), (*outer, along) = stage.expressions, stage.parts, stage.serial
    reads_itself = any(each.buffer is target.buffer for each in stage.reads)
    if reads_itself or any(along in extent(each).free for each in stage.axes):
        return None
    outer, length = [*stage.axes, *outer], extent(along)
    if length.is_constant and length.value <= 16 and not stage.axes:
        is_row = is_contiguous(target, along) and length.value.bit_count() == 1
        if not is_row or length is ONE:
            return None
        row = store(*Lanes(along, ZERO, length.value).of([target, part.stored_value]))
        return Rows(stage, loops(outer, row))
    is_row = any(is_contiguous(target, each) for each in stage.axes)
    if is_row or target.mask is not TRUE or not site.matters(length >= 64):
        return None
    operands = _Operands(along, site)
    offset, term = (
        operands.held(each) if cost([each], along) > _SCALAR_COST else operands.in_run(each)
        for each in (target.offset, value)
    )
    one = replace(part, targets=(load(target.buffer, offset),), values=(term,))
    body = loop(operands.within, store(one.targets[0], one.stored_value))
    return operands.nest(stage, outer, body, "one at a time")


@record
class Runs(Nest):
    outer: list[Expr]
    along: Expr
    fills: list[Nest]
    body: Statements
    name: str

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(self.along, _RUN, _RUN // 8)] if self.along in self.stage.axes else []

    def cycles(self, lanes: int) -> float:
        return super().cycles(lanes) + 2

    def describe(self) -> str:
        return f"{self.name}, on runs of {_RUN} along {self.along}"

    def lower(self) -> Statements:
        body = [*(each for fill in self.fills for each in fill.lower()), *self.body]
        return loops(self.outer, loop(self.along, body, _RUN))


@record
class Rows(Nest):
    """Short rows that start anywhere, and may overlap."""

    body: Statements

    def describe(self) -> str:
        return "a vector for each row, in order"

    def lower(self) -> Statements:
        return self.body
