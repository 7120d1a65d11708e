"""The graph: immutable tensor SSA over six primitives.

Expressions inside a node name its positions with `axes_of(shape)`, and the elements of its index
tensors with `operand(n)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.dtypes import INDEX, DType
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, axis, symbol
from tdsl.ir.expr.scalar_ops import ScalarFunction
from tdsl.ir.records import record
from tdsl.ir.specs import TensorSpec

Shape: TypeAlias = tuple[Expr, ...]


def axes_of(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """The position along each axis; where the extent is 1 that is simply 0."""
    return tuple(ZERO if n is ONE else axis(f"i{k}", n) for k, n in enumerate(shape))


def operand(number: int) -> Expr:
    """The element of a node's index tensor, counting from 0, at the current position."""
    return symbol(f"${number}", INDEX)


@record
class Source:
    """Where the user wrote something, and the library function that they called there."""

    file: str
    line: int
    function: str = ""

    @property
    def place(self) -> str:
        """Such as `model.py:12`. A notebook's cell is a file with a meaningless name."""
        folder, name = ["", *self.file.replace("\\", "/").split("/")][-2:]
        return f"{'cell' if folder.startswith('ipykernel_') else name}:{self.line}"


@record(eq=False, kw_only=True)
class Node:
    shape: Shape
    dtype: DType
    inputs: tuple[Node, ...] = ()
    source: Source | None = None


@record(eq=False, kw_only=True)
class Argument(Node):
    """An array that the caller passes. Strides count elements."""

    name: str
    strides: tuple[Expr, ...]
    stored: TensorSpec | None = None  # if it is a device's pages, which have no real strides


@record(eq=False, kw_only=True)
class Constant(Node):
    """A captured array: C-contiguous, aligned and in native byte order."""

    array: np.ndarray[Any, Any]


@record(eq=False, kw_only=True)
class Iota(Node):
    """A function of position and symbols alone: literals, Python numbers, `arange`, masks."""

    value: Expr


@record(eq=False, kw_only=True)
class Map(Node):
    """A scalar operation on each element: a key of SCALAR_OPS, "cast", "bitcast" or a function.

    As traced, the inputs broadcast and have any dtype. Promotion casts them to `compute`, and the
    operation's result to `dtype`; legalization gives them the node's shape.
    """

    op: str | ScalarFunction
    compute: tuple[DType, ...]


@record(eq=False, kw_only=True)
class Reindex(Node):
    """`inputs[0][indices] if mask else fill`. Further inputs are int64 index tensors.

    Index tensors broadcast to the node's shape. Wherever the mask holds the indices are in range,
    so those that come from data are clamped here and reported by a Check.
    """

    name: str  # for printing only: "broadcast", "reshape", "slice", ...
    indices: tuple[Expr, ...]
    mask: Expr = TRUE
    fill: Expr | None = None  # needed if there is a mask


@record(eq=False, kw_only=True)
class Reduce(Node):
    """Combine along `axes`, which are sorted and leave the shape.

    `combiner` is a key of COMBINERS. There is one input for each part of its state, and promotion
    casts the first to `compute`.
    """

    combiner: str
    axes: tuple[int, ...]
    compute: DType


@record(eq=False, kw_only=True)
class Scan(Node):
    """The running, inclusive combination along `axis`, with a combiner of one part."""

    combiner: str
    axis: int
    compute: DType


@record(eq=False, kw_only=True)
class Scatter(Node):
    """`inputs[0]`, with each element of `inputs[1]` put at `indices` where `mask` holds.

    The expressions are over the axes of `inputs[1]`, which has the node's dtype. Further inputs are
    int64 index tensors that broadcast to its shape, used as in Reindex. Where positions repeat,
    the last in row-major order wins, unless a `combiner` joins each to what is there. Without
    index tensors or a combiner, positions do not repeat.
    """

    indices: tuple[Expr, ...]
    mask: Expr = TRUE
    combiner: str | None = None


@record(eq=False, kw_only=True)
class Matmul(Node):
    """`[..., m, k] @ [..., k, n]` with batches that broadcast. Expanded before staging."""

    compute: DType


@record
class Check:
    """The call raises `error(message)`, before any write to an argument, if `failed` is true."""

    failed: Node  # a 0-d bool
    error: type[Exception]
    message: str


@record
class Update:
    """The caller's array ends up holding `value`, a chain of Scatters that starts at it."""

    argument: Argument
    value: Node


@record(eq=False)
class Graph:
    """`nodes` are in the order that the program made them, each after its inputs.

    An extent that is 0 or 1 is that constant wherever the meaning depends on it (broadcasting).
    """

    name: str
    arguments: tuple[Argument, ...]
    nodes: tuple[Node, ...]  # starting with the arguments
    results: tuple[Node, ...]
    updates: tuple[Update, ...] = ()
    checks: tuple[Check, ...] = ()
    # Positions of results that may lie in memory as their operands do. Others are row-major.
    any_order: tuple[int, ...] = ()
