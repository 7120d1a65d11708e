"""What a running driver asks of Python, on any target."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from itertools import islice
from typing import Any, NoReturn

import numpy as np

from tdsl.codegen.services import REQUESTS, numbered
from tdsl.ir.errors import ShapeError
from tdsl.ir.expr.expression import Expr
from tdsl.ir.loops.statements import Call, Fail, View
from tdsl.ir.loops.walk import operands
from tdsl.pipeline import Compilation
from tdsl.runtime import host


def words_at(address: int, count: int) -> list[int]:
    return (ctypes.c_int64 * count).from_address(address)[:]


def array_at(address: int, dtype: np.dtype[Any], shape: Any, strides: Any) -> np.ndarray[Any, Any]:
    """Strides are in bytes."""
    spans = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    low, size = sum(min(span, 0) for span in spans), sum(map(abs, spans)) + dtype.itemsize
    if 0 in shape:
        return np.empty(shape, dtype)
    memory: Any = (ctypes.c_char * size).from_address(address + low)
    return np.ndarray(shape, dtype, memory, -low, strides)


class Handler:
    """Each request is a method, which gets the request's words and may raise to end the call."""

    shares_memory = True  # whether Python can read the program's buffers where they lie

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self._statements: list[Fail | Call] = []

    def __call__(self, request: int, words: int) -> int:
        method = getattr(self, REQUESTS[request])
        return method(*words_at(words, method.__code__.co_argcount - 1)) or 0

    def no_memory(self, size: int) -> NoReturn:
        name = self.compilation.graph.name
        raise MemoryError(f"{name} could not allocate {size / 2**30:,.1f} GiB for its temporaries")

    def fail(self, number: int, first: int, second: int, third: int) -> NoReturn:
        failure = self._statement(number)
        text = failure.message.format(first, second, third) if failure.values else failure.message
        raise failure.error(text)

    def call(self, number: int, words: int) -> None:
        call = self._statement(number)
        given = iter(words_at(words, len(operands(call))))
        fetch = array_at if call.borrows and self.shares_memory else self.fetch
        arguments = [
            fetch(*_placed(each, given)) if isinstance(each, View) else _number(each, given)
            for each in call.arguments
        ]
        places = [_placed(view, given) for view in call.results]
        is_direct = call.takes_out and self.shares_memory and places
        returned = call.function(*arguments, **{"out": array_at(*places[0])} if is_direct else {})
        for place, array in zip(places, returned if places else (), strict=True):
            if np.shape(array) != place[2]:
                found, wanted = np.shape(array), place[2]
                raise ShapeError(f"{call.name} returned shape {found}, and {wanted} was declared")
            self.deliver(array, *place)

    def fetch(self, *place: Any) -> np.ndarray[Any, Any]:
        """A copy, since the function may keep it. `place` is what `array_at` takes."""
        return array_at(*place).copy()

    def deliver(self, array: Any, *place: Any) -> None:
        np.copyto(array_at(*place), array)

    def _statement(self, number: int) -> Any:
        """Code from the disk cache has its loops made again when they are first needed."""
        if not self._statements:
            with host.compiling():
                self._statements = list(numbered(self.compilation.after("loops")[0].bodies))
        return self._statements[number]


def _placed(view: View, words: Iterator[int]) -> tuple[Any, ...]:
    dtype = view.buffer.dtype.numpy
    address = next(words) + next(words) * dtype.itemsize
    shape, strides = (tuple(islice(words, len(view.shape))) for _ in range(2))
    return address, dtype, shape, [stride * dtype.itemsize for stride in strides]


def _number(expr: Expr, words: Iterator[int]) -> Any:
    return np.array([next(words)], np.int64).view(expr.dtype.numpy)[0].item()
