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
        return _merged_softmax(*part.values, edges(tiled))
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
    conditions, factors = [], []

    def take(factor: Expr, axes: set[Expr | None]) -> None:
        if factor.op == "select" and factor.args[2] is number(0):
            conditions.append(factor.args[0])
            take(factor.args[1], axes)
        elif factor.op == "multiply" and (axes <= factor.free or not factors and factor is bare):
            for each in factor.args:
                take(each, axes)
        else:
            factors.append(factor)

    bare = value
    while bare.op == "select" and bare.args[2] is number(0):
        bare = bare.args[1]
    for row, column in (target, target[::-1]):
        conditions[:], factors[:] = [], []
        take(value, {row, column} - {None})
        is_right = [column in x.free if row is None else row not in x.free for x in factors]
        sides = []
        for side, (frame, other) in enumerate((((row, deep), column), ((deep, column), row))):
            own = [x for x, right in zip(factors, is_right, strict=True) if right == side]
            if not own or any(other in each.free for each in own):
                break
            holds = both([*(x for x in conditions if other not in x.free), *edges([deep])])
            whole = guarded(select(holds, reduce(multiply, own), 0), edges(frame))
            sides.append((whole, frame))
        if len(sides) == 2 and not any({row, column} <= each.free for each in conditions):
            return framed("matmul", *sides)
    return None


def _merged_softmax(top: Expr, total: Expr, mean: Expr, padding: list[Expr]) -> Reduction:
    """Each term is the largest score of a chunk of keys, its weights' sum and its weighted mean."""

    def combine(state: Sequence[Expr]) -> list[Expr]:
        largest = operation("maximum", state[0], top)
        old, new = (operation("exp", subtract(x, finite(largest))) for x in (state[0], top))
        weight = multiply(new, total)
        terms = zip(state[1:], (weight, multiply(weight, mean)), strict=True)
        return [largest, *(add(multiply(kept, old), term) for kept, term in terms)]

    def finish(state: Sequence[Expr]) -> Expr:
        return divide(state[2], select(both(padding), state[1], 1))

    return Reduction([NO, number(0), number(0)], combine, finish)
