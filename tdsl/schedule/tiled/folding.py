"""Convolutions as matrix products: a row for each pixel, and a column for each channel.

Images between them are stored that way too, so that a 7 x 7 one is not padded to a tile, and a
reader gathers each window from whole rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import read, rewrite, substitute_all
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis
from tdsl.ir.graph.nodes import axes_of
from tdsl.ir.stages.stage import Kind, Stage, extent
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.attention import SCORES, is_attention
from tdsl.schedule.axes import positions_in
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.rewriting import (
    Redirections,
    pass_cut,
    private_buffers,
    redirected,
    updated_buffers,
)
from tdsl.schedule.tiled.chips import chip_among, chip_offset
from tdsl.schedule.tiled.geometry import length_of

Runs = Sequence[Sequence[Expr]]  # of axes, each of which becomes one axis


def fold_images(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    folder = _Folder(stages, storage)
    for stage in stages:
        folder.add(redirected(stage, folder.redirections))
    return folder.stages


class _Folder:
    def __init__(self, stages: list[Stage], storage: Storage) -> None:
        self.storage, self.private = storage, private_buffers(stages, storage)
        self.updated = updated_buffers(stages)
        self.stages: list[Stage] = []
        self.redirections: Redirections = {}
        self.folded: set[Expr] = set()
        self.copies: dict[tuple[Expr, int, tuple[Expr, ...]], partial[Expr]] = {}

    def add(self, stage: Stage) -> None:
        is_plain = stage.kind in (Kind.MAP, Kind.REDUCE) and len(stage.targets) == 1
        is_plain = is_plain and stage.apart != SCORES and not is_attention(stage)
        if (
            not is_plain
            or stage.targets[0].mask is not TRUE
            or stage.written[0] in self.storage.exchanged
        ):
            self.stages.append(stage)
        elif found := _as_convolution(stage):
            self._add_convolution(stage, *found)
        elif stage.written[0] in self.private and (runs := self._like_operand(stage)):
            self._add_folded(stage, runs)
        else:
            self.stages.append(stage)

    def _like_operand(self, stage: Stage) -> Runs | None:
        """The pixels and the channel of a stage that goes through a folded image."""
        for access in (each for each in stage.reads if each.buffer in self.folded):
            channels = [each for each in stage.axes if each in access.indices[-1].free]
            pixels = [each for each in stage.axes if each not in channels]
            if len(channels) == 1 and pixels and access.free.issuperset(pixels):
                is_coded = self.storage.block_float(stage.written[0])
                moves_blocks = is_coded and channels[0] is not stage.targets[0].indices[-1]
                return None if moves_blocks or find_contraction(stage) else (pixels, channels)
        return None

    def _add_convolution(self, stage: Stage, image: Expr, runs: Runs) -> None:
        pixels = runs[-2]
        channels = [
            k
            for k, at in enumerate(image.indices)
            if at.free.isdisjoint(pixels) and not at.free.isdisjoint(stage.serial)
        ]
        if len(channels) == 1:
            inner = image.indices[channels[0]].free
            stage = replace(stage, serial=tuple(sorted(stage.serial, key=inner.__contains__)))
            if channels[0] < len(image.indices) - 1 and image.buffer not in self.updated:
                stage = stage.swap({image: self._by_channel(image, channels[0], stage)})
        terms = axis("term", math.prod(map(length_of, stage.serial)))
        positions = dict(zip(stage.serial, positions_in(terms, stage.serial), strict=True))
        self._add_folded(stage.substitute(positions, serial=(terms,)), runs)

    def _by_channel(self, image: Expr, channel: int, user: Stage) -> Expr:
        """The same element in a folded copy of an image that has its channels before its pixels."""
        source, starts = image.buffer, tuple(map(chip_offset, image.indices))
        shape, indices = list(self.storage.layouts[source].shape), list(image.indices)
        for k, start in enumerate(starts):
            if start is not ZERO:  # a chip copies only its share
                shape[k], indices[k] = shape[k] // self.storage.chips, indices[k] - start
                least, most = index.bounds(indices[k])
                if (
                    start is not chip_among(self.storage.chips) * shape[k]
                    or least < 0
                    or most >= shape[k].value
                ):
                    return image
        axes = axes_of(shape)
        pixels = [each for k, each in enumerate(axes) if k != channel and each is not ZERO]
        if (source, channel, starts) not in self.copies:
            element = read(source, [start + each for start, each in zip(starts, axes, strict=True)])
            copy = Stage.map(read(source, axes), element, user.sources)
            self.copies[source, channel, starts] = self._fold(copy, (pixels, [axes[channel]]))
        return self.copies[source, channel, starts](read(source, indices, image.mask))

    def _add_folded(self, stage: Stage, runs: Runs) -> None:
        (target,), locate = stage.targets, self._fold(stage, runs)
        if target.buffer in self.private:
            self.redirections[target.buffer] = locate
            pass_cut(target.buffer, self.stages[-1].written[0], self.storage)
        else:
            self.stages.append(
                replace(
                    stage, kind=Kind.MAP, serial=(), parts=Stage.map(target, locate(target)).parts
                )
            )

    def _fold(self, stage: Stage, runs: Runs) -> partial[Expr]:
        """Add the stage over an axis for each run, and give the way to read what it writes."""
        axes = [axis(f"f{k}", math.prod(map(length_of, run))) for k, run in enumerate(runs)]
        positions = {
            each: at
            for whole, run in zip(axes, runs, strict=True)
            for each, at in zip(run, positions_in(whole, run), strict=True)
        }
        (old,), (part,) = stage.targets, stage.parts
        new = self.storage.new_target(old.dtype, axes)
        values = _recombined(substitute_all(part.values, positions))
        part = replace(part, targets=(new,), values=tuple(values))
        self.stages.append(replace(stage, axes=tuple(axes), parts=(part,)))
        self.folded.add(new.buffer)
        return partial(_located, old, new.buffer, runs)


def _as_convolution(stage: Stage) -> tuple[Expr, Runs] | None:
    """If a product has one axis of channels and then several of pixels: the image, and its axes."""
    found = find_contraction(stage)
    if found is None or len(found.rows) != 1:
        return None
    images = [each for each in stage.streamed if found.columns[-1] in each.free]
    if len(images) != 1:
        return None
    (image,), others = images, [each for each in stage.streamed if each not in images]
    pixels = [a for a in stage.axes if a in image.free and all(a not in x.free for x in others)]
    # Columns that a reshape has cut into pieces lie along the last axis of a matrix.
    *outer, _ = image.indices
    if len(found.columns) < 2 or all(at.free.isdisjoint(found.columns) for at in outer):
        return None
    groups = [[each] for each in stage.axes if each not in (*pixels, *found.rows)]
    return image, (*groups, pixels, found.rows)


def _located(old: Expr, new: Expr, runs: Runs, access: Expr) -> Expr:
    at = dict(zip(old.indices, access.indices, strict=True))
    offsets = (Layout.dense([*map(extent, run)]).offset([at[a] for a in run]) for run in runs)
    return read(new, list(offsets), access.mask)


def _recombined(roots: Sequence[Expr]) -> list[Expr]:
    def rule(expr: Expr) -> Expr:
        if expr.op != "read":
            return expr
        return read(expr.buffer, [*map(index.recombine, expr.indices)], expr.mask)

    return rewrite(roots, rule)
