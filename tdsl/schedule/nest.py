"""What all loop nests have in common. A nest computes one stage over one tile."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import field

from tdsl.ir.dtypes import DType
from tdsl.ir.expr.algebra import all_of, substitute
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, buffer, wrap
from tdsl.ir.loops.statements import If, Panels
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, calls_user_code, cost, extent
from tdsl.schedule.context import Context
from tdsl.schedule.vectors import Statements, widest_element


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
    # For a reduction that may turn out to have no terms, the nests that then fill its results.
    when_empty: tuple[Nest, ...] = field(default=(), kw_only=True)

    @property
    def wishes(self) -> list[Wish]:
        return []

    def cycles(self, lanes: int) -> float:
        """An estimate for one point of the stage."""
        return (cost(self.stage.expressions) + 2) / lanes

    def describe(self) -> str:
        raise NotImplementedError

    def lower(self) -> Statements:
        """It may take for granted that no axis is empty."""
        raise NotImplementedError

    def statements(self) -> Statements:
        if (needed := have_points([*self.stage.axes, *self.stage.serial])) is TRUE:
            return self.lower()
        otherwise = [each for nest in self.when_empty for each in nest.statements()]
        return [If(needed, tuple(self.lower()), tuple(otherwise))]


def have_points(axes: Iterable[Expr]) -> Expr:
    """Only an extent that depends on a loop's counter or on data can be 0."""
    lengths = [extent(each) for each in axes if each.is_dynamic]
    return all_of(n > 0 for n in lengths if all(name.op != "axis" for name in n.free))


@record
class Site:
    """Where a nest is planned: in a tile whose size is not chosen yet."""

    context: Context
    untiled: dict[Expr, Expr]  # the tile's names, were there just one tile
    name: str
    points: Expr  # of the stage, in all tiles
    packed: Mapping[Expr, Panels] = field(
        default_factory=dict
    )  # buffers that already lie in panels
    has_lanes: bool = True
    is_repeated: bool = False  # by a loop of the user's, in the same kernel

    def whole(self, expr: Expr) -> Expr:
        first = {name: ZERO for name in expr.free if name.op == "axis"}
        return substitute(expr, first | self.untiled)

    def hint(self, expr: Expr) -> int:
        return int(self.context.sizes.hint(self.whole(expr)))

    def matters(self, condition: Expr) -> bool:
        """Whether `condition` holds of a stage that is large enough to deserve its own code."""
        is_large = self.points >= self.context.tuning.small_work
        return self.context.sizes.prefer(self.whole(condition) & is_large)

    def lanes(self, stage: Stage) -> int:
        if not self.has_lanes or calls_user_code(stage.values):
            return 1
        return self.context.processor.vector_bytes // widest_element(stage.values)

    def declare(self, scratch: dict[Expr, Expr], dtype: DType, elements: Expr | int) -> Expr:
        declared = buffer(f"{self.name}_{len(scratch)}", dtype, "local")
        scratch[declared] = wrap(elements)
        return declared
