"""Loops: the last level before LLVM. No scheduling decision is left in them.

Vectors are explicit: an expression that depends on `lane(8)` is 8 wide. Expressions are pure and
are evaluated at the statement that uses them, against the variables and memory of that moment.

A program is its kernels, each a `Function`, and a driver that launches them. Both are made of the
same statements, but the driver has no vectors, and only it may launch, allocate and call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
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
    """`for position in range(start, stop, step)`, which may run no times.

    The position is an axis, or a symbol in a loop that the user wrote. Ctrl-C can stop the latter,
    and no load is moved out of it.
    """

    position: Expr
    stop: Expr
    body: tuple[Statement, ...]
    start: Expr = ZERO
    step: int = 1


@record
class While:
    """The condition is evaluated before each turn. This too counts as a loop of the user's."""

    condition: Expr
    body: tuple[Statement, ...]


@record
class Break:
    """Leave the innermost loop."""


@record
class If:
    condition: Expr  # one lane wide
    body: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()


@record
class Fail:
    """End the call with `error(message)`, or with `message.format(*values)` if there are values.

    Where several units of a kernel fail, the lowest is reported; on a GPU, any one.
    """

    error: type[Exception]
    message: str
    values: tuple[Expr, ...] = ()  # at most three integers


@record
class Poll:
    """Return if the call has been interrupted. The code generator adds these itself."""


@record
class Assign:
    """Set names, all at once. A name lasts to the end of the block that first assigns it.

    A variable may be set again, and a symbol may not. In the driver, a buffer may be made to stand
    for the memory of another; those that are allocated may only trade places among themselves.
    """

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
class Foreign:
    """Call a C function of this process by its address, from a kernel.

    An argument is a word, or a tuple of words that is passed as an array. A word is an index, or
    a load, which stands for its element's address. The function may write those buffers.
    """

    function: Expr
    arguments: tuple[Expr | tuple[Expr, ...], ...]
    status: Expr | None = None  # a variable for the int32 that it returns

    @property
    def words(self) -> list[Expr]:
        return [x for each in self.arguments for x in (each if isinstance(each, tuple) else [each])]


@record
class Move:
    """On a modeled device, the copying of one block of a tensor to a core's L1, or from it.

    A "read" or a "write" reaches `memory`. A "multicast" comes from the L1 of the core that has
    just read the block, and a "gather" from a halo in the core's own.
    """

    kind: str
    tensor: str
    memory: str
    body: tuple[Statement, ...]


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
    optimize: bool = False  # whether LLVM's scalar passes run on it, as pays for sequential code
    polls: bool = False  # whether Ctrl-C can stop its outer loops, and not only the user's


@record
class Launch:
    """A run of a function. With no units it does nothing."""

    function: Function
    arguments: tuple[Expr, ...]
    units: Expr
    scratch_bytes: Expr  # for each thread, aligned to 64
    work: Expr  # an estimate in processor cycles, to tell whether threads would pay
    is_kernel: bool = True  # one of the plan's, and not the rows of a library call


@record
class Allocate:
    """Give a buffer at least `bytes`, aligned to 64, until it is allocated again or the call ends.

    Memory that is large enough is used again, and memory that has to grow is at least doubled.
    """

    buffer: Expr
    bytes: Expr
    keeps: bool = False  # whether its contents survive


@record
class View:
    buffer: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # in elements
    start: Expr = ZERO

    @property
    def words(self) -> tuple[Expr, ...]:
        return self.buffer, self.start, *self.shape, *self.strides


@record(eq=False)
class Call:
    """Call Python with a number or a new array for each argument, and store what it returns."""

    function: Callable[..., Iterable[Any]]  # gives an array for each of `results`
    arguments: tuple[Expr | View, ...]
    results: tuple[View, ...]
    name: str = "a call"
    borrows: bool = False  # whether the arrays may be the program's own memory instead
    takes_out: bool = False  # whether it may be lent its one result too, as `out=`


Statement: TypeAlias = (
    (For | While | Break | If | Fail | Poll | Assign | Store | Prefetch | Foreign | Comment)
    | (Barrier | Exchange | MultiplyTiles | Move)
    | (Launch | Allocate | Call)
)


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    for statement in body:
        yield statement
        if isinstance(statement, For | While | Move):
            yield from walk(statement.body)
        elif isinstance(statement, If):
            yield from walk(statement.body + statement.otherwise)


@record
class Result(View):
    """An array that the call returns: dense, with its axes in any order.

    The call allocates it before the driver runs, unless the driver allocates or assigns its buffer.
    Then its shape is evaluated after the last step, and may use the names that the driver defines.
    """

    is_complex: bool = False  # then its last axis holds the two parts, and the caller sees none

    @property
    def rank(self) -> int:
        return len(self.shape) - self.is_complex


@record
class Temporary:
    """Memory for the length of a call, aligned to 64, that buffers use one after another."""

    buffers: tuple[Expr, ...]
    bytes: Expr


class Panels(NamedTuple):
    """How a matrix within a constant is rearranged, once.

    It becomes [columns / width, rows / group, width, group], or with no width its columns' sums.
    """

    start: int
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    width: int = 0
    group: int = 1


@record(eq=False)
class LoopProgram:
    name: str
    arguments: tuple[Expr, ...]  # a buffer for each argument of the graph, at its element 0, 0, ...
    constants: tuple[tuple[Expr, np.ndarray[Any, Any]], ...]
    results: tuple[Result, ...]
    temporaries: tuple[Temporary, ...]
    steps: tuple[Statement, ...]  # the driver
    packed: tuple[tuple[Expr, Panels], ...] = ()  # which of the constants are rearranged

    @cached_property
    def functions(self) -> tuple[Function, ...]:
        """Each once; identical kernels share one."""
        launched = (step.function for step in walk(self.steps) if isinstance(step, Launch))
        return tuple({function.name: function for function in launched}.values())

    @property
    def bodies(self) -> list[tuple[Statement, ...]]:
        """Of the functions, and then of the driver."""
        return [*(function.body for function in self.functions), self.steps]
