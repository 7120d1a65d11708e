"""What a compiled loop can run over: things with a length, and an item at each position."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tdsl.ir.dtypes import FROM_NUMPY
from tdsl.ir.errors import DTypeError
from tdsl.ir.expr import algebra
from tdsl.ir.expr.expression import Expr
from tdsl.ir.records import record
from tdsl.lang.control.lists import GrowingList, unmarked
from tdsl.lang.tracer import dynamic
from tdsl.lang.tracer.context import DomainError, current, decide, located
from tdsl.lang.tracer.dynamic import FARTHEST
from tdsl.lang.tracer.primitives import as_number, as_tensor
from tdsl.lang.tracer.shapes import integer
from tdsl.lang.tracer.symbolic import Symbolic, is_number, number
from tdsl.lang.tracer.tensor import Tensor


@record(eq=False)
class Indexed:
    length: Expr | None  # negative counts as 0, and None is endless
    at: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        if self.length is None:
            return map(self.at, itertools.count())
        return map(self.at, range(number(self.length) if decide(self.length > 0) else 0))

    def __len__(self) -> int:
        return max(operator.index(number(self.length)), 0)  # type: ignore[arg-type]


def indexed(value: Any) -> Indexed | None:
    value = unmarked(value)
    kind = type(value)
    if kind is Indexed:
        return value
    if kind is range and max(map(abs, (value.start, value.stop, value.step))) < 1 << 63:
        return _range(value.start, value.stop, value.step)
    if kind is GrowingList:
        return Indexed(integer(value.count), functools.partial(value.item_of, integer(value.count)))
    if issubclass(kind, Tensor) and value.ndim:
        return Indexed(integer(value.extents[0]), value.__getitem__)
    if kind is np.ndarray and value.ndim and value.dtype in FROM_NUMPY:
        return Indexed(
            integer(len(value)), lambda k: (value if type(k) is int else as_tensor(value))[k]
        )
    return None


def _bound(value: Any) -> Expr:
    """An argument of `range`, small enough that index arithmetic on it cannot wrap."""
    if isinstance(value, Tensor) and value.element.is_integer and not value.ndim:
        value = as_number(value)
    if isinstance(value, float | Tensor):
        raise located(DTypeError("the arguments of range() must be integers"))
    expr = integer(value)
    if expr.is_constant or dynamic.lies_within(expr, -4 * FARTHEST, 4 * FARTHEST):
        return expr
    if not expr.is_dynamic:
        return algebra.maximum(algebra.minimum(expr, 2 * FARTHEST), -2 * FARTHEST)
    message = "an argument of range() is beyond 2**60"
    dynamic.require((expr < FARTHEST) & (expr > -FARTHEST), OverflowError, message)
    return dynamic.from_node(
        dynamic.materialize(expr), (max(dynamic.interval(expr)[0], -FARTHEST), FARTHEST)
    )


def _range(*args: Any) -> Any:
    if not 0 < len(args) <= 3:
        return range(*args)
    start, stop, step = map(_bound, (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3])
    dynamic.require(step.differs(0), DomainError, "the step of range() must not be zero")
    if dynamic.is_certain(step > 0):
        length = algebra.ceil_divide(stop - start, step)
    elif dynamic.is_certain(step < 0):
        length = algebra.ceil_divide(start - stop, -step)
    else:
        span = algebra.where(step > 0, stop - start, start - stop)
        length = algebra.ceil_divide(span, algebra.maximum(abs(step), 1))
    if length.is_constant:
        length = algebra.minimum(length, FARTHEST)
    return Indexed(length, lambda position: number(start + step * integer(position)))


def _count(start: Any = 0, step: Any = 1) -> Any:
    if not all(isinstance(each, int) for each in (start, step)):
        return itertools.count(start, step)
    return Indexed(None, lambda position: start + step * position)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (items := indexed(iterable)) is None:
        return _Unshared(enumerate(iterable, start), [iterable])
    first = start if is_number(start) else number(integer(start))
    return Indexed(items.length, lambda position: (first + position, items.at(position)))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    parts: list[Any] = list(map(indexed, iterables))
    if not parts or any(part is None for part in parts):
        return _Unshared(zip(*iterables, strict=strict), iterables)
    lengths = [part.length for part in parts if part.length is not None]
    length = lengths[0] if lengths else None
    for other in lengths[1:]:
        if strict:
            same = algebra.maximum(length, 0).equals(algebra.maximum(other, 0))  # type: ignore[arg-type]
            dynamic.require(same, DomainError, "the arguments of zip() differ in length")
        length = algebra.minimum(length, other)  # type: ignore[arg-type]
    return Indexed(length, lambda position: tuple(part.at(position) for part in parts))


def _reversed(sequence: Any) -> Any:
    items = indexed(sequence)
    if items is None or (length := items.length) is None:
        return _Unshared(reversed(sequence), [sequence])
    return Indexed(length, lambda position: items.at(number(length - 1 - integer(position))))


class _Unshared:
    """An iterator that only its loop can see, so it may be run further than Python would."""

    def __init__(self, iterator: Iterator[Any], sources: Any) -> None:
        self.iterator = iterator
        self.is_harmless = all(map(is_harmless, sources))

    def __iter__(self) -> Iterator[Any]:
        return self.iterator


def is_harmless(iterable: Any) -> bool:
    if type(iterable) is _Unshared:
        return iterable.is_harmless
    return hasattr(iterable, "__len__") and not hasattr(iterable, "__next__")


def lazy_range(*args: Any) -> Any:
    """`range`, outside a `for`. It is Python's own unless a bound is known only when running."""
    is_later = any(
        isinstance(each, Tensor) or (type(each) is Symbolic and each.expr.is_dynamic)
        for each in args
    )
    return _range(*args) if is_later and current().scope.is_in_region else range(*args)


def _range_of_loop(*args: Any) -> Any:
    return (
        _range(*args) if any(isinstance(each, Tensor | Symbolic) for each in args) else range(*args)
    )


# What each of these means where a loop runs over its result.
ITERATED: dict[Any, Callable[..., Any]] = {
    range: _range_of_loop,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    itertools.count: _count,
}
