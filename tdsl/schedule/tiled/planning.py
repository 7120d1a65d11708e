"""A plan for a modeled device: where each tensor lies, and each kernel's blocks and loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import cast

from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr.algebra import minimum
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis, buffer, constant
from tdsl.ir.loops.statements import Assign, Comment, If
from tdsl.ir.mesh import chips_in
from tdsl.ir.records import record
from tdsl.ir.specs import page_element
from tdsl.ir.stages.program import Fused, Group
from tdsl.ir.stages.stage import cost, extent
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.context import Context
from tdsl.schedule.grid import GridAxis
from tdsl.schedule.plan import Kernel, Plan
from tdsl.schedule.tiled.cores import Cores, tile_number
from tdsl.schedule.tiled.costs import multicast
from tdsl.schedule.tiled.geometry import length_of
from tdsl.schedule.tiled.nests import Streamed
from tdsl.schedule.tiled.pages import page_buffer
from tdsl.schedule.tiled.placement import Addresses, Placed, check_dram, place
from tdsl.schedule.tiled.search import Choice
from tdsl.schedule.tiled.splits import Core
from tdsl.schedule.tiled.tuning import TiledTuning
from tdsl.schedule.vectors import Statements, loop


@record(eq=False)
class TiledKernel(Kernel):
    choice: Choice
    spilled: tuple[Expr, ...]  # would have stayed in L1, had there been room
    addresses: Addresses
    fidelity: str | None
    cores: Cores

    @property
    def chips(self) -> int:
        """Each of them runs all of the split's units, on its own data."""
        return self.cores.chips

    @property
    def units(self) -> Expr:
        return constant(self.chips * self.cores.shares)

    @property
    def cores_in_scratch(self) -> int:
        return self.cores.count if self.cores.in_step else 1

    @property
    def held(self) -> dict[str, int]:
        return {each.name: len(at) for each, at in self.addresses.items()}

    def work(self, context: Context) -> dict[Core, range]:
        return self.choice.split.work()

    def locate(self, unit: Expr) -> Statements:
        return self.cores.locate(unit)

    def lower_unit(self, unit: Expr) -> Statements:
        nests, sweep = cast("list[Streamed]", self.nests), self.choice.sweep
        parts = [(bool(each.multicasts), self.lower_described(each)) for each in nests]
        if sweep is not None:
            steps = slice(sweep.steps.start, sweep.steps.stop)
            is_shared = any(shared for shared, _ in parts[steps])
            inside = self._joined(parts[steps]) if is_shared else self._unless_masked(parts[steps])
            block = axis("key_block", sweep.blocks)
            number = Assign((tile_number(sweep.axis),), (block,))
            parts[steps] = [(is_shared, loop(block, [number, *inside]))]
        return self.cores.play(unit, self._joined(parts))

    def _joined(self, parts: Sequence[tuple[bool, Statements]]) -> Statements:
        """Each part comes with whether it takes all the cores along already."""
        body: Statements = []
        for is_shared, run in groupby(parts, lambda part: part[0]):
            statements = [each for _, part in run for each in part]
            body += statements if is_shared else self.cores.each(statements)
        return body

    def _unless_masked(self, parts: Sequence[tuple[bool, Statements]]) -> Statements:
        sweep, tile = self.choice.sweep, self.choice.tile
        assert sweep is not None and sweep.mixing is not None
        body = [each for _, part in parts for each in part]
        starts = {each: _grid_axis(each, length).start for each, length in tile.items()}
        if (needed := sweep.needed(starts, tile)) is TRUE:
            return body
        step, term, totals = sweep.mixing
        nans = cast("Streamed", self.nests[step]).spread_nans(term, totals)
        note = Comment("on the host alone: a NaN reaches NumPy's result though its weight is zero")
        return [If(needed, tuple(body), (note, *nans))]

    def particulars(self, buffers: Sequence[Expr]) -> object:
        storage = self.choice.streams[0].step.storage
        results, visible = dict(storage.results), storage.visible
        return (
            repr(self.choice.split),
            *((*stream.blocks.values(), len(stream.halos)) for stream in self.choice.streams),
            *(
                (
                    storage.layouts[a],
                    results.get(a),
                    self.chips > 1 and a in visible,
                    a in self.choice.local,
                    spec := storage.stored.get(a),
                    # Pages of another dtype are a buffer of their own, which a launch cannot swap.
                    spec is not None and page_buffer(a, spec) is not a and a,
                )
                for a in buffers
            ),
        )


