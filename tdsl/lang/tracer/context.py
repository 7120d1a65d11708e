"""The trace that is being recorded on this thread, and where the user's code stands."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tdsl.ir.dtypes import BOOL, FLOAT32, FLOAT64
from tdsl.ir.errors import DTypeError, Error, ShapeError, TraceError
from tdsl.ir.expr.expression import Expr
from tdsl.ir.expr.sizes import Sizes, Undecided
from tdsl.ir.graph.nodes import Assert, Check, Constant, Graph, Node, Source
from tdsl.lang.tracer.scopes import Scope

if TYPE_CHECKING:
    from tdsl.passes.transforms.builder import Builder

AnyNode = TypeVar("AnyNode", bound=Node)

MOST_AXES = 64  # as in NumPy
MOST_NODES = 100_000  # which would take minutes to compile

_WARNED: dict[Any, Any] = {}
_LIBRARIES = (
    f"{Path(__file__).parents[2]}{os.sep}",
    f"{Path(np.__file__).parent}{os.sep}",
    contextlib.__file__,
)


class AxisError(ShapeError, np.exceptions.AxisError):
    """An axis that the array does not have."""

    __str__ = Exception.__str__


class Unsupported(Error):
    """A refusal that is not a TraceError."""


class UnsupportedDType(Unsupported, DTypeError):
    """A dtype or a kind of array that NumPy has and tdsl does not."""


class RangeError(DTypeError, OverflowError):
    """A Python integer that the dtype cannot hold."""


class DomainError(Error, ValueError):
    """A value that the operation does not accept."""


class TooLong(TraceError):
    """The trace has more nodes than could be compiled."""


class Trace:
    def __init__(self, sizes: Sizes, promotion: str) -> None:
        self.sizes = sizes
        self.promotion = promotion
        self.has_selections = False  # whether any tensor is an `x[mask]`
        self.default_float = FLOAT32 if promotion == "torch" else FLOAT64  # a front end may set it
        self.scope = Scope(None, 0, is_region=True)  # where nodes go now
        self.nodes = self.scope.nodes  # those outside every region
        self.emitted = self.scopes = 0  # counts, of discarded ones too
        self.origins: dict[str, Any] = {}  # of the dynamic symbols, by name
        self.needed: Any = None  # the node or expression whose value Python last asked for in vain
        self.unrolled: Collection[Source] | None = ()  # loops to run as Python; None for all
        self.could_unroll: set[Source] = set()  # loops that were compiled but need not have been
        self.copies_of_code = 1  # that the short loops around this point make
        self.passes: list[Any] = []  # over the bodies of the compiled loops around this point
        self.overflow_checks: list[Node] = []
        self.copies: list[Any] = []  # containers that regions copied, with their items and where
        self.rebuilt: dict[int, tuple[Any, Source]] = {}  # all that regions made anew, by id
        self.read_contents: Callable[[Any], Any] | None = None  # of captured arrays, under guards
        self.catching = 0  # how many of the user's `try` statements are open
        self.defers_comparisons = False  # they give symbolic bools, and no guards
        self.is_describing = False  # text is for a person, so an unknown value needs no digits
        self.placeholders: set[str] = set()  # what tensors gave when asked for their text
        sizes.facts = self.scope.facts
        self.checks: list[Check] = []
        self.source: Source | None = None  # set while a library function runs
        self.origin: Source | None = None  # the user's line, if a front end knows it better
        self.interpret: Callable[..., Any] | None = None  # set by index notation, to see each call
        self.constants: dict[Any, Any] = {}  # by where the captured array lies
        self.synonyms: dict[Expr, Expr] = {}  # extents, such as 4 * (n // 4), that equal a symbol
        self.builder: Builder | None = None  # made by the first `grad` or `vmap`
        self.derive: Callable[..., Any] | None = None  # applies a library function's own rule
        self.intercept: Callable[..., Any] | None = None  # takes the calls on mixed scalars
        self.finish: Callable[[Graph], Graph] = lambda graph: graph  # removes their markers
        self.outside: Any = None  # what `lang.state` keeps for the trace
        self.known_roots: Any = weakref.WeakValueDictionary()  # by the id of the NumPy array
        self.refusals: list[Error] = []  # which the function must not get away with catching

    def is_modeled(self) -> bool:
        """Whether the target can neither call a library nor take a shape from data."""
        return self.outside is not None and self.outside.inputs.executor() == "tiled"

    def is_on_host(self) -> bool:
        """Whether its kernels can call this process's own code."""
        return self.outside is None or bool(self.outside.inputs.executor() == "cpu")

    @contextmanager
    def promoting(self, promotion: str) -> Iterator[None]:
        """Follow another library's rules for dtypes for a while."""
        before = self.promotion, self.default_float
        if promotion != self.promotion:
            self.promotion = promotion
            self.default_float = FLOAT32 if promotion == "torch" else FLOAT64
        try:
            yield
        finally:
            self.promotion, self.default_float = before

    def must_unroll(self, loop: Source) -> bool:
        return self.unrolled is None or loop in self.unrolled

    def raise_swallowed(self, first: int = 0) -> None:
        """Whatever the user's code did after it caught a refusal is not the answer."""
        for error in self.refusals[first:]:
            # A traceback ends at the frame that caught it.
            if error.__traceback__ and is_traced(error.__traceback__.tb_frame):
                raise error

    def forget_refusals(self, first: int) -> None:
        """Those of a part of the trace that has been undone."""
        self.needed = None
        del self.refusals[first:]


