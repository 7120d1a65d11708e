"""The graph: immutable tensor SSA over six primitives, with loops and branches.

Expressions inside a node name its positions with `axes_of(shape)`, and the elements of its index
tensors with `operand(n)`. They and the extents may use dynamic symbols: the counter of a Loop
around the node, and the symbol of a Bind before it. An extent that does is never negative, may
turn out to be 0 or 1, and does not broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.dtypes import INDEX, DType
from tdsl.ir.expr.expression import ONE, TRUE, ZERO, Expr, axis, dynamic, symbol
from tdsl.ir.expr.scalar_ops import ScalarFunction
from tdsl.ir.records import record
from tdsl.ir.specs import Home, TensorSpec

Shape: TypeAlias = tuple[Expr, ...]

# Maps that give the node's dtype. "complex" joins two parts that have the node's shape.
CONVERSIONS = ("cast", "bitcast", "complex", "real", "imag")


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
    is_blank: bool = False  # whether scatters write all of it before any is read


@record(eq=False, kw_only=True)
class Map(Node):
    """A scalar operation on each element: a key of SCALAR_OPS, one of CONVERSIONS or a function.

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
    is_spare: bool = False  # whether nothing reads the fill, so that it need not be written


@record(eq=False, kw_only=True)
class Cut(Reindex):
    """A copy in memory. No kernel that reads it is fused with the one that writes it."""

    home: Home | None = None  # on a modeled device


@record(eq=False, kw_only=True)
class Reduce(Node):
    """Combine along `axes`, which are sorted and leave the shape.

    `combiner` is a key of COMBINERS. There is one input for each part of its state, and promotion
    casts the first to `compute`.
    """

    combiner: str
    axes: tuple[int, ...]
    compute: DType
    is_product: bool = False  # of matrices, which like BLAS's need not match a pairwise sum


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


@record(eq=False)
class Region:
    """The body of a loop, or one side of a branch. Its nodes run in order.

    They use earlier nodes of the regions around them directly, and nothing outside uses them or
    the symbols that they bind. Arguments and Constants are never in a region.
    """

    parameters: tuple[Carried, ...]
    nodes: tuple[Node, ...]  # starting with the parameters
    results: tuple[Node, ...]


@record(eq=False, kw_only=True)
class Carried(Node):
    """What a loop's variable or array holds at the start of a trip. `name` is for reports."""

    name: str = ""


@record(eq=False, kw_only=True)
class Loop(Node):
    """Run `body` with `counter` = 0, 1, ..., and give the values that it carries at the end.

    `counter` is `dynamic(name, 0, trips)`, and `range(a, b, c)` gives `a + c * counter`. There
    are no trips if `trips` <= 0, and if the counter has no limit only `going` ends the loop.
    `going` is the position of a carried 0-d bool that is tested before every trip: the condition
    of a `while`, or "no `break` yet".

    The body has a parameter, a result and an initial value for each carried tensor, all three of
    one shape and dtype. A result that is a chain of Scatters, loops and branches on its own
    parameter is an update in place. Make one with `make_loop`, which sets `inputs` to the initial
    values and then all that the body uses from outside. Its own shape and dtype mean nothing.
    """

    counter: Expr
    body: Region
    going: int | None = None

    @property
    def initial(self) -> tuple[Node, ...]:
        return self.inputs[: len(self.body.parameters)]


@record(eq=False, kw_only=True)
class Branch(Node):
    """Run one region, as the 0-d bool `inputs[0]` says, and give its results.

    The regions have no parameters, and their results agree in shape and dtype. Make one with
    `make_branch`, which adds what they use from outside to `inputs`.
    """

    if_true: Region
    if_false: Region


