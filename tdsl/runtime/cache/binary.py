"""The machine code of one variant: building it, and its form and key in the disk cache."""

from __future__ import annotations

import ctypes
import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tdsl.codegen.driver import DRIVER
from tdsl.codegen.host import host_processor
from tdsl.codegen.loader import load_object
from tdsl.codegen.machine import compile_object
from tdsl.ir.expr.expression import Expr, postorder
from tdsl.ir.expr.scalar_ops import ScalarFunction
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Check, Graph, Node, Region, Source, Update
from tdsl.ir.graph.regions import all_nodes
from tdsl.ir.records import record
from tdsl.pipeline import Compilation
from tdsl.runtime import disk
from tdsl.runtime.calls.signature import Leaf
from tdsl.runtime.frame import SIZES_FUNCTION, Layout, lay_out, leaf_slots
from tdsl.runtime.native import tables
from tdsl.schedule.context import Context

SIZE_CLASSES = 16  # how many binaries of one graph the disk holds
_KERNEL = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)
_MOST_ELEMENTS = 1 << 50


@record
class Binary:
    layout: Layout
    hints: dict[str, Any]  # the sizes that it was planned for, from which its IR can be made again
    host_code: bytes  # the guards and the driver
    kernels_code: bytes

    def to_bytes(self) -> bytes:
        header = json.dumps([vars(self.layout), self.hints, len(self.host_code)])
        return b"".join([header.encode(), b"\n", self.host_code, self.kernels_code])

    @staticmethod
    def from_bytes(contents: bytes) -> Binary:
        header, _, code = contents.partition(b"\n")
        layout, hints, split = json.loads(header)
        return Binary(Layout(**layout), hints, code[:split], code[split:])


class Guards:
    """The function that checks a binary's guards, loaded with its driver but not its kernels."""

    def __init__(self, binary: Binary, key: str) -> None:
        self.binary, self.key = binary, key  # its key in the disk cache
        self._code, self._words = load_object(binary.host_code), binary.layout.words
        self.address, self.driver = map(self._code.address, (SIZES_FUNCTION, DRIVER))

    def accept(self, leaves: Sequence[Leaf], sizes: Sizes) -> bool:
        """Whether the hints pass, which needs no arrays."""
        slots = (slot for leaf in leaves for slot in leaf_slots(leaf))
        words = [0 if slot is None else sizes.hint(slot) for slot in slots]
        return self.frame_for(words) is not None

    def frame_for(self, words: Sequence[int | float]) -> Any:
        """The frame that is computed from what the leaves put in it; None if a guard fails."""
        frame = (ctypes.c_int64 * self._words)(0, 1)
        frame[tables.FRAME_SLOT] = ctypes.addressof(frame)
        kinds = "".join(["d" if isinstance(each, float) else "q" for each in words])
        struct.pack_into(kinds, frame, 8 * tables.FIRST_LEAF_SLOT, *words)
        _KERNEL(self.address)(frame, 0, 1, 0)
        return frame if frame[tables.FITS_SLOT] else None


def build(
    leaves: Sequence[Leaf],
    compilation: Compilation,
    kernels: Callable[[Compilation], bytes],
    is_remote: bool,
) -> Binary:
    _check_sizes(*compilation.after("traced"))
    loops, context = compilation.after("loops")
    layout, text = lay_out(leaves, compilation.graph, loops, context.sizes, is_remote)
    return Binary(
        layout,
        {name.name: hint for name, hint in compilation.after("traced")[1].sizes.hints.items()},
        compile_object(text, host_processor(), optimize=False),
        kernels(compilation),
    )


def _check_sizes(graph: Graph, context: Context) -> None:
    """Broadcasting can describe tensors so large that 64-bit estimates of their cost overflow."""
    for shape in {node.shape for node in graph.nodes}:
        extents = tuple(map(context.sizes.hint, shape))
        if math.prod(extents) > _MOST_ELEMENTS:
            raise MemoryError(f"{graph.name} could not allocate a tensor of shape {extents}")


def stored(key: str) -> Iterator[Binary]:
    """The scheduler's guards are not in the key, so it may have a binary for each size class."""
    for number in range(SIZE_CLASSES):
        if (contents := disk.read(disk.key_of(key, str(number)))) is None:
            return
        yield Binary.from_bytes(contents)


def store(key: str, binary: Binary, number: int) -> None:
    disk.write(disk.key_of(key, str(min(number, SIZE_CLASSES - 1))), binary.to_bytes())


def key_of(leaves: Sequence[Leaf], graph: Graph, context: Context) -> str:
    """Covers all that the passes read but the hints, whose effects are guarded."""
    text = _KeyText()
    for node in all_nodes(graph.nodes):
        text.add(node, text.of_record(node))
    interface = graph.name, graph.results, graph.updates, graph.checks, graph.any_order
    slots = tuple(tuple(leaf_slots(leaf)) for leaf in leaves)
    rest = text.of((interface, slots, tuple(context.sizes.guards)))
    settings = {name: value for name, value in vars(context).items() if name != "sizes"}
    return disk.key_of("\n".join(text.lines), rest, repr(settings))


class _KeyText:
    """A line for each node and expression, which later ones refer to by number."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.numbers: dict[Node | Expr, int] = {}

    def add(self, item: Node | Expr, line: str) -> None:
        self.numbers[item] = len(self.lines)
        self.lines.append(line)

    def of(self, value: Any) -> str:
        if isinstance(value, Expr) and value not in self.numbers:
            for expr in postorder([value], self.numbers.__contains__):
                self.add(expr, f"{expr.op} {expr.dtype} {self.of((expr.args, expr.value))}")
        if isinstance(value, Expr | Node):
            return f"#{self.numbers[value]}"
        if isinstance(value, tuple):
            return f"({','.join(map(self.of, value))})"
        if isinstance(value, float):
            return np.float64(value).tobytes().hex()
        if isinstance(value, np.ndarray):  # captured arrays are data, and only one element folds
            return value.tobytes().hex() if value.size == 1 else "data"
        if isinstance(value, Source):  # moving a function does not change its code
            return value.function
        if isinstance(value, ScalarFunction):
            return repr((value, value.llvm))
        return self.of_record(value) if isinstance(value, Update | Check | Region) else repr(value)

    def of_record(self, record: Any) -> str:
        return type(record).__name__ + self.of(tuple(vars(record).values()))
