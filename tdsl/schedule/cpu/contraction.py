"""The nest for contractions: a block of results stays in registers as the operands stream by."""

from __future__ import annotations

from tdsl.ir.device import Processor
from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.algebra import ceil_divide, load, maximum, minimum, substitute, swap, where
from tdsl.ir.expr.combiners import State
from tdsl.ir.expr.expression import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    axis,
    constant,
    lane,
    postorder,
    variable,
)
from tdsl.ir.expr.index import coefficient
from tdsl.ir.loops.statements import Assign, For, If, Store
from tdsl.ir.loops.walk import rewritten
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Kind, Stage, accesses, cost, extent, volume
from tdsl.schedule.accumulators import (
    accumulate,
    add_block,
    assign_states,
    empty_total,
    state_variables,
    store_state,
)
from tdsl.schedule.axes import is_contiguous, stride
from tdsl.schedule.contraction import Contraction
from tdsl.schedule.cpu.prefetch import prefetch
from tdsl.schedule.cpu.thin import is_thin
from tdsl.schedule.cpu.transposing import TRANSPOSE_BLOCK, transposing_copy
from tdsl.schedule.cpu.tuning import CpuNest, CpuTuning
from tdsl.schedule.cpu.words import runs_along, strands
from tdsl.schedule.grid import unsigned
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Lanes, Statements, at, loop, loops


def _is_contiguous_load(value: Expr, along: Expr) -> bool:
    loads = value.args if value.op == "word" else (value,)
    is_plain = all(each.op == "load" and each.mask is TRUE for each in loads)
    return is_plain and runs_along(value, along)


def panel_width(processor: Processor, element_bytes: int) -> int:
    """Three quarters of the registers accumulate, in six rows; the rest hold operands."""
    return processor.vector_registers // 8 * processor.vector_bytes // element_bytes


