"""The trace that is being recorded on this thread, and where the user's code stands."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from tdsl.ir.dtypes import FLOAT32, FLOAT64
from tdsl.ir.errors import DTypeError, Error, ShapeError, TraceError
from tdsl.ir.expr.expression import Expr
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.graph.nodes import Check, Node, Source

AnyNode = TypeVar("AnyNode", bound=Node)

MOST_AXES = 64  # as in NumPy
MOST_NODES = 100_000  # which would take minutes to compile

_LIBRARIES = (f"{Path(__file__).parents[2]}{os.sep}", f"{Path(np.__file__).parent}{os.sep}")


class AxisError(ShapeError, np.exceptions.AxisError):
    """An axis that the array does not have."""

    __str__ = Exception.__str__


class RangeError(DTypeError, OverflowError):
    """A Python integer that the dtype cannot hold."""


class DomainError(Error, ValueError):
    """A value that the operation does not accept."""


class Trace:
    def __init__(self, sizes: Sizes, promotion: str) -> None:
        self.sizes = sizes
        self.promotion = promotion
        self.default_float = FLOAT32 if promotion == "torch" else FLOAT64  # a front end may set it
        self.nodes: list[Node] = []
        self.checks: list[Check] = []
        self.source: Source | None = None  # set while a library function runs
        self.origin: Source | None = None  # the user's line, if a front end knows it better
        self.interpret: Callable[..., Any] | None = None  # set by index notation, to see each call
        self.constants: dict[int, Node] = {}  # by the id of the captured array
        self.synonyms: dict[Expr, Expr] = {}  # extents, such as 4 * (n // 4), that equal a symbol
        self.needs_tensors = False  # NumPy was asked to put a tensor into an array of its own


class _Active(threading.local):
    trace: Trace | None = None


active = _Active()


def current() -> Trace:
    if active.trace is None:
        raise TraceError("a traced value was used after its op finished; return it from the op")
    return active.trace


def is_user_code(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


def user_source(function: str = "") -> Source:
    if origin := active.trace and active.trace.origin:
        return Source(origin.file, origin.line, function)
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_user_code(frame):
        frame = frame.f_back
    return Source(frame.f_code.co_filename, frame.f_lineno, function)


def located(error: Error, source: Source | None = None) -> Error:
    """`error`, with the operation and the user's line added to its message once."""
    if not hasattr(error, "source"):
        source = source or user_source()
        prefix = f"{source.function}: " if source.function else ""
        error.args = (f'{prefix}{error}\n  File "{source.file}", line {source.line}',)
        vars(error)["source"] = source
    return error


def emit(kind: type[AnyNode], **fields: Any) -> AnyNode:
    """Add a node to the graph."""
    trace = current()
    node = kind(source=trace.source or user_source(), **fields)
    if len(node.shape) > MOST_AXES:
        raise AxisError(f"an array has at most {MOST_AXES} axes, and this has {len(node.shape)}")
    if len(trace.nodes) >= MOST_NODES:
        raise TraceError(
            f"the op has grown past {MOST_NODES:,} operations. A Python loop is unrolled, so move "
            "a long one outside the op, or write it with array functions or @tdsl.scalar"
        )
    trace.nodes.append(node)
    return node


def add_check(failed: Node, error: type[Error], message: str) -> None:
    """Make the compiled call raise if the 0-d bool `failed` turns out true."""
    trace = current()
    trace.checks.append(Check(failed, error, str(located(error(message), trace.source))))


def decide(condition: Expr) -> bool:
    """Whether `condition` holds in this call. Other calls that use the trace will agree."""
    return bool(condition.value) if condition.is_constant else current().sizes.decide(condition)
