"""What all loop nests have in common. A nest computes one stage over one tile."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import field
from typing import NamedTuple

from tdsl.ir.dtypes import DType
from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import ONE, ZERO, Expr, buffer, wrap
from tdsl.ir.expr.index import bounds
from tdsl.ir.records import record
from tdsl.schedule.axes import stride
from tdsl.schedule.context import SMALL_WORK, Context
from tdsl.schedule.reshaping import SHORT_AXIS
from tdsl.schedule.stages import Stage, calls_user_code, cost, extent
from tdsl.schedule.vectors import Statements, VectorLoop, masked_loop, split_loop, widest_element


@record
class Wish:
    """How long a nest would like one of its axes to be, should that axis be tiled."""

    axis: Expr
    best: int
    least: int
    multiple: int = 1


@record
class Nest:
    stage: Stage  # with flat loads, over axes that count from the tile's corner
    scratch: dict[Expr, Expr] = field(default_factory=dict, kw_only=True)  # elements by buffer

    @property
    def wishes(self) -> list[Wish]:
        return []

    def cycles(self, lanes: int) -> float:
        """An estimate for one point of the stage."""
        return (cost(self.stage.expressions) + 2) / lanes

    def describe(self) -> str:
        raise NotImplementedError

    def lower(self) -> Statements:
        raise NotImplementedError


@record
class Site:
    """Where a nest is planned: in a tile whose size is not chosen yet."""

    context: Context
    untiled: dict[Expr, Expr]  # the tile's names, were there just one tile
    name: str
    points: Expr  # of the stage, in all tiles
    packed: Container[Expr] = ()  # buffers that already lie in panels

    def whole(self, expr: Expr) -> Expr:
        first = {name: ZERO for name in expr.free if name.op == "axis"}
        return substitute(expr, first | self.untiled)

    def hint(self, expr: Expr) -> int:
        return int(self.context.sizes.hint(self.whole(expr)))

    def matters(self, condition: Expr) -> bool:
        """Whether `condition` holds of a stage that is large enough to deserve its own code."""
        return self.context.sizes.decide(self.whole(condition) & (self.points >= SMALL_WORK))

    @property
    def vector_loop(self) -> VectorLoop:
        """With mask registers a mask is nearly free, and saves compiling the body twice."""
        return masked_loop if self.context.processor.vector_bytes > 32 else split_loop

    def lanes(self, stage: Stage) -> int:
        if calls_user_code(stage.values):
            return 1
        return self.context.processor.vector_bytes // widest_element(stage.values)

    def width(self, stage: Stage, along: Expr, vectors: int) -> int:
        """Lanes for a loop that is unrolled `vectors` times, unless its axis is too short."""
        lanes = self.lanes(stage)
        length = self.whole(extent(along))
        if lanes == 1 or vectors == 1 or (bounds(length)[1] < 6 * lanes and not length.is_constant):
            return lanes
        if length.is_constant:
            while vectors > 1 and length.value % (lanes * vectors) and length.value < 6 * lanes:
                vectors //= 2
            return lanes * vectors
        return lanes if self.matters(length < 6 * lanes) else lanes * vectors

    def declare(self, scratch: dict[Expr, Expr], dtype: DType, elements: Expr | int) -> Expr:
        declared = buffer(f"{self.name}_{len(scratch)}", dtype, "local")
        scratch[declared] = wrap(elements)
        return declared

    def best_axis(self, stage: Stage, candidates: Sequence[Expr]) -> Expr:
        """The axis along which vectors load and store most cheaply; of equals, the last."""
        lanes = self.lanes(stage)
        arithmetic = cost(stage.values)

        def price(along: Expr) -> float:
            total = float(arithmetic)
            for access in (*stage.reads, *stage.targets):
                step = stride(access, along)
                if step is not None and step.is_constant and abs(step.value) <= SHORT_AXIS:
                    total += abs(step.value)
                elif step is not None or along in access.args[2].free:
                    total += 2 * lanes
            length = self.whole(extent(along))
            used = min(length.value, lanes) if length.is_constant else lanes
            if along in stage.serial and length.is_constant:
                total += 16 * lanes / max(length.value, lanes)  # for combining the lanes
            elif along in stage.serial:
                total += 0.5
            return total / used

        return min((each for each in reversed(candidates) if not stage.is_ragged(each)), key=price)


class Planners(NamedTuple):
    """How one kind of device makes the nest for each kind of stage."""

    elementwise: Callable[[Stage, Site], Nest]
    reduction: Callable[[Stage, Site], Nest]
    scan: Callable[[Stage, Site], Nest]
    contraction: Callable[[Stage, Site], Nest | None]  # None for what is better as a reduction


def is_contiguous(access: Expr, along: Expr) -> bool:
    return stride(access, along) is ONE
