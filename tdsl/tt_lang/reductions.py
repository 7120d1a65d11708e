"""What one block adds to a reduction: a matrix product if it is one, with its padding masked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from tdsl.ir.expr.expression import Expr
from tdsl.ir.specs import TILE
from tdsl.ir.stages.stage import Part
from tdsl.schedule.tiled.geometry import length_of
from tdsl.tt_lang.expressions import framed
from tdsl.tt_lang.steps import Step, refusal
from tdsl.tt_lang.tensors import Frame
from tdsl.tt_lang.values import (
    NO,
    YES,
    add,
    both,
    divide,
    finite,
    guarded,
    inequality,
    multiply,
    number,
    operation,
    select,
    subtract,
)


@dataclass
class Reduction:
    """Its state starts as `empty`. All of it has the frame of the target."""

    empty: Sequence[Expr]
    combine: Callable[[Sequence[Expr]], Sequence[Expr]]  # the state after one more block
    finish: Callable[[Sequence[Expr]], Expr] = lambda state: state[0]
    is_product: bool = False


def edges(axes: Sequence[Expr | None]) -> list[Expr]:
    """For each axis that ends inside a tile, whether a position comes before its end."""
    ragged = (each for each in axes if each is not None and length_of(each) % TILE)
    return [inequality(length_of(each) - 1 - each) for each in ragged]


def reduction(
    step: Step, part: Part, tiled: Sequence[Expr], target: Frame, like: Frame
) -> Reduction:
    """`tiled` are the step's axes that run through tiles, and `like` is the frame of its reads."""
    assert part.combiner is not None
    name, value = part.combiner.name, part.values[0]
    deep = [each for each in tiled if each in step.stage.serial]
    if name == "softmax_mean" and not deep:
        return _merged_softmax(part.values, edges(tiled))
    if name == "sum" and len(deep) == 1 and (part.is_product or len(tiled) > 2):
        product = _product(value, deep[0], target)
        if product is not None:
            return Reduction([number(0)], lambda state: [add(state[0], product)], is_product=True)
    if len(tiled) > 2 or name == "softmax_mean":
        raise refusal(
            "a reduction over three tiled axes that is no matrix product", step.stage.sources
        )
    empty, join = {"sum": (number(0), "add"), "max": (NO, "maximum"), "min": (YES, "minimum")}[name]
    term = select(both(edges(deep)), guarded(value, edges(tiled)), empty)
    if deep:
        down, across = (None, *tiled)[-2:]
        frame = like if {*like} - {None} == {*tiled} else (down, across)
        if name == "min":
            term = operation("negative", framed("reduce_max", (operation("negative", term), frame)))
        else:
            term = framed(f"reduce_{name}", (term, frame))
    return Reduction([empty], lambda state: [operation(join, state[0], term)])


def _product(value: Expr, deep: Expr, target: Frame) -> Expr | None:
    """If each factor, and each condition that makes it zero, belongs to a row or to a column."""
    row, column = target
    conditions, factors = _factors(value, {row, column} - {None})
    on_right = [column in each.free if row is None else row not in each.free for each in factors]
    sides = []
    for is_right, frame, other in ((False, (row, deep), column), (True, (deep, column), row)):
        own = [each for each, right in zip(factors, on_right, strict=True) if right is is_right]
        if not own or any(other in each.free for each in own):
            return None
        holds = both([*(each for each in conditions if other not in each.free), *edges([deep])])
        sides.append((guarded(select(holds, reduce(multiply, own), 0), edges(frame)), frame))
    return None if any({row, column} <= x.free for x in conditions) else framed("matmul", *sides)


def _factors(value: Expr, axes: set[Expr | None]) -> tuple[list[Expr], list[Expr]]:
    """The conditions under which it is not zero, and its factors, as far as they span `axes`."""
    if value.op == "select" and value.args[2] is number(0):
        conditions, factors = _factors(value.args[1], axes)
        return [value.args[0], *conditions], factors
    if value.op == "multiply" and axes <= value.free:
        left, right = (_factors(each, axes) for each in value.args)
        return left[0] + right[0], left[1] + right[1]
    return [], [value]


def _merged_softmax(terms: Sequence[Expr], padding: list[Expr]) -> Reduction:
    """Each term is the largest score of a chunk of keys, its weights' sum and its weighted mean."""

    top, total, mean = terms

    def combine(state: Sequence[Expr]) -> list[Expr]:
        largest = operation("maximum", state[0], top)
        old, new = (operation("exp", subtract(x, finite(largest))) for x in (state[0], top))
        weight = multiply(new, total)
        pairs = zip(state[1:], (weight, multiply(weight, mean)), strict=True)
        return [largest, *(add(multiply(kept, old), term) for kept, term in pairs)]

    def finish(state: Sequence[Expr]) -> Expr:
        return divide(state[2], select(both(padding), state[1], 1))

    return Reduction([NO, number(0), number(0)], combine, finish)
