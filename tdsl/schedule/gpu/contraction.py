"""The nests for contractions on a GPU.

A square of results stays in the block's registers while slabs of the operands pass through shared
memory. The next slab is on its way to registers as the present one is multiplied.
"""

from __future__ import annotations

from typing import ClassVar, NamedTuple

from tdsl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INDEX
from tdsl.ir.expr.algebra import ceil_divide, load, minimum, shuffle, substitute, swap, where
from tdsl.ir.expr.expression import FALSE, TRUE, ZERO, Expr, axis, lane, variable
from tdsl.ir.loops.statements import (
    BLOCK,
    THREAD,
    WARP,
    Assign,
    Barrier,
    For,
    MultiplyTiles,
    Store,
    Tile,
)
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, accesses, cost, extent, volume
from tdsl.schedule.accumulators import (
    accumulate,
    add_block,
    assign_states,
    empty_total,
    state_variables,
    total_result,
)
from tdsl.schedule.axes import is_contiguous
from tdsl.schedule.contraction import Contraction
from tdsl.schedule.gpu.threads import ACCESS_BYTES, Item, Items
from tdsl.schedule.gpu.tuning import GpuTuning
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Statements, loop, loops, store

SMALL_SQUARE, LARGE_SQUARE = 64, 128


class Slab(NamedTuple):
    """A piece of one operand in shared memory: the square's side by a few terms."""

    value: Expr
    side: Expr  # the axis of rows or of columns
    buffer: Expr
    read_along_terms: bool  # how it lies in global memory
    kept_along_terms: bool  # and in the buffer
    pitch: int

    def offset(self, across: Expr | int, term: Expr | int) -> Expr:
        major, minor = (across, term) if self.kept_along_terms else (term, across)
        return ZERO + major * self.pitch + minor


class Cell(NamedTuple):
    """A thread's variable for neighbouring results, and where in the square they start."""

    total: Expr
    row: Expr
    column: Expr


def plan_contraction(stage: Stage, found: Contraction, site: Site) -> Nest | None:
    tuning = GpuTuning.of(site.context)
    rows, columns, terms = found.rows[-1], found.columns[-1], stage.serial[-1]
    shortest = minimum(extent(rows), extent(columns))
    operands = [(each, rows) for each in found.left] + [(each, columns) for each in found.right]
    operand_bytes = sum(each.dtype.bytes for each, _ in operands)
    if operand_bytes > tuning.most_operand_bytes or site.matters(shortest < tuning.thinnest_square):
        return None
    # A large square reads less, but only pays if there are enough of them for every core.
    plenty = volume(stage.axes) >= LARGE_SQUARE**2 * site.context.device.cores
    fits = operand_bytes <= 8 and stage.values[0].dtype.bytes <= 4
    fits &= cost(stage.values) - cost([*found.left, *found.right]) <= 2
    large = (
        fits
        and not stage.parts[0].is_compensated
        and site.matters(plenty & (shortest > SMALL_SQUARE))
    )
    square = LARGE_SQUARE if large else SMALL_SQUARE

    kind = TensorCores if _multiplies_halves(stage, found) else OuterProducts
    scratch: dict[Expr, Expr] = {}
    slabs = []
    for value, side in operands:
        value = value.args[0] if kind is TensorCores else value
        read_along_terms = not any(is_contiguous(each, side) for each in accesses([value]))
        kept_along_terms = read_along_terms and kind is TensorCores
        lines, length = (square, kind.depth) if kept_along_terms else (kind.depth, square)
        pitch = length + ACCESS_BYTES // value.dtype.bytes  # moves each line to other banks
        kept = site.declare(scratch, value.dtype, lines * pitch)
        slabs.append(Slab(value, side, kept, read_along_terms, kept_along_terms, pitch))
    return kind(stage, rows, columns, terms, square, tuple(slabs), scratch=scratch)


def _multiplies_halves(stage: Stage, found: Contraction) -> bool:
    """Whether it sums float32 products of 16-bit floats, which is what promotion makes of those."""
    (value,), operands = stage.values, (*found.left, *found.right)
    return (
        stage.parts[0].is_sum
        and not stage.parts[0].is_compensated  # the matrix unit truncates, which `sum` may not
        and (value.op, value.dtype) == ("multiply", FLOAT32)
        and set(value.args) == set(operands)
        and all(each.op == "cast" for each in operands)
        and {each.args[0].dtype for each in operands} in ({FLOAT16}, {BFLOAT16})
    )