def _grid_axis(along: Expr, tile: int) -> GridAxis:
    start = tile_number(along) * tile if tile < length_of(along) else ZERO
    count = minimum(tile, extent(along) - start) if length_of(along) % tile else constant(tile)
    return GridAxis(extent(along), constant(tile), start, count)


def plan_kernels(fused: Fused, context: Context) -> Plan:
    storage = fused.storage.copy()
    names = [f"kernel{number}" for number in range(len(fused.groups))]
    for name in dict(context.schedule.kernels).keys() - names:
        has = f"{names[0]} to {names[-1]}" if len(names) > 1 else "".join(names) or "none"
        raise ScheduleError(f"the schedule names {name}, but {fused.name} has {has}")
    contexts = [replace(context, schedule=context.schedule.for_kernel(name)) for name in names]
    placed = place(fused, contexts, storage)
    check_dram(fused, placed, storage, context)
    kernels: list[Kernel] = list(map(_kernel, names, fused.groups, placed, contexts))
    return Plan(fused.name, kernels, _as_pages(storage), fused.steps, fused.verdicts)


def _as_pages(storage: Storage) -> Storage:
    """The launcher passes and allocates pages, as flat arrays."""
    visible = storage.visible
    pages = {each: page_buffer(each, spec) for each, spec in storage.stored.items()}
    shapes = {
        each: (constant(spec.nbytes // page_element(spec).bytes),)
        for each, spec in storage.stored.items()
    }
    temporaries = {  # one for each chip
        pages.get(each, each): Layout.dense((constant(storage.chips), *shapes.get(each, own.shape)))
        for each, own in storage.layouts.items()
        if each not in visible and (each in pages or storage.chips > 1)
    }
    return replace(
        storage,
        arguments=[pages.get(each, each) for each in storage.arguments],
        results=[(pages.get(each, each), shapes.get(each, own)) for each, own in storage.results],
        layouts=storage.layouts | temporaries,
    )


def _kernel(name: str, group: Group, placed: Placed, context: Context) -> TiledKernel:
    choice = placed.choice
    axes = {each: _grid_axis(each, length) for each, length in choice.tile.items()}
    grid = [axes[each] for each in choice.split.tile]
    split, streams = choice.split, choice.streams
    in_step = any(multicast(s, each, split) > 1 for s in streams for each in s.step.transfers)
    cores = Cores(split, chips_in(context.device), choice.bytes, in_step)
    nests = [
        Streamed(
            stream.step.stage,
            stream,
            axes,
            choice.local,
            cores,
            scratch={each: constant(size) for each, size in stream.buffers().items()},
        )
        for stream in choice.streams
    ]
    work = sum(each.points.value * (cost(each.values) + 4) for each in group.members)
    return TiledKernel(
        name,
        replace(group, local=group.local.intersection(choice.local)),
        tuple(grid),
        tuple(each.tile for each in grid),
        tuple(map(constant, choice.split.counts.values())),
        tuple(nests),
        {buffer(a.name, a.dtype, "local"): constant(n) for a, n in choice.kept().items()},
        constant(min(work // TiledTuning.of(context).host_lanes, 1 << 60)),
        choice,
        tuple(sorted(group.local - choice.local.keys(), key=lambda each: each.name)),
        placed.addresses,
        context.schedule.fidelity or context.fidelity,
        cores,
    )
