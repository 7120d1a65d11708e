"""Whether two trips of a loop, or two points of a stage, can touch one element.

The question is a system of inequalities on two copies of the indices. An answer of "no" is a
proof, and whatever cannot be proved counts as a dependence.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, permutations, product

from tdsl.ir.expr.algebra import read, rewrite
from tdsl.ir.expr.expression import NAMES, TRUE, Expr, dynamic, make
from tdsl.ir.expr.index import coefficient
from tdsl.ir.expr.inequalities import are_impossible
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, accesses
from tdsl.ir.stages.steps import Let, Repeat, Step, When, bodies_of, expressions_of, stages_in, walk
from tdsl.ir.stages.storage import Storage

_GAP = dynamic("gap'", 0)


@record
class Access:
    element: Expr  # a read
    is_write: bool
    conditions: tuple[Expr, ...] = ()  # that hold wherever it happens


def conditions_in(step: Step) -> list[tuple[Expr, ...]]:
    """What holds throughout each body of a step. Memory may change, so that is left out."""
    if isinstance(step, Repeat) and step.trips is not None:
        return [(step.trips > 0,)]
    if isinstance(step, When) and not accesses([step.condition]):
        return [(step.condition,), (~step.condition,)]
    return [()] * len(bodies_of(step))


def accesses_in(steps: Iterable[Step], conditions: tuple[Expr, ...] = ()) -> Iterator[Access]:
    for step in steps:
        reads = step.reads if isinstance(step, Stage) else accesses(expressions_of(step))
        yield from (Access(each, False, conditions) for each in reads)
        if isinstance(step, Stage):
            yield from (Access(each, True, conditions) for each in step.targets)
        for body, known in zip(bodies_of(step), conditions_in(step), strict=True):
            yield from accesses_in(body, conditions + known)


def varying_in(steps: Sequence[Step]) -> set[str]:
    """The names of the symbols that the steps set, and of the buffers that they write."""
    found = {each.name for stage in stages_in(steps) for each in stage.written}
    found.update(expressions_of(s)[0].name for s in walk(steps) if isinstance(s, Repeat | Let))
    return found


def can_meet(first: Access, second: Access, varying: Collection[str], along: Expr | None) -> bool:
    """Whether `second` can touch an element that `first` does, farther along an axis or a counter.

    The two differ freely in every other axis, and in the names that are `varying`. With nothing
    to be `along`, the question is whether they can touch one element at all.
    """

    def varies(name: Expr) -> bool:
        return name is not along and (name.op == "axis" or name.name in varying)

    def primed(expr: Expr) -> Expr:
        if expr is along:
            return expr + 1 + _GAP
        if expr.op not in NAMES or not varies(expr):
            return expr
        name = f"{expr.name}'"
        value = name if expr.op == "axis" else (name, *expr.value[1:])
        return make(expr.op, expr.dtype, expr.args, value)

    here, there = first.element.indices, second.element.indices
    for mine, other in zip(here, there, strict=True):
        if along is not None and mine is other and not any(map(varies, mine.free)):
            step = coefficient(mine, along)
            if step is not None and step.is_constant and step.value:
                return False
    moved = rewrite([*there, second.element.mask, *second.conditions], primed)
    conditions = [first.element.mask, *first.conditions, *moved[len(there) :]]
    if along is not None and along.args:
        conditions.append(primed(along) < along.args[0])
    return not are_impossible([*map(Expr.equals, here, moved), *conditions])


def find_conflict(
    found: Iterable[Access], varying: Collection[str], along: Expr
) -> tuple[Access, Access] | None:
    """Two accesses, one a write, that may meet with the second farther `along`."""
    by_buffer: dict[Expr, list[Access]] = {}
    for each in dict.fromkeys(found):
        by_buffer.setdefault(each.element.buffer, []).append(each)
    for same in sorted(by_buffer.values(), key=len):
        writes = [each for each in same if each.is_write]
        reads = [each for each in same if not each.is_write]
        for first, second in chain(product(writes, same), product(reads, writes)):
            if can_meet(first, second, varying, along):
                return first, second
    return None


def describe(first: Access, second: Access, storage: Storage) -> str:
    def element(access: Access) -> str:
        target, indices = access.element.buffer, access.element.indices
        name = storage.label(target)
        return f"{name}[{', '.join(map(str, indices))}]" if indices else name

    done, later = ("writes" if each.is_write else "reads" for each in (first, second))
    return f"a trip {done} {element(first)}, which a later one {later} as {element(second)}"


def without_overwriting(stage: Stage, storage: Storage) -> list[Stage] | None:
    """A scatter that reads nothing that it writes at another point, and the stages that it needs.

    Those copy each row or element that it would. None if it would read as much as it writes.
    """
    (target,), axes = stage.targets, (*stage.axes, *stage.serial)
    write, repeats = Access(target, True), bool(stage.serial)

    def conflicts(element: Expr) -> bool:
        if element.indices == target.indices:
            return repeats
        if repeats:
            return can_meet(write, Access(element, False), (), None)
        pairs = list(permutations([write, Access(element, False)]))
        return any(can_meet(a, b, (), along) for along in axes for a, b in pairs)

    spans = {}
    for each in stage.reads:
        if each.buffer is target.buffer and conflicts(each):
            spans[each] = [along for along in axes if along in each.free]
            if len(spans[each]) == len(axes):
                return None
    copies = {each: storage.new_target(each.dtype, spanned) for each, spanned in spans.items()}
    stages = [Stage.map(copy, each, stage.sources) for each, copy in copies.items()]
    return [*stages, stage.swap(copies)]


def guarded(roots: Sequence[Expr], mask: Expr, storage: Storage, sizes: Sizes) -> list[Expr]:
    """`roots`, made safe to evaluate where `mask` fails. What they give there is unspecified."""

    def rule(expr: Expr) -> Expr:
        if expr.op != "read" or sizes.always(~expr.mask | storage.holds(expr.buffer, expr.indices)):
            return expr
        return read(expr.buffer, expr.indices, expr.mask & mask)

    return list(roots) if mask is TRUE else rewrite(roots, rule)