@record
class _Squares(Nest):
    depth: ClassVar[int]  # the terms in a slab
    run: ClassVar[int]  # the terms that are added in a row, which bounds the rounding error

    rows: Expr
    columns: Expr
    terms: Expr
    square: int
    slabs: tuple[Slab, ...]

    @property
    def wishes(self) -> list[Wish]:
        return [Wish(each, self.square, 1) for each in (self.columns, self.rows)]

    def cells(self) -> list[Cell]:
        raise NotImplementedError

    def multiply(self, slab: Item) -> Statements:
        """Add what is in shared memory to the cells; `slab` is where its terms start."""
        raise NotImplementedError

    def lower(self) -> Statements:
        stage, (part,), cells = self.stage, self.stage.parts, self.cells()
        lengths = {each: extent(each) for each in stage.serial}
        slabs = Items(lengths | {self.terms: ceil_divide(lengths[self.terms], self.depth)})
        number = slabs.counter("slab")

        def start_of(number: Expr) -> Item:
            slab = slabs.at(number)
            first = slab.positions[self.terms] * self.depth
            return Item({**slab.positions, self.terms: first}, slab.exists)

        totals = tuple(cell.total for cell in cells)
        reset = Assign(totals, part.identity * len(cells))
        fetch_first, keep = self._copy(start_of(ZERO))
        group = self.run // self.depth
        step = (
            *keep,
            Barrier(),
            *self._copy(start_of(number + 1))[0],
            *self.multiply(start_of(number)),
            Barrier(),
        )
        first = slabs.counter("first")
        run = For(number, minimum(first + group, extent(number)), step, first)
        if part.is_compensated:  # each slab is a block of TwoSum
            sums, empty = [(each,) for each in totals], [empty_total(part)] * len(cells)
            kept = state_variables(f"{stage.name}_total", empty, totals[0].width)
            added = [add_block(part, *pair) for pair in zip(kept, sums, strict=True)]
            body = assign_states(kept, empty)
            body += loop(number, [reset, *step, *assign_states(kept, added)])
            body = [reset, *body, *assign_states(sums, [total_result(part, a) for a in kept])]
            body += self._add_to_target(cells, FALSE)
        else:
            body = loop(first, [reset, run, *self._add_to_target(cells, first > 0)], group)
        body = fetch_first + body
        body = loop(self.rows, loop(self.columns, body, self.square), self.square)
        return loops([a for a in stage.axes if a is not self.rows and a is not self.columns], body)

    def _copy(self, start: Item) -> tuple[Statements, Statements]:
        """Statements that fetch a slab into registers, and those that put it in shared memory."""
        fetch: Statements = []
        keep: Statements = []
        for slab in self.slabs:
            each_thread = self.square * self.depth // BLOCK
            width = min(ACCESS_BYTES // slab.value.dtype.bytes, each_thread)
            in_line = (self.depth if slab.read_along_terms else self.square) // width
            minor = THREAD % in_line * width + lane(width)
            for k in range(each_thread // width):
                major = THREAD // in_line + k * (BLOCK // in_line)
                across, term = (major, minor) if slab.read_along_terms else (minor, major)
                places = {
                    slab.side: slab.side + across,
                    self.terms: start.positions[self.terms] + term,
                }
                item = start | _clipped(places)
                held = variable(f"{slab.buffer.name}_next{k}", slab.value.dtype, width)
                (value,) = item.of([slab.value])
                # Terms past the end must be zero, as a masked load is already.
                if value.op != "load" or value.width != width:
                    value = where(item.mask, value, 0)
                fetch.append(Assign((held,), (value,)))
                keep.append(Store(slab.buffer, slab.offset(across, term), held))
        return fetch, keep

    def _add_to_target(self, cells: list[Cell], is_later: Expr) -> Statements:
        (part,) = self.stage.parts
        # Through variables, or every address would be held in registers all through the loop.
        top, left = (variable(f"{self.stage.name}_{role}", INDEX) for role in ("top", "left"))
        corner = cells[0]
        body: Statements = [
            Assign((top, left), (self.rows + corner.row, self.columns + corner.column))
        ]
        for cell in cells:
            column = left + (cell.column - corner.column) + lane(cell.total.width)
            item = _clipped({self.rows: top + (cell.row - corner.row), self.columns: column})
            (target,) = item.of(part.targets)
            earlier = load(target.buffer, target.offset, target.mask & is_later)
            earlier = where(is_later, earlier, part.identity[0])
            (total,) = part.combine((earlier,), (cell.total,))
            body += store(target, total)
        return body


def _clipped(positions: dict[Expr, Expr]) -> Item:
    item = Item(positions)
    for each, position in positions.items():
        inside = position < extent(each)
        first = substitute(position, {lane(position.width): ZERO}) < extent(each)
        item |= Item({}, first, inside if inside.width > 1 else TRUE)
    return item


@record
class OuterProducts(_Squares):
    """Threads stand 16 by 16, and each has 4 by 4 results in every 64 by 64 of the square."""

    depth, run = 16, 256

    def describe(self) -> str:
        side = self.square // 16
        return f"{self.square} x {self.square} results, {side} x {side} in each thread's registers"

    def _starts(self, thread: Expr) -> list[Expr]:
        return [4 * thread + part for part in range(0, self.square, SMALL_SQUARE)]

    def cells(self) -> list[Cell]:
        dtype, name = self.stage.values[0].dtype, self.stage.name
        rows = [start + k for start in self._starts(THREAD // 16) for k in range(4)]
        return [
            Cell(variable(f"{name}_sum{i}_{j}", dtype, 4), row, column)
            for i, row in enumerate(rows)
            for j, column in enumerate(self._starts(THREAD % 16))
        ]

    def multiply(self, slab: Item) -> Statements:
        (part,), first = self.stage.parts, slab.positions[self.terms]
        term = axis("term", minimum(extent(self.terms) - first, self.depth))
        names = [variable(each.buffer.name, each.value.dtype) for each in self.slabs]
        value = swap(part.values[0], {s.value: n for s, n in zip(self.slabs, names, strict=True)})
        value = substitute(value, {**slab.positions, self.terms: first + term})
        cells = self.cells()
        sums: list[Expr] = []
        for number, cell in enumerate(cells):
            k = number // (self.square // SMALL_SQUARE) % 4  # its place among four rows
            operands = {
                name: shuffle([k], load(each.buffer, each.offset(cell.row - k + lane(4), term)))
                if each.side is self.rows
                else load(each.buffer, each.offset(cell.column + lane(4), term))
                for name, each in zip(names, self.slabs, strict=True)
            }
            sums += accumulate(part, (cell.total,), [substitute(value, operands)])
        return loop(term, [Assign(tuple(cell.total for cell in cells), tuple(sums))])


@record
class TensorCores(_Squares):
    """Warps stand 2 by 4, and each multiplies its part of the square with the matrix unit."""

    depth, run = 32, 2048  # the unit truncates as it adds, so its errors pile up within a run

    def describe(self) -> str:
        return f"{self.square} x {self.square} results on the tensor cores"

    def _shares(self) -> list[tuple[Expr, int]]:
        """Where this warp's rows start and how many there are, and then its columns."""
        warp, rows, columns = THREAD // WARP, self.square // 2, self.square // 4
        return [(warp // 4 * rows, rows), (warp % 4 * columns, columns)]

    def cells(self) -> list[Cell]:
        (top, rows), (left, columns) = self._shares()
        return [
            Cell(
                variable(f"{self.stage.name}_sum{i}_{j}", FLOAT32, 2),
                top + i + THREAD % WARP // 4,
                left + j + THREAD % 4 * 2,
            )
            for i in range(0, rows, 8)
            for j in range(0, columns, 8)
        ]

    def multiply(self, slab: Item) -> Statements:
        totals, body = tuple(cell.total for cell in self.cells()), []
        for term in range(0, self.depth, 16):
            left, right = (
                Tile(
                    each.buffer, each.offset(start, term), length, each.pitch, each.kept_along_terms
                )
                for each, (start, length) in zip(self.slabs, self._shares(), strict=True)
            )
            body.append(MultiplyTiles(totals, left, right))
        return [*body]
