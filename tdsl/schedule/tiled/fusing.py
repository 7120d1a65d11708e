"""What a modeled device adds to staging and fusion."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.errors import DTypeError
from tdsl.ir.expr.algebra import read, where
from tdsl.ir.expr.expression import ONE, ZERO, Expr, axis
from tdsl.ir.graph.nodes import Graph, axes_of
from tdsl.ir.specs import BlockFloat, tiles_in
from tdsl.schedule.axes import positions_in
from tdsl.schedule.context import Context
from tdsl.schedule.placement import Members
from tdsl.schedule.reduction import identity_of
from tdsl.schedule.stages import Layout, Part, Stage, Storage
from tdsl.schedule.tiled.geometry import Geometry, geometry_of, length_of
from tdsl.schedule.tiled.nests import masked

# None of these depends on the device, so every modeled device adds in the same order.
_FEW_UNITS = 16
_LONG_TILES = 256  # one core takes about as long over these as a few launches do
_LONG_PRODUCT_TILES = 512
_CHUNKED_UNITS = 128
_THIN = 256  # a product with a side this short is limited by memory, not arithmetic


def fix_extents(graph: Graph, context: Context) -> None:
    """Blocks, shards and the L1 budget are whole numbers, so each shape has a plan of its own."""
    names = {name for node in graph.nodes for length in node.shape for name in length.free}
    for name in sorted(names, key=lambda each: each.name):
        context.sizes.specialize(name)


def store_pages(stages: list[Stage], storage: Storage, graph: Graph, context: Context) -> None:
    """Record which buffers are pages. A result that its stage cannot write as pages gets a copy."""
    for update in graph.updates:
        if (spec := update.argument.stored) and isinstance(spec.dtype, BlockFloat):
            raise DTypeError(
                f"{graph.name} updates {update.argument.name}, but {spec.dtype} values share "
                "exponents and cannot change in place; return a new tensor, and pass out="
            )
    for source, argument in zip(storage.arguments, graph.arguments, strict=True):
        if argument.stored:
            storage.stored[source] = replace(argument.stored, shape=_numbers(argument.shape))
    for position, spec in enumerate(context.result_formats):
        result, shape = storage.results[position]
        live, layout = tuple(n for n in shape if n is not ONE), storage.layouts[result]
        dense = Layout.dense(shape)
        seen = Layout(shape, storage.result_strides.pop(result, dense.strides))
        is_used = any(result in each.free for stage in stages for each in stage.reads)
        is_scattered = any(s.kind == "scatter" and result in s.written for s in stages)
        # Block floats are rounded as they are written, which later stages must not see.
        is_lossy = isinstance(spec.dtype, BlockFloat) and (is_used or is_scattered)
        if ZERO not in shape and (layout.shape != live or seen != dense or is_lossy):
            axes = tuple(each for each in axes_of(shape) if each is not ZERO)
            flat = seen.offset(axes_of(shape))
            value = read(result, positions_in(flat, axes_of(layout.shape)) if layout.shape else ())
            result = storage.declare_over(result.dtype, axes)
            stages.append(Stage("map", axes, (), (Part((read(result, axes),), (value,)),)))
            storage.results[position] = result, shape
        storage.stored[result] = replace(spec, shape=_numbers(shape))


def _numbers(shape: Sequence[Expr]) -> tuple[int, ...]:
    return tuple(each.value for each in shape)


def _tiles(geometry: Geometry, axes: Sequence[Expr]) -> int:
    return geometry.tiles({each: length_of(each) for each in geometry.granules if each in axes})


def split_long_reductions(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    """Cut a reduction with few rows into chunks that cores can share, and a final stage."""
    result = []
    for stage in stages:
        if stage.kind == "reduce":
            geometry = geometry_of(stage, storage)
            units, terms = _tiles(geometry, stage.axes), _tiles(geometry, stage.serial)
            long = _LONG_TILES if geometry.contraction is None else _LONG_PRODUCT_TILES
            if units <= _FEW_UNITS and terms >= long:
                result += _in_chunks(stage, geometry, _CHUNKED_UNITS // units, storage)
                continue
        result.append(stage)
    return result


def _in_chunks(stage: Stage, geometry: Geometry, most: int, storage: Storage) -> list[Stage]:
    cut = max(stage.serial, key=lambda each: _tiles(geometry, [each]))
    length, granule = length_of(cut), geometry.granules[cut]
    size = max(tiles_in(length, most * granule) * granule, 2)
    chunk, within = axis("chunk", tiles_in(length, size)), axis(cut.name, size)
    is_real = chunk * size + within < length
    chunked = stage.substitute({cut: chunk * size + within})
    axes = (chunk, *stage.axes)
    partial, final = [], []
    for part, original in zip(chunked.parts, stage.parts, strict=True):
        pairs = zip(masked(part.values, is_real), identity_of(part), strict=True)
        values = tuple(where(is_real, *pair) for pair in pairs)
        state = tuple(read(storage.declare_over(value.dtype, axes), axes) for value in values)
        partial.append(Part(state, values, part.combiner))
        final.append(replace(original, values=state))
    reduced = tuple(within if each is cut else each for each in stage.serial)
    return [
        Stage("reduce", axes, reduced, tuple(partial), stage.sources),
        Stage("reduce", stage.axes, (chunk,), tuple(final), stage.sources),
    ]


def objection(members: Members, storage: Storage, context: Context) -> str | None:
    """Why it would not pay for these stages to share so few axes."""
    cores = context.device.cores
    for stage, shared in members.items():
        geometry = geometry_of(stage, storage)
        units, alone = _tiles(geometry, shared), _tiles(geometry, stage.axes)
        if _tiles(geometry, (*stage.axes, *stage.serial)) < _LONG_TILES * units:
            continue
        found = geometry.contraction
        if found is not None and not {*found.rows, *found.columns} <= set(shared):
            whole = [a for a in (*found.rows, *found.columns) if a not in shared]
            sides = (math.prod(map(length_of, side)) for side in (whole, stage.serial))
            if units < cores or min(sides) > _THIN:
                return f"{stage.name} is better multicast over the whole grid"
        elif min(alone, cores) >= 4 * units:
            return "they share too little to keep the cores busy"
    return None
