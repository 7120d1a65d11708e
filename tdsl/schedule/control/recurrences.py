"""Keeping in a register what one trip writes and the next one reads, as `y[i - 1]` is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from tdsl.ir.expr.algebra import read, substitute_all, swap_all
from tdsl.ir.expr.expression import TRUE, ZERO, Expr
from tdsl.ir.stages.stage import Stage, accesses
from tdsl.ir.stages.steps import Let, Repeat, Step, transformed, walk, with_bodies
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.conflicts import Access, accesses_in, can_meet, varying_in


def carry_recurrences(steps: Iterable[Step], storage: Storage) -> Iterator[Step]:
    """A round trip through memory would add its latency to that of every trip."""
    for step in steps:
        is_sequential = isinstance(step, Repeat) and step.dependence is not None
        if is_sequential and not any(isinstance(each, Repeat) for each in walk(step.body)):
            yield from _carried(step, storage)
        else:
            yield with_bodies(step, lambda body: carry_recurrences(body, storage))


def _carried(loop: Repeat, storage: Storage) -> Iterator[Step]:
    counter, found = loop.counter, list(accesses_in(loop.body))
    varying = varying_in(loop.body)
    bound = {step.symbol for step in walk(loop.body) if isinstance(step, Let)}
    stages = [x for x in loop.body if isinstance(x, Stage) and not x.axes and not x.serial]
    held: dict[Expr, Expr] = {}
    updates = []
    for target in dict.fromkeys(each for stage in stages for each in stage.targets):
        if target.mask is not TRUE or accesses(target.indices) or not bound.isdisjoint(target.free):
            continue
        if target.buffer in storage.aliases:
            continue  # it may be other memory in the next trip
        previous = read(target.buffer, substitute_all(target.indices, {counter: counter - 1}))
        is_read = any(each.element is previous for each in found) and previous is not target
        writes = (x for x in found if x.is_write and x.element.buffer is target.buffer)
        if not is_read or any(can_meet(x, Access(previous, False), varying, None) for x in writes):
            continue
        held[previous] = storage.new_target(target.dtype, ())
        first = substitute_all(previous.indices, {counter: ZERO})
        # The first trip may never come, or may fail a check before it reads.
        yield Stage.map(
            held[previous], read(target.buffer, first, storage.holds(target.buffer, first))
        )
        updates.append(Stage.assignment(held[previous], target))
    body = transformed(loop.body, partial(swap_all, replacements=held)) if held else loop.body
    yield replace(loop, body=(*body, *updates))
