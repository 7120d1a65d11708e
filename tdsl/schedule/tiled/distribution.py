"""Spreading stages over a mesh: every chip runs the same ones, each on its own share.

An intermediate is private to each chip, and is either whole there or cut along one dimension. Data
crosses between chips only through the buffers of collectives, which each chip writes its part of.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tdsl.ir.expr.algebra import read, rewrite
from tdsl.ir.expr.expression import Expr, axis, constant
from tdsl.ir.graph.nodes import axes_of
from tdsl.ir.mesh import Mesh
from tdsl.ir.stages.stage import Kind, Stage, extent, live_axes
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.context import Context
from tdsl.schedule.rewriting import (
    Redirections,
    inlined,
    pass_cut,
    private_buffers,
    redirected,
    uncast,
    updated_buffers,
)
from tdsl.schedule.tiled.chips import chip_among
from tdsl.schedule.tiled.parallelism import Cut, Way, choose_ways, is_within, on_chip


def distribute(stages: list[Stage], storage: Storage, context: Context) -> list[Stage]:
    mesh = context.device
    if isinstance(mesh, Mesh) and mesh.chips > 1:
        storage.chips = mesh.chips
        spreader = _Spreader(storage)
        for stage, way in zip(stages, choose_ways(stages, storage, mesh, context), strict=True):
            spreader.add(stage, way)
        stages = spreader.stages
    return _without_pins(stages, storage)


def _without_pins(stages: list[Stage], storage: Storage) -> list[Stage]:
    """A `place` that only chose a split has done its work: it ends no kernel and copies nothing."""
    pins = {each for each, home in storage.placed.items() if home.layout is None}
    storage.cuts -= pins
    pins &= private_buffers(stages, storage)
    steady, result = storage.visible - updated_buffers(stages), []
    redirections: Redirections = {}
    for stage in stages:
        stage = redirected(stage, redirections)
        value = uncast(stage.values[0])
        if stage.written[0] in pins and value.op == "read" and value.buffer in steady:
            redirections[stage.written[0]] = partial(inlined, stage)
        else:
            result.append(stage)
    return result


class _Spreader:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.chips, self.chip = storage, storage.chips, chip_among(storage.chips)
        self.given = storage.visible
        self.stages: list[Stage] = []
        self.cuts: dict[Expr, int] = {}  # the dimension along which each chip has only its share
        self.shares: dict[Expr, Expr] = {}  # the buffer for that share, unless it is an argument's
        self.gathered: dict[Expr, Expr] = {}

    def add(self, stage: Stage, way: Way) -> None:
        spread = on_chip(stage, way.along, self.chips)
        spread = spread.transform(lambda roots: self._from_shares(roots, spread))
        if way.along in stage.serial:
            self._add_partial(stage, spread, way.cut)
        elif stage.kind is not Kind.SCATTER:
            self._add_writing(spread, way.cut)
        elif way.cut is not None:
            self.cuts[stage.written[0]] = way.cut
            self.stages.append(spread)
        elif stage.written[0] in self.given:
            # Every chip would update its own copy alike, and the host keeps just one.
            (part,), (target,) = spread.parts, spread.targets
            once = read(target.buffer, target.indices, target.mask & self.chip.equals(0))
            self.stages.append(replace(spread, parts=(replace(part, targets=(once,)),)))
        else:
            self.stages.append(spread)

    def _from_shares(self, roots: Sequence[Expr], reader: Stage) -> list[Expr]:
        def rule(expr: Expr) -> Expr:
            if expr.op != "read" or expr.buffer not in self.cuts:
                return expr
            source, cut = expr.buffer, self.cuts[expr.buffer]
            if not is_within(expr, cut, self.storage, self.chips):
                return read(self._gathered(source, reader), expr.indices, expr.mask)
            return self._in_share(expr)

        return rewrite(roots, rule)

    def _share_length(self, source: Expr) -> int:
        return int(self.storage.layouts[source].shape[self.cuts[source]].value) // self.chips

    def _in_share(self, access: Expr) -> Expr:
        source, indices = access.buffer, list(access.indices)
        if source not in self.shares:
            return access
        indices[self.cuts[source]] -= self.chip * self._share_length(source)
        return read(self.shares[source], indices, access.mask)

    def _own_part(self, source: Expr) -> tuple[Expr, tuple[Expr, ...]]:
        """An element of a chip's share, by its place in the whole tensor; and the share's axes."""
        shape, cut = list(self.storage.layouts[source].shape), self.cuts[source]
        shape[cut] = constant(self._share_length(source))
        indices = list(axes_of(shape))
        indices[cut] += self.chip * shape[cut]
        return read(source, indices), tuple(live_axes(shape))

    def _copy_share(self, source: Expr, target: Expr, like: Stage) -> None:
        element, axes = self._own_part(source)
        copy = Stage.map(read(target, element.indices), self._in_share(element), like.sources[-1:])
        self.stages.append(replace(copy, axes=axes))

    def _add_writing(self, stage: Stage, cut: Cut) -> None:
        if cut is None:
            self.stages.append(stage)
            return
        for each in stage.written:
            self.cuts[each], shape = cut, list(self.storage.layouts[each].shape)
            shape[cut] = constant(self._share_length(each))
            self.shares[each] = self.storage.declare(each.dtype, Layout.dense(shape))
            pass_cut(each, self.shares[each], self.storage)
        self.stages.append(stage.swap({each: self._in_share(each) for each in stage.targets}))
        for each in (each for each in stage.written if each in self.given):
            self._copy_share(each, each, stage)

    def _collective(self, name: str, like: Expr, shape: Sequence[Expr]) -> Expr:
        name += str(len(self.storage.exchanged))
        sent = self.storage.declare(like.dtype, Layout.dense(shape), name)
        self.storage.exchanged.add(sent)
        self.storage.cuts.add(sent)
        return sent

    def _gathered(self, source: Expr, reader: Stage) -> Expr:
        if source not in self.gathered:
            layout = self.storage.layouts[source]
            sent, axes = self._collective("all_gather", source, layout.shape), axes_of(layout.shape)
            self._copy_share(source, sent, reader)
            whole = self.gathered[source] = self.storage.declare(
                source.dtype, Layout.dense(layout.shape)
            )
            self.stages.append(Stage.map(read(whole, axes), read(sent, axes), reader.sources[-1:]))
        return self.gathered[source]

    def _add_partial(self, stage: Stage, spread: Stage, cut: Cut) -> None:
        """Each chip reduces its own terms, and then the chips' results or a share of them."""
        (part,), (target,) = spread.parts, stage.targets
        name = "all_reduce" if cut is None else "reduce_scatter"
        shape = (constant(self.chips), *map(extent, target.indices))
        sent, other = self._collective(name, target, shape), axis("chip", self.chips)
        own = replace(part, targets=(read(sent, (self.chip, *target.indices)),))
        self.stages.append(replace(spread, parts=(own,)))
        total = replace(part, values=(read(sent, (other, *target.indices)),), is_product=False)
        combine = replace(stage, serial=(other,), parts=(total,), sources=stage.sources[-1:])
        along = None if cut is None else target.indices[cut]
        self._add_writing(on_chip(combine, along, self.chips), cut)