@record
class RowLoop:
    """How compiled code makes a call without Python, by a library's loop over a batch of rows.

    The call's first input holds addresses, and the arrays are the next `operands` and the values.
    """

    kind: str  # whose C signature the loop has: a generalized "ufunc", "sort" or "argsort"
    operands: int
    batch_rank: int  # the first axes of an array that are not in its core, if it has any
    cores: tuple[tuple[int, ...], ...]  # of each array, the axes within one row
    sizes: tuple[tuple[int, int], ...]  # the array and the axis of each size that the loop is told
    at_once: int = 1  # rows that it does better to have together
    failure: tuple[type[Exception], str] | None = None  # what its flag for "invalid" means

    def needs_dense(self, position: int, rank: int) -> bool:
        """Whether an input's last axis must be contiguous, as the parts of a complex one must."""
        if not 0 < position <= self.operands:
            return False
        return self.kind != "ufunc" or rank > self.batch_rank + len(self.cores[position - 1])


@record(eq=False)
class Callee:
    """A Python function that takes an array for each input, and gives one for each value."""

    name: str
    function: Callable[..., Sequence[Any]] = field(repr=False)
    options: str = ""  # whatever else tells it from another of its name
    has_effects: bool = False  # it is called even if nothing uses its values, if only to raise
    is_trusted: bool = False  # it neither changes its inputs nor keeps them
    takes_out: bool = False  # it may be given `out=`, an array to put its one value in
    rows: RowLoop | None = None


@record(eq=False, kw_only=True)
class Call(Node):
    """Leave the compiled code, in program order. Its own shape and dtype mean nothing."""

    callee: Callee


@record(eq=False, kw_only=True)
class Output(Node):
    """One of the values of the Loop, Branch or Call `inputs[0]`, which nothing else uses."""

    position: int


@record(eq=False, kw_only=True)
class Bind(Node):
    """Set a dynamic symbol, whose name is unique, to the 0-d int64 `inputs[0]`.

    The value must lie in the symbol's range. Index arithmetic is assumed not to overflow, so
    clamp or Assert an unknown value before adding to it. No node has this one as an input.
    """

    symbol: Expr


@record(eq=False, kw_only=True)
class Assert(Node):
    """Raise `error(message)` here if the 0-d bool `inputs[0]` is true.

    Later nodes may rely on it, so an index that it checks needs no clamp. Unlike a Check it may be
    in a region, and arguments may have been written by then. No node has this one as an input.
    """

    error: type[Exception]
    message: str


@record(eq=False, kw_only=True)
class Stack(Node):
    """Room for the items that a loop appends to a list, when nothing bounds their number.

    Its first extent is ENDLESS, and its rows are unspecified until written. A loop carries it
    with a count, and an append is a Scatter to row `count`; another list's rows may be scattered
    to its first ones. It has no other use than to be carried, to be the base of such Scatters and
    to be read by a Reindex, and once it is written its earlier value is not used again. A list with
    a known most length is an ordinary tensor.
    """


def foreign_name(node: Node) -> str | None:
    """What the node calls, if that is not the compiler's own code."""
    if isinstance(node, Map) and isinstance(node.op, ScalarFunction) and node.op.is_foreign:
        return node.op.name
    return node.callee.name if isinstance(node, Call) else None


ENDLESS = dynamic("endless", lowest=1)


@record
class Check:
    """The call raises `error(message)`, before any write to an argument, if `failed` is true."""

    failed: Node  # a 0-d bool
    error: type[Exception]
    message: str


@record
class Update:
    """The caller's array ends up holding `value`, a chain of Scatters that starts at it.

    What a loop or a branch makes of the array is scattered over the whole of it, at no cost.
    """

    argument: Argument
    value: Node


@record(eq=False)
class Graph:
    """`nodes` are in the order that the program made them, each after its inputs.

    An extent that is 0 or 1 is that constant wherever the meaning depends on it (broadcasting),
    unless it is dynamic.
    """

    name: str
    arguments: tuple[Argument, ...]
    nodes: tuple[Node, ...]  # starting with the arguments
    results: tuple[Node, ...]
    updates: tuple[Update, ...] = ()
    checks: tuple[Check, ...] = ()
    # Positions of results that may lie in memory as their operands do. Others are row-major.
    any_order: tuple[int, ...] = ()
