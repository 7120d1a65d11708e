"""The nest for contractions: a block of results stays in registers as the operands stream by."""

from __future__ import annotations

from dataclasses import dataclass

from tdsl.ir.algebra import ceil_divide, load, minimum, substitute
from tdsl.ir.combiners import COMBINERS
from tdsl.ir.expr import TRUE, Expr, axis, lane, variable
from tdsl.ir.loops import Assign, If, Store
from tdsl.schedule.contraction import Contraction, find_contraction, swap
from tdsl.schedule.nest import Nest, Site, Wish, is_contiguous
from tdsl.schedule.stages import Stage, accesses, cost, extent
from tdsl.schedule.vectors import (
    Lanes,
    Statements,
    accumulate,
    at,
    loop,
    loops,
    store,
    transposing_copy,
)

_DEPTH = 256  # terms that are added in a row, which also bounds the rounding error
_PACKED_ROWS = 96
_FEW_ROWS = 8
_STREAMED_DEPTH = 16


def _runs_along(value: Expr, along: Expr) -> bool:
    varying = [each for each in accesses([value]) if along in each.args[2].free]
    return bool(varying) and all(is_contiguous(each, along) for each in varying)


def _is_plain(value: Expr, along: Expr) -> bool:
    return value.op == "load" and value.args[1] is TRUE and is_contiguous(value, along)


