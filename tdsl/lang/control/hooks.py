"""What rewritten code calls. On plain values, each hook does what the syntax did."""

from __future__ import annotations

import functools
import operator
from builtins import AssertionError
from collections.abc import Callable, Sequence
from typing import Any

from tdsl.ir.errors import TraceError
from tdsl.lang.control import regions
from tdsl.lang.control.branches import (
    BREAK,
    CONTINUE,
    Block,
    Jump,
    branch,
    choose,
    is_none,
    negate,
    read,
    then,
    truth,
)
from tdsl.lang.control.calls import callee, fold, indexed, is_unknown, iterated_callee
from tdsl.lang.control.identity import identical
from tdsl.lang.control.loops import for_loop, while_loop
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import active, user_source
from tdsl.lang.tracer.symbolic import Symbolic, is_dynamic, unwrapped
from tdsl.lang.tracer.tensor import Tensor

__all__ = [
    "BREAK",
    "CONTINUE",
    "AssertionError",
    "branch",
    "callee",
    "choose",
    "fold",
    "for_loop",
    "identical",
    "indexed",
    "is_none",
    "iterated_callee",
    "negate",
    "read",
    "then",
    "truth",
    "while_loop",
]


def is_in(item: Any, container: Any) -> Any:
    if type(item) is Symbolic and type(container) in (tuple, list):
        # Python asks `is` before `==`, which makes a difference for NaN alone.
        nans = [each for each in container if type(each) is float and each != each]
        if any(identical(item, each) for each in nans):
            return True
    is_scalar = is_dynamic(item) or (isinstance(item, Tensor) and not item.ndim)
    if not (is_scalar and type(container) in (tuple, list, set, frozenset) and is_unknown(item)):
        return item in container
    return functools.reduce(operator.or_, [truth(item == each) for each in container], False)


def matched(subject: Any) -> Any:
    """`case True` asks `is`, which only a real bool can answer."""
    if type(subject) is tuple:
        return tuple(map(matched, subject))
    return bool(subject) if type(subject) is Symbolic and isinstance(subject, bool) else subject


def both(left: Any, right: Block) -> Any:
    return choose(left, right, lambda: False if isinstance(left, bool) else left)


def either(left: Any, right: Block) -> Any:
    return choose(left, lambda: True if isinstance(left, bool) else left, right)


def chain(
    left: Any, right: Any, links: Sequence[Callable[..., Any]], later: Sequence[Block]
) -> Any:
    """`left < right < later[0]() ...`, with the comparisons in `links`."""
    holds = links[0](left, right)
    return both(holds, lambda: chain(right, later[0](), links[1:], later[1:])) if later else holds


def returning(value: Any) -> Jump:
    return Jump(True, True, True, value)


def result(jump: Jump | None) -> Any:
    """What a function returns."""
    if jump is None:
        return None
    if jump.returns is not True and jump.value is not None:
        message = "the function returns a value on some paths, but on this one it returns None"
        dynamic.require(unwrapped(jump.returns), TraceError, message)
    return jump.value


def certain(jump: Jump | None) -> Jump | None:
    if jump is not None and jump.skips is not True:
        reason = "it jumps out of `finally`, or out of a `try` that has an `else`; move it outside"
        raise regions.refusal(reason, user_source())
    return jump


def each(iterable: Any, body: Callable[[Any], Any]) -> Jump | None:
    """One `for` of a comprehension. A break ends them all."""

    def trip(item: Any) -> Jump | None:
        jump = body(item)
        return jump and Jump(jump.leaves, jump.leaves, jump.leaves, None)

    jump = for_loop(iterable, trip)
    return jump and Jump(jump.returns, jump.returns, False)


def collect(iterable: Any, run: Callable[[Any, Any], Any]) -> Any:
    """A list comprehension."""
    return run(iterable, [])[1]


def describing(block: Block) -> Any:
    """Evaluate something whose text only a person reads."""
    if (trace := active.trace) is None:
        return block()
    outer, trace.is_describing = trace.is_describing, True
    try:
        return block()
    finally:
        trace.is_describing = outer


def exception(block: Block) -> Any:
    """What a `raise` raises, marked as the program's own."""
    error = describing(block)
    if isinstance(error, type) and issubclass(error, BaseException):
        error = error()
    if isinstance(error, BaseException) and active.trace and active.trace.scope.is_in_region:
        vars(error)["is_explicit"] = True
    return error


class _Catching:
    """The body of a `try` statement."""

    def __enter__(self) -> None:
        if active.trace:
            active.trace.catching += 1

    def __exit__(self, *_: Any) -> None:
        if active.trace:
            active.trace.catching -= 1


CATCHING = _Catching()
