"""The loops of a stream: readers fill circular buffers, the core computes, a writer empties them.

Terms are combined one tile's run at a time, in an order that no choice of blocks changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.algebra import (
    ceil_divide,
    load,
    masked,
    maximum,
    minimum,
    read,
    substitute_all,
    swap,
    where,
)
from tdsl.ir.expr.combiners import State
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis, buffer, constant, variable
from tdsl.ir.loops.statements import Assign, If, Move
from tdsl.ir.records import record
from tdsl.ir.specs import FACE, TILE, BlockFloat, TensorSpec
from tdsl.ir.stages.stage import Kind, accesses, calls_user_code, extent
from tdsl.ir.stages.storage import Layout
from tdsl.schedule.accumulators import (
    accumulate,
    across_lanes,
    add_block,
    empty_total,
    scan_identity,
    state_variables,
    total_result,
)
from tdsl.schedule.grid import GridAxis
from tdsl.schedule.nest import Nest
from tdsl.schedule.tiled import pages
from tdsl.schedule.tiled.chips import chip_among, chip_offset
from tdsl.schedule.tiled.cores import Cores
from tdsl.schedule.tiled.costs import memory_of, multicast
from tdsl.schedule.tiled.geometry import logical_indices, padded
from tdsl.schedule.tiled.streams import BLOCKS_DEEP, Stream, Transfer
from tdsl.schedule.vectors import Lanes, Statements, loop, loops, store


@record
class Streamed(Nest):
    """Its stage keeps its reads, over the whole axes, since a block decides where they lie."""

    stream: Stream
    grid: dict[Expr, GridAxis]
    local: dict[Expr, tuple[Expr, ...]]  # the axes of each buffer that stays in L1 between nests
    cores: Cores

    @property
    def multicasts(self) -> list[Transfer]:
        """If there are any, its statements take all the cores along, and are not those of one."""
        stream, split = self.stream, self.cores.split
        return [each for each in stream.step.transfers if multicast(stream, each, split) > 1]

    def describe(self) -> str:
        return "blocks of " + (" x ".join(map(str, self.stream.blocks.values())) or "1")

    def lower(self) -> Statements:
        return _Loops(self).build()

    def spread_nans(self, term: Expr, totals: Expr) -> Statements:
        """Of a sum whose weights are all zero: add 0 times each term that is not finite."""
        return _Loops(self).spread_nans(term, totals)


def _vectors(axes: Sequence[Expr], width: int, body: Callable[[Lanes], Statements]) -> Statements:
    """Loops over `axes`, the last by numbered vectors so that their alignment is known."""
    if not axes:
        return body(Lanes(variable("nowhere", INDEX), ZERO, 1))
    *outer, along = axes
    if width == 1:
        return loops(axes, body(Lanes(along, along, 1)))
    number = axis(f"{along.name}_vector", ceil_divide(extent(along), width))
    return loops([*outer, number], body(Lanes.clipped(along, width, number * width)))


def _copy(axes: Sequence[Expr], target: Expr, value: Expr, width: int = FACE) -> Statements:
    return _vectors(axes, width, lambda lanes: store(*lanes.of([target, value])))


def _axes_in(indices: Sequence[Expr]) -> list[Expr]:
    return [each for at in indices if (each := at - chip_offset(at)) is not ZERO]


class _Loops:
    def __init__(self, nest: Streamed) -> None:
        self.nest, self.stream, self.step = nest, nest.stream, nest.stream.step
        self.stage, self.storage, self.cores = nest.stage, self.step.storage, nest.cores
        self.given, chips = self.storage.visible, self.storage.chips
        self.chip = chip_among(chips) if chips > 1 else ZERO
        self.turn: dict[Expr, Expr] = {}  # which block along each axis
        self.corner: dict[Expr, Expr] = {}  # where that block starts
        self.inner: dict[Expr, Expr] = {}  # and the position inside it
        for each, block in self.stream.blocks.items():
            tiled = nest.grid.get(each)
            start, count = (ZERO, extent(each)) if tiled is None else (tiled.start, tiled.count)
            is_cut = self.stream.turns(each) > 1
            turn = axis(f"{each.name}_block", ceil_divide(count, block)) if is_cut else ZERO
            is_even = count % block is ZERO
            length = block if is_even else minimum(count - turn * block, block)
            self.turn[each], self.corner[each] = turn, start + turn * block
            self.inner[each] = axis(f"{each.name}_in", length) if block > 1 else ZERO
        self.positions = {each: self.corner[each] + self.inner[each] for each in self.inner}
        self.width = 1 if calls_user_code(self.stage.values) else FACE
        self.held: dict[Expr, Expr] = {}  # for each read, where in L1 the value is found

    def build(self) -> Statements:
        step, stage = self.step, self.stage
        before: list[Statements] = [[] for _ in range(len(step.axes) + 1)]
        after: list[Statements] = [[] for _ in before]
        reads = {each.access: each for each in step.transfers if not each.is_write}
        multicasts, shared_levels = self.nest.multicasts, [-1]
        for access in stage.reads:
            if (transfer := reads.get(access)) is None:
                self.held[access] = self._element(access)
                continue
            place, axes = self._in_circular(transfer), self._inside(transfer.axes)
            level = len(self.stream.loops_around(transfer))
            if access in self.stream.halos:
                fetch, value = self._halo(transfer, transfer in multicasts)
                before[level].append(self._move("gather", transfer, _copy(axes, place, value)))
                level = 0
                before[level][:0] = fetch
            else:
                value = self._element(access)
                before[level] += self._fetch(transfer, axes, place, value, transfer in multicasts)
            shared_levels += [level] * (transfer in multicasts)
            self.held[access] = place
        values = [self._in_block(each) for each in stage.values]
        outside_serial = len(stage.axes)
        if stage.kind is Kind.REDUCE:
            start, body, finish = self._reduce(values)
            before[outside_serial] += start
            after[outside_serial] += finish
        elif stage.kind is Kind.SCATTER:
            body = [self._move("write", step.transfers[-1], self._scatter(values[0]))]
        else:
            place, writer = self._destination()
            if stage.kind is Kind.SCAN:
                start, compute = self._scan(place, values[0])
                before[outside_serial] += start
            else:
                compute = _copy(self._inside(step.axes), place, values[0], self.width)
            body = [*compute, *writer]
        for level in reversed(range(len(before))):
            # A sender comes before its receivers, and keeps its block until they have all had it.
            if level < max(shared_levels):
                body = [*self.cores.each(before[level]), *body, *self.cores.each(after[level])]
            else:
                body = [*before[level], *body, *after[level]]
                body = self.cores.each(body) if level == max(shared_levels) else body
            if level and (turn := self.turn[step.axes[level - 1]]) is not ZERO:
                body = loop(turn, body)
        return body

    def _move(self, kind: str, transfer: Transfer, body: Statements) -> Move:
        memory = memory_of(self.stream, transfer, self.cores.split)
        return Move(kind, transfer.access.buffer.name, memory, tuple(body))

    def _fetch(
        self, transfer: Transfer, axes: Sequence[Expr], place: Expr, value: Expr, is_shared: bool
    ) -> Statements:
        reader = self._move("read", transfer, _copy(axes, place, value))
        if not is_shared:
            return [reader]
        core = self.cores.core
        sender = self.cores.split.sender(core, transfer.axes)
        sent = self.cores.in_l1(place.buffer, place.offset, core=sender - core)
        receiver = self._move("multicast", transfer, _copy(axes, place, sent))
        return [If(core.equals(sender), (reader,), (receiver,))]

    def _halo(self, transfer: Transfer, is_shared: bool) -> tuple[Statements, Expr]:
        """The statements that fetch it, and an element of a window in it."""
        access, halo = transfer.access, self.stream.halos[transfer.access]
        corners = {each: tiled.start for each, tiled in self.nest.grid.items()}
        starts = substitute_all([each.start for each in halo], corners)
        axes, indices = [], []
        for k, (reach, start) in enumerate(zip(halo, starts, strict=True)):
            first, stop = maximum(start, 0), minimum(start + reach.length, reach.whole)
            axes.append(axis(f"halo{k}", maximum(stop - first, 0)))
            indices.append(first + axes[-1])
        layout = Layout.dense([constant(each.length) for each in halo])

        def held(positions: Sequence[Expr], mask: Expr) -> Expr:
            offset = layout.offset([at - n for at, n in zip(positions, starts, strict=True)])
            return self.cores.in_l1(transfer.halo, offset, mask)

        value = self._element(read(access.buffer, indices))
        window = held([*map(self._in_block, access.indices)], self._in_block(access.mask))
        return self._fetch(transfer, axes, held(indices, TRUE), value, is_shared), window

    def spread_nans(self, term: Expr, totals: Expr) -> Statements:
        self.held = {each: self._element(each) for each in accesses([term])}
        zero = variable("zero_times_term", term.dtype)
        total = self._element(totals)

        def over(axes: Iterable[Expr], body: Statements) -> Statements:
            both = [x for each in axes for x in (self.turn[each], self.inner[each])]
            return loops([each for each in both if each is not ZERO], body)

        others = (each for each in self.step.axes if each not in term.free)
        spread = If(~zero.equals(zero), tuple(over(others, store(total, zero))))
        test: Statements = [Assign((zero,), (self._in_block(term) * 0,)), spread]
        return over((each for each in self.step.axes if each in term.free), test)

    def _inside(self, axes: Sequence[Expr]) -> list[Expr]:
        inner = (self.inner[each] for each in self.step.in_block_order(tuple(axes)))
        return [each for each in inner if each is not ZERO]

    def _in_block(self, root: Expr) -> Expr:
        """`root` at the position in the block, with its reads taken from L1."""
        return swap(root, self.held | self.positions)

    def _element(self, access: Expr) -> Expr:
        """Where a read or target really lies."""
        source, mask = access.buffer, self._in_block(access.mask)
        if source in self.storage.stored:
            spec, logical = self._in_pages(access)
            return pages.element(source, spec, [*map(self._in_block, logical)], mask)
        indices = [self._in_block(each) for each in access.indices]
        if source not in self.nest.local:
            layout = self.storage.layouts[source]
            start = self.chip * layout.size if source not in self.given else ZERO
            return load(source, start + layout.offset(indices), mask)
        grid, axes = self.nest.grid, self.nest.local[source]
        layout = Layout.dense([grid[each].tile if each in grid else extent(each) for each in axes])
        pairs = zip(indices, axes, strict=True)
        offset = layout.offset([at - grid[a].start if a in grid else at for at, a in pairs])
        return self.cores.in_l1(buffer(source.name, source.dtype, "local"), offset, mask)

    def _in_pages(self, access: Expr) -> tuple[TensorSpec, tuple[Expr, ...]]:
        """The host keeps the chips' own copies of an intermediate one after another."""
        spec, indices = self.storage.stored[access.buffer], logical_indices(access, self.storage)
        if self.chip is ZERO or access.buffer in self.given:
            return spec, indices
        lacking = max(2 - spec.ndim, 0) * (spec.layout == "tile")
        shape = (self.storage.chips, *(1,) * lacking, *spec.shape)
        return replace(spec, shape=shape), (self.chip, *(ZERO,) * lacking, *indices)

    def _offset(self, axes: Sequence[Expr]) -> Expr:
        ordered = self.step.in_block_order(tuple(axes))
        layout = Layout.dense([constant(self.stream.blocks[each]) for each in ordered])
        return layout.offset([self.inner[each] for each in ordered])

    def _in_circular(self, transfer: Transfer) -> Expr:
        """The current element. Each block goes to the half that the last one did not."""
        assert transfer.circular is not None
        moved = self.cores.round
        for each in self.stream.loops_around(transfer):
            moved = moved * self.stream.turns(each) + self.turn[each]
        start = moved % BLOCKS_DEEP * self.stream.block_elements(transfer.axes)
        return self.cores.in_l1(transfer.circular, start + self._offset(transfer.axes))

    def _destination(self) -> tuple[Expr, Statements]:
        """Where a map or a scan puts a value, and what comes after a block of them."""
        (target,) = self.stage.targets
        if target.buffer in self.nest.local:
            return self._element(target), []
        place = self._in_circular(self.step.transfers[-1])
        return place, self._write(target, place)

    def _write(self, target: Expr, value: Expr) -> Statements:
        body = self._store_block(target, value)
        sent = [each for each in self.step.transfers if each.is_write and each.access is target]
        return [self._move("write", sent[0], body)] if sent else body

    def _store_block(self, target: Expr, value: Expr) -> Statements:
        """Blocks at the edge of a tensor fill its padding with zeros."""
        source, spec = target.buffer, self.storage.stored.get(target.buffer)
        if spec is None or spec.layout != "tile":
            return _copy(self._inside(_axes_in(target.indices)), self._element(target), value)
        spec, logical = self._in_pages(target)
        *leading, row, column = (ZERO,) * (2 - spec.ndim) + logical
        axes = self._inside(_axes_in(leading))
        indices = substitute_all(leading, self.positions)
        height, width = (1, 1, *spec.shape)[-2:]
        for at, name, whole in ((row, "row", height), (column, "column", width)):
            each = at - chip_offset(at)
            corner, inner = (
                chip_offset(at) + self.corner.get(each, ZERO),
                self.inner.get(each, ZERO),
            )
            length = extent(inner)
            if whole % TILE:
                length = where(corner + length < whole, length, padded(whole) - corner)
            axes.append(axis(name, length))
            indices.append(corner + axes[-1])
            if inner is not ZERO:
                (value,) = substitute_all([value], {inner: axes[-1]})
            (value,) = masked([value], axes[-1] < extent(inner))
        if not isinstance(spec.dtype, BlockFloat):
            return _copy(axes, pages.element(source, spec, indices, TRUE), value)

        def encode(lanes: Lanes) -> Statements:
            first = substitute_all(indices, {lanes.axis: lanes.start})
            return pages.store_face_row(source, spec, first, lanes.of([value])[0])

        return _vectors(axes, FACE, encode)

    def _scatter(self, value: Expr) -> Statements:
        stage = self.stage
        target = self._element(stage.targets[0])
        value = replace(stage.parts[0], targets=(target,), values=(value,)).stored_value
        parallel, spec = self._inside(stage.axes), self.storage.stored.get(stage.written[0])
        if spec is None or not isinstance(spec.dtype, BlockFloat):
            return loops(self._inside(stage.serial), _copy(parallel, target, value, self.width))
        (access,) = stage.targets
        mask, *indices = map(self._in_block, (access.mask, *access.indices))

        def encode(lanes: Lanes) -> Statements:
            first = substitute_all(indices, {lanes.axis: lanes.start})
            values = where(lanes.mask, lanes.of([value])[0], 0)
            body = pages.store_face_row(access.buffer, spec, first, values)
            return body if mask is TRUE else [If(mask, tuple(body))]

        return loops(self._inside(stage.serial), _vectors(parallel, FACE, encode))

    def _totals(self) -> list[State]:
        if self.step.in_place:
            return [(self._element(self.stage.targets[0]),)]
        offset = self._offset(self.stage.axes)
        return [
            tuple(self.cores.in_l1(each, offset) for each in state) for state in self.step.totals
        ]

    def _fill(self, places: Sequence[Expr], values: Sequence[Expr]) -> Statements:
        def body(lanes: Lanes) -> Statements:
            pairs = zip(lanes.of(places), values, strict=True)
            return [statement for pair in pairs for statement in store(*pair)]

        return _vectors(self._inside(self.stage.axes), FACE, body)

    def _scan(self, place: Expr, value: Expr) -> tuple[Statements, Statements]:
        (part,), ((carry,),) = self.stage.parts, self._totals()
        nothing = scan_identity(part)
        width = self.width if self.step.along in self.stage.axes else 1

        def body(lanes: Lanes) -> Statements:
            kept, target, term = lanes.of([carry, place, value])
            total = variable(f"{self.stage.name}_running", value.dtype, lanes.width)
            step = Assign((total,), part.combine((total,), (term,)))
            run = loops(self._inside(self.stage.serial), [step, *store(target, total)])
            return [Assign((total,), (kept,)), *run, *store(kept, total)]

        return self._fill([carry], [nothing]), _vectors(self._inside(self.stage.axes), width, body)

    def _reduce(self, values: list[Expr]) -> tuple[Statements, Statements, Statements]:
        """What comes before the blocks of terms, what each does, and what follows them."""
        stage, step, totals = self.stage, self.step, self._totals()
        compensates = step.compensates
        places = [each for state in totals for each in state]
        empty = [x for p in stage.parts for x in (empty_total(p) if compensates else p.identity)]
        deep = step.geometry.deep
        assert deep is not None
        size = min(step.geometry.granules[deep], TILE)
        run = axis(f"{deep.name}_run", ceil_divide(extent(self.inner[deep]), size))
        others = self._inside([each for each in stage.serial if each is not deep])

        def body(lanes: Lanes) -> Statements:
            kept = lanes.of(places)
            sums = state_variables(f"{stage.written[0].name}_sum", totals, lanes.width)
            combine, states = self._combine_run(lanes, values, self.inner[deep], run * size, size)
            merged = [
                add_block(part, total, state) if compensates else part.combine(total, state)
                for part, total, state in zip(stage.parts, sums, states, strict=True)
            ]
            flat = sum(sums, ())
            order = [*others, run] if step.geometry.contraction else [run, *others]
            return [
                Assign(flat, tuple(kept)),
                *loops(order, [*combine, Assign(flat, sum(merged, ()))]),
                *(each for pair in zip(kept, flat, strict=True) for each in store(*pair)),
            ]

        finish: Statements = []
        for part, total in zip(stage.parts, totals, strict=True):
            state = total_result(part, total) if compensates else total
            for target, value in zip(part.targets, state[-len(part.targets) :], strict=True):
                finish += [] if step.in_place else self._write(target, value)
        width = 1 if step.along in stage.serial or self.width == 1 else TILE
        return self._fill(places, empty), _vectors(self._inside(stage.axes), width, body), finish

    def _combine_run(
        self, lanes: Lanes, values: list[Expr], deep: Expr, first: Expr, size: int
    ) -> tuple[Statements, list[State]]:
        """Statements that combine up to `size` terms from `first`, and the states they leave."""
        parts, name = self.stage.parts, f"{self.stage.written[0].name}_run"
        identities = [part.identity for part in parts]
        if self.step.along in self.stage.serial and self.width > 1 and deep is not ZERO:
            across = Lanes.clipped(deep, size, first)
            held = state_variables(name, identities, size)
            pairs = zip(across.of(values), sum(identities, ()), strict=True)
            take = Assign(sum(held, ()), tuple(where(across.mask, *pair) for pair in pairs))
            return [take], [across_lanes(p.combine, s) for p, s in zip(parts, held, strict=True)]
        term = axis(f"{name}_term", minimum(extent(deep) - first, size))
        terms = iter(lanes.of(values, {} if deep is ZERO else {deep: first + term}))
        held = state_variables(name, identities, lanes.width)
        added = [
            accumulate(part, state, [next(terms) for _ in part.values])
            for part, state in zip(parts, held, strict=True)
        ]
        flat = sum(held, ())
        return [
            Assign(flat, sum(identities, ())),
            *loop(term, [Assign(flat, sum(added, ()))]),
        ], held
