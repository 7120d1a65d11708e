"""Stages as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.expression import ACCESSES, TRUE, Expr, postorder
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.expr.text import format_expr
from tdsl.ir.stages.program import Fused, Group, Staged
from tdsl.ir.stages.stage import Kind, Stage, extent
from tdsl.ir.stages.steps import Invoke, Let, Raise, Repeat, Reserve, Routine, Step, When
from tdsl.ir.stages.storage import Storage


def format_staged(staged: Staged, sizes: Sizes) -> str:
    lines = format_steps(staged.stages, lambda stage: format_stage(stage, staged.storage))
    return _program([*lines, ""], staged.storage, sizes)


def format_fused(fused: Fused, sizes: Sizes) -> str:
    refusals = list(format_refusals(fused.groups))

    def format_group(number: int) -> list[str]:
        group = fused.groups[number]
        steps = group.routine.body if group.routine else group.members
        lines = [f"# {refusal}" for refusal in refusals[number]]
        for stage in (each for each in group.members if any(group.halos(each))):
            lines.append(f"# {stage.name} has a halo of {list(group.halos(stage))}")
        lines += format_steps(steps, lambda each: format_stage(each, fused.storage, group.local))
        over = ", ".join(str(extent(each)) for each in group.shared)
        return [f"kernel{number}, over [{over}]:", *(f"  {line}" for line in lines), ""]

    return _program(list(format_steps(fused.steps, format_group)), fused.storage, sizes)


def format_steps(steps: Iterable[Step], format_leaf: Callable[[Step], list[str]]) -> Iterator[str]:
    def block(head: str, body: Iterable[Step]) -> list[str]:
        return [head, *(f"  {line}".rstrip() for line in format_steps(body, format_leaf))]

    for step in steps:
        match step:
            case Repeat(counter, body, going):
                trips = "count()" if step.trips is None else f"range({step.trips})"
                condition = "" if going is TRUE else f" while {going}"
                place = f"  # {step.source.place}" if step.source else ""
                yield from block(f"for {counter.name} in {trips}{condition}:{place}", body)
            case When(condition, body, otherwise):
                yield from block(f"if {condition}:", body)
                yield from block("else:", otherwise) if otherwise else ()
            case Routine(body, axes):
                yield from block(
                    f"one kernel, over [{', '.join(str(extent(a)) for a in axes)}]:", body
                )
            case Let(name, value):
                yield f"{name.name} = {value}"
            case Raise(condition, error):
                yield f"raise {error.__name__} if {condition}"
            case Invoke(callee, arrays):
                given = ", ".join(map(str, arrays[: len(arrays) - len(step.written)]))
                yield f"{', '.join(x.name for x in step.written) or '_'} = {callee.name}({given})"
            case Reserve(target, rows):
                yield f"reserve {rows} rows of {target.name}"
            case _:
                yield from format_leaf(step)


def _program(body: list[str], storage: Storage, sizes: Sizes) -> str:
    named = [f"{name} = {value}\n" for value, name in sizes.named.items()]
    named += [f"{x.name} is {y.name} from {start}" for x, (y, start) in storage.aliases.items()]
    results = ", ".join(each.name for each, _ in storage.results)
    return "\n".join([*named, *body, f"return {results}\n"])


def format_refusals(groups: Sequence[Group]) -> Iterator[tuple[str, ...]]:
    """For each kernel, the first reason for each of its producers: later ones follow from it."""
    numbers = {stage: number for number, group in enumerate(groups) for stage in group.members}
    for group in groups:
        first: dict[int, str] = {}
        for each in group.refusals:
            number = numbers[each.producer]
            text = f"{each.stage.name} is not fused with kernel{number}: {each.reason}"
            first.setdefault(number, text)
        yield tuple(first.values())


def format_stage(stage: Stage, storage: Storage, local: Container[Expr] = ()) -> list[str]:
    places = {each.place: None for each in stage.sources}
    declared = [
        f"{'local' if each in local else 'global'} {each.name}: "
        f"{each.dtype}[{', '.join(map(str, storage.layouts[each].shape))}]"
        for each in stage.written
    ]
    lines = ["; ".join(declared) + (f"  # {', '.join(places)}" if places else "")]
    uses = Counter(arg for expr in postorder(stage.values) for arg in expr.args)
    uses.update(stage.values)
    names: dict[Expr, str] = {}
    for expr in postorder(stage.values):
        if uses[expr] > 1 and expr.args and expr.dtype is not INDEX and expr.op not in ACCESSES:
            lines.append(f"  v{len(names)} = {format_expr(expr, names)}")
            names[expr] = f"v{len(names)}"
    over = ", ".join(f"{each} < {extent(each)}" for each in stage.serial)
    for part in stage.parts:
        value = ", ".join(format_expr(each, names) for each in part.values)
        if part.combiner:
            running = "" if stage.kind is Kind.REDUCE else "running "
            value = f"{running}{part.combiner.name}({value}{' for ' + over if over else ''})"
        lines.append(f"  {', '.join(map(str, part.targets))} = {value}")
    return lines
