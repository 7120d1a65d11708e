"""The cheapest plan for each kernel that fits a core's L1."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tdsl.ir.dtypes import INDEX
from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr.algebra import minimum
from tdsl.ir.expr.expression import ZERO, Expr, buffer, constant, variable
from tdsl.ir.loops.statements import Assign
from tdsl.ir.records import record
from tdsl.ir.specs import TILE, l1_bytes_of, page_element, tiles_in
from tdsl.ir.stages.program import Fused, Group
from tdsl.ir.stages.stage import cost, extent
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context
from tdsl.schedule.grid import GridAxis
from tdsl.schedule.plan import ALIGNMENT, Kernel, Plan
from tdsl.schedule.tiled.choices import candidate_splits, leading_step, smallest_tile
from tdsl.schedule.tiled.costs import cost_of
from tdsl.schedule.tiled.geometry import length_of
from tdsl.schedule.tiled.nests import UNIT, Streamed
from tdsl.schedule.tiled.pages import page_buffer
from tdsl.schedule.tiled.residency import Locals, arrangements
from tdsl.schedule.tiled.splits import Core, Split
from tdsl.schedule.tiled.streams import Step, Stream
from tdsl.schedule.tiled.tuning import TiledTuning
from tdsl.schedule.vectors import Statements


@record
class Choice:
    split: Split
    streams: list[Stream]
    local: Locals

    def kept(self) -> dict[Expr, int]:
        """The elements of each buffer that passes from one stage to the next."""
        return {
            each: math.prod(self.split.tile.get(along) or length_of(along) for along in axes)
            for each, axes in self.local.items()
        }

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


def residents(storage: Storage, context: Context) -> dict[str, int]:
    """The bytes that each of the program's L1 tensors takes on the fullest core."""
    sizes = {each.name: l1_bytes_of(spec, context.device) for each, spec in storage.stored.items()}
    return {name: size for name, size in sizes.items() if size}


def plan_kernels(fused: Fused, context: Context) -> Plan:
    storage = fused.storage.copy()
    kernels: list[Kernel] = [
        _Planner(f"kernel{number}", fused.name, group, storage, context).kernel()
        for number, group in enumerate(fused.groups)
    ]
    # The launcher passes and allocates pages, as flat arrays.
    pages = {each: page_buffer(each, spec) for each, spec in storage.stored.items()}
    arguments, results = [pages.get(a, a) for a in storage.arguments], list(storage.results)
    for position, (each, _) in enumerate(results):
        if (spec := storage.stored.get(each)) is not None:
            length = constant(spec.nbytes // page_element(spec).bytes)
            results[position] = pages[each], (length,)
    storage = replace(storage, arguments=arguments, results=results)
    return Plan(fused.name, kernels, storage, fused.steps, fused.verdicts)


class _Planner:
    def __init__(
        self, name: str, program: str, group: Group, storage: Storage, context: Context
    ) -> None:
        self.name, self.program, self.group = name, program, group
        self.storage, self.context = storage, context
        self.shared, self.stages = group.shared, group.on_grid({})
        self.tuning = TiledTuning.of(context)
        self.residents = residents(storage, context)
        device = context.device
        self.room = device.l1_bytes - device.l1_reserved_bytes - sum(self.residents.values())
        self.arrangements = list(
            arrangements(self.stages, set(self.shared), {*group.local}, storage)
        )

    def kernel(self) -> TiledKernel:
        schedule = self.context.schedule
        choice = self._best(schedule.block, schedule.depth)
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
        work = sum(s.points.value * (cost(s.values) + 4) for s in self.stages)
        return TiledKernel(
            self.name,
            replace(self.group, local=self.group.local.intersection(choice.local)),
            tuple(grid.values()),
            tuple(each.tile for each in grid.values()),
            tuple(map(constant, choice.split.counts.values())),
            tuple(nests),
            {buffer(a.name, a.dtype, "local"): constant(n) for a, n in choice.kept().items()},
            constant(min(work // self.tuning.host_lanes, 1 << 60)),
            choice,
            tuple(sorted(self.group.local - choice.local.keys(), key=lambda each: each.name)),
        )

    def _choices(
        self, steps: list[Step], local: Locals, block: Sequence[int] | None, depth: int | None
    ) -> Iterator[Choice]:
        # Beside a product, whose blocks are large, other stages go a tile at a time.
        is_product = leading_step(steps).geometry.contraction is not None
        smallest = smallest_tile(steps, self.shared)
        for split in candidate_splits(steps, smallest, self.context, block):
            blocks = smallest if is_product else split.tile
            for tiles in self.tuning.depths if depth is None else (depth // TILE,):
                yield Choice(split, [s.stream(split.tile, blocks, tiles) for s in steps], local)

    def _best(self, block: Sequence[int] | None, depth: int | None) -> Choice | None:
        for steps, local in self.arrangements:
            fitting = (c for c in self._choices(steps, local, block, depth) if c.bytes <= self.room)
            if leading_step(steps).geometry.contraction is None:
                best = next(fitting, None)
            else:
                best = self._cheapest(list(fitting))
            if best is not None:
                return best
        return None

    def _cheapest(self, choices: list[Choice]) -> Choice | None:
        """Of those that the model cannot tell from the fastest, the first that moves the least.

        They are costed at the usual fidelity, so that asking for another never changes the plan.
        """
        costs = [cost_of(each.streams, each.split, self.context.device) for each in choices]
        limit = self.tuning.as_fast * min((each.seconds for each in costs), default=0)
        close = [(c.dram_bytes, k) for k, c in enumerate(costs) if c.seconds <= limit]
        return choices[min(close)[1]] if close else None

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
