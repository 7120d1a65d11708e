"""Splitting, ordering and collapsing the axes of stages."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr import index
from tdsl.ir.expr.algebra import read, rewrite, substitute_all
from tdsl.ir.expr.expression import ONE, ZERO, Expr, axis, postorder
from tdsl.ir.stages.stage import Stage, extent
from tdsl.ir.stages.storage import Storage

_IRREGULAR = 1 << 62  # stands for the stride of an axis that has none


def split_divided(
    roots: Sequence[Expr], axes: Sequence[Expr]
) -> tuple[list[Expr], dict[Expr, list[Expr]]]:
    """Split each axis that `roots` divide evenly, as a reshape does, so that no division is left.

    Returns the new roots and the pieces of each axis, outermost first.
    """
    roots, pieces = list(roots), {each: [each] for each in axes}
    while found := _even_division(roots, pieces):
        parts, divided, outer, inner = found
        new = [axis(f"{divided.name}a", outer), axis(f"{divided.name}b", inner)]
        parts[parts.index(divided) : parts.index(divided) + 1] = new
        roots = substitute_all(roots, {divided: new[0] * inner + new[1]})
    return roots, pieces


def _even_division(
    roots: Sequence[Expr], pieces: dict[Expr, list[Expr]]
) -> tuple[list[Expr], Expr, Expr, Expr] | None:
    for expr in postorder(roots):
        if expr.dtype is not INDEX or expr.op not in ("floor_divide", "remainder"):
            continue
        dividend, divisor = expr.args
        if any(name.op != "symbol" for name in divisor.free):
            continue
        for parts in pieces.values():
            for each in parts:
                step = index.coefficient(dividend, each)
                inner = None if step is None else index.exact_quotient(divisor, step)
                outer = None if inner is None else index.exact_quotient(extent(each), inner)
                if inner is None or outer is None or ONE in (inner, outer):
                    continue
                # The extent is not negative, so neither factor is if the other is positive.
                if index.bounds(inner)[0] >= 0 or index.bounds(outer)[0] > 0:
                    return parts, each, outer, inner
    return None


def positions_in(whole: Expr, pieces: Sequence[Expr]) -> list[Expr]:
    """Where position `whole` of an axis lies along each of its pieces."""
    positions = []
    for piece in reversed(pieces[1:]):
        whole, position = index.divide(whole, extent(piece))
        positions.append(position)
    return [whole, *reversed(positions)]


def stride(access: Expr, along: Expr) -> Expr | None:
    """How far a load moves for one step of an axis; None if that varies."""
    return index.coefficient(access.offset, along)


def is_contiguous(access: Expr, along: Expr) -> bool:
    return stride(access, along) is ONE


def cuts_rows(stage: Stage, shared: Collection[Expr], storage: Storage) -> bool:
    """Whether a tile over `shared` holds pieces of many rows of what the stage goes through."""
    private = [each for each in (*stage.axes, *stage.serial) if each not in shared]
    whole = storage.flatten([each for each in stage.accesses if not each.free.isdisjoint(private)])
    return any(is_contiguous(access, each) for access in whole for each in shared)


def order_by_stride(
    axes: Sequence[Expr], loads: Sequence[Expr], hint: Callable[[Expr], int]
) -> tuple[Expr, ...]:
    """Outermost first, for the loads that cover the most memory. Ties keep their order."""
    if len(axes) < 2:
        return tuple(axes)
    extents = {each: hint(extent(each)) for each in axes}

    def coverage(access: Expr) -> int:
        covered = 1
        for each in axes:
            covered *= extents[each] if each in access.offset.free else 1
        return covered

    def step(access: Expr, along: Expr) -> int:
        found = stride(access, along)
        return _IRREGULAR if found is None else abs(hint(found))

    ranked = sorted(loads, key=coverage, reverse=True)[:3]
    return tuple(sorted(axes, key=lambda each: [-step(access, each) for access in ranked]))


def memory_order(
    axes: Sequence[Expr], loads: Sequence[Expr], hint: Callable[[Expr], int]
) -> Sequence[Expr] | None:
    """The order in which `loads` lie in memory, if all of them run along an outer axis."""

    def main_piece(expr: Expr) -> Expr:
        if expr.op != "where" or expr.dtype is not INDEX:
            return expr
        _, first, second = expr.args
        return second if first.free.isdisjoint(axes) else first

    loads = rewrite(loads, main_piece, lambda expr: not expr.args or expr.op == "axis")
    loads = [each for each in loads if each.op == "load"]  # a mask may be false in that piece
    steps = {each: {stride(access, each) for access in loads} for each in axes}
    if loads and any(steps[each] <= {ONE, -ONE} for each in axes[:-1]):
        return (
            None
            if any(None in each for each in steps.values())
            else order_by_stride(axes, loads, hint)
        )
    return None


def index_roots(roots: Sequence[Expr], free_to_merge: Sequence[Expr] = ()) -> list[Expr]:
    """The outermost index expressions in `roots`, less the reads at an axis in `free_to_merge`."""
    found: dict[Expr, None] = dict.fromkeys(root for root in roots if root.dtype is INDEX)
    for expr in postorder(roots):
        if expr.dtype is not INDEX:
            for arg in expr.args:
                if arg.dtype is INDEX and not (expr.op == "read" and arg in free_to_merge):
                    found[arg] = None
    return [expr for expr in found if expr.free]


def collapse(
    axes: Sequence[Expr], indices: Sequence[Expr]
) -> tuple[tuple[Expr, ...], dict[Expr, Expr]]:
    """Merge neighbouring axes that `indices` only use as one long axis.

    Returns the axes that are left, and the substitution that moves expressions onto them.
    """
    runs: list[list[Expr]] = []
    for inner in axes:
        if runs:
            outer = runs[-1][-1]
            relevant = [each for each in indices if outer in each.free or inner in each.free]
            as_one = substitute_all(relevant, {outer: ZERO, inner: outer * extent(inner) + inner})
            if outer not in extent(inner).free and as_one == relevant:
                runs[-1].append(inner)
                continue
        runs.append([inner])
    merged = [axis(run[-1].name, index.product(map(extent, run))) for run in runs]
    values: dict[Expr, Expr] = {}
    for run, whole in zip(runs, merged, strict=True):
        if len(run) > 1:
            values |= dict.fromkeys(run[:-1], ZERO) | {run[-1]: whole}
    return tuple(merged), values


def collapse_stage(stage: Stage) -> Stage:
    """Collapse the parallel axes of a stage of flat loads, and its reduced ones."""
    if len(stage.axes) < 2 and len(stage.serial) < 2:
        return stage
    indices = index_roots([*stage.expressions, *map(extent, stage.serial)])
    axes, values = collapse(stage.axes, indices)
    serial, serial_values = collapse(stage.serial, indices)
    if not values and not serial_values:
        return stage
    stage = stage.substitute(serial_values).substitute(values)
    return replace(stage, axes=axes, serial=tuple(substitute_all(serial, values)))


def moved(roots: Sequence[Expr], places: Mapping[Expr, Expr]) -> list[Expr]:
    """`roots`, with each of some whole buffers replaced by another of the same shape."""
    pairs = {old.buffer: (old, new) for old, new in places.items()}

    def rule(expr: Expr) -> Expr:
        if expr.op != "read" or expr.buffer not in pairs:
            return expr
        old, new = pairs[expr.buffer]
        at = dict(zip(old.indices, expr.indices, strict=True))
        return read(new.buffer, [ZERO if a is ZERO else at[a] for a in new.indices], expr.mask)

    return rewrite(roots, rule, lambda expr: expr.free.isdisjoint(pairs))
