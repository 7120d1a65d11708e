"""The plan: for each kernel its grid of tiles, its scratch, and how each stage is looped over."""

from __future__ import annotations

from dataclasses import field

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import ceil_divide, minimum, substitute
from tdsl.ir.expr.expression import ONE, ZERO, Expr, symbol
from tdsl.ir.loops.statements import Assign, Comment, If, Statement
from tdsl.ir.records import record
from tdsl.ir.stages.program import Group
from tdsl.ir.stages.steps import Step, Verdict
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context
from tdsl.schedule.grid import GridAxis, split_work
from tdsl.schedule.nest import Nest
from tdsl.schedule.vectors import Statements, loop

ALIGNMENT = 64


@record(eq=False)
class Kernel:
    """A unit of work is one tile of the grid: every nest in turn, over that tile."""

    name: str
    group: Group
    grid: tuple[GridAxis, ...]
    tiles: tuple[Expr, ...]  # the tile's length along each axis of the grid
    counts: tuple[Expr, ...]  # and the number of tiles
    nests: tuple[Nest, ...]
    local: dict[Expr, Expr]  # elements of each buffer that passes from one nest to the next
    cycles: Expr  # an estimate, for all the tiles
    offsets: dict[Expr, Expr] = field(default_factory=dict, kw_only=True)  # by their symbols
    # Further local buffers, each with the one in `local` that is dead by then and leaves it room.
    heirs: dict[Expr, Expr] = field(default_factory=dict, kw_only=True)
    lags: tuple[int, ...] = field(default=(), kw_only=True)  # of each nest, if an axis slides

    @property
    def units(self) -> Expr:
        return index.product(self.counts)

    @property
    def cores_in_scratch(self) -> int:
        """How many cores' local memory a thread needs at once."""
        return 1

    @property
    def held(self) -> dict[str, int]:
        """The bytes of local memory that each tensor between kernels takes while this one runs."""
        return {}

    @property
    def is_scalar(self) -> bool:
        """Whether its time goes to arithmetic on single numbers, where LLVM's passes pay."""
        return False

    def work(self, context: Context) -> dict[tuple[int, int], range]:
        return split_work(context.device.grid, context.sizes.hint(self.units))

    def locate(self, unit: Expr) -> list[Statement]:
        """Set the names that say where a unit's tile lies."""
        body: list[Statement] = []
        rest = unit
        for slot, each in reversed(list(enumerate(self.grid))):
            count = tile_count(slot)
            number, rest = (rest % count, rest // count) if slot else (rest, rest)
            body.append(Assign((each.start,), (number * each.tile,)))
            if each.count is not ONE:
                body.append(Assign((each.count,), (minimum(each.tile, each.extent - each.start),)))
        return body

    def particulars(self, buffers: list[Expr]) -> object:
        """Whatever shapes its code, besides its grid and its stages."""
        return type(self), self.lags

    def lower_nest(self, nest: Nest) -> Statements:
        return nest.statements()

    def lower_described(self, nest: Nest) -> Statements:
        return [Comment(f"{nest.stage.name}: {nest.describe()}"), *self.lower_nest(nest)]

    def lower_unit(self, unit: Expr) -> Statements:
        return [*self.locate(unit), *self.lower_body()]

    def lower_body(self) -> Statements:
        bodies = list(map(self.lower_described, self.nests))
        if not self.lags:
            return [statement for body in bodies for statement in body]
        (turn,) = (each.turn for each in self.grid if each.slides)
        pairs = zip(self.lags, bodies, strict=True)
        return loop(turn, [If(turn >= lag, tuple(body)) for lag, body in pairs])

    def scratch_offsets(self) -> tuple[dict[Expr, Expr], list[Expr]]:
        """Where each local buffer starts, and where each nest's scratch ends.

        The nests run one after another, so their own buffers share the same bytes.
        """
        offsets: dict[Expr, Expr] = {}
        full = {each.count: each.tile for each in self.grid if each.count is not ONE}

        def place(buffers: dict[Expr, Expr], start: Expr) -> Expr:
            for each, elements in buffers.items():
                offsets[each] = start
                size = substitute(elements, full) * each.dtype.bytes
                start += ceil_divide(size, ALIGNMENT) * ALIGNMENT
            return start

        shared = place(self.local, ZERO)
        offsets |= {each: offsets[owner] for each, owner in self.heirs.items()}
        return offsets, [place(nest.scratch, shared) for nest in self.nests]


def tile_count(slot: int) -> Expr:
    return symbol(f"tiles{slot}", lowest=1)


@record(eq=False)
class Plan:
    name: str
    kernels: list[Kernel]
    storage: Storage
    steps: tuple[Step, ...]  # control flow around the numbers of the kernels
    verdicts: tuple[Verdict, ...]
