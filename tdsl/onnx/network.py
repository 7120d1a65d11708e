"""A model as plain data, and running it on tensors."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tdsl.ir.errors import DTypeError, Error, ShapeError
from tdsl.ir.graph.nodes import Source
from tdsl.lang.tracer.context import current
from tdsl.onnx.errors import ModelError
from tdsl.onnx.formats import Formats
from tdsl.onnx.narrow import holder_of
from tdsl.onnx.operators import OPERATORS

Array: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Input:
    """None stands for what the model does not declare, and "" for a dimension with no name."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str, ...] | None
    decides: bool = False  # its value, and not just its shape, decides a shape
    may_decide: bool = False  # likewise, if the model turns out not to run otherwise
    is_sequence: bool = False  # of tensors with this dtype and shape
    is_optional: bool = False

    def check(self, x: Any) -> None:
        """On a tensor, this also turns the fixed dimensions into constants of the trace."""
        if self.dtype is not None and x.dtype.newbyteorder("=") != (
            holder_of(self.dtype) or self.dtype
        ):
            raise DTypeError(
                f"input {self.name!r} has dtype {x.dtype}, but the model takes {self.dtype}; "
                "convert it with astype"
            )
        if self.shape is not None and not (
            x.ndim == len(self.shape)
            and all(isinstance(e, str) or n == e for n, e in zip(x.shape, self.shape, strict=True))
        ):
            given, wanted = tuple(map(int, x.shape)), tuple(e or "?" for e in self.shape)
            raise ShapeError(f"input {self.name!r} has shape {given}, but the model takes {wanted}")


@dataclass(frozen=True, eq=False)
class Step:
    """One node. An input or output that is left out has the name ""."""

    operator: str
    where: str
    inputs: tuple[str, ...]
    attributes: dict[str, Any]
    outputs: tuple[str, ...]

    @property
    def branches(self) -> dict[str, Network]:
        return {key: each for key, each in self.attributes.items() if isinstance(each, Network)}

    def __str__(self) -> str:
        call = f"{', '.join(self.outputs)} = {self.operator}({', '.join(self.inputs)})"
        return " ".join(f"{self.where}: {call}".split())

    def run(self, values: Mapping[str, Any], context: Context) -> tuple[Any, ...]:
        operator = OPERATORS[self.operator]
        extras: dict[str, Any] = {k: Body(v, values, context) for k, v in self.branches.items()}
        if operator.draws:
            extras["stream"] = (*context.stream, context.sources[self].line)
        inputs = [values[name] if name else None for name in self.inputs]
        try:
            inputs = context.formats.operands(self.operator, inputs, self.attributes)
            results = operator(inputs, self.attributes | extras)
        except Error as error:
            error.args = (f"{self.operator} {self.where}: {error}",)
            raise
        except (TypeError, ValueError, IndexError, ArithmeticError) as error:
            raise ModelError(f"{self.operator} {self.where} is not valid: {error}") from error
        if len(results) < len(self.outputs):
            raise ModelError(f"{self.operator} {self.where} has only {len(results)} outputs")
        return tuple(context.formats.result(self.operator, y) for y in results[: len(self.outputs)])


@dataclass(frozen=True, eq=False)
class Network:
    name: str
    inputs: dict[str, Input]
    constants: dict[str, Any]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    narrow_outputs: tuple[tuple[str, np.dtype[Any]], ...] = ()

    def run(self, given: Mapping[str, Any], context: Context) -> tuple[Any, ...]:
        """Add the model to the trace.

        A value is a tensor, a NumPy array if it is constant, a `Narrow`, a tuple for a sequence,
        or None for an optional value that is absent.
        """
        trace, values = current(), dict(given)
        values |= {
            k: v for k, v in self.constants.items() if k not in self.inputs or k not in given
        }
        outer = trace.source, trace.origin
        try:
            for step in self.steps:
                trace.source = trace.origin = context.sources[step]
                values.update(zip(step.outputs, step.run(values, context), strict=True))
        finally:
            trace.source, trace.origin = outer
        return tuple(values[name] for name in self.outputs)

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            for branch in step.branches.values():
                yield from branch.all_steps()
            yield step

    def sources(self) -> dict[Step, Source]:
        """Give Python a listing with a line for each node, so that reports quote it as code."""
        steps = list(self.all_steps())
        lines = [f"{step}\n" for step in steps]
        digest = hashlib.sha256("".join(lines).encode()).hexdigest()[:8]
        file = f"onnx-{digest}/{(self.name or 'model').replace('/', '_')}"
        linecache.cache[file] = 0, None, lines, file
        return {step: Source(file, k, step.operator) for k, step in enumerate(steps, 1)}


@dataclass(frozen=True, eq=False)
class Context:
    sources: Mapping[Step, Source]
    formats: Formats
    stream: tuple[Any, ...]  # the call's seed and the counters of the loops around


class Body:
    """A subgraph as a function. It sees the values around it."""

    def __init__(self, network: Network, values: Mapping[str, Any], context: Context) -> None:
        self._network, self._values, self._context = network, values, context
        self.outputs = len(network.outputs)

    def __call__(self, *inputs: Any, trip: Any = 0) -> tuple[Any, ...]:
        given = dict(zip(self._network.inputs, inputs, strict=True))
        context = replace(self._context, stream=(*self._context.stream, trip))
        return self._network.run({**self._values, **given}, context)
