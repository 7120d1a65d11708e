"""Stages as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.expression import ACCESSES, Expr, postorder
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.expr.text import format_expr
from tdsl.ir.stages.program import Fused, Group, Staged
from tdsl.ir.stages.stage import Kind, Stage, extent
from tdsl.ir.stages.storage import Storage


def format_staged(staged: Staged, sizes: Sizes) -> str:
    lines = [line for stage in staged.stages for line in format_stage(stage, staged.storage)]
    return _program([*lines, ""], staged.storage, sizes)


def format_fused(fused: Fused, sizes: Sizes) -> str:
    lines = []
    refusals = format_refusals(fused.groups)
    for number, group in enumerate(fused.groups):
        lines.append(f"kernel{number}, over [{', '.join(str(extent(a)) for a in group.shared)}]:")
        lines += [f"  # {refusal}" for refusal in next(refusals)]
        for stage in group.members:
            lines += [f"  {line}" for line in format_stage(stage, fused.storage, group.local)]
        lines.append("")
    return _program(lines, fused.storage, sizes)


def _program(body: list[str], storage: Storage, sizes: Sizes) -> str:
    named = [f"{name} = {value}\n" for value, name in sizes.named.items()]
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