class _Active(threading.local):
    trace: Trace | None = None


active = _Active()


def current() -> Trace:
    if active.trace is None:
        raise TraceError("a traced value was used after its op finished; return it from the op")
    return active.trace


def is_differentiating() -> bool:
    """Whether what is traced now will be differentiated."""
    builder = active.trace and active.trace.builder
    return bool(builder and builder.order)


def is_user_code(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


def is_traced(frame: FrameType) -> bool:
    """Whether it runs the trace's copy of a user's function, which has builtins of its own."""
    return type(frame.f_builtins) is not dict


def user_source(function: str = "") -> Source:
    """The user's own line, or failing that the nearest one outside tdsl and NumPy."""
    if origin := active.trace and active.trace.origin:
        return Source(origin.file, origin.line, function)
    frame: Any = sys._getframe(1)
    while frame.f_back is not None and not is_user_code(frame):
        frame = frame.f_back
    nearest = frame
    while frame is not None and not (is_traced(frame) and is_user_code(frame)):
        frame = frame.f_back
    frame = frame or nearest
    return Source(frame.f_code.co_filename, frame.f_lineno, function)


def located(error: Error, source: Source | None = None) -> Error:
    """`error`, with the operation and the user's line added to its message once."""
    if not hasattr(error, "source"):
        source = source or user_source()
        prefix = f"{source.function}: " if source.function else ""
        error.args = (f'{prefix}{error}\n  File "{source.file}", line {source.line}',)
        vars(error)["source"] = source
        if active.trace is not None and is_refusal(error):
            active.trace.refusals.append(error)
    return error


def is_refusal(error: BaseException) -> bool:
    """Whether it is about what tdsl cannot do, where NumPy would have given an answer."""
    return isinstance(error, TraceError | Unsupported)


def warn(warning: Warning) -> None:
    place = user_source()
    warnings.warn_explicit(warning, type(warning), place.file, place.line, registry=_WARNED)


@contextmanager
def outermost() -> Iterator[None]:
    """For what exists before the function runs, wherever the function first comes upon it."""
    trace = current()
    inner, (*_, trace.scope) = trace.scope, trace.scope.outwards()
    try:
        yield
    finally:
        trace.scope = inner


def emit(kind: type[AnyNode], **fields: Any) -> AnyNode:
    """Add a node to the graph."""
    trace = current()
    node = kind(source=trace.source or user_source(), **fields)
    if len(node.shape) > MOST_AXES:
        raise AxisError(f"an array has at most {MOST_AXES} axes, and this has {len(node.shape)}")
    if len(trace.scope.nodes) >= MOST_NODES:
        raise TooLong(
            f"the op has grown past {MOST_NODES:,} operations, because a loop is unrolled. Move it "
            "outside the op, or make it run over a range or an array"
        )
    (trace.nodes if kind is Constant else trace.scope.nodes).append(node)
    trace.emitted += 1
    return node


def add_check(failed: Node, error: type[Error], message: str) -> None:
    """Make the compiled call raise if the 0-d bool `failed` turns out true."""
    trace = current()
    if trace.scope.parent is None:
        trace.checks.append(Check(failed, error, failure_message(message)))
    else:
        text = failure_message(message)
        emit(Assert, shape=(), dtype=BOOL, inputs=(failed,), error=error, message=text)


def failure_message(message: str) -> str:
    """What the compiled call will say, with the user's line."""
    trace = current()
    if trace.catching:
        message += " (this is found as the compiled op runs, so `except` inside it cannot catch it)"
    return str(located(Error(message), trace.source))


def needs_value(of: Node | Expr | Source, message: str) -> Error:
    """The error for a value that Python wants now. Unrolling a loop may yet provide it."""
    trace = current()
    trace.needed = of
    return located(TraceError(message), trace.source)


UNKNOWN_NUMBER = (
    "this needs a number now, while tracing, that depends on data or on the counter of a compiled "
    "loop. Such a number can index and slice arrays, but not lists, tuples or dicts, so make those "
    "arrays with np.array. If it decides a shape or an axis, pass it as a Python int"
)


def decide(condition: Expr) -> bool:
    """Whether `condition` holds in this call. Other calls that use the trace will agree."""
    if condition.is_constant:
        return bool(condition.value)
    try:
        return current().sizes.decide(condition)
    except Undecided:
        raise needs_value(condition, UNKNOWN_NUMBER) from None
