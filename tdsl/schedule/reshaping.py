"""Rewrites of reductions that come before fusion, and decide what there is to fuse."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.expr.algebra import ceil_divide, maximum, minimum, read, substitute, where
from tdsl.ir.expr.expression import ONE, ZERO, Expr, axis
from tdsl.ir.expr.index import product
from tdsl.ir.graph.nodes import Graph
from tdsl.schedule.axes import collapse, collapse_stage, index_roots, order_by_stride, stride
from tdsl.schedule.context import SMALL_WORK, Context
from tdsl.schedule.contraction import Contraction, find_contraction
from tdsl.schedule.stages import Part, Stage, Storage, accesses, extent, volume

SHORT_AXIS = 8
_MOST_CHANNELS = 4
_MOST_NODES_SPECIALIZED = 400  # a whole model takes too long to compile for each short length
# With fewer independent pieces of work than this, it is better to cut a kernel another way.
# It is not the thread count, which may never change a result.
FEWEST_UNITS = 4
_COLUMNS_PER_UNIT = 1024
_MOST_CHUNKS = 64
_FEWEST_CHUNKED_TERMS = 1024
_MOST_SIBLINGS = 4
_SMALLEST_MIRRORED = 128


def specialize_short_axes(graph: Graph, context: Context) -> None:
    """In a large program, fix the extents of very short innermost axes, such as colour channels."""
    if len(graph.nodes) > _MOST_NODES_SPECIALIZED:
        return
    sizes = context.sizes
    volumes = {shape: product(shape) for shape in dict.fromkeys(n.shape for n in graph.nodes)}
    large = max(volumes.values(), key=sizes.hint, default=ONE) >= SMALL_WORK
    for argument in graph.arguments:
        lengths = {
            s: n for s, n in zip(argument.strides, argument.shape, strict=True) if n is not ONE
        }
        inner = lengths.get(ONE, ONE)
        for length in (inner, lengths.get(inner, ONE)):
            if not sizes.decide((length <= SHORT_AXIS) & (large | length.is_constant)):
                break
            sizes.specialize(length)
    # A transposition can make an outer axis of an argument the innermost one.
    for shape, points in volumes.items():
        varies = len(shape) > 1 and not sizes.resolve(shape[-1]).is_constant
        if varies and sizes.decide((shape[-1] <= _MOST_CHANNELS) & (points >= SMALL_WORK)):
            sizes.specialize(shape[-1])


def merge_siblings(stages: list[Stage]) -> list[Stage]:
    """Let independent reductions over the same elements share one pass."""
    merged: list[Stage] = []
    written_at: dict[Expr, int] = {}
    reductions: dict[tuple[tuple[Expr, ...], tuple[Expr, ...], Expr], int] = {}
    for stage in stages:
        place = len(merged)
        if stage.kind == "scatter":
            reductions.clear()
        elif stage.kind == "reduce" and find_contraction(stage) is None:
            ready = max((written_at.get(each.args[0], -1) for each in stage.reads), default=-1)
            whole = [
                each for each in stage.reads if each.free.issuperset(stage.axes + stage.serial)
            ]
            keys = [(stage.axes, stage.serial, each) for each in whole]
            for earlier in (reductions.get(key, -1) for key in keys):
                if earlier > ready and len(merged[earlier].parts) < _MOST_SIBLINGS:
                    place = earlier
            reductions |= dict.fromkeys(keys, place)
        if place < len(merged):
            first = merged[place]
            sources = tuple(dict.fromkeys(first.sources + stage.sources))
            merged[place] = replace(first, parts=first.parts + stage.parts, sources=sources)
        else:
            merged.append(stage)
        written_at |= dict.fromkeys(stage.written, place)
    return merged


def gather_operands(stages: list[Stage], storage: Storage) -> list[Stage]:
    """Give a stage of its own to each operand of a contraction that is not yet a matrix.

    The windows of a convolution are the usual case. Fusion can then make them local to a tile.
    """
    result = []
    for stage in stages:
        if (found := find_contraction(stage)) is not None:
            copies = {}
            for value, inner in _operands_with_axes(stage, found):
                indices = index_roots(storage.flatten([value]))
                if all(len(collapse(group, indices)[0]) < 2 for group in inner):
                    continue
                ordered = [each for each in stage.axes if each not in inner[0] + inner[1]]
                axes = [each for each in (*ordered, *inner[0], *inner[1]) if each in value.free]
                copies[value] = read(storage.declare_over(value.dtype, axes), axes)
                part = Part((copies[value],), (value,))
                apart = "it is better placed in the tiles of the contraction that reads it"
                repeats = all(len(set(a.args[2:]) - {ZERO}) < len(axes) for a in accesses([value]))
                copy = Stage("map", tuple(axes), (), (part,), stage.sources, apart * repeats)
                result.append(copy)
            stage = found.with_operands(stage, copies)
        result.append(stage)
    return result


def _operands_with_axes(
    stage: Stage, found: Contraction
) -> list[tuple[Expr, tuple[tuple[Expr, ...], tuple[Expr, ...]]]]:
    return [
        *((value, (found.rows, stage.serial)) for value in found.left),
        *((value, (stage.serial, found.columns)) for value in found.right),
    ]


def mirror_symmetric(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Compute one triangle of a product of a matrix with its own transpose, and copy the other."""
    result = []
    for stage in stages:
        found = find_contraction(stage)
        if found is None or not _is_symmetric(stage, found, context):
            result.append(stage)
            continue
        (row,), (column,), (part,) = found.rows, found.columns, stage.parts
        triangle = storage.declare_over(part.targets[0].dtype, stage.axes)
        upper = replace(part, targets=(read(triangle, stage.axes, row <= column),))
        direct = read(triangle, stage.axes)
        whole = where(row <= column, direct, substitute(direct, {row: column, column: row}))
        result.append(replace(stage, parts=(upper,)))
        result.append(Stage("map", stage.axes, (), (Part(part.targets, (whole,)),), stage.sources))
    return result


