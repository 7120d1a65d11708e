"""The cheapest plan for each kernel that fits a core's L1."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tdsl.ir.algebra import minimum, read
from tdsl.ir.dtypes import INDEX
from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr import TRUE, ZERO, Expr, axis, buffer, constant, variable
from tdsl.ir.loops import Assign
from tdsl.ir.records import record
from tdsl.ir.specs import TILE, l1_bytes_of, page_element, tiles_in
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import swap
from tdsl.schedule.estimate import Cost
from tdsl.schedule.fusion import Fused
from tdsl.schedule.placement import Group
from tdsl.schedule.plan import ALIGNMENT, Kernel, Plan, renamed
from tdsl.schedule.stages import Layout, Part, Stage, Storage, cost, extent
from tdsl.schedule.tiled.choices import candidate_splits, leading_step, smallest_tile
from tdsl.schedule.tiled.costs import cost_of
from tdsl.schedule.tiled.geometry import length_of
from tdsl.schedule.tiled.nests import UNIT, Streamed
from tdsl.schedule.tiled.pages import page_buffer
from tdsl.schedule.tiled.splits import Core, Split
from tdsl.schedule.tiled.streams import Step, Stream
from tdsl.schedule.tiles import GridAxis
from tdsl.schedule.vectors import Statements

_DEPTHS = (4, 2, 1)  # tiles at a time along a streamed axis
_HOST_LANES = 4  # a rough rate for the host that runs the model, which only decides on threads

Locals = dict[Expr, tuple[Expr, ...]]  # the axes of each buffer that stays in L1 between stages


@record
class Choice:
    split: Split
    streams: list[Stream]
    local: Locals

    def kept(self) -> dict[Expr, int]:
        """The elements of each buffer that passes from one stage to the next."""
        sizes = {}
        for each, axes in self.local.items():
            sizes[each] = 1
            for along in axes:
                sizes[each] *= self.split.tile.get(along) or length_of(along)
        return sizes

    def fullest(self) -> dict[Expr, int]:
        """The bytes of each buffer in L1, during the stage that needs the most."""
        own = max((_in_bytes(s.buffers()) for s in self.streams), key=lambda b: sum(b.values()))
        return _in_bytes(self.kept()) | own

    @property
    def bytes(self) -> int:
        return sum(self.fullest().values())


def _in_bytes(elements: dict[Expr, int]) -> dict[Expr, int]:
    return {a: tiles_in(n * a.dtype.bytes, ALIGNMENT) * ALIGNMENT for a, n in elements.items()}


@record(eq=False)
class TiledKernel(Kernel):
    choice: Choice
    spilled: tuple[Expr, ...]  # would have stayed in L1, had there been room

    def work(self, context: Context) -> dict[Core, range]:
        return self.choice.split.work()

    def locate(self, unit: Expr) -> Statements:
        numbers = self.choice.split.tile_numbers(unit)
        return [Assign((UNIT, *map(_tile_number, numbers)), (unit, *numbers.values()))]

    def particulars(self, buffers: Sequence[Expr]) -> object:
        storage = self.choice.streams[0].step.storage
        results = dict(storage.results)
        return (
            repr(self.choice.split),
            *(tuple(stream.blocks.values()) for stream in self.choice.streams),
            *(
                (
                    storage.layouts[a],
                    results.get(a),
                    a in self.choice.local,
                    a in storage.stored and a,
                )
                for a in buffers
            ),
        )


def _tile_number(along: Expr) -> Expr:
    return variable(f"{along.name}_tile", INDEX)


def kernel_cost(kernel: TiledKernel, context: Context) -> Cost:
    return cost_of(kernel.choice.streams, kernel.choice.split, context.device, context.fidelity)


def residents(storage: Storage, context: Context) -> dict[str, int]:
    """The bytes that each of the program's L1 tensors takes on the fullest core."""
    sizes = {each.name: l1_bytes_of(spec, context.device) for each, spec in storage.stored.items()}
    return {name: size for name, size in sizes.items() if size}


