"""The nest for thin products: both operands run along the sum, and are too little used to pack."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.expr.algebra import ceil_divide, maximum, minimum, rebuild, shuffle, substitute, where
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis, constant, variable
from tdsl.ir.expr.index import bounds
from tdsl.ir.loops.statements import Assign, For, If
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Kind, Stage, extent, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule import rewrites
from tdsl.schedule.accumulators import accumulate
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import Contraction, find_contraction
from tdsl.schedule.cpu.decoding import is_decoded, tabulated
from tdsl.schedule.cpu.lanes import split_loop
from tdsl.schedule.cpu.prefetch import prefetch
from tdsl.schedule.cpu.tuning import CpuNest, CpuTuning
from tdsl.schedule.cpu.words import runs_along, strands
from tdsl.schedule.nest import Nest, Site, Wish
from tdsl.schedule.vectors import Lanes, Statements, loop, loops, store


def is_thin(stage: Stage, found: Contraction, site: Site) -> bool:
    """Whether each vector that is read meets so few others that packing would cost more."""
    tuning, term = CpuTuning.of(site.context), stage.serial[-1]
    if not all(runs_along(each, term) for each in (*found.left, *found.right)):
        return False
    most = tuning.mr
    if stage.kind is Kind.REDUCE and stage.parts[0].is_product and stage.targets[0].mask is TRUE:
        looks_up = is_decoded(stage) and site.context.processor.has("avx512f")
        most = tuning.thin_rows_with_tables if looks_up else tuning.thin_rows
    is_long = (volume(stage.serial) >= tuning.fewest_dot_terms) & (
        extent(term) >= site.lanes(stage)
    )
    return site.matters((minimum(volume(found.rows), volume(found.columns)) <= most) & is_long)


def gather_operands(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """But a thin product decodes its quantized operands where they lie."""
    result = []
    for stage in stages:
        *turned, stage = _with_few_columns_turned(stage, storage, context)
        result += turned
        flat = stage.transform(storage.flatten) if is_decoded(stage) else None
        found = flat and find_contraction(flat)
        stays = flat and found and is_thin(flat, found, Site(context, {}, "", stage.points))
        result += [stage] if stays else rewrites.gather_operands([stage], storage, context)
    return result


def _with_few_columns_turned(stage: Stage, storage: Storage, context: Context) -> list[Stage]:
    """Too few columns to fill a vector are copied to run along the sum, as the rows do."""
    found = find_contraction(stage) if stage.parts[0].is_product else None
    if not found or {*map(len, (found.left, found.right, found.columns, stage.serial))} != {1}:
        return [stage]
    (column,), (term,), (right,) = found.columns, stage.serial, found.right
    flat_left, flat_right = storage.flatten([*found.left, right])
    if not runs_along(flat_left, term) or runs_along(flat_right, term) or stage.points.is_dynamic:
        return [stage]
    tuning, site = CpuTuning.of(context), Site(context, {}, "", stage.points)
    is_long = minimum(volume(found.rows), extent(term)) >= tuning.fewest_dot_terms
    if not site.matters((2 * extent(column) <= site.lanes(stage)) & is_long):
        return [stage]
    right = right.args[0] if right.op == "cast" else right
    axes = [each for each in (*stage.axes, term) if each in right.free]
    copy = Stage.map(storage.new_target(right.dtype, axes), right, stage.sources)
    reason = "every tile needs all of its turned operand"
    return [copy, replace(stage.swap({right: copy.targets[0]}), apart=reason)]


def plan_thin_product(stage: Stage, site: Site) -> Nest | None:
    (part, *others), lanes = stage.parts, site.lanes(stage)
    if others or not (part.is_product and part.is_sum) or part.targets[0].mask is not TRUE:
        return None
    along = next((each for each in stage.serial if runs_along(part.values[0], each)), None)
    # Results share loads along an axis that some operand does not have.
    shared = [a for a in stage.axes if any(a not in each.free for each in stage.streamed)]
    shared = [each for each in shared if not stage.is_ragged(each)]
    if along is None or not shared or lanes == 1 or any(map(stage.is_ragged, stage.serial)):
        return None
    if not site.matters((extent(along) >= lanes) & (volume(stage.serial) >= 2 * lanes)):
        return None
    shared.sort(key=lambda each: site.hint(extent(each)))
    row, column = shared[-2] if shared[1:] else None, shared[-1]
    tuning, processor, mr = CpuTuning.of(site.context), site.context.processor, 1
    while row is not None and mr < tuning.thin_block and site.matters(extent(row) > mr):
        mr *= 2
    nr = min(processor.vector_registers // 2 // mr, tuning.thin_block)
    has_tables = processor.has("avx512f") and part.values[0].op == "multiply"
    return ThinProduct(stage, tuning, along, row, column, mr, nr, lanes, has_tables)


@record
class ThinProduct(CpuNest):
    """`mr` x `nr` dot products at once, each with a vector of partial sums."""

    along: Expr
    row: Expr | None
    column: Expr
    mr: int
    nr: int
    lanes: int
    has_tables: bool

    @property
    def wishes(self) -> list[Wish]:
        rows = [] if self.row is None else [Wish(self.row, self.tuning.thin_rows, self.mr, self.mr)]
        return [Wish(self.column, 4 * self.nr, self.nr, self.nr), *rows]

    def describe(self) -> str:
        return f"{self.mr} x {self.nr} dot products, {self.lanes} lanes along {self.along}"

    def lower(self) -> Statements:
        stage, (part,) = self.stage, self.stage.parts
        steps = {self.column: self.nr} | ({} if self.row is None else {self.row: self.mr})
        # Past the end the last row or column repeats: it gives the same value to the same place.
        points = [
            {a: minimum(a + k, extent(a) - 1) if k else a for a, k in zip(steps, ks, strict=True)}
            for ks in itertools.product(*map(range, steps.values()))
        ]
        dtype, numbers = part.values[0].dtype, range(len(points))
        sums = tuple(variable(f"{stage.name}_part{k}", dtype, self.lanes) for k in numbers)
        totals = tuple(variable(f"{stage.name}_total{k}", dtype) for k in numbers)
        targets = [substitute(part.targets[0], point) for point in points]
        block, terms = self._block_of_terms(points, sums)
        body: Statements = [
            Assign(sums, part.identity * len(sums)),
            *terms,
            Assign(totals, tuple(_across_lanes(sums))),
            If(block > 0, (Assign(totals, tuple(map(Expr.__add__, targets, totals))),)),
            *(each for pair in zip(targets, totals, strict=True) for each in store(*pair)),
        ]
        body = loop(block, body)
        for each, step in reversed(steps.items()):
            body = loop(each, body, step)
        return loops([each for each in stage.axes if each not in steps], body)

    def _block_of_terms(
        self, points: list[dict[Expr, Expr]], sums: tuple[Expr, ...]
    ) -> tuple[Expr, Statements]:
        """The axis that counts blocks, in which a lane adds about KC terms, and one block."""
        along, width, (part,) = self.along, self.lanes, self.stage.parts
        outer = [each for each in self.stage.serial if each is not along]
        # A short axis, such as the fields of a byte, is written out.
        is_short = outer and extent(outer[-1]).is_constant
        short = [outer.pop()] if is_short and bounds(outer[-1])[1] < self.tuning.short_axis else []

        def step(lanes: Lanes) -> Statements:
            body: Statements = []
            for k in range(volume(short).value):
                added = []
                for point, total in zip(points, sums, strict=True):
                    (term,) = lanes.of(part.values, point | dict.fromkeys(short, constant(k)))
                    if self.has_tables:
                        term = rebuild(term, [*map(tabulated, term.args)])
                    added.append(where(lanes.mask, accumulate(part, (total,), [term])[0], total))
                body.append(Assign(sums, tuple(added)))
            return body

        first, *inner = *outer, along
        vectors = volume([*short, *outer[1:]]) * (ceil_divide(extent(along), width) if inner else 1)
        size = maximum(self.tuning.kc // vectors, 1) * (1 if inner else width)
        block = axis(f"{first.name}_block", ceil_divide(extent(first), size))
        start, stop = block * size, minimum(block * size + size, extent(first))
        if inner:
            is_single = extent(along) is constant(width)
            run = step(Lanes(along, ZERO, width)) if is_single else split_loop(along, width, step)
            run = [*self._fetch_following([*short, *inner]), *loops(outer[1:], run)]
            return block, [For(first, stop, tuple(run), start)]
        whole = extent(along) // width * width
        run = [*self._fetch_following(short), *step(Lanes(along, along, width))]
        body: Statements = [For(along, minimum(stop, whole), tuple(run), start, width)]
        if whole is not extent(along):
            body.append(If(stop > whole, tuple(step(Lanes.clipped(along, width, whole)))))
        return block, body

    def _fetch_following(self, inner: Sequence[Expr]) -> Statements:
        """Ask for the same place in the next columns, which may be too long to wait in L1."""
        column, start = self.column, dict.fromkeys(inner, ZERO)
        streams = {
            each.buffer: substitute(each.offset, start)
            for each, _ in strands(self.stage.values[0])
            if {column, self.along} <= each.offset.free and not each.buffer.is_local
        }
        return [
            request
            for source, offset in streams.items()
            for k in range(self.nr, 2 * self.nr)
            for request in prefetch(source, substitute(offset, {column: column + k}), level=2)
        ]


def _across_lanes(vectors: Sequence[Expr]) -> list[Expr]:
    """The sum of each vector's lanes. The halves of two vectors share each addition."""
    width = span = vectors[0].width
    held, count = list(vectors), 1  # each holds `count` sums, in runs of `span` lanes
    while (span := span // 2) > 0:
        low = [k for k in range(2 * width) if not k & span]
        pairs = zip(held[::2], held[1::2] or held, strict=True)
        held = [shuffle(low, *x) + shuffle([k + span for k in low], *x) for x in pairs]
        count *= 2
    return [shuffle([k % count], held[k // count]) for k in range(len(vectors))]
