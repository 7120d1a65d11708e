"""A run of lowered operators as one op, called with torch tensors."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

import tdsl
from tdsl.ir.graph.nodes import Source
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.primitives import as_dtype
from tdsl.pytorch.extents import tie_extents
from tdsl.pytorch.library import call_routine
from tdsl.pytorch.lowerings.table import lowering_of
from tdsl.pytorch.tensors import DTYPES, Borrower, inverse, memory_order, value_of
from tdsl.pytorch.updates import is_update
from tdsl.runtime.calls.torch_tensors import to_tensor

# What a graph does with Python values, and how that is traced.
PYTHON_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.truediv)},
    **{each: each for each in (operator.floordiv, operator.mod, operator.pow, operator.neg)},
    **{each: each for each in (operator.getitem, math.ceil, math.floor, math.trunc)},
    torch.sym_float: lambda number: number * 1.0,
    torch.sym_int: math.trunc,
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_sum: sum,
    torch.ops.aten.sym_numel.default: lambda x: x.size,
    torch.ops.aten.sym_size.int: lambda x, dim: x.shape[dim],
}
_PLACEMENT_KEYWORDS = frozenset(
    ["device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"]
)

_recordings: list[list[tdsl.Program]] = []


@contextlib.contextmanager
def record_programs() -> Iterator[list[tdsl.Program]]:
    """Collect each `Program` that compiled models run in the `with` block, once and in order."""
    programs: list[tdsl.Program] = []
    _recordings.append(programs)
    try:
        yield programs
    finally:
        _recordings[:] = [each for each in _recordings if each is not programs]


class Segment:
    """Computes `outputs` from `inputs` by way of `nodes`, some of which may update inputs.

    The `options` are those of `tdsl.op`.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Node],
        nodes: Sequence[Node],
        outputs: Sequence[Node],
        routines: Container[Node],
        default_float: torch.dtype,
        **options: Any,
    ) -> None:
        self.__name__ = name
        self._inputs, self._nodes, self._outputs = inputs, nodes, outputs
        self._routines = routines
        self._default_float = as_dtype(DTYPES[default_float])
        self._updated = {node.args[0] for node in nodes if is_update(node)}
        self._borrowers = [
            Borrower(node in self._updated) if isinstance(value_of(node), torch.Tensor) else _number
            for node in inputs
        ]
        # A lazy `conj` or negation is not in memory.
        self._lazy = [
            position
            for position, x in enumerate(map(value_of, inputs))
            if isinstance(x, torch.Tensor) and (x.is_complex() or x.is_neg())
        ]
        self._orders = [memory_order(value_of(node)) for node in outputs]
        self._inverse_orders = list(map(inverse, self._orders))
        self._programs: dict[tuple[Any, ...], tdsl.Program] = {}

        def function(*arguments: Any) -> list[tdsl.Tensor]:
            return self._trace(arguments)

        function.__name__ = function.__qualname__ = name
        self._op = tdsl.op(function, promotion="torch", **options)

    def __call__(self, *given: Any) -> list[torch.Tensor]:
        values = list(given)
        for position in self._lazy:
            values[position] = values[position].resolve_conj().resolve_neg()
        arguments = self._arguments(values)
        try:
            results = self._op(*arguments)
        except tdsl.WriteError:
            arguments = self._apart(arguments)
            results = self._op(*arguments)
        if _recordings:
            self._record(arguments)
        # NumPy does the transposing, so that autograd does not take a result for a view.
        pairs = zip(results, self._inverse_orders, strict=True)
        return [to_tensor(np.asarray(result).transpose(axes)) for result, axes in pairs]

    def _arguments(self, given: Sequence[Any]) -> list[Any]:
        return list(map(operator.call, self._borrowers, given))

    def _apart(self, arguments: Sequence[Any]) -> list[Any]:
        """With copies of those that overlap an updated one. The graph reads their old values."""
        pairs = list(zip(self._inputs, arguments, strict=True))
        written = [x for node, x in pairs if node in self._updated]

        def overlaps(node: Node, x: Any) -> bool:
            is_read = isinstance(x, np.ndarray) and node not in self._updated
            return is_read and any(np.may_share_memory(x, y) for y in written)

        return [x.copy() if overlaps(node, x) else x for node, x in pairs]

    def _record(self, arguments: Sequence[Any]) -> tdsl.Program:
        key = tuple(
            (x.shape, x.strides) if isinstance(x, np.ndarray) else getattr(x, "spec", x)
            for x in arguments
        )
        if key not in self._programs:
            self._programs[key] = self._op.compile(*arguments)
        for programs in _recordings:
            if self._programs[key] not in programs:
                programs.append(self._programs[key])
        return self._programs[key]

    def _trace(self, arguments: Sequence[Any]) -> list[tdsl.Tensor]:
        arguments = list(map(self._received, self._inputs, arguments))
        tie_extents([value_of(node) for node in self._inputs], arguments)
        current().default_float = self._default_float
        given = dict(zip(self._inputs, arguments, strict=True))
        # Copies, so that the old values outlast the updates.
        values = {node: tdsl.copy(x) if node in self._updated else x for node, x in given.items()}
        for node in self._nodes:
            current().origin = _source_of(node) or current().origin
            if is_update(node):
                tdsl.copyto(given[node.args[0]], values[node.args[1]], casting="unsafe")
                values[node] = given[node.args[0]]
            elif node in self._routines:
                results = call_routine(node, values)
                values[node] = results[0] if isinstance(value_of(node), torch.Tensor) else results
            else:
                values[node] = self._compute(node, values)
        pairs = zip(self._outputs, self._orders, strict=True)
        return [tdsl.permute_dims(values[node], order) for node, order in pairs]

    def _received(self, node: Node, argument: Any) -> Any:
        return argument

    def _compute(self, node: Node, values: dict[Node, Any]) -> Any:
        return lower(node, values)


def _source_of(node: Node) -> Source | None:
    """The innermost line of the model's own code, or if it has none, of PyTorch's modules."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [each for each in frames if not each[0].startswith(torch.__path__[0] + os.sep)]
    return next((Source(file, int(line)) for file, line in reversed(own or frames)), None)


def _number(value: Any) -> Any:
    return value


def lower(node: Node, values: dict[Node, Any], keeps_dtype: bool = False) -> Any:
    def translate(leaf: Any) -> Any:
        if isinstance(leaf, Node):
            return values[leaf]
        return DTYPES[leaf] if isinstance(leaf, torch.dtype) else leaf

    kwargs = {key: value for key, value in node.kwargs.items() if key not in _PLACEMENT_KEYWORDS}
    args, kwargs = map_aggregate((node.args, kwargs), translate)
    if node.target in PYTHON_FUNCTIONS:
        return PYTHON_FUNCTIONS[node.target](*args)
    lowering, expected = lowering_of(node.target), value_of(node)
    assert lowering is not None
    if any(each.name == "dtype" and each.kwarg_only for each in node.target._schema.arguments):
        kwargs = {**kwargs, "dtype": DTYPES[expected.dtype]}
    result = lowering.function(*args, **kwargs)
    if keeps_dtype:
        return result
    if isinstance(expected, torch.Tensor):
        return _conformed(result, expected)
    return list(map(_conformed, nested.leaves(result), expected))


def _conformed(result: tdsl.Tensor | None, expected: torch.Tensor | None) -> tdsl.Tensor | None:
    if result is None or expected is None or result.dtype == DTYPES[expected.dtype]:
        return result
    return result.astype(DTYPES[expected.dtype])