def _is_symmetric(stage: Stage, found: Contraction, context: Context) -> bool:
    (value,), row, column = stage.values, found.rows[0], found.columns[0]
    return (
        len(found.rows) == len(found.columns) == 1
        and extent(row) is extent(column)
        and value.op == "multiply"
        and substitute(value.args[0], {row: column, column: row}) is value.args[1]
        and context.sizes.decide(minimum(extent(row), volume(stage.serial)) >= _SMALLEST_MIRRORED)
    )


def split_long_reductions(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Cut a reduction with few results into chunks that cores can share, and a final stage."""
    result = []
    for stage in stages:
        if stage.kind == "reduce" and context.sizes.decide(_needs_chunks(stage, storage, context)):
            result += _in_chunks(stage, storage, context)
        else:
            result.append(stage)
    return result


def independent_units(axes: tuple[Expr, ...], loads: list[Expr], columns: int) -> Expr:
    """How many pieces `axes` can be cut into, if a piece of a row is at least `columns` long."""
    along_rows = any(stride(each, along) is ONE for each in loads for along in axes)
    return volume(axes) // columns if along_rows else volume(axes)


def _grain(context: Context) -> tuple[int, int, int]:
    """The fewest units that are enough, the columns in one, and the most chunks to make."""
    if context.device.kind == "gpu":
        return 4 * context.device.cores, 128, 1024
    return FEWEST_UNITS, _COLUMNS_PER_UNIT, _MOST_CHUNKS


def _needs_chunks(stage: Stage, storage: Storage, context: Context) -> Expr:
    fewest, columns, _ = _grain(context)
    streamed = [each for each in stage.reads if not each.free.isdisjoint(stage.serial)]
    units = independent_units(stage.axes, storage.flatten(streamed), columns)
    is_long = volume(stage.serial) >= _FEWEST_CHUNKED_TERMS
    return (units < fewest) & is_long & (stage.points >= 4 * SMALL_WORK)


def _in_chunks(stage: Stage, storage: Storage, context: Context) -> list[Stage]:
    hint, most = context.sizes.hint, _grain(context)[2]
    flat = stage.transform(storage.flatten)
    serial = order_by_stride(flat.serial, flat.reads, hint)
    # Only the reduced axes collapse here: the parallel ones index the partial results.
    merged = collapse_stage(Stage("reduce", (), serial, flat.parts))
    cut = max(merged.serial, key=lambda each: min(hint(extent(each)), most))
    length = extent(cut)
    others = volume([each for each in (*stage.axes, *merged.serial) if each is not cut])
    size = maximum(ceil_divide(length, most), ceil_divide(SMALL_WORK, others))
    if cut is merged.serial[-1]:
        size = ceil_divide(size, 256) * 256  # whole vectors and whole blocks
    size = context.sizes.name("chunk_size", size)
    chunk = axis("chunk", minimum(ceil_divide(length, size), most))
    within = axis(cut.name, minimum(size, length - chunk * size))
    chunked = merged.substitute({cut: chunk * size + within})
    axes = (chunk, *stage.axes)
    partial, final = [], []
    for part, original in zip(chunked.parts, stage.parts, strict=True):
        state = tuple(read(storage.declare_over(value.dtype, axes), axes) for value in part.values)
        needed = original.targets[0].args[1]
        partial.append(replace(part, targets=tuple(read(a.args[0], axes, needed) for a in state)))
        final.append(replace(original, values=state))
    reduced = tuple(within if each is cut else each for each in merged.serial)
    return [
        Stage("reduce", axes, reduced, tuple(partial), stage.sources),
        Stage(
            "reduce", stage.axes, (chunk,), tuple(final), stage.sources, "it waits for all chunks"
        ),
    ]
