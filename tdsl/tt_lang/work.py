"""Which units a node takes, and the pipes along which it shares their operands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import minimum, rewrite
from tdsl.ir.expr.expression import ONE, ZERO, Expr, axis
from tdsl.ir.specs import tiles_in
from tdsl.schedule.tiled.splits import Core, Rectangles, Split
from tdsl.tt_lang.source import Code, Names, call, let, loop


@dataclass
class _Side:
    """One way in which the cores divide the work. They go through their shares in step."""

    axes: Collection[Expr]
    trip: Expr
    places: dict[Core, int]
    trips: dict[Core, int]


@dataclass
class Net:
    condition: str  # when it is the one to use
    groups: tuple[tuple[Core, ...], ...]  # the first core of each sends to the others


class Work:
    def __init__(self, split: Split, roles: Mapping[Expr, str], names: Names) -> None:
        self.split, self.names, self.work = split, names, split.work()
        self.grid = tuple(max(core[side] for core in self.work) + 1 for side in (0, 1))
        self.opening = [Code("node_x, node_y = ttl.node(dims=2)", binds=["node_x", "node_y"])]
        self.node = [
            self._axis(*pair) for pair in zip(("node_x", "node_y"), self.grid, strict=True)
        ]
        self.nest: list[Code] = []  # each statement's body is all that follows it
        self.sides: list[_Side] = []
        numbers = self._rectangles(split) if isinstance(split, Rectangles) else self._ranges()
        self.numbers = {a: self.named(roles[a], at, split.counts[a]) for a, at in numbers.items()}

    @staticmethod
    def _axis(name: str, count: int) -> Expr:
        return axis(name, count) if count > 1 else ZERO

    def named(self, name: str, value: Expr, count: int) -> Expr:
        if count == 1 or not value.args or value.op == "axis":
            return value if count > 1 else ZERO
        self.nest.append(let(name := self.names.new(name), value))
        return axis(name, count)

    def _loop(self, name: str, trips: Expr, most: int) -> Expr:
        if most == 1:
            return ZERO
        self.nest.append(loop(name := self.names.new(name), trips, ()))
        return axis(name, most)

    def _core(self) -> Expr:
        """Its number in the order in which `split_work` deals."""
        (x, y), (across, down) = self.node, self.split.grid
        number = y * across + x if self.split.row_wise else x * down + y
        core = self.named("core", number, math.prod(self.grid))
        if math.prod(self.grid) > len(self.work):
            self.nest.append(Code(f"if {core} < {len(self.work)}:"))
        return core

    def _ranges(self) -> dict[Expr, Expr]:
        split, cores, core = self.split, len(self.work), self._core()
        each, more = divmod(split.units, cores)
        trips = (split.units + cores - 1 - core) // cores if more else ONE * each
        trip = self._loop("trip", trips, each + bool(more))
        unit = self.named("unit", each * core + minimum(core, more) + trip, split.units)
        places = dict(zip(self.work, itertools.count()))
        self.sides = [_Side(split.tile, trip, places, {x: len(n) for x, n in self.work.items()})]
        numbers = split.tile_numbers(unit)
        return dict(zip(numbers, rewrite([*numbers.values()], _without_where), strict=True))

    def _rectangles(self, split: Rectangles) -> dict[Expr, Expr]:
        repeats, *lengths = split.folded
        counts = list(map(tiles_in, lengths, split.share))
        if split.is_2d:
            positions = self.node[::-1] if split.row_wise else self.node
        else:
            core = self._core()
            positions = [core if count > 1 else ZERO for count in counts]
        numbers = split.unfold(self._loop("batch", ONE * repeats, repeats), split.outer)
        places = dict(zip(self.work, itertools.product(*map(range, counts)), strict=True))
        for side, (name, axes) in enumerate((("down", split.rows), ("across", split.columns))):
            share, length, position = (
                min(split.share[side], lengths[side]),
                lengths[side],
                positions[side],
            )
            trips = minimum(share, length - share * position) if length % share else ONE * share
            trip = self._loop(name, trips, share)
            own = {core: at[side] for core, at in places.items()}
            each = {core: min(share, length - share * at) for core, at in own.items()}
            self.sides.append(_Side(axes, trip, own, each))
            numbers |= split.unfold(share * position + trip, axes)
        return numbers

    def around(self, unit: Sequence[Code]) -> list[Code]:
        body = list(unit)
        for each in reversed(self.nest):
            body = [each, *body] if each.binds else [Code(each.text, body=body)]
        return [*self.opening, *body]

    def nets(self, axes: Collection[Expr]) -> list[Net]:
        """For an operand over `axes`. Cores with a smaller share are left out of the last trips."""
        shared = [side for side in self.sides if set(side.axes).isdisjoint(axes)]
        others = [side for side in self.sides if side not in shared]
        uneven = [side for side in shared if len(set(side.trips.values())) > 1]
        nets = []
        for phases in itertools.product((False, True), repeat=len(uneven)):
            cores, tests = list(self.work), []
            for side, is_late in zip(uneven, phases, strict=True):
                fewest = min(side.trips.values())
                cores = [each for each in cores if not is_late or side.trips[each] > fewest]
                tests.append(f"{side.trip} {'>=' if is_late else '<'} {fewest}")
            groups: dict[tuple[int, ...], list[Core]] = {}
            for core in cores:
                groups.setdefault(tuple(side.places[core] for side in others), []).append(core)
            senders = tuple(tuple(each) for each in groups.values() if len(each) > 1)
            if senders:
                nets.append(Net(" and ".join(tests), senders))
        return nets


def _without_where(expr: Expr) -> Expr:
    """A kernel has no conditional expression. The order of a zigzag tests a remainder by 2."""
    if expr.op != "where":
        return expr
    condition, even, odd = expr.args
    bit = condition.args[0] - condition.args[1]
    assert condition.op == "equal" and index.bounds(abs(bit)) == (0, 1), expr
    return even + abs(bit) * (odd - even)


def format_net(name: str, groups: Sequence[Sequence[Core]]) -> list[str]:
    def pipes(group: Sequence[Core], labels: Sequence[str] = ("", "")) -> tuple[str, ...]:
        source = ", ".join(label or str(at) for label, at in zip(labels, group[0], strict=True))
        ranges = (
            ", ".join(
                x or f"slice({at.start}, {at.stop})" for x, at in zip(labels, each, strict=True)
            )
            for each in _rectangles(group[1:])
        )
        return tuple(f"ttl.Pipe(src=({source}), dst=({each}))" for each in ranges)

    for side, labels in enumerate((("x", ""), ("", "y"))):
        is_line = all(core[side] == k for k, group in enumerate(groups) for core in group)
        forms = {pipes(group, labels) for group in groups}
        if is_line and len(groups) > 1 and len(forms) == 1 and len(form := forms.pop()) == 1:
            each = f"{form[0]} for {labels[side]} in range({len(groups)})"
            return call(f"{name} = ttl.PipeNet([", [each], 4)
    return call(f"{name} = ttl.PipeNet([", [x for group in groups for x in pipes(group)], 4)


def _rectangles(cores: Collection[Core]) -> list[tuple[range, range]]:
    """That cover them, since one pipe reaches one rectangle."""
    left, found = set(cores), []
    while left:
        x, y = min(left)
        height = next(n for n in itertools.count(1) if (x, y + n) not in left)
        down = range(y, y + height)
        width = next(n for n in itertools.count(1) if not left >= {(x + n, k) for k in down})
        found.append((range(x, x + width), down))
        left -= set(itertools.product(*found[-1]))
    return found
