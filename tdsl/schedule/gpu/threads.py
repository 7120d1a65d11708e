"""Sharing the points of a stage among the threads of a block."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tdsl.ir.dtypes import INDEX, UINT32
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import cast, ceil_divide, maximum, swap_all
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, axis, lane, postorder, variable
from tdsl.ir.loops.statements import Assign
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, calls_user_code, extent, volume
from tdsl.schedule.axes import is_contiguous
from tdsl.schedule.vectors import Statements, at

ACCESS_BYTES = 16  # the most that one thread moves at once


def lanes_along(stage: Stage, along: Expr) -> int:
    """How many neighbouring points a thread takes, so that its widest access is 16 bytes."""
    moved = [each for each in stage.accesses if is_contiguous(each, along)]
    if not moved or calls_user_code(stage.values):
        return 1
    return ACCESS_BYTES // max(each.dtype.bytes for each in moved)


@record
class Item:
    """A thread's points: one position on each axis, which on the last may be a vector."""

    positions: Mapping[Expr, Expr]
    exists: Expr = TRUE
    lanes: Expr = TRUE  # those of the vector that lie inside its axis

    @property
    def mask(self) -> Expr:
        return self.exists & self.lanes

    def __or__(self, other: Item) -> Item:
        positions = {**self.positions, **other.positions}
        return Item(positions, self.exists & other.exists, self.lanes & other.lanes)

    def of(self, roots: Sequence[Expr]) -> list[Expr]:
        """`roots` at these points. They touch no memory for a point that is not there."""
        return at(roots, self.positions, self.lanes, self.exists)


@record
class Items:
    """The points of some axes, numbered in row-major order and `width` at a time.

    Threads take consecutive numbers, which is what makes their accesses coalesce.
    """

    lengths: Mapping[Expr, Expr]  # by axis
    width: int = 1
    is_few: bool = False  # the numbers fit in 32 bits, where a GPU divides several times faster

    @staticmethod
    def over(axes: Sequence[Expr], width: int = 1, within: Item | None = None) -> Items:
        """An extent may depend on another axis, whose position `within` gives."""
        lengths = [extent(each) for each in axes]
        return Items(dict(zip(axes, within.of(lengths) if within else lengths, strict=True)), width)

    @property
    def _counts(self) -> list[Expr]:
        lengths = list(self.lengths.values())
        counts = lengths[:-1] + [ceil_divide(each, self.width) for each in lengths[-1:]]
        # Known to be positive, they allow the cheaper, unsigned division.
        return [maximum(each, ONE) for each in counts]

    def counter(self, name: str) -> Expr:
        """An axis that runs over the numbers."""
        return axis(name, index.product(self._counts))

    def at(self, number: Expr) -> Item:
        exists = number < index.product(self._counts)
        if not self.lengths:
            return Item({}, exists)
        places = []
        for count in reversed(self._counts[1:]):
            number, place = (_divide_narrow if self.is_few else index.divide)(number, count)
            places.append(place)
        *outer, last = number, *reversed(places)
        last = last * self.width + lane(self.width)
        length = list(self.lengths.values())[-1]
        lanes = TRUE if length % self.width is ZERO else last < length
        return Item(dict(zip(self.lengths, [*outer, last], strict=True)), exists, lanes)


def _divide_narrow(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    if divisor.is_constant:
        return index.divide(dividend, divisor)
    a, b = cast(dividend, UINT32), cast(divisor, UINT32)
    return cast(a // b, INDEX), cast(a % b, INDEX)


def fetch_first(name: str, roots: Sequence[Expr]) -> tuple[Statements, list[Expr]]:
    """Issue all the loads of `roots` before any arithmetic, so that their latencies overlap."""
    loads: list[Expr] = []

    def is_load(expr: Expr) -> bool:
        if expr.op == "load":
            loads.append(expr)
        return expr.op == "load"

    list(postorder(roots, is_load))
    done = {each: variable(f"{name}_in{k}", each.dtype, each.width) for k, each in enumerate(loads)}
    statements: Statements = [Assign(tuple(done.values()), tuple(loads))] if loads else []
    return statements, swap_all(roots, done)


def along_parallel_axis(stage: Stage) -> bool:
    """Whether a reduction or scan reads more of its memory along its last parallel axis."""
    if not stage.axes or volume(stage.serial) is ONE:
        return bool(stage.axes)
    streamed = stage.streamed

    def score(along: Expr) -> int:
        covered = [each for each in streamed if is_contiguous(each, along)]
        return max((len(each.free.intersection(stage.axes)) + 1 for each in covered), default=0)

    return score(stage.axes[-1]) > score(stage.serial[-1])
