"""Where the tensors between kernels lie: in L1 for as long as they are needed, or else in DRAM."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr.expression import Expr
from tdsl.ir.records import record
from tdsl.ir.specs import Home, Memory, TensorSpec, l1_bytes_of, placed_on, tiles_in
from tdsl.ir.stages.program import Fused, Group
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context
from tdsl.schedule.plan import ALIGNMENT
from tdsl.schedule.tiled.chips import is_chip
from tdsl.schedule.tiled.costs import STRIDED_READS
from tdsl.schedule.tiled.overflow import overflow
from tdsl.schedule.tiled.search import Choice, Search
from tdsl.schedule.tiled.sharding import is_at_home
from tdsl.schedule.tiled.tuning import TiledTuning

Addresses = dict[Expr, range]  # the bytes of every core's L1 that each tensor takes


@record
class Placed:
    choice: Choice
    addresses: Addresses  # of the intermediates that are alive while the kernel runs


def residents(storage: Storage, context: Context) -> dict[str, int]:
    """The bytes that each of the arguments and results in L1 takes on the fullest core."""
    given = [*storage.arguments, *dict(storage.results)]
    specs = {each.name: spec for each, spec in storage.stored.items()}
    sizes = {x.name: l1_bytes_of(specs[x.name], context.device) for x in given if x.name in specs}
    return {name: size for name, size in sizes.items() if size}


def free_l1(storage: Storage, context: Context) -> int:
    device = context.device
    return device.l1_bytes - device.l1_reserved_bytes - sum(residents(storage, context).values())


def intermediates(group: Group, storage: Storage) -> list[Expr]:
    """The buffers that a kernel shares with others, and with nothing else."""
    elsewhere = storage.visible | group.local
    used = dict.fromkeys(each.buffer for stage in group.members for each in stage.accesses)
    return [each for each in used if each not in elsewhere]


def likely_home(source: Expr, room: int, storage: Storage, context: Context) -> TensorSpec:
    """In tiles unless they would be mostly padding, and in L1 if it leaves room for others."""
    shape, tuning = [n.value for n in storage.layouts[source].shape], TiledTuning.of(context)
    asked = storage.placed.get(source, Home())
    dtype, layout = asked.blocks or source.dtype.numpy, asked.layout
    if layout is None:
        tiled, plain = (TensorSpec(shape, dtype, each).nbytes for each in ("tile", "row_major"))
        is_dense = len(shape) > 1 and tiled <= tuning.most_padding * plain
        layout = "tile" if is_dense else "row_major"
    spec = TensorSpec(shape, dtype, layout, asked.memory or Memory("l1"))
    if asked.memory:
        return placed_on(spec, context.device)
    is_small = l1_bytes_of(spec, context.device) <= tuning.l1_share * room
    return spec if is_small else replace(spec, memory=Memory())


def with_homes(storage: Storage, homes: dict[Expr, TensorSpec]) -> Storage:
    """It shares its buffers with `storage`."""
    return replace(storage, stored=storage.stored | homes)


def place(fused: Fused, contexts: Sequence[Context], storage: Storage) -> list[Placed]:
    """Plan each kernel in its context, and record in `storage` where the intermediates lie."""
    evicted: set[Expr] = set()
    while True:
        placer = _Placer(fused, storage, evicted)
        for number, context in enumerate(contexts):
            if (victim := placer.add(number, context)) is not None:
                evicted.add(victim)
                break
        else:
            storage.stored |= placer.homes
            return placer.placed


class _Placer:
    """One attempt, kernel by kernel."""

    def __init__(self, fused: Fused, storage: Storage, evicted: set[Expr]) -> None:
        self.fused, self.storage, self.evicted = fused, storage, evicted
        self.uses = [intermediates(each, storage) for each in fused.groups]
        self.last_use = {each: number for number, used in enumerate(self.uses) for each in used}
        self.asked = {each: home for each, home in storage.placed.items() if home.memory}
        self.homes: dict[Expr, TensorSpec] = {}
        self.live: Addresses = {}
        self.placed: list[Placed] = []

    def add(self, number: int, context: Context) -> Expr | None:
        """Plan a kernel, or name a tensor that is not worth the L1 that it keeps from it."""
        group, device, room = (
            self.fused.groups[number],
            context.device,
            free_l1(self.storage, context),
        )
        self.live = {each: at for each, at in self.live.items() if self.last_use[each] >= number}
        new = [each for each in self.uses[number] if each not in self.homes]
        asked, name = self.asked, f"{self.fused.name}: kernel{number}"
        for each in sorted(new, key=lambda each: each not in asked):
            spec = likely_home(each, room, self.storage, context)
            if each in self.evicted or not self._settle(each, spec, room, context):
                if each in asked:
                    self.homes[each] = spec
                    return self._victim(name, context, each)
                self.homes[each] = replace(spec, memory=Memory())
        search = self._search(number, context)
        best, unhindered = search.best(longest_gap(self.live, room)), search.best(room)
        if unhindered is None:
            raise overflow(name, search, room, residents(self.storage, context))
        if best is None:
            return self._victim(name, context)
        if best.seconds > unhindered.seconds and self.live.keys() - asked.keys():
            victim = self._victim(name, context)
            rate = STRIDED_READS * device.dram_gb_per_second * 1e9
            if best.seconds - unhindered.seconds > 2 * self.homes[victim].nbytes / rate:
                return victim
        choice = search.choice(best)
        if [each for each in new if self._shard(each, choice, room, context)]:
            choice = Search(group, self._storage(number), context).choice(best)
        self.placed.append(Placed(choice, dict(self.live)))
        return None

    def _victim(self, name: str, context: Context, *waiting: Expr) -> Expr:
        """The largest tensor in L1 that the user has not put there."""
        if movable := [each for each in self.live if each not in self.asked]:
            return max(movable, key=lambda each: (len(self.live[each]), self.last_use[each]))
        sizes = {x.name: l1_bytes_of(self.homes[x], context.device) for x in (*self.live, *waiting)}
        raise ScheduleError(
            f"{name} does not fit the {free_l1(self.storage, context)} free bytes of a core's L1 "
            "beside the tensors that tdsl.place puts there:\n"
            + "".join(f"  tensor {tensor}: {size} bytes\n" for tensor, size in sizes.items())
            + "Shard them over more cores, or leave them in DRAM with tdsl.Memory()"
        )

    def _storage(self, number: int) -> Storage:
        return with_homes(self.storage, {each: self.homes[each] for each in self.uses[number]})

    def _search(self, number: int, context: Context) -> Search:
        return Search(self.fused.groups[number], self._storage(number), context)

    def _settle(self, tensor: Expr, spec: TensorSpec, room: int, context: Context) -> bool:
        """Give a tensor the address that leaves the longest stretch free, if there is one."""
        size = tiles_in(l1_bytes_of(spec, context.device), ALIGNMENT) * ALIGNMENT
        others = [at for each, at in self.live.items() if each is not tensor]
        gaps = [each for each in _gaps(others, room) if len(each) >= size]
        if size and not gaps:
            return False
        self.homes[tensor] = spec
        if size:
            # At the end of the smallest gap, next to the edge of L1 if that is one of its ends.
            gap = min(gaps, key=len)
            self.live[tensor] = gap[-size:] if gap.start and gap.stop == room else gap[:size]
        return True

    def _shard(self, tensor: Expr, choice: Choice, room: int, context: Context) -> bool:
        """Leave each part of a result with the core that computes it, if shards can say so."""
        interleaved, split = self.homes[tensor], choice.split
        transfers = (each for stream in choice.streams for each in stream.step.transfers)
        write = next((x for x in transfers if x.is_write and x.access.buffer is tensor), None)
        if write is None or tensor not in self.live or tensor in self.asked:
            return False
        address = self.live[tensor]
        for kind in itertools.product(("height", "width", "block"), ("row_major", "column_major")):
            spec = replace(interleaved, memory=Memory("l1", kind[0], split.grid, kind[1]))
            if is_at_home(replace(write, spec=spec), split):
                is_settled = self._settle(tensor, spec, room, context)
                if is_settled and longest_gap(self.live, room) >= choice.bytes:
                    return True
                self.homes[tensor], self.live[tensor] = interleaved, address
        return False


def _gaps(taken: Iterable[range], room: int) -> list[range]:
    edges = [0, *sorted(edge for each in taken for edge in (each.start, each.stop)), room]
    return list(map(range, edges[::2], edges[1::2]))


def longest_gap(addresses: Addresses, room: int) -> int:
    """What is left for a kernel's own buffers, which lie together."""
    return max(map(len, _gaps(addresses.values(), room)))


