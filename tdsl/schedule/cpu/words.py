"""Taking several terms of a narrow product at once, with a dot instruction."""

from __future__ import annotations

from dataclasses import replace

from tdsl.ir.dtypes import INT32
from tdsl.ir.expr.algebra import ceil_divide, masked, substitute, where
from tdsl.ir.expr.dots import Dot, dot, dots_of, word
from tdsl.ir.expr.expression import ONE, TRUE, Expr, axis, constant
from tdsl.ir.stages.stage import Part, Stage, accesses, extent
from tdsl.schedule.axes import stride
from tdsl.schedule.context import Context
from tdsl.schedule.nest import Site


def strands(value: Expr) -> list[tuple[Expr, int]]:
    """The loads in `value`, each with how many elements it takes. A word's count as one."""
    if value.op == "word":
        return [(each, len(value.args)) for each in accesses(value.args[:1])]
    if value.op == "dot":
        return [each for factor in value.args for each in strands(factor)]
    return [(each, 1) for each in accesses([value])]


def runs_along(value: Expr, along: Expr) -> bool:
    """Whether it varies along an axis, and only by loads that are contiguous there."""
    steps = [(stride(a, along), count) for a, count in strands(value) if along in a.offset.free]
    return bool(steps) and all(step in (ONE, constant(count)) for step, count in steps)


def find_dot(part: Part, context: Context) -> tuple[Dot, Expr, Expr] | None:
    """The instruction for a part's terms, and the two factors in the order that it takes them."""
    value = part.values[0]
    if not part.is_product or value.dtype is not INT32:
        return None
    factors = value.args if value.op == "multiply" else (value,)
    if any(each.op != "cast" for each in factors):
        return None
    narrow = [each.args[0] for each in factors]
    for each in dots_of(context.processor):
        # A plain sum is a product with ones.
        ones = [constant(1, each.first), constant(1, each.second)]
        pairs = [narrow, narrow[::-1]] if narrow[1:] else [[*narrow, ones[1]], [ones[0], *narrow]]
        for first, second in pairs:
            if (first.dtype, second.dtype) == (each.first, each.second):
                return each, first, second
    return None


def in_words(stage: Stage, site: Site) -> Stage:
    """A stage of flat loads as a sum of dots, if it can be one."""
    found = [each for part in stage.parts if (each := find_dot(part, site.context))]
    if len(found) < len(stage.parts) or len({each[0].terms for each in found}) > 1:
        return stage
    *outer, term = stage.serial
    count, length = found[0][0].terms, extent(term)
    if site.lanes(stage) == 1 or any(map(stage.is_ragged, (*stage.axes, *stage.serial))):
        return stage
    is_whole = site.context.sizes.decide((length % count).equals(0)) and not length.is_dynamic
    words = axis(term.name, ceil_divide(length, count))

    def filled(value: Expr) -> Expr:
        numbers = []
        for k in range(count):
            number = substitute(value, {term: count * words + k})
            is_real = TRUE if is_whole or not k else count * words + k < length
            # Panels are padded with zeros already.
            if not any(each.buffer in site.packed for each in accesses([number])):
                number = where(is_real, masked([number], is_real)[0], 0)
            numbers.append(number)
        return word(numbers)

    parts = [
        replace(part, values=(dot(instruction, filled(first), filled(second)),))
        for part, (instruction, first, second) in zip(stage.parts, found, strict=True)
    ]
    return replace(stage, serial=(*outer, words), parts=tuple(parts))
