"""The fastest plan for one kernel, by the cost model, that fits so much of a core's L1."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from tdsl.ir.expr.algebra import substitute_all
from tdsl.ir.expr.expression import Expr, buffer, postorder
from tdsl.ir.records import record
from tdsl.ir.specs import TILE, tiles_in
from tdsl.ir.stages.program import Group
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context
from tdsl.schedule.costs import Cost
from tdsl.schedule.plan import ALIGNMENT
from tdsl.schedule.tiled.arithmetic import is_wide
from tdsl.schedule.tiled.choices import candidate_splits, leading_step, smallest_tile
from tdsl.schedule.tiled.costs import cost_of
from tdsl.schedule.tiled.geometry import Lengths, has_tile_layout, length_of
from tdsl.schedule.tiled.residency import Arrangement, Locals, arrangements
from tdsl.schedule.tiled.splits import Split, Zigzag
from tdsl.schedule.tiled.streams import Stream
from tdsl.schedule.tiled.sweeps import Sweep, expand_sweep
from tdsl.schedule.tiled.tuning import TiledTuning


@record
class Choice:
    split: Split
    streams: list[Stream]
    local: Locals
    sweep: Sweep | None

    @property
    def tile(self) -> Lengths:
        """How much of each axis is in L1 at a time."""
        return self.split.tile | ({self.sweep.axis: self.sweep.size} if self.sweep else {})

    def with_halos(self) -> Choice:
        return replace(self, streams=[each.with_halos(self.split.tile) for each in self.streams])

    def kept(self) -> dict[Expr, int]:
        """The elements of each buffer that passes from one stage to the next."""
        tile = self.tile
        return {
            each: math.prod(tile.get(along) or length_of(along) for along in axes)
            for each, axes in self.local.items()
        }

    def fullest(self) -> dict[Expr, int]:
        """The bytes of each buffer in L1, during the stage that needs the most."""
        own = max((_in_bytes(s.buffers()) for s in self.streams), key=lambda b: sum(b.values()))
        return _in_bytes(self.kept()) | own

    @cached_property
    def bytes(self) -> int:
        return sum(self.fullest().values())


def _in_bytes(elements: dict[Expr, int]) -> dict[Expr, int]:
    return {a: tiles_in(n * a.dtype.bytes, ALIGNMENT) * ALIGNMENT for a, n in elements.items()}


@record
class Option:
    """A choice without its buffers, which therefore serves every kernel of the same form."""

    arrangement: int
    split: Split
    depth: int
    has_halos: bool
    bytes: int
    seconds: float
    dram_bytes: int


@lru_cache(1024)
def _known_options(form: Hashable) -> dict[int, list[Option]]:
    """By arrangement. Layers repeat, and fusion and placement ask about a kernel several times."""
    return {}


class Search:
    """`storage` says where each tensor lies, and is given any buffers that the plan adds."""

    def __init__(self, group: Group, storage: Storage, context: Context) -> None:
        self.group, self.storage, self.context = group, storage, context
        self.shared, self.stages = group.shared, group.on_grid({})
        self.tuning = TiledTuning.of(context)
        self._options = _known_options(self._form())

    def _form(self) -> Hashable:
        storage, context = self.storage, self.context
        roots = [each for stage in self.stages for each in stage.expressions]
        buffers = [each for each in postorder(roots) if each.op == "buffer"]
        neutral = {each: buffer(f"${k}", each.dtype) for k, each in enumerate(buffers)}
        visible, results = storage.visible, dict(storage.results)
        return (
            (
                context.device,
                context.schedule,
                self.tuning,
                has_tile_layout(storage),
                is_wide(storage),
            ),
            self.shared,
            *((s.kind, s.axes, s.serial, s.apart) for s in self.stages),
            *((p.combiner, p.is_product, len(p.targets)) for s in self.stages for p in s.parts),
            *substitute_all(roots, neutral),
            *(
                (
                    storage.layouts[x].shape,
                    storage.stored.get(x),
                    results.get(x),
                    x in visible,
                    x in storage.exchanged,
                    x in self.group.local,
                )
                for x in buffers
            ),
        )

    @cached_property
    def _arrangements(self) -> list[Arrangement]:
        private, size = {*self.group.local}, self.tuning.keys_at_once
        stages, sweep = expand_sweep(self.stages, private, size, self.storage)
        return list(arrangements(stages, set(self.shared), private, self.storage, sweep))

    def best(self, room: int) -> Option | None:
        """Of those that the model cannot tell from the fastest, the first that moves the least.

        They are costed at the usual fidelity, so that asking for another never changes the plan.
        """
        number = 0
        while number in self._options or number < len(self._arrangements):
            if number not in self._options:
                self._options[number] = list(self._costed(number))
            if fitting := [each for each in self._options[number] if each.bytes <= room]:
                limit = self.tuning.as_fast * min(each.seconds for each in fitting)
                return min((x for x in fitting if x.seconds <= limit), key=lambda x: x.dram_bytes)
            number += 1
        return None

    def choice(self, option: Option) -> Choice:
        choice = self._choice(self._arrangements[option.arrangement], option.split, option.depth)
        return choice.with_halos() if option.has_halos else choice

    def least(self, block: Sequence[int] | None, depth: int | None) -> Choice:
        """The choice that takes the least L1."""
        choices = (
            self._choice(each, split, tiles)
            for each in self._arrangements
            for split in self._splits(each, block)
            for tiles in self._depths(depth)
        )
        return min(choices, key=lambda choice: choice.bytes)

    def _costed(self, number: int) -> Iterator[Option]:
        arrangement, device = self._arrangements[number], self.context.device
        schedule, most = self.context.schedule, device.l1_bytes - device.l1_reserved_bytes
        lead = leading_step(arrangement.steps)
        is_product, depths = lead.geometry.contraction is not None, self._depths(schedule.depth)
        if is_product and schedule.depth is None:
            terms = lead.geometry.tiles_over(lead.stage.serial) // self.tuning.fewest_deep_steps
            depths = (*depths, *(each for each in self.tuning.long_depths if each <= terms))
        has_windows = any(each.windows for each in arrangement.steps)
        for split in self._splits(arrangement, schedule.block):
            deepest: dict[bool, Cost] = {}
            for depth in depths:
                choices = {False: (plain := self._choice(arrangement, split, depth))}
                halos = plain.with_halos() if has_windows else plain
                if any(each.halos for each in halos.streams):
                    # Fetching each window is only a way to make room.
                    choices = {True: halos} | (choices if 2 * halos.bytes > most else {})
                for has_halos, choice in choices.items():
                    if (size := choice.bytes) > most:
                        continue
                    # And so is a shallower block, outside products.
                    if is_product or has_halos not in deepest:
                        deepest[has_halos] = cost_of(choice.streams, split, device)
                    figures = size, deepest[has_halos].seconds, deepest[has_halos].dram_bytes
                    yield Option(number, split, depth, has_halos, *figures)

    def _depths(self, depth: int | None) -> Sequence[int]:
        return self.tuning.depths if depth is None else (depth // TILE,)

    def _splits(self, arrangement: Arrangement, block: Sequence[int] | None) -> Iterator[Split]:
        smallest, sweep = smallest_tile(arrangement.steps, self.shared), arrangement.sweep
        for split in candidate_splits(arrangement.steps, smallest, self.context, block):
            along = sweep.uneven_axis(split) if sweep and type(split) is Split else None
            yield split if along is None else Zigzag(split.tile, split.grid, split.row_wise, along)

    def _choice(self, arrangement: Arrangement, split: Split, depth: int) -> Choice:
        steps, sweep = arrangement.steps, arrangement.sweep
        # Beside a product, whose blocks are large, other stages go a tile at a time.
        is_product = leading_step(steps).geometry.contraction is not None
        blocks = smallest_tile(steps, self.shared) if is_product else split.tile
        choice = Choice(split, [], arrangement.local, sweep)
        tile, visits = choice.tile, sweep.visits(split) if sweep else None
        return replace(choice, streams=[each.stream(tile, blocks, depth, visits) for each in steps])