def plan_contraction(stage: Stage, found: Contraction, site: Site) -> Nest | None:
    if not is_contiguous(stage.targets[0], found.columns[-1]):
        return None
    tuning, (part,) = CpuTuning.of(site.context), stage.parts
    row, column, term = found.rows[-1], found.columns[-1], stage.serial[-1]
    if is_thin(stage, found, site):
        return None
    height, length = site.whole(extent(row)), site.whole(extent(column))
    few_rows = site.matters(height <= tuning.few_rows)
    is_small = site.matters(maximum(height, extent(term)) <= tuning.small_side)
    is_loaded = all(_is_contiguous_load(each, column) for each in found.right)
    streamed = (few_rows or is_small) and is_loaded

    processor, lanes = site.context.processor, site.lanes(stage)
    vectors = most = panel_width(processor, 1) // processor.vector_bytes
    while vectors > 1 and ((fits := length <= lanes * vectors // 2) is TRUE or site.matters(fits)):
        vectors //= 2
    while streamed and lanes > 2 and (length <= lanes // 2) is TRUE:
        lanes //= 2
    nr, mr = lanes * vectors, tuning.mr if vectors == most else tuning.narrow_mr
    if height.is_constant and height.value <= mr:
        mr = height.value
    elif few_rows or is_small:
        mr = tuning.few_rows_mr
    kc = tuning.kc // 2 if part.values[0].dtype.bytes > 4 else tuning.kc
    run = tuning.summed_in_a_row
    is_short = volume(stage.serial) <= run
    compensates = (
        stage.kind is Kind.REDUCE
        and part.is_compensated
        and is_short is not TRUE
        and not site.matters(is_short)
    )
    kc = min(kc, run * run) if compensates else kc
    # The packed columns share the second-level cache with the next ones, and with the rows.
    column_bytes = kc * sum(each.dtype.bytes for each in found.right)
    fitting = min(processor.l2_cache_bytes // 3 // column_bytes, tuning.most_nc)
    nc = max(fitting // nr, 1) * nr
    if streamed:
        kc, nc = tuning.small_side if is_small else tuning.streamed_kc, nc * tuning.streamed_blocks

    scratch: dict[Expr, Expr] = {}
    packed = {}
    ready = {a.buffer: site.packed[a.buffer].group for a in stage.reads if a.buffer in site.packed}

    def is_compact(value: Expr, along: Expr, most: int) -> bool:
        """Whether its terms are so close together that it lies as in a panel already."""
        pitch = stride(value, term) if value.op == "load" and value.buffer not in ready else None
        is_plain = pitch is not None and _is_contiguous_load(value, along)
        return pitch is not None and is_plain and site.matters(abs(pitch) <= most)

    for each in () if streamed else found.right:
        if is_compact(each, column, nr) and site.matters(height <= tuning.mc):
            continue
        # Floats that panels hold narrow are decoded once, unless few rows would share that.
        is_decoded = each.dtype.is_float and each.op != "load" and not few_rows
        if is_decoded or each.free.isdisjoint(ready):
            packed[each] = site.declare(scratch, each.dtype, kc * nc)
    left = [a for a in found.left if term in a.free and not _is_contiguous_load(a, term)]
    left = [a for a in left if not (is_small and a.op == "load") and not is_compact(a, row, nr)]
    keeps_left = bool(left) and not streamed and site.matters(length > 2 * nc)
    mc = tuning.kept_mc if keeps_left else tuning.mc
    packed_rows = minimum(extent(row), mc) + TRANSPOSE_BLOCK
    for each in left:
        packed[each] = site.declare(scratch, each.dtype, _pitch(kc, lanes) * packed_rows)
    # If whole vectors of the last panel would be idle, it goes one vector at a time.
    idle_lanes = -length % nr // lanes * lanes
    ragged = vectors > 1 and site.matters(idle_lanes * tuning.most_idle_share > length)
    right_bytes = length * extent(term) * part.values[0].dtype.bytes
    is_distant = streamed and not is_small and site.matters(right_bytes >= tuning.followed_bytes)
    errors = None
    if compensates:
        errors = site.declare(scratch, part.values[0].dtype, extent(row) * extent(column))
    choices = mr, nr, mc, nc, kc, lanes, ragged, keeps_left, is_small, is_distant
    return Blocked(stage, tuning, found, *choices, packed, ready, errors, scratch=scratch)


def _pitch(kc: int, lanes: int) -> int:
    """Between packed rows, with room for the whole vectors that packing writes."""
    return kc + max(lanes, TRANSPOSE_BLOCK)


@record
class Blocked(CpuNest):
    """A micro-kernel of `mr` x `nr` results, inside loops over blocks of `mc`, `nc` and `kc`."""

    found: Contraction
    mr: int
    nr: int
    mc: int
    nc: int
    kc: int
    lanes: int
    ragged: bool
    keeps_left: bool
    is_small: bool  # whether it is over before a prefetch would arrive
    is_distant: bool  # whether the operand that it streams is too large for any cache
    packed: dict[Expr, Expr]  # the scratch for each operand that is packed
    ready: dict[Expr, int]  # buffers that were packed before the call, with the terms in a lane
    errors: Expr | None  # the scratch for what rounding has so far left out of each result

    @property
    def wishes(self) -> list[Wish]:
        rows = self.tuning.product_tile_rows
        if self.stage.targets[0].mask is not TRUE:
            rows //= 4  # the tiles of a triangle differ in cost, and many even that out
        columns = self.nc * (self.tuning.kept_blocks if self.keeps_left else 1)
        return [
            Wish(self.found.columns[-1], columns, self.nr, self.nr),
            Wish(self.found.rows[-1], rows, 4 * self.mr, self.mr),
        ]

    def cycles(self, lanes: int) -> float:
        inner = cost(self.stage.values) - cost([*self.found.left, *self.found.right])
        return inner / lanes

    def describe(self) -> str:
        names = [access.buffer.name for access in accesses(self.packed)]
        packing = f", packing {', '.join(dict.fromkeys(names))}" if names else ""
        return f"{self.mr} x {self.nr} results in registers, {self.kc} terms deep{packing}"

    def lower(self) -> Statements:
        stage, found = self.stage, self.found
        rows, columns, terms = found.rows[-1], found.columns[-1], stage.serial[-1]
        packs_left = any(each in self.packed for each in found.left)
        steps = {columns: self.nc, terms: self.kc} | ({rows: self.mc} if packs_left else {})
        starts = {a: ZERO if (extent(a) <= n) is TRUE else a for a, n in steps.items()}
        inner = {
            each: axis(f"{each.name}_in", minimum(extent(each) - starts[each], size))
            for each, size in steps.items()
        }
        inside = {each: starts[each] + within for each, within in inner.items()}
        slow, fast = (terms, columns) if self.keeps_left else (columns, terms)
        goes_on = fast + steps[fast] < extent(fast)
        ahead = {
            fast: where(goes_on, fast + steps[fast], 0),
            slow: where(goes_on, slow, slow + extent(inner[slow])),
        }
        following = {each: ahead[each] for each in (terms, columns)}
        errors = (
            [load(self.errors, rows * extent(columns) + columns)] if self.errors is not None else []
        )
        inner_axes = inner.get(rows, rows), inner[columns], inner[terms]
        block = _Block(self, *inner_axes, following, at(errors, inside))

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
        later = sum(stage.serial[:-1], starts[terms]) > 0
        body = block.products(target, swap(value, operands), later)

        def each_term_block(body: Statements) -> Statements:
            return loops(stage.serial[:-1], _steps(terms, body, self.kc))

        def each_column_block(body: Statements) -> Statements:
            block = {rows: (ZERO, extent(rows) - 1), columns: (columns, columns + self.nc - 1)}
            return _steps(columns, _if_needed(stage.targets[0], block, body), self.nc)

        if self.keeps_left:
            body = each_term_block(pack_left + each_column_block(pack_right + body))
            body = loop(rows, body, self.mc)
        else:
            body = loop(rows, pack_left + body, self.mc) if packs_left else body
            body = each_column_block(each_term_block(pack_right + body))
        return loops([a for a in stage.axes if a is not rows and a is not columns], body)


def _steps(position: Expr, body: Statements, step: int, most: int = 1) -> Statements:
    """A loop, which is written out if it is known to have at most so many trips."""
    length = extent(position)
    if not length.is_constant or length.value > most * step:
        return loop(position, body, step)

    def trip(start: int) -> Statements:
        return list(rewritten(body, lambda x: at(x, {position: constant(start)})))

    return [each for start in range(0, length.value, step) for each in trip(start)]


def _if_needed(target: Expr, block: dict[Expr, tuple[Expr, Expr]], body: Statements) -> Statements:
    """Skip a block, given by its first and last positions, that lies outside a triangle."""
    if target.mask.op != "less" or target.mask.args[0].dtype is not INDEX:
        return body
    margin, corner = target.mask.args[1] - target.mask.args[0], {}
    for along, ends in block.items():
        if (slope := coefficient(margin, along)) is None or not slope.is_constant:
            return body
        corner[along] = ends[slope.value > 0]
    return [If(substitute(margin, corner) > 0, tuple(body))]


@record
class _Block:
    """The loops inside one packed block."""

    nest: Blocked
    row: Expr
    column: Expr
    term: Expr
    following: dict[Expr, Expr]  # where the next block starts
    errors: list[Expr]  # the place of a result's rounding error, if that is kept

    def _fetch_following(self) -> Statements:
        """Ask for a piece of the next block, so that memory works while the registers do."""
        nest, (terms, columns) = self.nest, self.following
        statements: Statements = []
        operands = [a for a in nest.found.right if a in nest.packed or a.free & nest.ready.keys()]
        operands, level = (list(nest.found.right), 2) if nest.is_distant else (operands, 1)
        for each, count in (strand for value in operands for strand in strands(value)):
            if each.buffer.is_local or not each.free.issuperset(self.following):
                continue
            if each.buffer in nest.ready or is_contiguous(each, columns):
                step = {terms: self.term, columns: self.column}
            else:
                across = self.column + self.term % nest.nr
                step = {terms: self.term // nest.nr * nest.nr, columns: across}
            place = substitute(each.offset, {a: self.following[a] + step[a] for a in step})
            statements += prefetch(each.buffer, place, nest.nr * count, level)
        # The rounds of rows take turns, or they would ask faster than memory delivers. Only the
        # last ones do, since lines fetched sooner might not last.
        rounds, turns = ceil_divide(extent(self.row), nest.mr), ONE
        for count in (2, 4, 8, 16, 32):
            turns = where(rounds >= count, count, turns)
        turn = rounds - 1 - self.row // nest.mr
        due = (unsigned(self.term) & unsigned(turns - 1)).equals(unsigned(turn))
        return [If(due, tuple(statements))] if statements else []

    def right(self, value: Expr, scratch: Expr) -> tuple[Expr, Statements]:
        """Pack into panels of the micro-kernel's width, each of them contiguous."""
        column, term, nest = self.column, self.term, self.nest
        panel_size = ceil_divide(extent(term), 8) * 8 * nest.nr
        within = term * nest.nr + column % nest.nr
        packed = load(scratch, column // nest.nr * panel_size + within)
        step = nest.lanes if nest.ragged else nest.nr
        if runs_along(value, term) and not runs_along(value, column) and nest.nr >= 8:
            stop = ceil_divide(extent(column), step) * step
            return packed, transposing_copy(value, term, column, stop, packed)
        panels, vectors = self._panels(value, step)
        (vector,) = Lanes.clipped(column, step).of([swap(value, panels)])
        vector = swap(vector, dict(zip(panels.values(), vectors, strict=True)))
        copy = Store(scratch, packed.offset + lane(step), vector)
        # Pieces of rows are too short for a hardware prefetcher to pick up.
        ahead = [
            request
            for each in accesses([substitute(value, {term: term + nest.tuning.packing_distance})])
            if not each.buffer.is_local and term in each.free and is_contiguous(each, column)
            for request in prefetch(each.buffer, each.offset, step)
        ]
        return packed, loop(term, loop(column, [*ahead, copy], step))

    def left(self, value: Expr, scratch: Expr) -> tuple[Expr, Statements]:
        """Copy a few rows, whose elements are then read one at a time."""
        row, term, lanes = self.row, self.term, self.nest.lanes
        packed = load(scratch, row * _pitch(self.nest.kc, lanes) + term)
        if runs_along(value, row) and not runs_along(value, term):
            return packed, transposing_copy(value, row, term, extent(term), packed)
        (vector,) = Lanes.clipped(term, lanes).of([value])
        copy = Store(scratch, packed.offset + lane(lanes), vector)
        return packed, loop(row, loop(term, [copy], lanes))

    def products(self, target: Expr, value: Expr, later: Expr) -> Statements:
        """`later` tells whether earlier terms have already left their total in `target`."""
        nest, column = self.nest, self.column
        if not nest.ragged:
            body = _steps(column, self._micro_kernel(target, value, later, nest.nr), nest.nr)
            return _steps(self.row, body, nest.mr)
        stop = (extent(column) + nest.lanes - 1) // nest.nr * nest.nr
        wide, narrow = (self._micro_kernel(target, value, later, n) for n in (nest.nr, nest.lanes))
        body = [
            For(column, stop, tuple(wide), step=nest.nr),
            For(column, extent(column), tuple(narrow), start=stop, step=nest.lanes),
        ]
        return loop(self.row, body, nest.mr)

    def _panels(self, value: Expr, width: int) -> tuple[dict[Expr, Expr], tuple[Expr, ...]]:
        """A variable for each load or word that `value` takes from a panel, and their vectors.

        A panel is padded and contiguous, so it is loaded whole from where its first lane is.
        """
        steps = dict.fromkeys(self.nest.packed.values(), 1) | self.nest.ready
        loads = {
            each: load(each.buffer, each.offset + steps[each.buffer] * lane(width))
            for each in accesses([value])
            if each.buffer in steps and self.column in each.free
        }
        words = [a for a in postorder([value]) if a.op == "word" and accesses([a])[0] in loads]
        panels = {
            each: variable(f"{accesses([each])[0].buffer.name}_panel", each.dtype, width)
            for each in words or loads
        }
        return panels, tuple(swap(each, loads) for each in panels)

    def _micro_kernel(self, target: Expr, value: Expr, later: Expr, width: int) -> Statements:
        nest, row, lanes = self.nest, self.row, Lanes.clipped(self.column, width)
        # A loop's `+=` goes on from what is there, and rounds each product as NumPy does.
        (part,), in_order = nest.stage.parts, nest.stage.kind is Kind.SCATTER
        panels, vectors = self._panels(value, width)
        result = target if in_order else load(target.buffer, target.offset)  # of a new buffer
        sums: list[State] = []
        steps: list[State] = []
        places: list[State] = []
        for k in range(nest.mr):
            # Rows past the end repeat the last one: they give the same values to the same place.
            real = minimum(row + k, extent(row) - 1) if k else row
            term, *own = lanes.of([swap(value, panels), result, *self.errors], {row: real})
            sums.append((variable(f"{nest.stage.name}_row{k}", value.dtype, width),))
            steps.append(
                part.combine(sums[-1], (term,)) if in_order else accumulate(part, sums[-1], [term])
            )
            places.append(tuple(own))
        fetch = [Assign(tuple(panels.values()), vectors)] if panels else []
        step = [*fetch, *self._fetch_following(), *assign_states(sums, steps)]
        body = assign_states(sums, places if in_order else [part.identity] * nest.mr)
        for result, *_ in () if nest.is_small else places:
            body += prefetch(result.buffer, result.offset - lane(width), width)
        unrolled = nest.tuning.short_axis if nest.is_small else 1
        if self.errors:
            totals = state_variables(f"{nest.stage.name}_total", places, width)
            body += self._in_runs(sums, totals, step)
            pairs = zip(places, totals, strict=True)
            joined = [
                add_block(part, (old, new[1]), (new[0] + error,)) for (old, error), new in pairs
            ]
        else:
            body, totals = body + _steps(self.term, step, 1, unrolled), sums
            joined = list(map(part.combine, places, sums))
        body += (
            [] if in_order or later is FALSE else [If(later, tuple(assign_states(totals, joined)))]
        )
        body += [each for pair in zip(places, totals, strict=True) for each in store_state(*pair)]
        block = {row: (row, row + nest.mr - 1), self.column: (self.column, self.column + width - 1)}
        return _if_needed(target, block, body)

    def _in_runs(self, sums: list[State], totals: list[State], step: Statements) -> Statements:
        """Add short runs of terms in `sums`, and then the runs in `totals`."""
        (part,), run = self.nest.stage.parts, self.nest.tuning.summed_in_a_row
        first, heads = axis("run", extent(self.term)), [each[:1] for each in totals]
        terms = For(self.term, minimum(first + run, extent(first)), tuple(step), start=first)
        added = [*map(part.combine, heads, sums), *[part.identity] * len(sums)]
        start = assign_states(totals, [empty_total(part)] * len(totals))
        return start + loop(first, [terms, *assign_states(heads + sums, added)], run)
