"""Maps whose formula changes along an axis, as those of `concat`, `pad` and `roll` do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import all_of, maximum, minimum, substitute
from tdsl.ir.expr.expression import FALSE, ONE, TRUE, ZERO, Expr, axis, constant, postorder
from tdsl.ir.loops.statements import If
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, accesses, cost, extent, volume
from tdsl.schedule.axes import collapse_stage
from tdsl.schedule.cpu.elementwise import Sweep, plan_elementwise
from tdsl.schedule.cpu.tuning import CpuTuning
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Statements, loops


def plan_pieces(stage: Stage, site: Site) -> Nest:
    """Cut along the innermost axis where that pays. Tests on outer ones cost little."""
    for position in reversed(range(len(stage.axes))):
        if (nest := _cut(stage, position, site)) is not None:
            return nest
    return plan_elementwise(stage, site)


def cuts_along(stage: Stage, along: Expr, inner: Sequence[Expr]) -> dict[Expr, dict[Expr, Expr]]:
    """The positions at which tests change their answer, and what each test gives before that."""
    cuts: dict[Expr, dict[Expr, Expr]] = {}
    for test in postorder(stage.expressions, lambda expr: along not in expr.free):
        if test.op == "less" and test.args[0].dtype is INDEX and test.free.isdisjoint(inner):
            smaller, larger = test.args
            gap = larger - smaller
            first, slope = substitute(gap, {along: ZERO}), index.coefficient(gap, along)
            if slope is ONE and not accesses([test]):
                cuts.setdefault(1 - first, {})[test] = FALSE
            elif slope is constant(-1) and not accesses([test]):
                cuts.setdefault(first, {})[test] = TRUE
    return cuts


def _cut(stage: Stage, position: int, site: Site) -> Nest | None:
    tuning, (along, *inner) = CpuTuning.of(site.context), stage.axes[position:]
    tests = cuts_along(stage, along, inner)
    if not 0 < len(tests) < tuning.most_pieces or site.lanes(stage) == 1:
        return None
    cuts = sorted(tests, key=site.hint)
    lengths = [(b - a) * volume(inner) for a, b in pairwise([ZERO, *cuts, extent(along)])]
    if not all(_is_in_order(*pair, site) for pair in pairwise(cuts)):
        return None
    # Each piece is another copy of the body to compile, which a long body needs a reason for.
    if cost(stage.values) < tuning.most_split_cost:
        pays = reduce(maximum, lengths) >= min(site.lanes(stage), tuning.shortest_piece)
    else:
        pays = all_of(length >= site.lanes(stage) for length in lengths)
    if not site.matters(pays):
        return None
    ends = [ZERO, *(minimum(maximum(cut, 0), extent(along)) for cut in cuts), extent(along)]
    pieces = []
    for number, (start, stop) in enumerate(pairwise(ends)):
        known = {
            test: before if number <= place else ~before
            for place, cut in enumerate(cuts)
            for test, before in tests[cut].items()
        }
        within = axis(along.name, stop - start)
        piece = stage.swap(known).substitute({along: start + within})
        if piece.targets[0].op == "load":  # or else its mask never holds
            piece = collapse_stage(replace(piece, axes=(within, *inner), serial=()))
            pieces.append(plan_pieces(piece, replace(site, name=f"{site.name}{number}")))
    longest = max(pieces, key=lambda each: site.hint(each.stage.points), default=None)
    is_alike = isinstance(longest, Sweep) and len(longest.stage.axes) > len(inner)
    if longest is None or (inner and is_alike):
        return None
    scratch = {each: size for piece in pieces for each, size in piece.scratch.items()}
    return Piecewise(
        stage, (*stage.serial, *stage.axes[:position]), pieces, longest, scratch=scratch
    )


def _is_in_order(earlier: Expr, later: Expr, site: Site) -> bool:
    holds = later - earlier >= 0
    is_fixed = not holds.is_dynamic and all(name.op == "symbol" for name in holds.free)
    return holds is TRUE or (
        is_fixed and site.matters(TRUE) and site.context.sizes.decide(site.whole(holds))
    )


@record
class Piecewise(Nest):
    """Each stretch of the axis has a nest of its own, which leaves out the others' work."""

    outer: tuple[Expr, ...]
    pieces: list[Nest]
    longest: Nest

    @property
    def wishes(self) -> list[Wish]:
        whole = {each.name: each for each in self.stage.axes}
        return [replace(each, axis=whole[each.axis.name]) for each in self.longest.wishes]

    def cycles(self, lanes: int) -> float:
        return self.longest.cycles(lanes)

    def describe(self) -> str:
        return f"{self.longest.describe()}, in {len(self.pieces)} pieces"

    def lower(self) -> Statements:
        # Loads move out of loops, and those of a piece that the tile misses may be out of range.
        body: Statements = [
            If(all_of(extent(each) > 0 for each in piece.stage.axes), tuple(piece.lower()))
            for piece in self.pieces
        ]
        return loops(self.outer, body)
