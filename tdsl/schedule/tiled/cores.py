"""How the host plays a chip's cores, each of which goes through its own units in rounds."""

from __future__ import annotations

from functools import cached_property

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.algebra import load
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis, dynamic, variable
from tdsl.ir.loops.statements import Assign, If
from tdsl.ir.records import record
from tdsl.schedule.tiled.chips import chip_among
from tdsl.schedule.tiled.splits import Split
from tdsl.schedule.vectors import Statements, loop

_UNIT = variable("unit_number", INDEX)


def tile_number(along: Expr) -> Expr:
    return variable(f"{along.name}_tile", INDEX)


@record
class Cores:
    """A thread of the host takes one core through all its rounds.

    Cores that multicast have to keep step. A thread then takes all of them through one round, and
    its scratch has the L1 of each.
    """

    split: Split
    chips: int
    l1_bytes: int  # that the kernel uses of each
    in_step: bool

    @cached_property
    def count(self) -> int:
        """Of those that have work. They are numbered in the order of `Split.work`."""
        return len(self.split.work())

    @property
    def core(self) -> Expr:
        return axis("core", self.count) if self.in_step else dynamic("core", 0, self.count)

    @property
    def round(self) -> Expr:
        most = self.split.most
        return (
            ZERO
            if most == 1
            else dynamic("round", 0, most)
            if self.in_step
            else axis("round", most)
        )

    @property
    def shares(self) -> int:
        """What the host's threads share out, of one chip."""
        return self.split.most if self.in_step else self.count

    def in_l1(self, local: Expr, offset: Expr, mask: Expr = TRUE, core: Expr | None = None) -> Expr:
        core = (self.core if self.in_step else ZERO) if core is None else core
        return load(local, core * (self.l1_bytes // local.dtype.bytes) + offset, mask)

    def locate(self, unit: Expr) -> Statements:
        numbers = self.split.tile_numbers(unit)
        return [Assign(tuple(map(tile_number, numbers)), tuple(numbers.values()))] * bool(numbers)

    def play(self, share: Expr, body: Statements) -> Statements:
        """A whole kernel. Any part of `body` that is for one core has been through `each`."""
        own = self.round if self.in_step else self.core
        values = {chip_among(self.chips): share // self.shares} if self.chips > 1 else {}
        values |= {own: share % self.shares if values else share} if own is not ZERO else {}
        if not self.in_step:
            body = self._if_busy(body)
            body = body if self.round is ZERO else loop(self.round, body)
        return [*(Assign((name,), (value,)) for name, value in values.items()), *body]

    def each(self, body: Statements) -> Statements:
        """Every core runs these statements before any goes on."""
        return loop(self.core, self._if_busy(body)) if self.in_step and body else body

    def _if_busy(self, body: Statements) -> Statements:
        unit, is_busy = self.split.unit_of(self.core, self.round)
        body = [Assign((_UNIT,), (unit,)), *self.locate(_UNIT), *body]
        return body if is_busy is TRUE else [If(is_busy, tuple(body))]
