"""Laying out the frame of a call, and the one generated function that checks and fills it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

from tdsl.ir import dtypes
from tdsl.ir.dtypes import FLOAT64, INDEX
from tdsl.ir.expr.algebra import all_of, bitcast, cast, where
from tdsl.ir.expr.expression import ONE, Expr, axis, buffer, constant, postorder, symbol
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Constant, Graph
from tdsl.ir.loops.statements import (
    THREADS,
    Abort,
    Function,
    If,
    Launch,
    LoopProgram,
    Statement,
    Store,
)
from tdsl.runtime.calls.signature import ArrayLeaf, Leaf, NumberLeaf
from tdsl.runtime.cpu.native import tables
from tdsl.runtime.cpu.native.memory import LARGEST_BLOCK

SIZES_FUNCTION = "guards_and_sizes"
_FRAME = buffer("frame", INDEX)
_BITS = {each.bytes: each for each in dtypes.INTEGERS if each.kind == "u"}


@dataclass
class Layout:
    """Where everything is in the frame. It is plain data, so that the disk cache can hold it."""

    words: int = 0
    results: list[tuple[int, str, int]] = field(default_factory=list)  # slot, dtype, rank
    regions: list[tuple[int, int]] = field(default_factory=list)  # slot, slot of its bytes
    constants: list[tuple[int, int]] = field(default_factory=list)  # slot, which of the graph's
    packed: list[tuple[int, int, Sequence[int]]] = field(default_factory=list)  # and its Panels
    # The name of a function or the number of a check; the slots of its arguments; and those of
    # its units, work and scratch bytes.
    steps: list[tuple[str | int, list[int], int, int, int]] = field(default_factory=list)


def captured_arrays(graph: Graph) -> list[Constant]:
    return [node for node in graph.nodes if isinstance(node, Constant)]


def leaf_slots(leaf: Leaf) -> list[Expr | None]:
    """What each slot of a leaf has to hold, or None for anything."""
    if isinstance(leaf, ArrayLeaf):
        return [None, *leaf.shape, *leaf.strides]
    return [leaf.symbol] if isinstance(leaf, NumberLeaf) else []


def lay_out(
    leaves: Sequence[Leaf], traced: Graph, loops: LoopProgram, sizes: Sizes
) -> tuple[Layout, Function]:
    frame, layout = _Frame(), Layout()
    buffers = iter(loops.arguments)
    for leaf in leaves:
        if isinstance(leaf, ArrayLeaf):
            frame.slots[next(buffers)] = frame.words
        for expected in leaf_slots(leaf):
            frame.add_input(expected)

    for result in loops.results:
        item_bytes = result.buffer.dtype.bytes
        layout.results.append(
            (frame.reserve(result.buffer), result.buffer.dtype.numpy.name, len(result.shape))
        )
        size = reduce(operator.mul, result.shape, constant(item_bytes))
        for value in (size, *result.shape, *(stride * item_bytes for stride in result.strides)):
            frame.compute(value)
    for temporary in loops.temporaries:
        size_slot = frame.slot(_without_wrapping(temporary.bytes))
        layout.regions.append((frame.reserve(*temporary.buffers), size_slot))
    captured = {id(node.array): n for n, node in enumerate(captured_arrays(traced))}
    panels = dict(loops.packed)
    for name, data in loops.constants:
        place = frame.reserve(name), captured[id(data)]
        if name in panels:
            layout.packed.append((*place, panels[name]))
        else:
            layout.constants.append(place)

    checks = [(check.error, check.message) for check in traced.checks]
    for step in loops.steps:
        if isinstance(step, Abort):
            check, nothing = checks.index((step.error, step.message)), frame.slot(constant(0))
            layout.steps.append((check, [frame.slot(step.flag)], nothing, nothing, nothing))
        elif isinstance(step, Launch):
            units, work, scratch = map(frame.slot, (step.units, step.work, step.scratch_bytes))
            arguments = [frame.slot(each) for each in step.arguments]
            layout.steps.append((step.function.name, arguments, units, work, scratch))
    layout.words = frame.words
    return layout, frame.function(list(sizes.guards))


class _Frame:
    def __init__(self) -> None:
        self.words = tables.FIRST_LEAF_SLOT
        self.slots = {THREADS: tables.THREADS_SLOT}
        self._parameters = [_FRAME, THREADS, symbol("fits")]
        self._guards: list[Expr] = []
        self._stores: list[Statement] = [Store(_FRAME, constant(tables.FITS_SLOT), ONE)]

    def add_input(self, expected: Expr | None) -> None:
        """A symbol is defined by the first slot that holds it, and checked in any other."""
        given = symbol(f"slot.{self.words}")
        if expected is not None and expected.op == "symbol" and expected not in self.slots:
            given = expected
        elif expected is not None:
            self._guards.append(given.equals(expected))
        self._parameters.append(given)
        self.reserve(given)

    def reserve(self, *names: Expr) -> int:
        self.slots |= dict.fromkeys(names, self.words)
        self.words += 1
        return self.words - 1

    def compute(self, value: Expr) -> int:
        is_float = value.dtype.is_float
        word = cast(bitcast(value, _BITS[value.dtype.bytes]) if is_float else value, INDEX)
        self._stores.append(Store(_FRAME, constant(self.words), word))
        return self.reserve(value)

    def slot(self, value: Expr) -> int:
        return self.slots[value] if value in self.slots else self.compute(value)

    def function(self, guards: list[Expr]) -> Function:
        """A division is evaluated only once the guards before it, which protect it, have held."""
        groups, known = [self._guards], set[Expr]()
        for guard in guards:
            fresh = list(postorder([guard], known.__contains__))
            known.update(fresh)
            if any(e.op in ("floor_divide", "remainder") and e.args[1].free for e in fresh):
                groups.append([])
            groups[-1].append(guard)
        body = tuple(self._stores)
        for group in reversed(groups):
            body = (If(all_of(group), body),)
        return Function(SIZES_FUNCTION, tuple(self._parameters), axis("once", 1), (), body)


def _without_wrapping(size: Expr) -> Expr:
    """Broadcasts can make sizes beyond 64 bits, which must fail to allocate and not seem small."""
    rough: dict[Expr, Expr] = {}
    for expr in postorder([size]):
        parts = [rough[arg] for arg in expr.args]
        if expr.op == "sum":
            terms = map(operator.mul, parts, map(float, expr.value[1]))
            rough[expr] = reduce(operator.add, terms)
        elif expr.op in ("product", "maximum"):
            rough[expr] = reduce(operator.mul if expr.op == "product" else operator.add, parts)
        else:
            rough[expr] = cast(expr, FLOAT64)
    return where(rough[size] < float(LARGEST_BLOCK), size, LARGEST_BLOCK)
