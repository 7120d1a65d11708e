"""Cutting a long serial axis into chunks, so that a stage with few results can use many cores.

Chunks depend on the shape and never on the number of threads, so the bits of a result do not.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tdsl.ir.expr.algebra import ceil_divide, masked, maximum, minimum, where
from tdsl.ir.expr.expression import TRUE, Expr, axis
from tdsl.ir.stages.stage import Kind, Stage, extent, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.axes import collapse_stage, is_contiguous, order_by_stride
from tdsl.schedule.context import Context


def in_chunks(stage: Stage, along: Expr, chunk: Expr, size: Expr, padded: bool) -> Stage:
    """The stage's values over one `chunk` of a serial axis. Its targets are the caller's to change.

    The last chunk is shorter, or if `padded` is filled up with terms that change nothing.
    """
    length = extent(along)
    within = axis(along.name, size if padded else minimum(size, length - chunk * size))
    position = chunk * size + within
    is_real = position < length if padded else TRUE
    parts = []
    for part in stage.substitute({along: position}).parts:
        values = masked(part.values, is_real)
        if stage.kind is Kind.REDUCE:  # no total that a scan keeps comes after its padding
            values = [where(is_real, *pair) for pair in zip(values, part.identity, strict=True)]
        parts.append(replace(part, values=tuple(values)))
    serial = tuple(within if each is along else each for each in stage.serial)
    return replace(stage, serial=serial, parts=tuple(parts))


def reduce_in_chunks(stage: Stage, chunked: Stage, chunk: Expr, storage: Storage) -> list[Stage]:
    """A stage that reduces each chunk to a state, and one that combines the states."""
    axes = (chunk, *stage.axes)
    partial, final = [], []
    for part, original in zip(chunked.parts, stage.parts, strict=True):
        state = tuple(storage.new_target(value.dtype, axes) for value in part.values)
        needed = original.targets[0].mask
        partial.append(replace(part, targets=tuple(masked(state, needed))))
        final.append(replace(original, values=state))
    return [
        Stage(Kind.REDUCE, axes, chunked.serial, tuple(partial), stage.sources),
        replace(stage, serial=(chunk,), parts=tuple(final), apart="it waits for all chunks"),
    ]


def split_long_reductions(
    stages: list[Stage],
    storage: Storage,
    context: Context,
    stays_whole: Callable[[Stage, Context], bool] = lambda stage, context: False,
) -> list[Stage]:
    """Cut each reduction that has too few results to keep the cores busy."""
    result = []
    for stage in stages:
        # A ragged stage is in chunks already.
        is_whole = stage.kind is Kind.REDUCE and not any(map(stage.is_ragged, stage.axes))
        if is_whole and context.sizes.prefer(_is_starved(stage, storage, context)):
            merged = _with_merged_terms(stage, storage, context)
            if not stays_whole(merged, context):
                result += _split(stage, merged, storage, context)
                continue
        result.append(stage)
    return result


def _is_starved(stage: Stage, storage: Storage, context: Context) -> Expr:
    tuning, units = context.tuning, volume(stage.axes)
    streamed = storage.flatten(stage.streamed)
    if any(is_contiguous(each, along) for each in streamed for along in stage.axes):
        units //= tuning.columns_per_unit  # a piece of a row has to be long
    is_long = volume(stage.serial) >= tuning.fewest_chunked_terms
    is_large = stage.points >= tuning.enough_units * tuning.small_work
    return (units < tuning.fewest_units(context.device)) & is_long & is_large


def _with_merged_terms(stage: Stage, storage: Storage, context: Context) -> Stage:
    """Only the reduced axes collapse: the parallel ones index the partial results."""
    flat = stage.transform(lambda roots: storage.flatten(roots, keeps_aliases=True))
    serial = order_by_stride(flat.serial, flat.reads, context.sizes.hint)
    return collapse_stage(Stage(Kind.REDUCE, (), serial, flat.parts))


def _split(stage: Stage, merged: Stage, storage: Storage, context: Context) -> list[Stage]:
    hint, tuning, most = context.sizes.hint, context.tuning, context.tuning.most_chunks
    cut = max(merged.serial, key=lambda each: min(hint(extent(each)), most))
    others = volume([each for each in (*stage.axes, *merged.serial) if each is not cut])
    size = maximum(ceil_divide(extent(cut), most), ceil_divide(tuning.small_work, others))
    if cut is merged.serial[-1]:
        size = ceil_divide(size, tuning.chunk_multiple) * tuning.chunk_multiple
    size = context.sizes.name("chunk_size", size)
    chunk = axis("chunk", minimum(ceil_divide(extent(cut), size), most))
    return reduce_in_chunks(stage, in_chunks(merged, cut, chunk, size, False), chunk, storage)
