"""Which axes run through tiles: those that are linked, index by index, to the user's tensors'."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TypeAlias

from tdsl.ir.errors import ScheduleError
from tdsl.ir.expr.expression import Expr
from tdsl.tt_lang.steps import Launch, Step, refusal
from tdsl.tt_lang.tensors import Classes, Frame, Tensor, driver, within

Tiled: TypeAlias = dict[Step, frozenset[Expr]]


def moves_elements(step: Step) -> ScheduleError:
    what = "a move of elements within a tile, or from one tile to another"
    return refusal(what, step.stage.sources, "slice, join and reshape at multiples of 32")


class Links:
    """The axes of steps and of tensors, in classes that follow one another."""

    def __init__(self, launches: Sequence[Launch], tensors: Mapping[Expr, Tensor]) -> None:
        self.classes, self.tensors = Classes(), tensors
        self.owners: dict[tuple[Step, Expr], Hashable] = {}
        self.steps = [step for each in launches for step in each.steps]
        for each in launches:
            for step in each.steps:
                for along in step.axes:
                    self.owners[step, along] = each if along in each.choice.tile else step, along
        for step in self.steps:
            for access in step.stage.accesses:
                for place, position in enumerate(access.indices):
                    if (moving := driver(position)) is not None:
                        self.classes.join([(access.buffer, place), self.owners[step, moving]])
        self.given = {source: each for source, each in tensors.items() if each.is_given}
        self.stacked = {
            root for source, x in self.given.items() for root in self._roots(source, x.stacked)
        }

    def _roots(self, source: Expr, places: Collection[int | None]) -> list[Hashable]:
        shape = self.tensors[source].shape
        return [self.classes.find((source, k)) for k in places if k is not None and shape[k] > 1]

    def clashes(self) -> dict[Expr, list[int]]:
        """The axes of the user's tensors that are in tiles there, and stacked in another."""
        found = {
            source: [
                place
                for place in range(len(tensor.shape))[-2:]
                if self.stacked.intersection(self._roots(source, [place]))
            ]
            for source, tensor in self.given.items()
        }
        return {source: places for source, places in found.items() if places}

    def lay_out(self) -> Tiled:
        """Give each tensor its plane."""
        tensors, find = self.tensors, self.classes.find
        roots = {x for source, each in self.given.items() for x in self._roots(source, each.sides)}
        every = [self._roots(source, range(len(each.shape))) for source, each in tensors.items()]
        for own, tensor in zip(every, tensors.values(), strict=True):
            for root in reversed(own) if tensor.role == "constant" else ():
                has_room = all(sum(x == root or x in roots for x in each) < 3 for each in every)
                roots.update([root] if has_room and root not in self.stacked else ())
        tiled = {
            step: frozenset(each for each in step.axes if find(self.owners[step, each]) in roots)
            for step in self.steps
        }
        # A step that only fills a block has no say in how it lies.
        for step in sorted(self.steps, key=lambda each: not each.stage.reads):
            for access in step.stage.accesses:
                if (tensor := tensors[access.buffer]).plane is not None:
                    continue
                places = [k for k in range(len(tensor.shape)) if find((access.buffer, k)) in roots]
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
