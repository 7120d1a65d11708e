"""Kernels that are not in the plan: they give each row of a tile a tile of its own, or gather them.

The sums of `x[b, t, :]` are the rows of one tile in the result, and different cores make them. The
plan has each write its row, and TT-Lang writes only whole tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tdsl.ir.expr.algebra import read
from tdsl.ir.expr.combiners import COMBINERS
from tdsl.ir.expr.expression import ZERO, Expr, axis, buffer
from tdsl.ir.specs import TILE, tiles_in
from tdsl.ir.stages.stage import Kind, Part, Stage
from tdsl.schedule.tiled.geometry import length_of
from tdsl.schedule.tiled.search import Choice
from tdsl.schedule.tiled.splits import Split
from tdsl.tt_lang.layouts import Links
from tdsl.tt_lang.source import Names
from tdsl.tt_lang.steps import Launch, Step
from tdsl.tt_lang.tensors import Tensor
from tdsl.tt_lang.values import NO, both, inequality, select


def restacked(
    launches: Sequence[Launch], tensors: dict[Expr, Tensor], names: Names, grid: tuple[int, int]
) -> list[Launch]:
    """The plan's kernels get an intermediate in the place of each tensor whose axes clash."""
    before, after = list[Launch](), list[Launch]()
    for source, places in Links(launches, tensors).clashes().items():
        tensor, given = tensors[source], buffer(f"{source.name}.given", source.dtype)
        dtype = "bfloat16" if tensor.dtype == "bfloat8_b" else tensor.dtype
        stack = Tensor(names.new(f"{tensor.name}_stack"), tensor.shape, dtype, "intermediate", None)
        tensors[source], tensors[given] = stack, tensor
        is_result = tensor.role == "result"
        stages = (step.stage for each in launches for step in each.steps)
        user = next(x for x in stages if any(each.buffer is source for each in x.accesses))
        stage = _moving(given, source, tensor.shape, places, is_result)
        step = Step(replace(stage, sources=user.sources), {}, frozenset(), False)
        step.blocks = dict.fromkeys(step.axes, TILE)
        choice = Choice(Split(dict.fromkeys(stage.axes, 1), grid, False), [], {}, None)
        name = f"{'gather' if is_result else 'stack'}_{tensor.name}"
        (after if is_result else before).append(Launch(names.new(name), choice, [step]))
    return [*before, *launches, *after]


def _moving(
    given: Expr, stack: Expr, shape: Sequence[int], places: Sequence[int], is_result: bool
) -> Stage:
    """Each element is the largest of 32 terms, of which all the others are masked."""
    axes, serial, margins = list[Expr](), list[Expr](), list[Expr]()
    targets, terms = list[Expr](), list[Expr]()
    for place, length in enumerate(shape):
        position = term = axis(f"g{place}", length) if length > 1 else ZERO
        own = [position]
        if place in places:
            serial.append(other := axis(f"i{place}", min(length, TILE)))
            tile, row = position // TILE, position % TILE
            if is_result:
                tile = axis(f"tile{place}", tiles_in(length)) if length > TILE else ZERO
                own = [tile, row := axis(f"g{place}", length_of(other))]
            position, term = TILE * tile + row if is_result else position, TILE * tile + other
            margins += [row - other, other - row]
        axes += [each for each in own if each is not ZERO]
        targets.append(position)
        terms.append(term)
    target, source = (given, stack) if is_result else (stack, given)
    value = select(both(map(inequality, margins)), read(source, terms), NO)
    part = Part((read(target, targets),), (value,), COMBINERS["max"])
    return Stage(Kind.REDUCE, tuple(axes), tuple(serial), (part,))
