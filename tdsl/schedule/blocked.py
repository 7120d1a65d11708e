"""The nest for contractions: a block of results stays in registers as the operands stream by."""

from __future__ import annotations

from tdsl.ir.device import Processor
from tdsl.ir.expr.algebra import ceil_divide, load, minimum, substitute, where
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, axis, lane, variable
from tdsl.ir.loops.statements import Assign, For, If, Store
from tdsl.ir.records import record
from tdsl.schedule.contraction import Contraction, find_contraction, swap
from tdsl.schedule.nest import Nest, Site, Wish, is_contiguous
from tdsl.schedule.stages import Stage, accesses, cost, extent
from tdsl.schedule.tiles import plain
from tdsl.schedule.vectors import (
    TRANSPOSE_BLOCK,
    Lanes,
    Statements,
    accumulate,
    at,
    loop,
    loops,
    prefetch,
    store,
    transposing_copy,
)

_DEPTH = 512  # terms that are added in a row, which also bounds the rounding error
_PACKED_ROWS = 96  # these stay in the second-level cache beside the packed columns
_KEPT_ROWS = 1056  # these do not, but are packed once for many blocks of columns
_BLOCKS_PER_KEPT = 8
_MOST_COLUMNS = 512
_FEW_ROWS = 8
_ROWS_AHEAD = 4
_STREAMED_DEPTH = 16


def _runs_along(value: Expr, along: Expr) -> bool:
    varying = [each for each in accesses([value]) if along in each.args[2].free]
    return bool(varying) and all(is_contiguous(each, along) for each in varying)


def _is_plain(value: Expr, along: Expr) -> bool:
    return value.op == "load" and value.args[1] is TRUE and is_contiguous(value, along)


def panel_width(processor: Processor, element_bytes: int) -> int:
    """Three quarters of the registers accumulate, in six rows; the rest hold operands."""
    return processor.vector_registers // 8 * processor.vector_bytes // element_bytes