def check_dram(fused: Fused, placed: Sequence[Placed], storage: Storage, context: Context) -> None:
    """Refuse a program whose tensors do not fit the card, at the kernel where most are alive."""
    device, visible = context.device, storage.visible
    uses = [
        [t.access.buffer for s in each.choice.streams for t in s.step.transfers] for each in placed
    ]
    first_use = {x: number for number, used in reversed(list(enumerate(uses))) for x in used}
    last_use = {x: number for number, used in enumerate(uses) for x in used}
    sizes = {each: _dram_bytes(each, storage) for each in visible.union(first_use)}
    accesses = [each for stage in fused.stages for each in stage.accesses]
    on_all = {each.buffer for each in accesses if not any(map(is_chip, each.free))}
    for each in (visible - on_all) | storage.exchanged:  # a chip holds just its share
        sizes[each] //= storage.chips
    if sum(sizes.values()) <= device.dram_bytes:
        return
    for number in range(len(uses)):
        alive = {
            each.name: size
            for each, size in sizes.items()
            if each in visible or first_use[each] <= number <= last_use[each]
        }
        if (needed := sum(alive.values())) > device.dram_bytes:
            largest = sorted(alive, key=lambda name: (-alive[name], name))[:5]
            raise ScheduleError(
                f"{fused.name}: kernel{number} needs {needed} bytes of DRAM, and {device.name} has "
                f"{device.dram_bytes}; the largest tensors are:\n"
                + "".join(f"  {name}: {alive[name]} bytes\n" for name in largest)
                + "Narrower dtypes, or fewer rows at a time, would take less"
            )


def _dram_bytes(tensor: Expr, storage: Storage) -> int:
    spec, size = storage.stored.get(tensor), storage.layouts[tensor].size
    if spec is not None:
        return spec.nbytes if spec.memory.buffer == "dram" else 0
    return int(size.value) * tensor.dtype.bytes if size.is_constant else 0
