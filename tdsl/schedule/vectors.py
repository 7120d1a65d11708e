"""Building blocks for vector loops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import load, minimum, rebuild, shuffle
from tdsl.ir.expr.combiners import COMBINERS, State
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, lane, make, postorder
from tdsl.ir.loops.statements import For, If, Prefetch, Statement, Store
from tdsl.ir.records import record
from tdsl.schedule.stages import accesses, extent

Statements: TypeAlias = list[Statement]
Body: TypeAlias = Callable[["Lanes"], Statements]
VectorLoop: TypeAlias = Callable[[Expr, int, Body], Statements]

CACHE_LINE = 64
TRANSPOSE_BLOCK = 8


def at(roots: Sequence[Expr], positions: Mapping[Expr, Expr], mask: Expr = TRUE) -> list[Expr]:
    """`roots` at `positions`, which may be vectors; they touch memory only where `mask` holds."""
    done, names = dict(positions), frozenset(positions)
    for expr in postorder(roots, lambda expr: expr in names or names.isdisjoint(expr.free)):
        new = rebuild(expr, [done.get(arg, arg) for arg in expr.args])
        if expr.op == "load" and new.op == "load" and new.width > 1:
            new = load(new.args[0], index.recombine(new.args[2]), new.args[1] & mask)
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
    return [Store(target.args[0], target.args[2], value, target.args[1])] if target.args else []


def prefetch(source: Expr, offset: Expr, elements: int = 1, level: int = 1) -> Statements:
    """A prefetch may point anywhere, but a load that gave its address could stray and fault."""
    lines = range(0, elements, CACHE_LINE // source.dtype.bytes)
    return [] if accesses([offset]) else [Prefetch(source, offset + k, level) for k in lines]


def loop(position: Expr, body: Sequence[Statement], step: int = 1) -> Statements:
    return [For(position, extent(position), tuple(body), step=step)]


def loops(axes: Sequence[Expr], body: Statements) -> Statements:
    for position in reversed(axes):
        body = loop(position, body)
    return body


def masked_loop(along: Expr, width: int, body: Body) -> Statements:
    """One copy of the body serves whole vectors and the last, partial one."""
    return loop(along, body(Lanes.clipped(along, width)), width)


def tail(along: Expr, width: int, body: Body) -> Statements:
    """The partial vector that whole ones leave at the end of an axis."""
    start = extent(along) // width * width
    needed = start < extent(along)
    if needed.is_constant and not needed.value:
        return []
    return [If(needed, tuple(body(Lanes.clipped(along, width, start))))]


def split_loop(along: Expr, width: int, body: Body) -> Statements:
    """Whole vectors with no mask, and then the tail."""
    stop = extent(along) // width * width
    whole = (
        []
        if stop is ZERO
        else [For(along, stop, tuple(body(Lanes(along, along, width))), step=width)]
    )
    return [*whole, *tail(along, width, body)]


def widest_element(roots: Sequence[Expr]) -> int:
    """The bytes of the widest value that needs a register, which addresses do not."""
    found = postorder(roots, lambda expr: expr.dtype is INDEX)
    return max((expr.dtype.bytes for expr in found if expr.free), default=roots[0].dtype.bytes)


def accumulate(
    combiner: str, state: State, values: Sequence[Expr], in_order: bool = False
) -> State:
    value = values[0]
    if combiner == "sum" and value.op == "multiply" and value.dtype.is_float:
        return (make("fma", value.dtype, (*value.args, state[0])),)
    rules = COMBINERS[combiner]
    return (rules.follow if in_order else rules.combine)(state, tuple(values))


def across_lanes(combiner: str, state: State) -> State:
    """Combine all the lanes of a state, whose width is a power of two."""
    while (half := state[0].width // 2) > 0:
        low, high = (tuple(shuffle(range(k, k + half), v) for v in state) for k in (0, half))
        state = COMBINERS[combiner].combine(low, high)
    return state


def transposing_copy(
    value: Expr, rows: Expr, columns: Expr, stop: Expr, target: Expr
) -> Statements:
    """Copy `value`, which is contiguous along `rows`, to `target`, contiguous along `columns`.

    Whole blocks are written: along `columns` up to `stop`, by repeating the last real one.
    """
    size = TRANSPOSE_BLOCK
    lanes = Lanes.clipped(rows, size)
    last = extent(columns) - 1
    first = make("axis", INDEX, (stop,), columns.name)
    vectors = [lanes.of([value], {columns: minimum(first + k, last)})[0] for k in range(size)]
    # The next block's rows are far apart, which no hardware prefetcher foresees.
    streamed = [each for each in accesses([value]) if rows in each.free and columns in each.free]
    ahead = [each for k in range(size) for each in at(streamed, {columns: first + size + k})]
    body = [request for each in ahead for request in prefetch(each.args[0], each.args[2])]
    span = size // 2
    while span:
        # Exchange the blocks on either side of the diagonal, halving their size each round.
        upper = [size + k - span if k & span else k for k in range(size)]
        lower = [size + k if k & span else k + span for k in range(size)]
        vectors = [
            shuffle(lower, vectors[k - span], vectors[k])
            if k & span
            else shuffle(upper, vectors[k], vectors[k + span])
            for k in range(size)
        ]
        span //= 2
    for k, vector in enumerate(vectors):
        (place,) = at([target], {rows: rows + k, columns: first})
        body.append(Store(place.args[0], place.args[2] + lane(size), vector))
    return loop(first, loop(rows, body, size), size)
