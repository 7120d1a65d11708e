"""The nest for maps and scatters on a GPU."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.expr.expression import Expr, axis
from tdsl.ir.loops.statements import BLOCK, THREAD, For
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, calls_user_code, cost, extent
from tdsl.schedule.axes import is_contiguous, stride
from tdsl.schedule.gpu.threads import Item, Items, fetch_first, lanes_along
from tdsl.schedule.gpu.tuning import GpuTuning
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Statements, loops, store


def plan_elementwise(stage: Stage, site: Site) -> Nest:
    if not stage.axes:
        return Sweep(stage, 1, 1, None, True)
    stage = _folded(stage)
    *outer, inner = stage.axes
    width = lanes_along(stage, inner)
    if outer and site.matters(extent(inner) < width):
        width = 1
    across = [each for each in stage.reads if inner in each.free and not is_contiguous(each, inner)]
    crossing = [each for each in outer if any(is_contiguous(access, each) for access in across)]
    is_heavy = cost(stage.values) * width > GpuTuning.of(site.context).heavy_cost
    alone = stage.serial or calls_user_code(stage.values) or is_heavy
    is_few = not outer or site.context.sizes.never_exceeds(site.points, (1 << 31) - 1)
    return Sweep(stage, width, 1 if alone else 2, crossing[-1] if crossing else None, is_few)


def _folded(stage: Stage) -> Stage:
    """Run on from row to row if a row, such as a pixel's channels, is too short for a vector."""
    if len(stage.axes) < 2 or stage.serial:
        return stage
    *outer, row, column = stage.axes
    length, (target,) = extent(column), stage.targets
    is_dense = is_contiguous(target, column) and stride(target, row) is length
    if not (is_dense and length.is_constant and length.value % lanes_along(stage, column)):
        return stage
    both = axis(row.name, extent(row) * length)
    places = Item({row: both // length, column: both % length})
    return replace(stage.transform(places.of), axes=(*outer, both))


@record
class Sweep(Nest):
    """The points of a scatter that may collide stay in one thread, in their order."""

    width: int
    vectors: int  # in flight in each thread
    crossing: Expr | None  # the axis along which a transposed operand lies
    is_few: bool

    @property
    def wishes(self) -> list[Wish]:
        if self.crossing is None:
            return [Wish(each, self.width, 1, self.width) for each in self.stage.axes[-1:]]
        # In a narrow tile a warp spans several rows, and uses what it reads of a transposed line.
        return [Wish(self.stage.axes[-1], 8 * self.width, 1), Wish(self.crossing, 128, 1)]

    def describe(self) -> str:
        return f"{self.vectors} x {self.width} points in each of {BLOCK} threads"

    def lower(self) -> Statements:
        stage, (part,) = self.stage, self.stage.parts
        (target,), value = part.targets, part.stored_value
        items = replace(Items.over(stage.axes, self.width), is_few=self.is_few)
        number = items.counter("item")
        taken = [items.at(number + k * BLOCK) for k in range(self.vectors)]
        targets, values = zip(*[item.of([target, value]) for item in taken], strict=True)
        body, fetched = fetch_first(stage.name, values)
        for pair in zip(targets, fetched, strict=True):
            body += store(*pair)
        body = loops(stage.serial, body)
        return [For(number, extent(number), tuple(body), THREAD, self.vectors * BLOCK)]
