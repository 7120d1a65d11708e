"""Laying out the frame of a call, and the host's code for it: the guards, and the driver."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tdsl.codegen.builder import linker_name
from tdsl.codegen.driver import emit_driver, result_words
from tdsl.codegen.functions import function_module
from tdsl.codegen.host import host_processor
from tdsl.codegen.services import numbered
from tdsl.ir.dtypes import INDEX, complex_of
from tdsl.ir.expr.algebra import all_of
from tdsl.ir.expr.expression import ONE, ZERO, Expr, axis, buffer, constant, postorder, symbol
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Constant, Graph
from tdsl.ir.loops.statements import (
    THREADS,
    Function,
    If,
    LoopProgram,
    Statement,
    Store,
)
from tdsl.ir.loops.walk import defined_by
from tdsl.runtime.calls.signature import ArrayLeaf, Leaf, NumberLeaf
from tdsl.runtime.native import tables

SIZES_FUNCTION = "guards_and_sizes"
_FRAME = buffer("frame", INDEX)


@dataclass
class Layout:
    """Where everything is in the frame. It is plain data, so that the disk cache can hold it."""

    words: int = 0
    # The slot, dtype and rank of each result, and whether it is the driver that sizes it.
    results: list[tuple[int, str, int, bool]] = field(default_factory=list)
    # The name of each kernel, the number of its parameters, and whether it may fail.
    kernels: list[tuple[str, int, bool]] = field(default_factory=list)
    # Which of the graph's captured arrays each constant is, and its Panels if it is packed.
    constants: list[tuple[int, Sequence[int] | None]] = field(default_factory=list)
    owned: Sequence[int] = (0, 0)  # the range of slots that hold what the driver has allocated
    may_fail: bool = False


def captured_arrays(graph: Graph) -> list[Constant]:
    return [node for node in graph.nodes if isinstance(node, Constant)]


def leaf_slots(leaf: Leaf) -> list[Expr | None]:
    """What each slot of a leaf has to hold, or None for anything."""
    if isinstance(leaf, ArrayLeaf):
        return [None, *leaf.shape, *leaf.strides]
    return [leaf.symbol] if isinstance(leaf, NumberLeaf) else []


def lay_out(
    leaves: Sequence[Leaf], traced: Graph, loops: LoopProgram, sizes: Sizes, is_remote: bool
) -> tuple[Layout, str]:
    """The layout, and LLVM text that defines the sizes function and the driver."""
    frame, layout = _Frame(), Layout()
    buffers = iter(loops.arguments)
    for leaf in leaves:
        if isinstance(leaf, ArrayLeaf):
            frame.slots[next(buffers)] = frame.words
        for expected in leaf_slots(leaf):
            frame.add_input(expected)

    defined = defined_by(loops.steps)
    paired = {k for k, node in enumerate(traced.results) if node.dtype.is_complex}
    results = [replace(each, is_complex=k in paired) for k, each in enumerate(loops.results)]
    loops = replace(loops, results=tuple(results))
    for result in loops.results:
        name, is_late = result.buffer, result.buffer in defined
        dtype = complex_of(name.dtype) if result.is_complex else name.dtype
        frame.slots[name] = frame.words
        layout.results.append((frame.words, dtype.numpy.name, result.rank, is_late))
        frame.words += 1
        for value in result_words(result):
            frame.compute(ZERO if is_late else value)
    captured = {id(node.array): n for n, node in enumerate(captured_arrays(traced))}
    panels = dict(loops.packed)
    layout.constants = [(captured[id(data)], panels.get(name)) for name, data in loops.constants]
    *kernels, steps = (bool(numbered([body])) for body in loops.bodies)
    pairs = zip(loops.functions, kernels, strict=True)
    layout.kernels = [(linker_name(f.name), len(f.parameters), may_fail) for f, may_fail in pairs]
    layout.may_fail = steps or any(kernels)

    module = function_module([frame.function(list(sizes.guards))], host_processor())
    owned, layout.words = emit_driver(module, loops, frame.slots, frame.words, is_remote)
    layout.owned = owned.start, owned.stop
    return layout, module.text()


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
        self.slots[given] = self.words
        self.words += 1

    def compute(self, value: Expr) -> None:
        self._stores.append(Store(_FRAME, constant(self.words), value))
        self.words += 1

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
