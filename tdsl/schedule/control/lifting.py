"""Turning a loop into an axis of its stages, where its trips are independent or only accumulate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr.algebra import read, rewrite, substitute_all, where
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import FALSE, ONE, TRUE, Expr, axis, postorder
from tdsl.ir.expr.ranges import ceiling
from tdsl.ir.stages.program import Staged
from tdsl.ir.stages.stage import Kind, Part, Stage, accesses, calls_user_code, cost, extent, volume
from tdsl.ir.stages.steps import (
    Invoke,
    Let,
    Raise,
    Repeat,
    Reserve,
    Step,
    Verdict,
    When,
    bodies_of,
    stages_in,
    transformed,
    walk,
    with_bodies,
)
from tdsl.ir.stages.storage import Layout, Storage
from tdsl.schedule.accumulators import scan_identity
from tdsl.schedule.axes import stride
from tdsl.schedule.conflicts import (
    Access,
    accesses_in,
    can_meet,
    conditions_in,
    describe,
    find_conflict,
    guarded,
    varying_in,
)
from tdsl.schedule.context import Context
from tdsl.schedule.control.triangles import as_rectangle

INDEPENDENT = "no trip touches an element that another writes"

_COMBINER_OF = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_COMBINER_OF_BOOLS = {"bitwise_or": "max", "bitwise_and": "min"}


def lift_loops(staged: Staged, context: Context) -> Staged:
    """Inner loops go first. Each loop that is left is marked with its dependence, if it has one."""
    storage, verdicts = staged.storage.copy(), list(staged.verdicts)

    def with_lifted_bodies(step: Step, known: tuple[Expr, ...]) -> Step:
        conditions = iter(conditions_in(step))
        return with_bodies(step, lambda body: lifted(body, known + next(conditions)))

    def lifted(steps: Iterable[Step], known: tuple[Expr, ...]) -> Iterator[Step]:
        for step in steps:
            declared = len(storage.layouts)
            step = with_lifted_bodies(step, known)
            if isinstance(step, Repeat):
                step = replace(step, private=(*step.private, *list(storage.layouts)[declared:]))
                yield from _Loop(step, known, storage, context).lifted(verdicts)
            else:
                yield step

    steps = list(lifted(staged.stages, ()))
    return replace(staged, stages=steps, storage=storage, verdicts=tuple(verdicts))


def ordering_effect(loop: Repeat, storage: Storage, by_trips: bool = False) -> str | None:
    """What keeps a loop in order, whichever elements its trips touch.

    Threads that share it `by_trips` report the first trip that fails, whatever its error.
    """
    steps = list(walk(loop.body))
    if loop.going is not TRUE or loop.trips is None:
        return "a trip decides whether there is another"
    if any(isinstance(step, Reserve) for step in steps):
        return "it appends to a list"
    for step in (each for each in steps if isinstance(each, Invoke)):
        return f"it calls {step.callee.name}"
    errors = {step.error for step in steps if isinstance(step, Raise)}
    written = {each for stage in stages_in(steps) for each in stage.written}
    if (len(errors) > 1 and not by_trips) or (errors and not written.isdisjoint(storage.arguments)):
        return "a check may fail, and then no later trip may have had an effect"
    return None


class _Loop:
    def __init__(
        self, loop: Repeat, known: tuple[Expr, ...], storage: Storage, context: Context
    ) -> None:
        self.loop, self.storage, self.context = loop, storage, context
        self.known = known + conditions_in(loop)[0]
        self.varying = varying_in([loop])
        self.changing = {loop.counter, *(x for s in stages_in(loop.body) for x in s.written)}

    def lifted(self, verdicts: list[Verdict]) -> list[Step]:
        loop, storage = self.loop, self.storage
        if FALSE in self.known:
            # It never runs. What comes before and after may be aliases, so they stay apart.
            return [When(FALSE, ())]
        if reason := ordering_effect(loop, storage, by_trips=True) or loop.dependence:
            return [replace(loop, dependence=reason)]
        body = self._without_lets(loop.body)
        sums: list[Stage] = []
        if conflict := find_conflict(self._shared(body), self.varying, loop.counter):
            loop = replace(loop, dependence=describe(*conflict, storage))
            body = list(self._with_sums(body, sums))
            if not sums or not self._only_accumulates(body, sums):
                return [loop]
        elif rectangle := as_rectangle(loop, body, storage, self.context.sizes):
            body, loop = rectangle, replace(loop, body=tuple(rectangle))
        if ordering_effect(loop, storage):
            return [loop]
        # A write can be independent just because only one trip makes it.
        others = self._shared(stage for stage in stages_in(body) if stage not in sums)
        if any(x.is_write and all(map(self._is_uniform, x.element.indices)) for x in others):
            return [loop]
        if not self._can_lift(body, False) or not self._is_worth_expanding(body):
            return [loop]
        rounds = any(each.values[0].dtype.is_float for each in sums)
        if rounds and self._repeats_work(body):
            return [loop]
        became, reason = "an axis", INDEPENDENT
        if sums:
            became = "a reduction, in the order written" if rounds else "a reduction"
            names = dict.fromkeys(storage.label(each.written[0]) for each in sums)
            reason = f"its trips only accumulate into {', '.join(names)}"
        verdicts.append(Verdict(loop.source, became, reason))
        return self._as_axis(body, sums)

    def _shared(self, steps: Iterable[Step]) -> list[Access]:
        found = accesses_in(steps, self.known)
        return [each for each in found if each.element.buffer not in self.loop.private]

    def _is_uniform(self, expr: Expr) -> bool:
        """Whether every trip gives it the same value."""
        return self.changing.isdisjoint(expr.free)

    def _without_lets(self, steps: Sequence[Step]) -> list[Step]:
        """An index from memory that no trip writes is read where it is used."""
        done: list[Step] = []
        pending = list(steps)
        while pending:
            step = pending.pop(0)
            sources = step.value.free - {self.loop.counter} if isinstance(step, Let) else None
            if (
                sources is not None
                and self.changing.isdisjoint(sources)
                and not self._is_uniform(step.value)
            ):
                inline = partial(substitute_all, values={step.symbol: step.value})
                pending = transformed(pending, inline)
            else:
                done.append(with_bodies(step, self._without_lets))
        return done

    def _with_sums(self, steps: Iterable[Step], sums: list[Stage]) -> Iterator[Step]:
        """Each `x = x + term` on elements that all trips share becomes a scatter that combines."""
        for step in steps:
            if isinstance(step, When):
                step = with_bodies(step, lambda body: self._with_sums(body, sums))
            elif isinstance(step, Stage) and step.kind is Kind.SCATTER:
                (target,) = step.targets
                names = {name.name for each in target.args[1:] for name in each.free}
                is_shared = (
                    names.isdisjoint(self.varying) and target.buffer not in self.loop.private
                )
                part: Part | None = step.parts[0]
                if step.parts[0].combiner is None:
                    part = None if step.serial else _as_accumulation(target, step.values[0])
                if is_shared and part is not None:
                    step = replace(step, parts=(part,))
                    sums.append(step)
            yield step

    def _only_accumulates(self, body: Sequence[Step], sums: list[Stage]) -> bool:
        found = self._shared(body)
        targets = {stage.targets[0] for stage in sums}
        totals = [k for k, each in enumerate(found) if each.is_write and each.element in targets]
        for total, (k, other) in ((t, pair) for t in totals for pair in enumerate(found)):
            is_rival = k != total and other.element.buffer is found[total].element.buffer
            if is_rival and can_meet(found[total], other, self.varying, None):
                return False
        rest = [each for k, each in enumerate(found) if k not in totals]
        return find_conflict(rest, self.varying, self.loop.counter) is None

    def _can_lift(self, steps: Iterable[Step], is_masked: bool, is_nested: bool = False) -> bool:
        """Whether all trips do the same work, but for arithmetic on numbers that a mask skips."""

        def can_lift(step: Step) -> bool:
            if isinstance(step, Stage):
                axes = (*step.axes, *step.serial)
                if is_masked and calls_user_code(step.values):
                    return False
                if is_nested and not all(map(self._has_lanes, step.targets)):
                    return False
                return not axes if is_masked or is_nested else all(map(self._is_uniform, axes))
            if isinstance(step, When):
                inside = is_masked or not self._is_uniform(step.condition)
                return all(self._can_lift(body, inside, is_nested) for body in bodies_of(step))
            if isinstance(step, Repeat):
                # A loop on numbers stays a loop, and gets lanes across the trips of this one.
                is_uniform = step.going is TRUE and self._is_uniform(step.counter)
                return is_uniform and not is_masked and self._can_lift(step.body, False, True)
            if isinstance(step, Let):
                return not is_masked and self._is_uniform(step.value)
            return not is_nested

        return all(map(can_lift, steps))

    def _has_lanes(self, target: Expr) -> bool:
        """Whether neighbouring trips write neighbouring elements."""
        if target.buffer in self.loop.private:
            return True
        step = stride(self.storage.flatten([target])[0], self.loop.counter)
        return step is not None and abs(step) is ONE

    def _repeats_work(self, body: Sequence[Step]) -> bool:
        """Whether the stages share so much that, apart, they would lose more than lanes gain."""
        values = [stage.values for stage in stages_in(body)]
        together = cost([each for own in values for each in own])
        return sum(map(cost, values)) > self.context.tuning.most_repeats * together

    def _is_worth_expanding(self, body: Sequence[Step]) -> bool:
        """Each trip gets its own private buffers, which must not outgrow what the loop touches.

        A loop that moves through no array stays a loop: its count is no size, and may be anything.
        """
        loop, storage, sizes = self.loop, self.storage, self.context.sizes
        is_fixed = sizes.resolve(extent(loop.counter)).is_constant
        elements = [each.element for each in accesses_in(body)]
        private = [x for x in loop.private if any(x is each.buffer for each in elements)]
        moving = [x for x in elements if x.buffer not in private and loop.counter in x.free]
        if not moving or not (is_fixed or self.context.tuning.lifts_any_count):
            return False
        # A sparse row is short, and as an axis with no bound it would keep loops around it apart.
        if ceiling(extent(loop.counter)) is None and any(accesses(x.indices) for x in moving):
            return False
        footprints = [volume([a for a in each.free if a.op == "axis"]) for each in moving]
        largest = max(footprints, key=lambda each: (sizes.hint(each), each.digest))
        return all(
            each not in storage.aliases and sizes.decide(storage.layouts[each].size <= largest)
            for each in private
        )

    def _as_axis(self, body: Sequence[Step], sums: list[Stage]) -> list[Step]:
        loop, storage, sizes = self.loop, self.storage, self.context.sizes
        assert loop.trips is not None
        self.axis = axis(loop.counter.name, loop.trips)
        for each in loop.private:
            storage.layouts[each] = Layout.dense([loop.trips, *storage.layouts[each].shape])
        steps = list(self._spread(body, TRUE, sums))
        # A count that is made of extents seldom changes sign, and a branch would prevent fusion.
        happens = loop.trips > 0
        of_extents = all(name.value[1] and not name.is_dynamic for name in loop.trips.free)
        is_sure = happens is TRUE or (of_extents and sizes.decide(happens))
        return steps if is_sure else [When(happens, tuple(steps))]

    def _along_axis(self, roots: list[Expr]) -> list[Expr]:
        def rule(expr: Expr) -> Expr:
            if expr.op == "read" and expr.buffer in self.loop.private:
                return read(expr.buffer, (self.axis, *expr.indices), expr.mask)
            return self.axis if expr is self.loop.counter else expr

        return rewrite(roots, rule, self._is_uniform)

    def _spread(self, steps: Iterable[Step], mask: Expr, sums: list[Stage]) -> Iterator[Step]:
        """Each step in turn, for all the trips in which `mask` holds."""
        known: dict[Expr, Expr] = {}
        for step in steps:
            if isinstance(step, Stage):
                *before, stage = self._with_numbers_apart(step.transform(self._along_axis), known)
                yield from before
                yield from (self._sum if step in sums else self._stage)(stage, mask)
            elif isinstance(step, Let | Repeat) or (
                mask is TRUE and self._is_uniform(step.condition)
            ):
                yield with_bodies(step, lambda body: self._spread(body, mask, sums))
            elif isinstance(step, Raise):
                flag = self.storage.new_target(BOOL, ())
                failed = mask & self._guarded(self._along_axis([step.condition]), mask)[0]
                part = Part((flag,), (failed,), COMBINERS["max"])
                yield Stage(Kind.REDUCE, (), (self.axis,), (part,))
                yield replace(step, condition=flag)
            else:
                (condition,) = self._guarded(self._along_axis([step.condition]), mask)
                # The last stage reads the condition as it writes, unless it sums all the trips.
                stages = stages_in([step])
                earlier = stages if any(each in sums for each in stages[-1:]) else stages[:-1]
                if any(each in condition.free for stage in earlier for each in stage.written):
                    held = self.storage.new_target(BOOL, [self.axis])
                    yield Stage.map(held, condition)
                    condition = held
                yield from self._spread(step.body, mask & condition, sums)
                yield from self._spread(step.otherwise, mask & ~condition, sums)

    def _with_numbers_apart(self, stage: Stage, known: dict[Expr, Expr]) -> list[Stage]:
        """What a trip computed once must not now be computed at each point of the stage.

        `known` holds such numbers of earlier stages, if the loop cannot change them.
        """
        own = {*stage.axes, *stage.serial}
        if not own:
            return [stage]

        def is_number(expr: Expr) -> bool:
            return own.isdisjoint(expr.free)

        tops = (
            arg
            for expr in postorder(stage.values, is_number)
            if expr.op != "read"
            for arg in expr.args
        )
        fresh = {
            each: self.storage.new_target(each.dtype, [self.axis])
            for each in dict.fromkeys(filter(is_number, tops))
            if each.dtype is not INDEX
            and each not in known
            and cost([each], self.axis) > self.context.tuning.recompute_cost
        }
        stages = [Stage.map(to, each, stage.sources) for each, to in fresh.items()]
        stages.append(stage.swap(known | fresh))
        known |= {each: to for each, to in fresh.items() if self._is_uniform(each)}
        return stages

    def _guarded(self, roots: Sequence[Expr], mask: Expr) -> list[Expr]:
        return guarded(roots, mask, self.storage, self.context.sizes)

    def _stage(self, stage: Stage, mask: Expr) -> Iterator[Stage]:
        def under_mask(part: Part) -> Part:
            # A new buffer is filled whole, since only what is under the same mask reads it.
            needed = mask if stage.kind is Kind.SCATTER else TRUE
            targets = [
                read(
                    x.buffer,
                    self._guarded(x.indices, mask),
                    self._guarded([x.mask], mask)[0] & needed,
                )
                for x in part.targets
            ]
            return replace(
                part, targets=tuple(targets), values=tuple(self._guarded(part.values, mask))
            )

        if mask is not FALSE:
            parts = tuple(map(under_mask, stage.parts))
            yield replace(stage, axes=(self.axis, *stage.axes), parts=parts)

    def _sum(self, stage: Stage, mask: Expr) -> Iterator[Stage]:
        (part,), serial = stage.parts, (self.axis, *stage.serial)
        term = where(mask, self._guarded(part.values, mask)[0], scan_identity(part))
        if term.dtype.is_float or stage.serial:
            yield replace(stage, serial=serial, parts=(replace(part, values=(term,)),))
            return
        # Integers give the same total in any order.
        total = self.storage.new_target(term.dtype, stage.axes)
        reduced = Part((total,), (term,), part.combiner)
        yield Stage(Kind.REDUCE, stage.axes, serial, (reduced,), stage.sources)
        yield replace(stage, parts=(replace(part, values=(total,)),))


def _as_accumulation(target: Expr, value: Expr) -> Part | None:
    """What gives `value` when it is combined with `target`."""
    op, args = value.op, value.args
    if op == "where" and target in args[1:]:
        skips = args[1] is target
        if (part := _as_accumulation(target, args[1 + skips])) is None:
            return None
        term = where(~args[0] if skips else args[0], part.values[0], scan_identity(part))
        return replace(part, values=(term,))
    if op == "subtract" and args[0] is target:
        op, args = "add", (target, -args[1])
    combiners = _COMBINER_OF | (_COMBINER_OF_BOOLS if value.dtype is BOOL else {})
    if op not in combiners or target not in args:
        return None
    if args[0] is not target and op in ("maximum", "minimum") and value.dtype.is_float:
        return None  # the order decides between 0.0 and -0.0
    return Part((target,), (args[args[0] is target],), COMBINERS[combiners[op]])
