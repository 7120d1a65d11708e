"""A plan for a modeled device: where each tensor lies, and each kernel's blocks and loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.dtypes import INDEX
from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr.algebra import minimum
from tdsl.ir.expr.expression import ZERO, Expr, axis, buffer, constant, variable
from tdsl.ir.loops.statements import Assign
from tdsl.ir.mesh import chips_in
from tdsl.ir.records import record
from tdsl.ir.specs import page_element
from tdsl.ir.stages.program import Fused, Group
from tdsl.ir.stages.stage import cost, extent
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.context import Context
from tdsl.schedule.grid import GridAxis
from tdsl.schedule.plan import Kernel, Plan
from tdsl.schedule.tiled.chips import chip_among
from tdsl.schedule.tiled.geometry import length_of
from tdsl.schedule.tiled.nests import UNIT, Streamed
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
    chips: int  # each of which runs all of the split's units, on its own data

    @property
    def units(self) -> Expr:
        return constant(self.chips * self.choice.split.units)

    def work(self, context: Context) -> dict[Core, range]:
        return self.choice.split.work()

    def locate(self, unit: Expr) -> Statements:
        split, body = self.choice.split, Statements()
        if self.chips > 1:
            body, unit = (
                [Assign((chip_among(self.chips),), (unit // split.units,))],
                unit % split.units,
            )
        numbers = split.tile_numbers(unit)
        return [*body, Assign((UNIT, *map(_tile_number, numbers)), (unit, *numbers.values()))]

    def lower_body(self) -> Statements:
        bodies, sweep = [self.lower_described(each) for each in self.nests], self.choice.sweep
        if sweep is not None:
            steps = slice(sweep.steps.start, sweep.steps.stop)
            # The host computes the blocks that a card would skip, since a NaN in their values
            # reaches NumPy's result though its weight is zero.
            inside: Statements = [each for body in bodies[steps] for each in body]
            block = axis("key_block", sweep.blocks)
            bodies[steps] = [loop(block, [Assign((_tile_number(sweep.axis),), (block,)), *inside])]
        return [each for body in bodies for each in body]

    def particulars(self, buffers: Sequence[Expr]) -> object:
        storage = self.choice.streams[0].step.storage
        results, visible = dict(storage.results), storage.visible
        return (
            repr(self.choice.split),
            *(tuple(stream.blocks.values()) for stream in self.choice.streams),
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


def _tile_number(along: Expr) -> Expr:
    return variable(f"{along.name}_tile", INDEX)


def _grid_axis(along: Expr, tile: int) -> GridAxis:
    start = _tile_number(along) * tile if tile < length_of(along) else ZERO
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
    nests = [
        Streamed(
            stream.step.stage,
            stream,
            axes,
            choice.local,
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
        chips_in(context.device),
    )
