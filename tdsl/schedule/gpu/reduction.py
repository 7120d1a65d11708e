"""The nest for reductions on a GPU. The order of the terms is fixed, and nothing is atomic."""

from __future__ import annotations

from collections.abc import Sequence

from tdsl.ir.expr.algebra import load, where
from tdsl.ir.expr.combiners import State
from tdsl.ir.expr.expression import Expr, lane
from tdsl.ir.loops.statements import BLOCK, THREAD, WARP, Barrier, Exchange, For, If, Store
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, cost, extent, volume
from tdsl.schedule.accumulators import (
    across_lanes,
    add_block,
    assign_states,
    doublings,
    empty_total,
    state_variables,
    store_state,
    total_result,
)
from tdsl.schedule.gpu.threads import (
    Item,
    Items,
    along_parallel_axis,
    fetch_first,
    lanes_along,
)
from tdsl.schedule.gpu.tuning import GpuTuning
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Statements, loop


def plan_reduction(stage: Stage, site: Site) -> Nest:
    terms, by_columns = volume(stage.serial), along_parallel_axis(stage)
    along = stage.axes[-1] if by_columns else stage.serial[-1]
    width = lanes_along(stage, along)
    room = GpuTuning.of(site.context).state_bytes
    while width > 1 and width * sum(each.dtype.bytes for each in stage.values) > room:
        width //= 2
    if site.matters(extent(along) < width):
        width = 1
    if by_columns:
        narrow = site.matters(volume(stage.axes[-1:]) <= 8 * width)
        team = 1 if site.matters(terms <= 32) else WARP if narrow else BLOCK // WARP
    else:
        team = team_for_rows(stage, site, width)
    scratch: dict[Expr, Expr] = {}
    shared = []
    if team > (1 if by_columns else WARP):
        size = BLOCK * (width if by_columns else 1)
        shared = [
            tuple(site.declare(scratch, each.dtype, size) for each in part.values)
            for part in stage.parts
        ]
    light = len(stage.values) * width <= 8 and cost(stage.values) < 16
    vectors = 4 if light and (by_columns or team > 1) else 2 if width <= 8 else 1
    return Reduction(stage, by_columns, width, vectors, team, shared, scratch=scratch)


def team_for_rows(stage: Stage, site: Site, width: int) -> int:
    """How many threads share one row: few for a short row, and a block for a long or rare one."""
    terms, rows = volume(stage.serial), volume(stage.axes)
    if site.matters(terms <= 32 * width):
        return 1 if site.matters(terms <= max(2 * width, 8)) else 8
    few = rows < 8 * site.context.device.cores
    is_long = (terms > 2 * BLOCK * width) | (few & (terms >= BLOCK * width))
    return BLOCK if site.matters(is_long) else WARP


@record
class Reduction(Nest):
    """A team of threads shares the terms of each result, and then joins what its members hold.

    Neighbouring threads follow memory. Along rows they are one team; across columns they belong
    to different teams, and each holds a vector of results.
    """

    by_columns: bool
    width: int
    vectors: int  # in flight in each thread
    team: int
    shared: list[State]  # buffers for each part, if a team spans several warps

    @property
    def teams(self) -> int:
        return BLOCK // self.team

    @property
    def results(self) -> int:
        """How many one team has."""
        return self.width if self.by_columns else 1

    @property
    def wishes(self) -> list[Wish]:
        return [
            Wish(each, self.teams * self.results, self.results) for each in self.stage.axes[-1:]
        ]

    def describe(self) -> str:
        way = "across columns" if self.by_columns else "along rows"
        return f"teams of {self.team} threads {way}, {self.vectors} x {self.width} terms at a time"

    def lower(self) -> Statements:
        stage = self.stage
        spacing = self.teams if self.by_columns else 1  # between the threads of one team
        member = THREAD // spacing % self.team
        results = Items.over(stage.axes, self.results)
        # Every thread goes round equally often, as exchanges and barriers need.
        first = results.counter("first")
        result = results.at(
            first + (THREAD % self.teams if self.by_columns else THREAD // self.team)
        )
        inside = Item(result.positions, lanes=result.lanes)

        totals = self._variables("total", [empty_total(part) for part in stage.parts])
        states = self._variables("state", [part.identity for part in stage.parts])
        body: Statements = [
            *assign_states(totals, [empty_total(part) for part in stage.parts]),
            If(result.exists, tuple(self._gather(inside, member, totals))),
            *assign_states(states, list(map(total_result, stage.parts, totals))),
        ]
        distances = [spacing * each for each in doublings(self.team)]
        others = self._variables("other", states)
        for distance in (each for each in distances if each < WARP):
            body.append(Exchange(sum(others, ()), sum(states, ()), THREAD % WARP ^ distance))
            body += assign_states(states, self._combine(states, others))
        finish = [
            each
            for part, state in zip(stage.parts, self._across_warps(states), strict=True)
            for each in store_state(inside.of(part.targets), state)
        ]
        leader = If(result.exists & member.equals(0), tuple(finish))
        if not self.shared:
            return loop(first, [*body, leader], self.teams)
        place = THREAD * self.results + lane(self.results)
        held = zip(sum(self.shared, ()), sum(states, ()), strict=True)
        body += [*(Store(each, place, value) for each, value in held), Barrier(), leader, Barrier()]
        return loop(first, body, self.teams)

    def _variables(self, role: str, like: Sequence[State]) -> list[State]:
        return state_variables(f"{self.stage.written[0].name}_{role}", like, self.results)

    def _combine(self, left: Sequence[State], right: Sequence[State]) -> list[State]:
        rows = zip(self.stage.parts, left, right, strict=True)
        return [part.combine(a, b) for part, a, b in rows]

    def _in_pairs(self, many: list[list[State]]) -> list[State]:
        while len(many) > 1:
            many = list(map(self._combine, many[::2], many[1::2]))
        return many[0]

    def _gather(self, result: Item, member: Expr, totals: list[State]) -> Statements:
        """A member's own terms. Each handful is added in pairs, and joins a compensated total."""
        stage, name = self.stage, self.stage.written[0].name
        terms = Items.over(stage.serial, 1 if self.by_columns else self.width, within=result)
        number = terms.counter("term")
        taken = [terms.at(number + k * self.team) for k in range(self.vectors)]
        roots = [each for term in taken for each in (result | term).of(stage.values)]
        body, values = fetch_first(name, roots)
        remaining, handful = iter(values), []
        for k, term in enumerate(taken):
            masked = [
                tuple(where(term.mask, next(remaining), nothing) for nothing in part.identity)
                for part in stage.parts
            ]
            # Through variables, which are whole vectors even if the terms are all alike.
            handful.append(state_variables(f"{name}_term{k}_", masked, self.width))
            body += assign_states(handful[-1], masked)
        blocks = self._in_pairs(handful)
        if not self.by_columns:
            pairs = zip(stage.parts, blocks, strict=True)
            blocks = [across_lanes(part.combine, block) for part, block in pairs]
        body += assign_states(totals, list(map(add_block, stage.parts, totals, blocks)))
        return [For(number, extent(number), tuple(body), member, self.vectors * self.team)]

    def _across_warps(self, states: list[State]) -> list[State]:
        """For a team's first thread: its state, joined with those at its place in other warps."""
        if not self.shared:
            return states
        warps = range(0, BLOCK, WARP)
        places = [(THREAD + each) * self.results + lane(self.results) for each in warps]
        return self._in_pairs(
            [[tuple(load(each, at) for each in part) for part in self.shared] for at in places]
        )
