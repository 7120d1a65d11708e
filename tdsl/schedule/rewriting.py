"""What the passes over stages share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tdsl.ir.expr.algebra import masked, substitute
from tdsl.ir.expr.expression import ZERO, Expr
from tdsl.ir.stages.stage import Kind, Stage
from tdsl.ir.stages.storage import Storage

# For some buffers, what to put in the place of a read.
Redirections = dict[Expr, Callable[[Expr], Expr]]


def updated_buffers(stages: Sequence[Stage]) -> set[Expr]:
    return {each for stage in stages if stage.kind is Kind.SCATTER for each in stage.written}


def private_buffers(stages: Sequence[Stage], storage: Storage) -> set[Expr]:
    """Those that are written once and seen by no other stage, which a pass may replace."""
    written = {each for stage in stages for each in stage.written}
    return written - storage.visible - updated_buffers(stages)


def value_at(
    stage: Stage, indices: Sequence[Expr], others: Mapping[Expr, Expr] | None = None
) -> Expr:
    """The value, or the term, that a stage has for one element of its target."""
    pairs = zip(stage.targets[0].indices, indices, strict=True)
    positions = {own: at for own, at in pairs if own is not ZERO}
    return substitute(stage.values[0], {**positions, **(others or {})})


def uncast(value: Expr) -> Expr:
    """Without the conversions between floats around it."""
    while value.op == "cast" and value.dtype.is_float and value.args[0].dtype.is_float:
        value = value.args[0]
    return value


def inlined(stage: Stage, access: Expr) -> Expr:
    """What a read of a map's target gives."""
    return masked([value_at(stage, access.indices)], access.mask)[0]


def redirected(stage: Stage, redirections: Redirections) -> Stage:
    """Reads that are in the indices of others come first, and so are replaced in those too."""
    while inner := [each for each in stage.reads if each.buffer in redirections]:
        leaves = [
            x for x in inner if all(redirections.keys().isdisjoint(a.free) for a in x.args[1:])
        ]
        stage = stage.swap({each: redirections[each.buffer](each) for each in leaves})
    return stage


def without_unused(stages: Sequence[Stage], storage: Storage) -> list[Stage]:
    needed, kept = storage.visible, []
    for stage in reversed(stages):
        if not needed.isdisjoint(stage.written):
            needed.update(each.buffer for each in stage.reads)
            kept.append(stage)
    return kept[::-1]


def pass_cut(old: Expr, new: Expr, storage: Storage) -> None:
    """A buffer that stands for one that ended a kernel ends it instead, and takes its place."""
    if old in storage.placed:
        storage.placed[new] = storage.placed.pop(old)
    if old in storage.cuts:
        storage.cuts.remove(old)
        storage.cuts.add(new)
