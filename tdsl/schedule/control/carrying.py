"""How an array that a trip replaces reaches the next trip without being copied back."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

from tdsl.ir.dtypes import INDEX, INT64
from tdsl.ir.expr.algebra import cast, maximum
from tdsl.ir.expr.expression import TRUE, ZERO, Expr, constant, dynamic
from tdsl.ir.stages.stage import Kind, Stage, extent
from tdsl.ir.stages.steps import Let, Repeat, Step, expressions_of, transformed, walk
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.axes import moved
from tdsl.schedule.conflicts import without_overwriting
from tdsl.schedule.context import Context


def hand_on(
    loop: Repeat,
    following: dict[Expr, Expr],
    storage: Storage,
    movable: Container[Expr],
    context: Context,
) -> tuple[list[Step], dict[Expr, Expr]]:
    """The steps of a loop whose trips leave the next value of each home in `following[home]`.

    That is another home, or a buffer of the trip's own. Also returns where homes end up. The
    `movable` buffers are used by nothing but the steps just before the loop.
    """
    following = dict(following)
    for home, value in list(following.items()):
        is_dropped = home not in following.values() and value.buffer in loop.private
        if is_dropped and (in_place := _in_place(loop, home, value, storage)) is not None:
            loop = in_place
            del following[home]
    if not following:
        return [loop], {}
    rings = _rings(following)
    names = ", ".join(storage.label(ring[0].buffer) for ring in rings)
    loop = replace(loop, dependence=f"each trip replaces {names}, which the next one reads")
    if context.tuning.alternates_buffers:
        return _alternating(loop, rings, following, storage, movable)
    copies: list[Step] = []
    for ring in rings:
        if ring[-1] in following:
            ring = [*ring, storage.new_target(ring[0].dtype, _axes(ring[0]))]
            copies.append(Stage.map(ring[-1], ring[0]))
        copies += map(Stage.assignment, ring, ring[1:])
    return [replace(loop, body=(*loop.body, *copies))], {}


def _axes(whole: Expr) -> list[Expr]:
    return [each for each in whole.indices if each is not ZERO]


def _uses(steps: Iterable[Step], used: Expr) -> bool:
    return any(used in each.free for step in walk(steps) for each in expressions_of(step))


def _moved(steps: Iterable[Step], places: Mapping[Expr, Expr]) -> list[Step]:
    return transformed(steps, lambda roots: moved(roots, places))


def _in_place(loop: Repeat, home: Expr, value: Expr, storage: Storage) -> Repeat | None:
    """The loop with `value` computed straight into `home`, if the old array is dead by then."""
    first = next(k for k, step in enumerate(loop.body) if _uses([step], value.buffer))
    stage, *later = loop.body[first:]
    if not isinstance(stage, Stage) or stage.kind is not Kind.MAP or _uses(later, home.buffer):
        return None
    stage, *later = _moved([replace(stage, kind=Kind.SCATTER), *later], {value: home})
    declared = len(storage.layouts)
    if (stages := without_overwriting(stage, storage)) is None:
        return None
    private = (*loop.private, *list(storage.layouts)[declared:])
    return replace(loop, body=(*loop.body[:first], *stages, *later), private=private)


def _rings(following: Mapping[Expr, Expr]) -> list[list[Expr]]:
    """Lists of buffers, each of which holds what the one before will in the next trip."""
    rings: list[list[Expr]] = []
    for start in sorted(following, key=lambda home: home in following.values()):
        if all(start not in ring for ring in rings):
            rings.append([start])
            while following.get(rings[-1][-1], start) is not start:
                rings[-1].append(following[rings[-1][-1]])
    return rings


def _alternating(
    loop: Repeat,
    rings: list[list[Expr]],
    homes: Container[Expr],
    storage: Storage,
    movable: Container[Expr],
) -> tuple[list[Step], dict[Expr, Expr]]:
    """The buffers of a ring are the slots of one block, and move up by one slot on each trip."""
    before: list[Step] = []
    after: list[Step] = []
    if loop.going is TRUE and loop.trips is not None:
        done = maximum(loop.trips, 0)
    else:
        done, count = dynamic(f"{loop.counter.name}_done", 0), storage.new_target(INT64, ())
        before.append(Stage.map(count, constant(0, INT64)))
        counted = Stage.assignment(count, cast(loop.counter + 1, INT64))
        loop = replace(loop, body=(*loop.body, counted))
        after.append(Let(done, cast(count, INDEX)))
    inside, ends = {}, {}
    for ring in rings:
        axes = _axes(ring[0])
        layout = Layout.dense([extent(each) for each in axes])
        block = storage.declare(ring[0].dtype, Layout.dense([constant(len(ring)), *layout.shape]))
        for place, each in enumerate(ring):
            slots = [
                (turn + place) % len(ring) * layout.size for turn in (ZERO, loop.counter, done)
            ]
            inside[each] = storage.new_alias(block, slots[1], axes)
            if each not in homes:
                continue
            storage.labels[inside[each].buffer] = storage.label(each.buffer)
            ends[each] = storage.new_alias(block, slots[2], axes)
            if each.buffer not in movable:
                before.append(Stage.assignment(storage.new_alias(block, slots[0], axes), each))
            else:
                storage.aliases[each.buffer] = block, slots[0]  # it is made where it is needed
    return [*before, *_moved([loop], inside), *after], ends
