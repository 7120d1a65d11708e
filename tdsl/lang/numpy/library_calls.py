"""Calls out of the compiler: to NumPy's own sorts, FFTs and factorizations."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.dtypes import BOOL, DType
from tdsl.ir.expr.expression import ZERO
from tdsl.ir.graph.nodes import Call, Callee, Output, RowLoop, Shape
from tdsl.lang.numpy.addresses import sort_loop, ufunc_loop
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import current, emit
from tdsl.lang.tracer.primitives import as_tensor, with_derivative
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
    natively: Callable[..., Sequence[Tensor] | None] = lambda *_: None,
    /,
    **options: Any,
) -> list[Tensor]:
    """A function that only computes, so that calls may be shared. Those of linalg may raise.

    On the host `natively` is given the inputs first, to try to do without Python.
    """
    fixed = tuple(nested.map_leaves(concrete, options).items())
    callee = _callee(name, function, fixed, repr(fixed))

    def emit_call(*given: Tensor, **_: Any) -> list[Tensor]:
        found = natively(*given) if current().is_on_host() else None
        return list(found or call(callee, given, results))

    return list(with_derivative(name, emit_call, *inputs, **dict(fixed)))


def call_ufunc_loop(
    name: str,
    ufunc: Any,
    inputs: Sequence[Tensor],
    results: Sequence[Outline],
    cores: Sequence[tuple[int, ...]] | None = None,
    **details: Any,
) -> list[Tensor] | None:
    """A generalized ufunc, if it has a loop for these dtypes. `cores` are the last axes if None.

    An input after the ufunc's own is the length of a result that its operands do not tell.
    """
    operands = getattr(ufunc, "nin", 0)
    outlines = [*((each.extents, each.element) for each in inputs[:operands]), *results]
    addresses = ufunc_loop(ufunc, tuple(dtype for _, dtype in outlines))
    if addresses is None or any(ZERO in shape for shape, _ in outlines):
        return None
    names = [re.findall(r"\w+", each) for each in re.findall(r"\(.*?\)", ufunc.signature)]
    ranks = [len(shape) for shape, _ in outlines]
    cores = cores or [tuple(range(n - len(x), n)) for n, x in zip(ranks, names, strict=True)]
    sizes: dict[str, tuple[int, int]] = {}
    for number, pairs in enumerate(map(zip, names, cores)):
        sizes |= {each: (number, axis) for each, axis in pairs if each not in sizes}
    if any(outlines[number][0][axis].is_dynamic for number, axis in sizes.values()):
        return None  # it may turn out to be 0
    rows = RowLoop(
        "ufunc", operands, ranks[0] - len(cores[0]), (*cores,), (*sizes.values(),), **details
    )
    callee = _row_callee(name, ufunc, rows, results[0][1].numpy)
    return call(callee, [as_tensor(addresses), *inputs], results)


def call_sort_loop(name: str, result: Outline, kind: str, x: Tensor) -> list[Tensor] | None:
    if (addresses := sort_loop(name, x.element, kind)) is None:
        return None
    last = x.ndim - 1
    rows = RowLoop(name, 1, last, ((last,), (last,)), ((0, last),))
    return call(_row_callee(f"numpy.{name}", kind, rows), [as_tensor(addresses), x], [result])


@functools.lru_cache(256)
def _row_callee(name: str, which: Any, rows: RowLoop, dtype: Any = None) -> Callee:
    """`which` is the ufunc, or the kind of sort. The function serves whatever has no kernels."""

    def run(addresses: Any, *arrays: Any) -> Sequence[Any]:
        if rows.kind != "ufunc":
            return [getattr(np, rows.kind)(*arrays, kind=which)]
        options: dict[str, Any] = {"axes": list(rows.cores)}
        if lengths := arrays[rows.operands :]:
            shape, (axis,) = list(arrays[0].shape), rows.cores[-1]
            shape[axis] = int(lengths[0])
            options["out"] = np.empty(shape, dtype)
        with np.errstate(all="ignore", invalid="call" if rows.failure else "ignore", call=fail):
            returned = which(*arrays[: rows.operands], **options)
        return returned if isinstance(returned, tuple) else (returned,)

    def fail(*_: Any) -> None:
        assert rows.failure is not None
        raise rows.failure[0](rows.failure[1])

    return Callee(name, run, repr((which, rows)), bool(rows.failure), is_trusted=True, rows=rows)


@functools.lru_cache(256)
def _callee(name: str, function: Callable[..., Any], options: Any, text: str) -> Callee:
    def run(*arrays: Any, **out: Any) -> Sequence[Any]:
        returned = function(*arrays, **dict(options), **out)
        return returned if isinstance(returned, tuple) else (returned,)

    takes_out = "out" in (getattr(function, "__kwdefaults__", None) or ())
    return Callee(name, run, text, ".linalg." in name, is_trusted=True, takes_out=takes_out)
