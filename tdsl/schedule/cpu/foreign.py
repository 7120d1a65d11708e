"""The nest for another library's ufunc, whose loop costs more to enter than one element does."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.algebra import cast, load, minimum, substitute
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis, constant
from tdsl.ir.loops.statements import Foreign
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Kind, Part, Stage, extent
from tdsl.schedule.axes import stride
from tdsl.schedule.cpu.elementwise import plan_elementwise
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Statements, loop, loops

_RUN = 512  # elements in a call, whose operands stay in the L1 cache


def plan_foreign(stage: Stage, site: Site) -> Nest | None:
    (target, *_), (value, *_) = stage.targets, stage.values
    if value.op != "call" or not value.value.is_foreign or not stage.axes or stage.serial:
        return None
    along = stage.axes[-1]
    if stage.parts[0].combiner or value.dtype is not target.dtype or not _is_strided(target, along):
        return None
    within, scratch = axis("within", minimum(extent(along) - along, _RUN)), dict[Expr, Expr]()
    fills, arrays = [], []
    for each in (*value.args[2:], target):
        if _is_strided(each, along):
            arrays.append((each, stride(each, along)))
            continue
        held = site.declare(scratch, each.dtype, _RUN)
        part = Part((load(held, within),), (substitute(each, {along: along + within}),))
        fill = Stage(Kind.MAP, (within,), (), (part,))
        fills.append(plan_elementwise(fill, replace(site, name=held.name, points=ZERO)))
        arrays.append((load(held, ZERO), constant(1)))
    function, data = (cast(each, INDEX) for each in value.args[:2])
    steps = tuple(step * each.dtype.bytes for each, step in arrays)
    call = Foreign(function, (tuple(each for each, _ in arrays), (extent(within),), steps, data))
    scratch |= {each: size for fill in fills for each, size in fill.scratch.items()}
    return ForeignRuns(stage, fills, call, scratch=scratch)


def _is_strided(value: Expr, along: Expr) -> bool:
    is_whole = value.op == "load" and value.mask is TRUE
    return is_whole and (step := stride(value, along)) is not None and along not in step.free


@record
class ForeignRuns(Nest):
    fills: list[Nest]  # of the operands that are not in memory
    call: Foreign

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(self.stage.axes[-1], _RUN, _RUN // 8)]

    def describe(self) -> str:
        return f"{self.stage.values[0].value.name} on runs of {_RUN}"

    def lower(self) -> Statements:
        *outer, along = self.stage.axes
        body = [*(each for fill in self.fills for each in fill.lower()), self.call]
        return loops(outer, loop(along, body, _RUN))