def plan_contraction(stage: Stage, site: Site) -> Nest | None:
    found = find_contraction(stage)
    if found is None or not is_contiguous(stage.targets[0], found.columns[-1]):
        return None
    row, column, term = found.rows[-1], found.columns[-1], stage.serial[-1]
    few_rows = site.matters(extent(row) <= _FEW_ROWS)
    streamed = few_rows and all(_is_plain(each, column) for each in found.right)
    dots = all(_runs_along(each, term) for each in (*found.left, *found.right))
    thin = minimum(extent(row), extent(column)) <= 3
    if dots and site.matters(thin & (extent(term) >= 64)):
        return None  # a few dot products for each vector read: packing would cost more

    processor, lanes = site.context.processor, site.lanes(stage)
    # Three quarters of the registers accumulate; the rest hold operands.
    vectors = processor.vector_registers // 8
    while vectors > 1 and site.matters(extent(column) <= lanes * vectors // 2):
        vectors //= 2
    rows = 4 if few_rows else 6 if vectors == processor.vector_registers // 8 else 8
    width = lanes * vectors
    # The packed columns take half of the second-level cache, at most.
    column_bytes = _DEPTH * sum(each.dtype.bytes for each in found.right)
    columns = max(min(processor.l2_cache_bytes // 2 // column_bytes, 512) // width, 1) * width
    depth = _STREAMED_DEPTH if streamed else _DEPTH

    scratch: dict[Expr, Expr] = {}
    packed = {}
    for each in () if streamed else found.right:
        packed[each] = site.declare(scratch, each.dtype, depth * columns)
    for each in found.left:
        if term in each.free and not _is_plain(each, term):
            packed[each] = site.declare(
                scratch, each.dtype, (depth + width) * (_PACKED_ROWS + width)
            )
    columns *= 8 if streamed else 1
    return Blocked(stage, found, rows, width, columns, depth, lanes, packed, scratch=scratch)


@dataclass(frozen=True)
class Blocked(Nest):
    found: Contraction
    rows: int  # of the block in registers
    width: int
    columns: int  # of the packed block
    depth: int
    lanes: int
    packed: dict[Expr, Expr]  # the scratch for each operand that is packed

    @property
    def wishes(self) -> list[Wish]:
        return [
            Wish(self.found.columns[-1], self.columns, self.width, self.width),
            Wish(self.found.rows[-1], 1024, 4 * self.rows, self.rows),
        ]

    def cycles(self, lanes: int) -> float:
        inner = cost(self.stage.values) - cost([*self.found.left, *self.found.right])
        return inner / lanes

    def describe(self) -> str:
        names = [access.args[0].name for access in accesses(self.packed)]
        packing = f", packing {', '.join(dict.fromkeys(names))}" if names else ""
        return f"{self.rows} x {self.width} results in registers, {self.depth} terms deep{packing}"

    def lower(self) -> Statements:
        stage, found = self.stage, self.found
        rows, columns, terms = found.rows[-1], found.columns[-1], stage.serial[-1]
        packs_left = any(each in self.packed for each in found.left)
        steps = {columns: self.columns, terms: self.depth} | (
            {rows: _PACKED_ROWS} if packs_left else {}
        )
        inner = {
            each: axis(f"{each.name}_in", minimum(extent(each) - each, size))
            for each, size in steps.items()
        }
        inside = {each: each + within for each, within in inner.items()}
        block = _Block(self, inner.get(rows, rows), inner[columns], inner[terms])

        # The operands as the registers see them, and the loops that pack them.
        operands: dict[Expr, Expr] = {}
        pack_left: Statements = []
        pack_right: Statements = []
        for each, scratch in self.packed.items():
            pack, statements = (
                (block.left, pack_left) if each in found.left else (block.right, pack_right)
            )
            value = substitute(each, inside)
            operands[value], packing = pack(value, scratch)
            statements += packing
        target, value = at(stage.expressions, inside)
        later = sum(stage.serial[:-1], terms) > 0
        body = pack_left + block.products(target, swap(value, operands), later)
        if packs_left:
            body = loop(rows, body, _PACKED_ROWS)
        body = loops(stage.serial[:-1], loop(terms, pack_right + body, self.depth))
        outer = [each for each in stage.axes if each is not rows and each is not columns]
        return loops(outer, loop(columns, body, self.columns))


@dataclass(frozen=True)
class _Block:
    """The loops inside one packed block."""

    nest: Blocked
    row: Expr
    column: Expr
    term: Expr

    @property
    def panel(self) -> Expr:
        return axis(f"{self.column.name}_panel", ceil_divide(extent(self.column), self.nest.width))

    @property
    def lanes(self) -> Lanes:
        return Lanes.clipped(self.column, self.nest.width, self.panel * self.nest.width)

    def right(self, value: Expr, scratch: Expr) -> tuple[Expr, Statements]:
        """Pack into panels of one register block's width, each of them contiguous."""
        column, term, width = self.column, self.term, self.nest.width
        panel_size = ceil_divide(extent(term), 8) * 8 * width
        packed = load(scratch, self.panel * panel_size + term * width + lane(width))
        if _runs_along(value, term) and not _runs_along(value, column) and width >= 8:
            target = load(scratch, column // width * panel_size + term * width + column % width)
            return packed, transposing_copy(value, term, column, extent(self.panel) * width, target)
        return packed, loops([term, self.panel], store(packed, self.lanes.of([value])[0]))

    def left(self, value: Expr, scratch: Expr) -> tuple[Expr, Statements]:
        """Copy in whichever order the operand lies; its elements are read one at a time."""
        row, term, nest = self.row, self.term, self.nest
        outer, along = (term, row) if _runs_along(value, row) else (row, term)
        pitch = (_PACKED_ROWS if along is row else nest.depth) + nest.lanes
        offset = outer * pitch + along
        (vector,) = Lanes.clipped(along, nest.lanes).of([value])
        copy = loop(along, [Store(scratch, offset + lane(nest.lanes), vector)], nest.lanes)
        return load(scratch, offset), loop(outer, copy)

    def products(self, target: Expr, value: Expr, later: Expr) -> Statements:
        nest, row, lanes = self.nest, self.row, self.lanes
        combiner = COMBINERS[str(nest.stage.parts[0].combiner)]
        (identity,) = combiner.identity(value.dtype)
        name = nest.stage.name
        sums = [variable(f"{name}_row{k}", value.dtype, nest.width) for k in range(nest.rows)]
        # Rows past the end repeat the last one: they compute the same values for the same place.
        rows = [minimum(row + k, extent(row) - 1) if k else row for k in range(nest.rows)]
        places, terms = zip(*(lanes.of([target, value], {row: each}) for each in rows), strict=True)
        steps = [
            accumulate(combiner.name, *pair)[0] for pair in zip(zip(sums), zip(terms), strict=True)
        ]
        joined = [combiner.combine(*pair)[0] for pair in zip(zip(places), zip(sums), strict=True)]
        body = [
            Assign(tuple(sums), (identity,) * nest.rows),
            *loop(self.term, [Assign(tuple(sums), tuple(steps))]),
            If(later, (Assign(tuple(sums), tuple(joined)),)),
            *(each for pair in zip(places, sums, strict=True) for each in store(*pair)),
        ]
        return loop(row, loop(self.panel, body), nest.rows)
