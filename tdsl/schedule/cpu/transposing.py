"""Transposing small blocks in registers."""

from __future__ import annotations

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.algebra import minimum, shuffle, substitute
from tdsl.ir.expr.expression import Expr, lane, make
from tdsl.ir.loops.statements import Store
from tdsl.ir.stages.stage import accesses, extent
from tdsl.schedule.cpu.prefetch import prefetch
from tdsl.schedule.vectors import Lanes, Statements, loop

TRANSPOSE_BLOCK = 8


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
    body = [
        request
        for k in range(size)
        for each in streamed
        for request in prefetch(each.buffer, substitute(each.offset, {columns: first + size + k}))
    ]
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
        place = substitute(target, {rows: rows + k, columns: first})
        body.append(Store(place.buffer, place.offset + lane(size), vector))
    return loop(first, loop(rows, body, size), size)
