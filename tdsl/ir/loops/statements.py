"""Loops: the last level before LLVM. No scheduling decision is left in them.

Vectors are explicit: an expression that depends on `lane(8)` is 8 wide. Expressions are pure and
are evaluated at the statement that uses them, against the variables and memory of that moment.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tdsl.ir.expr.expression import TRUE, ZERO, Expr, axis, symbol
from tdsl.ir.records import record

# The launcher binds this to the size of the pool. It may size tiles but never changes a result.
THREADS = symbol("threads", lowest=1)

# On a GPU, each thread of a block runs the whole body for the block's unit, in warps of 32.
BLOCK, WARP = 256, 32
THREAD = axis("thread", BLOCK)


@record
class For:
    """`for position in range(start, stop, step)`, which may run no times."""

    position: Expr  # an axis
    stop: Expr
    body: tuple[Statement, ...]
    start: Expr = ZERO
    step: int = 1


@record
class If:
    condition: Expr  # one lane wide
    body: tuple[Statement, ...]


@record
class Assign:
    """Set variables, all at once. The first assignment to one dominates all its uses."""

    variables: tuple[Expr, ...]
    values: tuple[Expr, ...]


@record
class Store:
    """Write the lanes where `mask` holds; of lanes with one offset, the last wins."""

    buffer: Expr
    offset: Expr  # in elements
    value: Expr
    mask: Expr = TRUE


@record
class Prefetch:
    """A hint that the element will soon be needed. Any offset is safe."""

    buffer: Expr
    offset: Expr
    level: int = 1  # of the cache


@record
class Comment:
    text: str


@record
class Barrier:
    """Wait for all the threads of the block, and see what they have stored."""


@record
class Exchange:
    """Set variables to what others hold in thread `source % WARP` of the warp. All take part."""

    variables: tuple[Expr, ...]
    values: tuple[Expr, ...]  # variables too
    source: Expr


@record
class Tile:
    """`length` rows or columns of 16 terms each, of 16-bit floats in a local buffer."""

    buffer: Expr
    offset: Expr
    length: int  # a multiple of 16
    pitch: int  # between lines in memory, each of which starts on 16 bytes
    along_terms: bool  # whether a line holds the terms of one row or column


@record
class MultiplyTiles:
    """A warp adds the product of two tiles to float32 sums that its threads hold between them.

    There is a variable of two lanes for each 8 by 8 block of the product, in row-major order.
    Thread `t` of the warp has row `t // 4` of each block, from column `t % 4 * 2`.
    """

    variables: tuple[Expr, ...]
    left: Tile
    right: Tile


Statement: TypeAlias = (
    For | If | Assign | Store | Prefetch | Comment | Barrier | Exchange | MultiplyTiles
)


@record
class Local:
    """A buffer in the core's scratch, `offset` bytes from its start and aligned to 64."""

    buffer: Expr
    offset: Expr


@record
class Function:
    """`body` does one unit of work, and units may run in any order on any thread.

    It is compiled to `void name(ptr arguments, i64 first, i64 stop, ptr scratch)`, which runs the
    units from `first` up to `stop`. Each parameter (a symbol or a global buffer) has one 8-byte
    slot in `arguments`, with a narrower value in the slot's first bytes. Distinct buffers overlap
    only if neither is written.
    """

    name: str
    parameters: tuple[Expr, ...]
    unit: Expr  # an axis
    locals: tuple[Local, ...]
    body: tuple[Statement, ...]


@record
class Launch:
    """A run of a function. The expressions are over the program's symbols and buffers."""

    function: Function
    arguments: tuple[Expr, ...]
    units: Expr
    scratch_bytes: Expr  # for each thread, aligned to 64
    work: Expr  # an estimate in processor cycles, to tell whether threads would pay


@record
class Abort:
    """Stop the call and raise `error(message)` if the one bool in `flag` is set."""

    flag: Expr
    error: type[Exception]
    message: str


@record
class Result:
    """An array that the call allocates and returns: dense, with its axes in any order."""

    buffer: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]


@record
class Temporary:
    """Memory for the length of a call, aligned to 64, that buffers use one after another."""

    buffers: tuple[Expr, ...]
    bytes: Expr


class Panels(NamedTuple):
    """How a matrix within a constant is rearranged, once, to [columns / width, rows, width]."""

    start: int
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    width: int


@record(eq=False)
class LoopProgram:
    name: str
    arguments: tuple[Expr, ...]  # a buffer for each argument of the graph, at its element 0, 0, ...
    constants: tuple[tuple[Expr, np.ndarray[Any, Any]], ...]
    results: tuple[Result, ...]
    temporaries: tuple[Temporary, ...]
    steps: tuple[Launch | Abort, ...]
    packed: tuple[tuple[Expr, Panels], ...] = ()  # which of the constants are rearranged

    @property
    def functions(self) -> tuple[Function, ...]:
        """Each once; identical kernels share one."""
        launched = (step.function for step in self.steps if isinstance(step, Launch))
        return tuple({function.name: function for function in launched}.values())
