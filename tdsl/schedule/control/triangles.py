"""Filling out a triangle of independent trips to a rectangle, so that it can be a contraction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.expr.algebra import all_of, read, rewrite, substitute
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis
from tdsl.ir.expr.index import coefficient
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.stages.stage import Kind, Stage, calls_user_code, extent
from tdsl.ir.stages.steps import Repeat, Step, When
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.contraction import find_contraction


def as_rectangle(
    loop: Repeat, stages: Sequence[Step], storage: Storage, sizes: Sizes
) -> list[Step] | None:
    """The stages of a loop's body, with the axis that grows or shrinks always at its longest.

    Masks keep the writes to the triangle. That doubles the work at worst, which only the nest of
    a contraction wins back, so without one this gives None.
    """
    condition = TRUE
    if len(stages) == 1 and isinstance(inner := stages[0], When) and not inner.otherwise:
        condition, stages = inner.condition, inner.body  # left by a loop that became an axis
    if not all(isinstance(each, Stage) for each in stages):
        return None
    counter = loop.counter
    lengths = {extent(a) for stage in stages for a in stage.axes if counter in a.free}
    if len(lengths) != 1 or any(counter in a.free for stage in stages for a in stage.serial):
        return None
    (length,) = lengths
    spans = (any(extent(a) is length for a in stage.axes) for stage in stages)
    if condition is not TRUE and not (condition is (length > 0) and all(spans)):
        return None
    slope = coefficient(length, counter)
    if slope is None or not slope.is_constant or loop.trips is None:
        return None
    longest = substitute(length, {counter: ZERO if slope.value < 0 else loop.trips - 1})
    shapes = {each: storage.layouts[each].shape for each in loop.private}
    layouts = {
        each: Layout.dense([longest if n is length else n for n in shape])
        for each, shape in shapes.items()
    }
    if any(counter in layout.size.free for layout in layouts.values()):
        return None

    def widened(stage: Stage, start: Expr) -> Stage:
        whole = {a: axis(a.name, longest) for a in stage.axes if extent(a) is length}
        inside = all_of((a >= start) & (a < start + length) for a in whole.values())

        def rule(expr: Expr) -> Expr:
            if expr.op != "read":
                return whole[expr] - start if expr in whole else expr
            shape = shapes.get(expr.buffer, [None] * len(expr.indices))
            pairs = zip(expr.indices, shape, strict=True)
            indices = [at + start if n is length else at for at, n in pairs]
            limits = (layouts.get(expr.buffer) or storage.layouts[expr.buffer]).shape
            is_safe = all(
                sizes.always((at >= 0) & (at < limit))
                for at, limit in zip(indices, limits, strict=True)
            )
            return read(expr.buffer, indices, expr.mask if is_safe else expr.mask & inside)

        stage = stage.transform(lambda roots: rewrite(roots, rule, lambda expr: not expr.args))
        parts = [
            replace(
                part,
                targets=tuple(read(x.buffer, x.indices, x.mask & inside) for x in part.targets),
            )
            if stage.kind is not Kind.MAP
            else part
            for part in stage.parts
        ]
        return replace(stage, axes=tuple(whole.get(a, a) for a in stage.axes), parts=tuple(parts))

    def is_contraction(stage: Stage) -> bool:
        trip = axis(counter.name, extent(counter))
        lifted = stage.substitute({counter: trip}, kind=Kind.REDUCE, axes=(trip, *stage.axes))
        return bool(stage.serial) and find_contraction(lifted) is not None

    if any(stage.kind is Kind.SCAN or calls_user_code(stage.values) for stage in stages):
        return None
    if not any(stage.serial for stage in stages) or not (
        longest.is_dynamic or sizes.decide(longest > 0)
    ):
        return None
    for start in (ZERO, longest - length):
        rectangle = [widened(stage, start) for stage in stages]
        if any(map(is_contraction, rectangle)):
            storage.layouts |= layouts
            return rectangle
    return None
