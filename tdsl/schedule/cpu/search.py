"""The nest for reductions that look for one term: `argmax`, `argmin`, `any` and `all`."""

from __future__ import annotations

from tdsl.ir.dtypes import BOOL, INDEX, INTEGERS
from tdsl.ir.expr.algebra import any_lane, cast, maximum, minimum, substitute, where
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis, constant, lane, variable
from tdsl.ir.expr.index import coefficient
from tdsl.ir.loops.statements import Assign, Break, If
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Part, Stage, cost, extent
from tdsl.ir.stages.storage import Storage
from tdsl.schedule import chunks
from tdsl.schedule.accumulators import across_lanes, store_state
from tdsl.schedule.axes import is_contiguous
from tdsl.schedule.context import Context
from tdsl.schedule.cpu.tuning import CpuNest, CpuTuning
from tdsl.schedule.nest import Nest, Site
from tdsl.schedule.vectors import Lanes, Statements, loop, loops


def is_in_order(part: Part, serial: tuple[Expr, ...]) -> bool:
    """Whether the positions of an argmax reach each accumulator in rising order."""
    if len(part.values) < 2 or len(serial) > 1 or part.values[-1].op != "cast":
        return False
    (position,) = part.values[-1].args
    return position.dtype is INDEX and coefficient(position, serial[0]) is constant(1)


def _is_search(stage: Stage) -> bool:
    part, *others = stage.parts
    is_test = len(part.values) == 1 and part.values[0].dtype is BOOL and not part.is_sum
    return not others and (is_test or is_in_order(part, stage.serial))


def split_long_reductions(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Cut each reduction that has too few results to keep the cores busy, but a search of bools."""
    return chunks.split_long_reductions(stages, storage, context, _searches_stored_bools)


def _searches_stored_bools(stage: Stage, context: Context) -> bool:
    """They are quickly read, and chunks would go on after the first one settles it."""
    term, along = stage.values[0], stage.serial[-1]
    if not (_is_search(stage) and term.dtype is BOOL and term.op == "load"):
        return False
    is_long = extent(along) >= context.tuning.chunk_multiple
    return is_contiguous(term, along) and context.sizes.prefer(is_long)


def plan_search(stage: Stage, site: Site) -> Nest | None:
    """For a stage whose lanes run along its last reduced axis."""
    if not _is_search(stage):
        return None
    (part,), (value, *position), tuning = stage.parts, stage.values, CpuTuning.of(site.context)
    lanes = site.lanes(Stage(stage.kind, (), (), (Part(part.targets, (value,)),)))
    if lanes == 1 or cost([value]) >= tuning.heavy_cost or stage.targets[0].mask is not TRUE:
        return None
    # A bool often settles it at once. Among numbers, many of the first blocks hold a new best.
    vectors, blocks = (2, 1) if value.dtype is BOOL else (4, tuning.fewest_searched_blocks)
    length, block = extent(stage.serial[-1]), vectors * lanes
    if not site.matters(length >= blocks * block):
        if not position or value.dtype is not BOOL or not site.matters(TRUE):
            return None
        block = lanes
    is_fixed = site.whole(length) is length and not length.is_dynamic
    return Search(stage, tuning, block, is_fixed and site.context.sizes.decide(length >= block))


@record
class Search(CpuNest):
    """Blocks of terms are only compared with the best so far, until none could be better.

    The position is found afterwards, in the block that held the best.
    """

    block: int  # at most 256 terms, so that a byte can number them
    is_whole: bool  # whether the axis is sure to be as long as a block

    def describe(self) -> str:
        return f"{self.block} terms at a time along {self.stage.serial[-1]}, until one settles it"

    def lower(self) -> Statements:
        stage, (*outer, along), (part,) = self.stage, self.stage.serial, self.stage.parts
        (value, *position), worst, dtype = part.values, part.identity[0], part.values[0].dtype
        is_largest = worst is constant(dtype.lowest, dtype)
        best, start = variable(f"{stage.name}_best", dtype), variable(f"{stage.name}_start", INDEX)
        # Through a variable, which is a whole vector even if the terms are all alike.
        terms = variable(f"{stage.name}_terms", dtype, self.block)

        def fetch(first: Expr) -> Assign:
            mask = TRUE if self.is_whole else lane(self.block) < extent(along)
            lanes = Lanes(along, first, self.block, mask)
            return Assign((terms,), (where(lanes.mask, lanes.of([value])[0], worst),))

        def across(name: str, vector: Expr) -> Expr:
            return across_lanes(COMBINERS[name].combine, (vector,))[0]

        # The last block ends with the axis, so only an axis shorter than a block needs the mask.
        turn = axis(f"{along.name}_block", extent(along))
        first = minimum(turn, maximum(extent(along) - self.block, 0))
        if dtype is BOOL:
            is_better, new, is_settled = terms.differs(worst), ~worst, TRUE
        else:
            is_better = ~(terms <= best if is_largest else terms >= best)
            new = across("max" if is_largest else "min", terms)
            utmost = dtype.highest if is_largest else dtype.lowest
            is_settled = best.differs(best) if dtype.is_float else best.equals(utmost)
        improve = Assign((best, start), (new, first)), If(is_settled, (Break(),))
        body = loop(turn, [fetch(first), If(any_lane(is_better), improve)], self.block)
        for each in reversed(outer):
            body = loop(each, [*body, If(best.differs(worst), (Break(),))])
        body.insert(0, Assign((best, start), (worst, ZERO)))
        if position:
            counter = next(t for t in INTEGERS if (t.kind, t.bytes) == ("u", min(dtype.bytes, 4)))
            is_best = is_better if dtype is BOOL else terms.equals(best) | terms.differs(terms)
            found = across("min", where(is_best, cast(lane(self.block), counter), self.block - 1))
            found = where(best.equals(worst), 0, cast(found, INDEX))
            position = [substitute(position[0], {along: start + found})]
            body.append(fetch(start))
        return loops(stage.axes, body + store_state(part.targets, (best, *position)))
