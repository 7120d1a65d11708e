"""Building blocks for vector loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import cast, load, rebuild
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, lane, postorder
from tdsl.ir.loops.statements import For, Statement, Store
from tdsl.ir.records import record
from tdsl.ir.stages.stage import extent

Statements: TypeAlias = list[Statement]


def at(
    roots: Sequence[Expr], positions: Mapping[Expr, Expr], lanes: Expr = TRUE, exists: Expr = TRUE
) -> list[Expr]:
    """`roots` at `positions`, which may be vectors.

    They touch memory only if the point `exists`, and a vector only in the `lanes` that are real.
    """
    done, names = dict(positions), frozenset(positions)
    for expr in postorder(roots, lambda expr: expr in names or names.isdisjoint(expr.free)):
        new = rebuild(expr, [done.get(arg, arg) for arg in expr.args])
        if expr.op == "load" and new.op == "load":
            mask = exists & lanes if new.width > 1 else exists
            new = load(new.buffer, index.recombine(new.offset), new.mask & mask)
        done[expr] = new
    return [done.get(root, root) for root in roots]


@record
class Lanes:
    """`width` consecutive positions of an axis from `start`, of which `mask` are real."""

    axis: Expr
    start: Expr
    width: int
    mask: Expr = TRUE

    @staticmethod
    def clipped(along: Expr, width: int, start: Expr | None = None) -> Lanes:
        start = along if start is None else start
        whole = extent(along) % width is ZERO
        return Lanes(along, start, width, TRUE if whole else start + lane(width) < extent(along))

    def of(self, roots: Sequence[Expr], others: Mapping[Expr, Expr] | None = None) -> list[Expr]:
        positions = {self.axis: self.start + lane(self.width), **(others or {})}
        return at(roots, positions, self.mask)


def store(target: Expr, value: Expr) -> Statements:
    """Write `value` where the load `target` would read. A mask that never holds leaves no load."""
    if not target.args:
        return []
    return [Store(target.buffer, target.offset, cast(value, target.dtype), target.mask)]


def loop(position: Expr, body: Sequence[Statement], step: int = 1) -> Statements:
    return [For(position, extent(position), tuple(body), step=step)]


def loops(axes: Sequence[Expr], body: Statements) -> Statements:
    for position in reversed(axes):
        body = loop(position, body)
    return body


def widest_element(roots: Sequence[Expr]) -> int:
    """The bytes of the widest value that needs a vector, which addresses and sizes do not."""
    found = postorder(roots, lambda x: x.dtype is INDEX or all(n.op != "axis" for n in x.free))
    return max((expr.dtype.bytes for expr in found), default=roots[0].dtype.bytes)