def plan_contraction(stage: Stage, site: Site) -> Nest | None:
    found = find_contraction(stage)
    if found is None or not is_contiguous(stage.targets[0], found.columns[-1]):
        return None
    row, column, term = found.rows[-1], found.columns[-1], stage.serial[-1]
    few_rows = site.matters(extent(row) <= _FEW_ROWS)
    streamed = few_rows and all(_is_plain(each, column) for each in found.right)
    dots = all(_runs_along(each, term) for each in (*found.left, *found.right))
    thin = minimum(extent(row), extent(column)) <= 6
    if dots and site.matters(thin & (extent(term) >= 64)):
        return None  # a few dot products for each vector read: packing would cost more

    processor, lanes = site.context.processor, site.lanes(stage)
    vectors = panel_width(processor, 1) // processor.vector_bytes
    length = site.whole(extent(column))
    while vectors > 1 and length.is_constant and length.value <= lanes * vectors // 2:
        vectors //= 2
    rows = 4 if few_rows else 6
    width = lanes * vectors
    depth = _DEPTH // 2 if stage.values[0].dtype.bytes > 4 else _DEPTH
    # The packed columns share the second-level cache with the next ones, and with the rows.
    column_bytes = depth * sum(each.dtype.bytes for each in found.right)
    fitting = min(processor.l2_cache_bytes // 3 // column_bytes, _MOST_COLUMNS)
    columns = max(fitting // width, 1) * width
    depth = _STREAMED_DEPTH if streamed else depth

    scratch: dict[Expr, Expr] = {}
    packed = {}
    ready = tuple(each for each in found.right if each.args and each.args[0] in site.packed)
    for each in () if streamed or ready else found.right:
        packed[each] = site.declare(scratch, each.dtype, depth * columns)
    columns *= 12 if streamed else 1
    left = [each for each in found.left if term in each.free and not _is_plain(each, term)]
    keeps_left = bool(left) and not streamed and site.matters(length > 2 * columns)
    height = minimum(extent(row), _KEPT_ROWS if keeps_left else _PACKED_ROWS) + TRANSPOSE_BLOCK
    for each in left:
        pitch = depth + max(lanes, TRANSPOSE_BLOCK)
        packed[each] = site.declare(scratch, each.dtype, pitch * height)
    # Columns that leave most of a block idle go one vector at a time.
    ragged = vectors > 1 and site.matters(-length % width // lanes * lanes * 16 > length)
    sizes = rows, width, columns, depth, lanes
    return Blocked(stage, found, *sizes, ragged, keeps_left, packed, ready, scratch=scratch)


@record
class Blocked(Nest):
    found: Contraction
    rows: int  # of the block in registers
    width: int
    columns: int  # of the packed block
    depth: int
    lanes: int
    ragged: bool
    keeps_left: bool
    packed: dict[Expr, Expr]  # the scratch for each operand that is packed
    ready: tuple[Expr, ...]  # operands that were packed before the call

    @property
    def wishes(self) -> list[Wish]:
        # The tiles of a triangle differ in cost, so there have to be enough to even out.
        rows = 1024 if self.stage.targets[0].args[1] is TRUE else 256
        columns = self.columns * (_BLOCKS_PER_KEPT if self.keeps_left else 1)
        return [
            Wish(self.found.columns[-1], columns, self.width, self.width),
            Wish(self.found.rows[-1], rows, 4 * self.rows, self.rows),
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
        height = _KEPT_ROWS if self.keeps_left else _PACKED_ROWS
        steps = {columns: self.columns, terms: self.depth} | ({rows: height} if packs_left else {})
        inner = {
            each: axis(f"{each.name}_in", minimum(extent(each) - each, size))
            for each, size in steps.items()
        }
        inside = {each: each + within for each, within in inner.items()}
        slow, fast = (terms, columns) if self.keeps_left else (columns, terms)
        goes_on = fast + steps[fast] < extent(fast)
        ahead = {
            fast: where(goes_on, fast + steps[fast], 0),
            slow: where(goes_on, slow, slow + extent(inner[slow])),
        }
        following = {each: ahead[each] for each in (terms, columns)}
        block = _Block(self, inner.get(rows, rows), inner[columns], inner[terms], following)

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
        body = block.products(target, swap(value, operands), later)

        def each_term_block(body: Statements) -> Statements:
            return loops(stage.serial[:-1], loop(terms, body, self.depth))

        def each_column_block(body: Statements) -> Statements:
            corner = {rows: ZERO, columns: columns + self.columns - 1}
            return loop(columns, _if_needed(stage.targets[0], corner, body), self.columns)

        if self.keeps_left:
            body = each_term_block(pack_left + each_column_block(pack_right + body))
            body = loop(rows, body, height)
        else:
            body = loop(rows, pack_left + body, height) if packs_left else body
            body = each_column_block(each_term_block(pack_right + body))
        return loops([a for a in stage.axes if a is not rows and a is not columns], body)


def _if_needed(target: Expr, corner: dict[Expr, Expr], body: Statements) -> Statements:
    """Skip a block that lies wholly below the diagonal of a triangular result."""
    needed = substitute(target.args[1], corner)
    return body if needed is TRUE else [If(needed, tuple(body))]


@record
class _Block:
    """The loops inside one packed block."""

    nest: Blocked
    row: Expr
    column: Expr
    term: Expr
    following: dict[Expr, Expr]  # where the next block starts

    def _fetch_following(self) -> Statements:
        """Ask for a piece of the next block, so that memory works while the registers do."""
        nest, (terms, columns) = self.nest, self.following
        statements: Statements = []
        for each in accesses(
            [value for value in nest.found.right if value in (*nest.packed, *nest.ready)]
        ):
            if each.args[0].value[1] == "local" or not each.free.issuperset(self.following):
                continue
            if each in nest.ready or is_contiguous(each, columns):
                step = {terms: self.term, columns: self.column}
            else:
                across = self.column + self.term % nest.width
                step = {terms: self.term // nest.width * nest.width, columns: across}
            place = substitute(each.args[2], {a: self.following[a] + step[a] for a in step})
            statements += prefetch(each.args[0], place, nest.width)
        # The rounds of rows take turns, or they would ask faster than memory delivers. Only the
        # last ones do, since lines fetched sooner might not last.
        rounds, turns = ceil_divide(extent(self.row), nest.rows), ONE
        for count in (2, 4, 8, 16, 32):
            turns = where(rounds >= count, count, turns)
        turn = rounds - 1 - self.row // nest.rows
        due = (plain(self.term) & plain(turns - 1)).equals(plain(turn))
        return [If(due, tuple(statements))] if statements else []

    def right(self, value: Expr, scratch: Expr) -> tuple[Expr, Statements]:
        """Pack into panels of one register block's width, each of them contiguous."""
        column, term, nest = self.column, self.term, self.nest
        panel_size = ceil_divide(extent(term), 8) * 8 * nest.width
        within = term * nest.width + column % nest.width
        packed = load(scratch, column // nest.width * panel_size + within)
        step = nest.lanes if nest.ragged else nest.width
        if _runs_along(value, term) and not _runs_along(value, column) and nest.width >= 8:
            stop = ceil_divide(extent(column), step) * step
            return packed, transposing_copy(value, term, column, stop, packed)
        (vector,) = Lanes.clipped(column, step).of([value])
        copy = Store(scratch, packed.args[2] + lane(step), vector)
        # Pieces of rows are too short for a hardware prefetcher to pick up.
        ahead = [
            request
            for each in accesses([substitute(value, {term: term + _ROWS_AHEAD})])
            if each.args[0].value[1] == "global"
            and term in each.free
            and is_contiguous(each, column)
            for request in prefetch(each.args[0], each.args[2], step)
        ]
        return packed, loop(term, loop(column, [*ahead, copy], step))

    def left(self, value: Expr, scratch: Expr) -> tuple[Expr, Statements]:
        """Copy a few rows, whose elements are then read one at a time."""
        row, term, lanes = self.row, self.term, self.nest.lanes
        packed = load(scratch, row * (self.nest.depth + max(lanes, TRANSPOSE_BLOCK)) + term)
        if _runs_along(value, row) and not _runs_along(value, term):
            return packed, transposing_copy(value, row, term, extent(term), packed)
        (vector,) = Lanes.clipped(term, lanes).of([value])
        copy = Store(scratch, packed.args[2] + lane(lanes), vector)
        return packed, loop(row, loop(term, [copy], lanes))

    def products(self, target: Expr, value: Expr, later: Expr) -> Statements:
        """`later` tells whether earlier terms have already left their total in `target`."""
        nest, column = self.nest, self.column
        if not nest.ragged:
            body = loop(column, self._in_registers(target, value, later, nest.width), nest.width)
            return loop(self.row, body, nest.rows)
        stop = (extent(column) + nest.lanes - 1) // nest.width * nest.width
        wide, narrow = (
            self._in_registers(target, value, later, n) for n in (nest.width, nest.lanes)
        )
        body = [
            For(column, stop, tuple(wide), step=nest.width),
            For(column, extent(column), tuple(narrow), start=stop, step=nest.lanes),
        ]
        return loop(self.row, body, nest.rows)

    def _in_registers(self, target: Expr, value: Expr, later: Expr, width: int) -> Statements:
        nest, row, lanes = self.nest, self.row, Lanes.clipped(self.column, width)
        combiner = COMBINERS[str(nest.stage.parts[0].combiner)]
        # A panel is padded and contiguous, so it is loaded whole from where its first lane is.
        sources = [*nest.packed.values(), *(each.args[0] for each in nest.ready)]
        panels = {
            each: variable(f"{each.args[0].name}_panel", each.dtype, width)
            for each in accesses([value])
            if each.args[0] in sources and self.column in each.free
        }
        vectors = tuple(load(each.args[0], each.args[2] + lane(width)) for each in panels)
        unmasked = load(target.args[0], target.args[2])
        sums, places = [], []
        steps: list[Expr] = []
        joined: list[Expr] = []
        for k in range(nest.rows):
            # Rows past the end repeat the last one: they give the same values to the same place.
            real = minimum(row + k, extent(row) - 1) if k else row
            place, term = lanes.of([unmasked, swap(value, panels)], {row: real})
            total = variable(f"{nest.stage.name}_row{k}", value.dtype, width)
            sums.append(total)
            places.append(place)
            steps += accumulate(combiner.name, (total,), [term])
            joined += combiner.combine((place,), (total,))
        fetch = [Assign(tuple(panels.values()), vectors)] if panels else []
        body = [
            Assign(tuple(sums), combiner.identity(value.dtype) * nest.rows),
            *(each for a in places for each in prefetch(a.args[0], a.args[2] - lane(width), width)),
            *loop(self.term, [*fetch, *self._fetch_following(), Assign(tuple(sums), tuple(steps))]),
            If(later, (Assign(tuple(sums), tuple(joined)),)),
            *(each for pair in zip(places, sums, strict=True) for each in store(*pair)),
        ]
        return _if_needed(target, {self.column: self.column + width - 1}, body)
