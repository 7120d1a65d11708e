"""Rewrites that come before fusion, and decide what there is to fuse."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.dtypes import INT8, INT16, UINT8
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr
from tdsl.ir.expr.index import product
from tdsl.ir.graph.nodes import Graph, Reindex
from tdsl.ir.stages.stage import Kind, Stage, accesses
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.axes import collapse, index_roots, is_contiguous
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import Contraction, find_contraction


def specialize_short_axes(graph: Graph, context: Context) -> None:
    """Fix the extents of very short innermost axes, such as colour channels, where that pays."""
    sizes, tuning = context.sizes, context.tuning
    volumes = {shape: product(shape) for shape in dict.fromkeys(n.shape for n in graph.nodes)}
    large = max(volumes.values(), key=sizes.hint, default=ONE) >= tuning.small_work
    # Each length is another compilation, and the longer the program, the more has to gain by it.
    price = len(graph.nodes) * tuning.points_per_node
    least = max(price, tuning.small_work)

    def specialize(length: Expr, most: int, pays: Expr) -> bool:
        if length.is_dynamic or not sizes.decide((length <= most) & (pays | length.is_constant)):
            return False
        sizes.specialize(length)
        return True

    for argument in graph.arguments:
        pairs = zip(argument.strides, argument.shape, strict=True)
        lengths = {step: length for step, length in pairs if length is not ONE}
        # A short step between elements lets shuffles do the work of gathers.
        for step in (each for each in lengths if each.op == "symbol" and ONE not in lengths):
            is_large = volumes[argument.shape] >= least
            if sizes.decide((abs(step) <= tuning.most_channels) & is_large):
                sizes.specialize(step)
        inner = lengths.get(ONE, ONE)
        ending = (n for shape, n in volumes.items() if shape[-1:] == (inner,))
        points = max([volumes[argument.shape], *ending], key=sizes.hint)
        pays = (points >= price) & (large if price < least else TRUE)
        if specialize(inner, tuning.short_axis, pays):
            specialize(lengths.get(inner, ONE), tuning.short_axis, pays)
        elif not sizes.varying:
            specialize(inner, tuning.short_row, points >= least)
    # The count of a repeat becomes an axis too.
    for node in (each for each in graph.nodes if isinstance(each, Reindex) and each.indices):
        if node.indices[-1].op == "floor_divide":
            _, count = node.indices[-1].args
            if all(name.op == "symbol" for name in count.free):
                specialize(count, tuning.short_axis, volumes[node.shape] >= least)
    # A transposition can make an outer axis of an argument the innermost one.
    for shape, points in volumes.items():
        if len(shape) > 1 and not sizes.resolve(shape[-1]).is_constant:
            specialize(shape[-1], tuning.most_channels, points >= least)


def merge_siblings(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Let independent reductions over the same elements share one pass."""
    merged: list[Stage] = []
    written_at: dict[Expr, int] = {}
    reductions: dict[tuple[tuple[Expr, ...], tuple[Expr, ...], Expr], int] = {}
    for stage in stages:
        place = len(merged)
        if stage.kind is Kind.REDUCE and find_contraction(stage) is None:
            ready = max((written_at.get(each.buffer, -1) for each in stage.reads), default=-1)
            whole = [
                each for each in stage.reads if each.free.issuperset(stage.axes + stage.serial)
            ]
            keys = [(stage.axes, stage.serial, each) for each in whole]
            for earlier in (reductions.get(key, -1) for key in keys):
                if earlier > ready and len(merged[earlier].parts) < context.tuning.most_siblings:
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


def gather_operands(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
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
                while value.op == "cast" and value.args[0].dtype in (INT8, UINT8, INT16):
                    value = value.args[0]  # dot instructions take it narrow
                # The copy runs along memory: a product can turn it as it packs it.
                loads = accesses(storage.flatten([value]))
                if not any(is_contiguous(each, inner[1][-1]) for each in loads) and any(
                    is_contiguous(each, inner[0][-1]) and each.dtype.bytes < value.dtype.bytes
                    for each in loads
                ):
                    inner = inner[::-1]
                ordered = [each for each in stage.axes if each not in inner[0] + inner[1]]
                axes = [each for each in (*ordered, *inner[0], *inner[1]) if each in value.free]
                copies[value] = storage.new_target(value.dtype, axes)
                copy = Stage.map(copies[value], value, stage.sources)
                # A copy that repeats elements is larger than what it reads.
                if all(len(set(a.indices) - {ZERO}) < len(axes) for a in accesses([value])):
                    reason = "it is better placed in the tiles of the contraction that reads it"
                    copy = replace(copy, apart=reason)
                result.append(copy)
            stage = stage.swap(copies)
        result.append(stage)
    return result


def _operands_with_axes(
    stage: Stage, found: Contraction
) -> list[tuple[Expr, tuple[tuple[Expr, ...], tuple[Expr, ...]]]]:
    return [
        *((value, (found.rows, stage.serial)) for value in found.left),
        *((value, (stage.serial, found.columns)) for value in found.right),
    ]
