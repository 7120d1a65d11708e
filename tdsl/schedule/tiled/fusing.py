"""What a modeled device adds to staging and fusion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.errors import DTypeError, ScheduleError
from tdsl.ir.expr.algebra import read
from tdsl.ir.expr.expression import ONE, ZERO, Expr, axis, constant
from tdsl.ir.graph.nodes import Call, Graph, axes_of
from tdsl.ir.graph.regions import all_nodes
from tdsl.ir.specs import BlockFloat, tiles_in
from tdsl.ir.stages.stage import Kind, Stage, extent, live_axes
from tdsl.ir.stages.steps import Step, stages_in
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.attention import SCORES, is_attention
from tdsl.schedule.axes import positions_in
from tdsl.schedule.chunks import in_chunks, reduce_in_chunks
from tdsl.schedule.context import Context
from tdsl.schedule.fusion import shared_by_blocks
from tdsl.schedule.tiled.geometry import Geometry, geometry_of, length_of
from tdsl.schedule.tiled.tuning import TiledTuning


def fix_extents(graph: Graph, context: Context) -> None:
    """Blocks, shards and the L1 budget are whole numbers, so each shape has a plan of its own."""
    nodes = list(all_nodes(graph.nodes))
    for call in (each for each in nodes if isinstance(each, Call)):
        place = f" at {call.source.place}" if call.source else ""
        raise ScheduleError(
            f"{graph.name} calls {call.callee.name}{place}, and the cores of "
            f"{context.device.name} cannot call a library; do that outside the op"
        )
    for node in (each for each in nodes if any(length.is_dynamic for length in each.shape)):
        place = f" at {node.source.place}" if node.source else ""
        raise ScheduleError(
            f"{graph.name} has an array{place} whose shape depends on a loop's counter or on data, "
            f"and {context.device.name} plans its tiles for fixed shapes; use a mask instead"
        )
    names = {name for node in nodes for length in node.shape for name in length.free}
    for name in sorted(names, key=lambda each: each.name):
        context.sizes.specialize(name)


def store_pages(steps: list[Step], storage: Storage, context: Context) -> list[Step]:
    """Record which buffers are pages. A result that its stage cannot write as pages gets a copy."""
    steps, stages = list(steps), stages_in(steps)
    for stage in (each for each in stages if each.kind is Kind.SCATTER):
        _check_whole_rows(stage, storage)
    for source, spec in storage.stored.items():
        storage.stored[source] = replace(spec, shape=_numbers(storage.layouts[source].shape))
    for position, (result, shape) in enumerate(storage.results):
        # Only pages of that format would round it, and a view would move the blocks.
        if blocks := storage.block_float(result):
            kept = context.result_formats[position] if context.result_formats else None
            if kept is None or kept.dtype is not blocks or shape[-1:] != _row(result, storage):
                axes = live_axes(storage.layouts[result].shape)
                copy = storage.declare_over(result.dtype, axes)
                steps.append(Stage.map(read(copy, axes), read(result, axes)))
                storage.results[position] = copy, shape
                storage.result_strides[copy] = storage.result_strides.pop(result)
    stages = stages_in(steps)
    for position, spec in enumerate(context.result_formats):
        result, shape = storage.results[position]
        live, layout = tuple(n for n in shape if n is not ONE), storage.layouts[result]
        dense = Layout.dense(shape)
        seen = Layout(shape, storage.result_strides.pop(result, dense.strides))
        is_used = any(result in each.free for stage in stages for each in stage.reads)
        is_scattered = any(s.kind is Kind.SCATTER and result in s.written for s in stages)
        # Block floats are rounded as they are written, which later stages must not see.
        is_lossy = isinstance(spec.dtype, BlockFloat) and (is_used or is_scattered)
        if ZERO not in shape and (layout.shape != live or seen != dense or is_lossy):
            axes = live_axes(shape)
            flat = seen.offset(axes_of(shape))
            value = read(result, positions_in(flat, axes_of(layout.shape)) if layout.shape else ())
            result = storage.declare_over(result.dtype, axes)
            steps.append(Stage.map(read(result, axes), value))
            storage.results[position] = result, shape
        storage.stored[result] = replace(spec, shape=_numbers(shape))
    storage.pinned |= shared_by_blocks(steps)
    return steps


def _row(tensor: Expr, storage: Storage) -> tuple[Expr, ...]:
    return storage.layouts[tensor].shape[-1:]


def _check_whole_rows(update: Stage, storage: Storage) -> None:
    (target,) = update.targets
    spec = storage.stored.get(target.buffer)
    if spec is None or not isinstance(spec.dtype, BlockFloat):
        return
    column, others = (ZERO, *target.indices)[-1], (target.mask, *target.indices[:-1])
    is_whole = (
        update.axes[-1:] == (column,) and extent(column) is storage.layouts[target.buffer].shape[-1]
    )
    if not is_whole or any(column in each.free for each in others):
        place = f" at {update.sources[-1].place}" if update.sources else ""
        raise DTypeError(
            f"the update of {target.buffer.name}{place} changes part of a row, but {spec.dtype} "
            "values share exponents along a row and cannot change in place one by one; assign "
            "whole rows, or return a new tensor and pass out="
        )


def _numbers(shape: Sequence[Expr]) -> tuple[int, ...]:
    return tuple(each.value for each in shape)


def split_long_reductions(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Cut a reduction with few rows into chunks that cores can share, and a final stage."""
    result, tuning = [], TiledTuning.of(context)
    for stage in stages:
        if stage.kind is Kind.REDUCE and stage.apart != SCORES and not is_attention(stage):
            geometry = geometry_of(stage, storage)
            units, terms = map(geometry.tiles_over, (stage.axes, stage.serial))
            long = tuning.long_product_tiles if geometry.contraction else tuning.long_tiles
            if units <= tuning.enough_units and terms >= long:
                result += _split(stage, geometry, tuning.most_chunks // units, storage)
                continue
        result.append(stage)
    return result


def _split(stage: Stage, geometry: Geometry, most: int, storage: Storage) -> list[Stage]:
    cut = max(stage.serial, key=lambda each: geometry.tiles_over([each]))
    length, granule = length_of(cut), geometry.granules[cut]
    size = max(tiles_in(length, most * granule) * granule, 2)
    chunk = axis("chunk", tiles_in(length, size))
    chunked = in_chunks(stage, cut, chunk, constant(size), padded=True)
    return reduce_in_chunks(stage, chunked, chunk, storage)
