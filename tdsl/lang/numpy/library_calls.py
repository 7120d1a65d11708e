"""Calls out of the compiler: to NumPy's own sorts, FFTs and factorizations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tdsl.ir.dtypes import BOOL, DType
from tdsl.ir.graph.nodes import Call, Callee, Output, Shape
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import emit
from tdsl.lang.tracer.primitives import with_derivative
from tdsl.lang.tracer.symbolic import concrete
from tdsl.lang.tracer.tensor import Tensor

Outline: TypeAlias = tuple[Shape, DType]


def call(callee: Callee, inputs: Sequence[Tensor], results: Sequence[Outline]) -> list[Tensor]:
    nodes = tuple(each.node for each in inputs)
    node = emit(Call, shape=(), dtype=BOOL, inputs=nodes, callee=callee)
    return [
        Tensor(emit(Output, shape=shape, dtype=dtype, inputs=(node,), position=position))
        for position, (shape, dtype) in enumerate(results)
    ]


def call_library(
    name: str,
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    results: Sequence[Outline],
    /,
    **options: Any,
) -> list[Tensor]:
    """A function that only computes, so that calls may be shared. Those of linalg may raise."""
    fixed = tuple(nested.map_leaves(concrete, options).items())
    callee = _callee(name, function, fixed, repr(fixed))

    def emit_call(*given: Tensor, **_: Any) -> list[Tensor]:
        return call(callee, given, results)

    return list(with_derivative(name, emit_call, *inputs, **dict(fixed)))


@functools.lru_cache(256)
def _callee(name: str, function: Callable[..., Any], options: Any, text: str) -> Callee:
    def run(*arrays: Any, **out: Any) -> Sequence[Any]:
        returned = function(*arrays, **dict(options), **out)
        return returned if isinstance(returned, tuple) else (returned,)

    takes_out = "out" in (getattr(function, "__kwdefaults__", None) or ())
    return Callee(name, run, text, ".linalg." in name, is_trusted=True, takes_out=takes_out)