def plan_kernels(fused: Fused, context: Context) -> Plan:
    storage = Storage(**{name: copy.copy(value) for name, value in vars(fused.storage).items()})
    kernels: list[Kernel] = [
        _Planner(f"kernel{number}", fused.name, group, storage, context).kernel()
        for number, group in enumerate(fused.groups)
    ]
    # The launcher passes and allocates pages, as flat arrays.
    arguments, results = list(storage.arguments), list(storage.results)
    for position, each in enumerate(arguments):
        arguments[position] = (
            page_buffer(each, storage.stored[each]) if each in storage.stored else each
        )
    for position, (each, _) in enumerate(results):
        if (spec := storage.stored.get(each)) is not None:
            length = constant(spec.nbytes // page_element(spec).bytes)
            results[position] = page_buffer(each, spec), (length,)
    return Plan(fused.name, kernels, replace(storage, arguments=arguments, results=results))


class _Planner:
    def __init__(
        self, name: str, program: str, group: Group, storage: Storage, context: Context
    ) -> None:
        self.name, self.program, self.group = name, program, group
        self.storage, self.context = storage, context
        first = next(iter(group.members.values()))
        self.shared = [axis(f"g{k}", extent(each)) for k, each in enumerate(first)]
        self.stages = [
            renamed(stage, dict(zip(own, self.shared, strict=True)))
            for stage, own in group.members.items()
        ]
        self.residents = residents(storage, context)
        device = context.device
        self.room = device.l1_bytes - device.l1_reserved_bytes - sum(self.residents.values())
        self.arrangements = list(self._arrangements())

    def kernel(self) -> TiledKernel:
        schedule = self.context.schedule
        choice = self._best(schedule.block, schedule.depth, self.room)
        if choice is None:
            raise self._overflow()
        grid = {}
        for each, tile in choice.split.tile.items():
            start = _tile_number(each) * tile if tile < length_of(each) else ZERO
            count = (
                minimum(tile, extent(each) - start) if length_of(each) % tile else constant(tile)
            )
            grid[each] = GridAxis(extent(each), constant(tile), start, count)
        nests = [
            Streamed(
                stream.step.stage,
                stream,
                grid,
                choice.local,
                scratch={each: constant(size) for each, size in stream.buffers().items()},
            )
            for stream in choice.streams
        ]
        work = sum(s.points.value * (cost(s.values) + 4) for s in self.stages) // _HOST_LANES
        return TiledKernel(
            self.name,
            Group(self.group.members, self.group.refusals, self.group.local & choice.local.keys()),
            tuple(grid.values()),
            tuple(each.tile for each in grid.values()),
            tuple(map(constant, choice.split.counts.values())),
            tuple(nests),
            {buffer(a.name, a.dtype, "local"): constant(n) for a, n in choice.kept().items()},
            constant(min(work, 1 << 60)),
            choice,
            tuple(
                a
                for s in self.stages
                for a in s.written
                if a in self.group.local - choice.local.keys()
            ),
        )

    def _arrangements(self) -> Iterator[tuple[list[Step], Locals]]:
        """From holding the most in L1 to streaming everything that grows with a row."""

        def arranged(stages: list[Stage], names: set[Expr]) -> tuple[list[Step], Locals]:
            targets = (each for stage in stages for each in stage.targets)
            return (
                [Step(stage, names, self.storage, k) for k, stage in enumerate(stages)],
                {each.args[0]: each.args[2:] for each in targets if each.args[0] in names},
            )

        stages, held = self._holding_rows()
        if held:
            yield arranged(stages, self.group.local | held)
        steps, local = arranged(self.stages, self.group.local)
        yield steps, local
        rows = [each for each, axes in local.items() if not set(axes) <= set(self.shared)]
        rows.sort(key=lambda each: -self.storage.layouts[each].size.value * each.dtype.bytes)
        for spilled in range(len(rows)):
            yield arranged(self.stages, self.group.local - set(rows[: spilled + 1]))

    def _holding_rows(self) -> tuple[list[Stage], set[Expr]]:
        """The stages, with rows that several of them read fetched once, and those rows' buffers."""
        written = {each for stage in self.stages for each in stage.written}

        def row_of(access: Expr) -> Expr | None:
            """The same read whatever the stage calls its own axes, if it is of whole rows."""
            source, mask, *indices = access.args
            shape = self.storage.layouts[source].shape
            is_whole = all(
                (at is ZERO or at.op == "axis") and extent(at) is length
                for at, length in zip(indices, shape, strict=True)
            )
            axes = [at for at in indices if at is not ZERO]
            if source in written or mask is not TRUE or not is_whole or len(set(axes)) < len(axes):
                return None
            if set(axes) <= set(self.shared) or not set(axes) >= set(self.shared):
                return None
            own = (
                a if a in self.shared or a is ZERO else axis(f"r{k}", extent(a))
                for k, a in enumerate(indices)
            )
            return read(source, list(own))

        rows = {each: row_of(each) for stage in self.stages for each in stage.reads}
        uses = Counter(rows[each] for stage in self.stages for each in stage.reads)
        fetches, homes = [], {}
        for row in (row for row, count in uses.items() if row is not None and count > 1):
            axes = tuple(each for each in row.args[2:] if each is not ZERO)
            layout = Layout.dense([extent(each) for each in axes])
            homes[row] = self.storage.declare(row.dtype, layout, f"{row.args[0].name}_rows")
            fetches.append(Stage("map", axes, (), (Part((read(homes[row], axes),), (row,)),)))
        held = {
            each: read(homes[row], [at for at in each.args[2:] if at is not ZERO])
            for each, row in rows.items()
            if row in homes
        }
        stages = [
            s.transform(lambda roots: [swap(root, held) for root in roots]) for s in self.stages
        ]
        return [*fetches, *stages], set(homes.values())

    def _choices(
        self, steps: list[Step], local: Locals, block: Sequence[int] | None, depth: int | None
    ) -> Iterator[Choice]:
        # Beside a product, whose blocks are large, other stages go a tile at a time.
        is_product = leading_step(steps).geometry.contraction is not None
        smallest = smallest_tile(steps, self.shared)
        for split in candidate_splits(steps, smallest, self.context, block):
            blocks = smallest if is_product else split.tile
            for tiles in _DEPTHS if depth is None else (depth // TILE,):
                yield Choice(split, [s.stream(split.tile, blocks, tiles) for s in steps], local)

    def _best(self, block: Sequence[int] | None, depth: int | None, room: int) -> Choice | None:
        for steps, local in self.arrangements:
            fitting = (c for c in self._choices(steps, local, block, depth) if c.bytes <= room)
            if leading_step(steps).geometry.contraction is None:
                best = next(fitting, None)
            else:
                device = self.context.device
                best = min(
                    fitting, key=lambda c: cost_of(c.streams, c.split, device).seconds, default=None
                )
            if best is not None:
                return best
        return None

    def _least(self, block: Sequence[int] | None, depth: int | None) -> Choice:
        choices = (c for each in self.arrangements for c in self._choices(*each, block, depth))
        return min(choices, key=lambda choice: choice.bytes)

    def _overflow(self) -> ScheduleError:
        device, schedule = self.context.device, self.context.schedule
        least = self._least(schedule.block, schedule.depth)
        sizes = {f"buffer {each.name}": size for each, size in least.fullest().items()}
        sizes |= {f"tensor {name}": size for name, size in self.residents.items()}
        sizes |= {"reserved": device.l1_reserved_bytes} if device.l1_reserved_bytes else {}
        sources = [source for stage in self.stages for source in stage.sources][-1:]
        return ScheduleError(
            "\n".join(
                [
                    f"{self.program}: {self.name} needs {sum(sizes.values())} bytes of L1 a core, "
                    f"and {device.name} has {device.l1_bytes}:",
                    *(f"  {name}: {size} bytes" for name, size in sizes.items()),
                    f"{self._remedy()} would fit",
                    *(f'  File "{each.file}", line {each.line}' for each in sources),
                ]
            )
        )

    def _remedy(self) -> str:
        block, depth = self.context.schedule.block, self.context.schedule.depth
        if block or depth:
            while True:
                if self._least(block, depth).bytes <= self.room:
                    asked = {"block": block, "depth": depth}
                    return f"Schedule({', '.join(f'{k}={v}' for k, v in asked.items() if v)})"
                largest = max(*(block or (0, 0)), depth or 0)
                if largest == TILE:
                    break
                half = tiles_in(largest // 2) * TILE
                block = block and (min(block[0], half), min(block[1], half))
                depth = depth and min(depth, half)
        needed = self._least(self.context.schedule.block, self.context.schedule.depth).bytes
        larger = f"a Device with l1_bytes={self.context.device.l1_bytes - self.room + needed}"
        if needed <= self.room + sum(self.residents.values()):
            return f"Keeping {', '.join(self.residents)} in DRAM with tdsl.Memory(), or {larger},"
        return "A" + larger[1:]
