"""Which axes run through tiles: those that are linked, index by index, to the user's tensors'."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence

from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr.expression import Expr
from tdsl.tt_lang.steps import Step, refusal
from tdsl.tt_lang.tensors import Classes, Frame, Tensor, driver, within

Tiled = dict[Step, frozenset[Expr]]


def moves_elements(step: Step) -> ScheduleError:
    return refusal(
        "this, since it moves elements between tiles or within one",
        step.stage.sources,
        "cut and join at multiples of 32, and reduce with keepdims=True",
    )


def lay_out(
    kernels: Sequence[tuple[Sequence[Step], Collection[Expr]]], tensors: Mapping[Expr, Tensor]
) -> Tiled:
    """Give each tensor its plane. A kernel is its steps and the axes that they have in common."""
    classes, owners = Classes(), {}
    for number, (own, common) in enumerate(kernels):
        owners |= {(x, a): (number if a in common else x, a) for x in own for a in x.axes}
    steps = [step for own, _ in kernels for step in own]
    for step in steps:
        for access in step.stage.accesses:
            for place, position in enumerate(access.indices):
                if (along := driver(position)) is not None:
                    classes.join([(access.buffer, place), owners[step, along]])
    given = [(source, x) for source, x in tensors.items() if x.is_given]
    roots = {classes.find((source, place)) for source, each in given for place in each.sides}

    def is_tiled(member: Hashable) -> bool:
        return classes.find(member) in roots

    tiled = {x: frozenset(a for a in x.axes if is_tiled(owners[x, a])) for x in steps}
    # A step that only fills a block has no say in how it lies.
    for step in sorted(steps, key=lambda each: not each.stage.reads):
        for access in step.stage.accesses:
            if (tensor := tensors[access.buffer]).plane is not None:
                continue
            places = [k for k in range(len(tensor.shape)) if is_tiled((access.buffer, k))]
            if len(places) > 2:
                raise moves_elements(step)
            down, across = (None, None, *places)[-2:]
            along = None if across is None else driver(access.indices[across])
            is_column = down is None and along is not None and along is widest(step, tensors)[0]
            tensor.plane = (across, None) if is_column else (down, across)
    return tiled


def widest(step: Step, tensors: Mapping[Expr, Tensor]) -> Frame:
    """The frame of the first access with the most axes, among those that are laid out."""
    laid = (each for each in step.stage.accesses if tensors[each.buffer].plane is not None)
    frames = [within(tensors[each.buffer].frame(each), step.axes) for each in laid]
    return min(frames, key=lambda frame: frame.count(None), default=(None, None))
