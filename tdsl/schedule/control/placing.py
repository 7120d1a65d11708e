"""Where the loops that stay loops run: inside one kernel, or in the driver between kernels."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from functools import cache

from tdsl.ir.dtypes import INDEX, INT64
from tdsl.ir.expr.algebra import all_of, cast, read
from tdsl.ir.expr.expression import TRUE, Expr, axis
from tdsl.ir.expr.index import linear
from tdsl.ir.expr.ranges import ceiling
from tdsl.ir.stages.program import Staged
from tdsl.ir.stages.stage import Stage, accesses, extent, volume
from tdsl.ir.stages.steps import (
    Invoke,
    Let,
    Raise,
    Repeat,
    Reserve,
    Routine,
    Step,
    Verdict,
    When,
    stages_in,
    trips_around,
    walk,
    with_bodies,
)
from tdsl.schedule.conflicts import accesses_in, find_conflict, varying_in
from tdsl.schedule.context import Context
from tdsl.schedule.contraction import find_contraction
from tdsl.schedule.control.lifting import INDEPENDENT, ordering_effect
from tdsl.schedule.control.recurrences import carry_recurrences


def place_loops(staged: Staged, context: Context) -> Staged:
    placer = _Placer(staged, context)
    steps = list(placer.placed(staged.stages))
    return replace(staged, stages=steps, storage=placer.storage, verdicts=tuple(placer.verdicts))


class _Placer:
    def __init__(self, staged: Staged, context: Context) -> None:
        self.storage, self.verdicts = staged.storage.copy(), list(staged.verdicts)
        self.sizes, self.tuning = context.sizes, context.tuning
        self._across = cache(self._find_across)

    def placed(self, steps: Iterable[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Repeat):
                if self.tuning.has_routines and (routine := self._as_routine(step)):
                    yield routine
                    continue
                self._record(step, "a loop in the driver")
            elif isinstance(step, When | Raise | Let):
                step = yield from self._reading_one_number(step)
            yield with_bodies(step, self.placed)

    def _record(self, loop: Repeat, became: str) -> None:
        self.verdicts.append(Verdict(loop.source, became, loop.dependence or INDEPENDENT))

    def _reading_one_number(self, step: When | Raise | Let) -> Generator[Stage, None, Step]:
        """The driver does no arithmetic on data, which may lie in another processor's memory."""
        value = step.value if isinstance(step, Let) else step.condition
        if not accesses([value]):
            return step
        if value.dtype is INDEX:
            value = value.args[0] if value.op == "cast" else cast(value, INT64)
        is_number = value.op == "read" and not value.indices and value.mask is TRUE
        if not is_number or value.buffer in self.storage.arguments:
            held = self.storage.new_target(value.dtype, ())
            yield Stage.map(held, value)
            value = held
        if isinstance(step, Let):
            return replace(step, value=cast(value, INDEX))
        return replace(step, condition=value)

    def _as_routine(self, loop: Repeat) -> Routine | None:
        steps, decide = list(walk([loop])), self.sizes.decide
        extents = [extent(a) for stage in stages_in([loop]) for a in (*stage.axes, *stage.serial)]
        if any(isinstance(s, Reserve | Invoke) for s in steps) or None in map(ceiling, extents):
            return None
        is_small, routine = self._is_small(loop), self._across(loop)
        if routine and decide(is_small | (volume(routine.axes) >= self.tuning.fewest_across)):
            became = "a loop inside each tile of the elements that it keeps apart"
        elif decide(is_small):
            routine, became = self._whole(loop)
        else:
            return None
        self._record(loop, became)
        for inner in steps[1:]:
            if isinstance(inner, Repeat):
                self._record(inner, "a loop in the same kernel")
        return routine

    def _whole(self, loop: Repeat) -> tuple[Routine, str]:
        declared = len(self.storage.layouts)
        body = tuple(carry_recurrences([loop], self.storage))
        private = (*loop.private, *list(self.storage.layouts)[declared:])
        if loop.dependence is not None:
            return Routine(body, private=private), "a loop in one kernel"
        trips = axis(loop.counter.name, extent(loop.counter))
        return Routine(body, (trips,), True, private), "a kernel whose threads share its trips"

    def _is_small(self, loop: Repeat) -> Expr:
        """Whether no part of a trip has enough parallel work to pay for a launch."""
        parts = [stage.points for stage in stages_in(loop.body)]
        for inner in walk(loop.body if loop.dependence else ()):
            if isinstance(inner, Repeat) and (inner.dependence is None or self._across(inner)):
                parts.append(linear((1, s.points * n) for s, n in trips_around([inner]).items()))
        return all_of(each < self.tuning.small_work for each in dict.fromkeys(parts))

    def _find_across(self, loop: Repeat) -> Routine | None:
        """The loop inside tiles of the axes along which no stage looks beyond its own position.

        Each tile has its own part of every buffer, so none is private.
        """
        stages, storage = stages_in(loop.body), self.storage
        if not stages or not loop.dependence or ordering_effect(loop, storage):
            return None
        sizes = [storage.layouts[each].size for stage in stages for each in stage.written]
        if any(map(find_contraction, stages)) or any(size.is_dynamic for size in sizes):
            return None
        shared: list[Expr] = []
        for place in range(min(len(stage.axes) for stage in stages)):
            own = {stage: stage.axes[place] for stage in stages_in(loop.body)}
            length, *others = {extent(each) for each in own.values()}
            is_short = length.is_constant and length.value <= self.tuning.short_axis
            if others or is_short or length.is_dynamic:
                continue
            along = axis(f"g{place}", length)
            candidate = _renamed(loop, {stage: {each: along} for stage, each in own.items()})
            if self._is_apart(candidate, along):
                loop = candidate
                shared.append(along)
        return Routine((loop,), tuple(shared)) if shared else None

    def _is_apart(self, loop: Repeat, along: Expr) -> bool:
        # The buffers of a ring take one another's places, so they count as one.
        blocks = {each: block for each, (block, _) in self.storage.aliases.items()}
        found = [
            replace(each, element=read(blocks.get(x.buffer, x.buffer), x.indices, x.mask))
            for each in accesses_in([loop])
            for x in [each.element]
        ]
        varying = varying_in([loop])
        varying |= {block.name for each, block in blocks.items() if each.name in varying}
        return find_conflict(found, varying, along) is None


def _renamed(step: Step, names: dict[Stage, dict[Expr, Expr]]) -> Step:
    if isinstance(step, Stage):
        return step.renamed(names[step])
    return with_bodies(step, lambda body: [_renamed(each, names) for each in body])
