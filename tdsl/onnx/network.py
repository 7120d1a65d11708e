"""A model as plain data, and running it on tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import tdsl
from tdsl.ir.errors import DTypeError, Error, ShapeError
from tdsl.ir.graph.nodes import Source
from tdsl.lang.tracer.context import current
from tdsl.onnx.errors import ModelError
from tdsl.onnx.operators import OPERATORS

Array: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Input:
    """None stands for what the model does not declare, and "" for a dimension with no name."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str, ...] | None
    decides: bool = False  # its value, and not just its shape, decides a shape

    def check(self, x: Any) -> None:
        """On a tensor, this also turns the fixed dimensions into constants of the trace."""
        if self.dtype is not None and x.dtype.newbyteorder("=") != self.dtype:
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

    def run(self, values: Mapping[str, Any]) -> tuple[Any, ...]:
        branches = {key: partial(each.run, values) for key, each in self.branches.items()}
        inputs = [values[name] if name else None for name in self.inputs]
        try:
            results = OPERATORS[self.operator](inputs, self.attributes | branches)
        except Error as error:
            error.args = (f"{self.operator} {self.where}: {error}",)
            raise
        except (TypeError, ValueError, IndexError, ArithmeticError) as error:
            raise ModelError(f"{self.operator} {self.where} is not valid: {error}") from error
        if len(results) < len(self.outputs):
            raise ModelError(f"{self.operator} {self.where} has only {len(results)} outputs")
        return results


@dataclass(frozen=True, eq=False)
class Network:
    name: str
    inputs: dict[str, Input]
    constants: dict[str, Array]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]

    def run(self, given: Mapping[str, Any]) -> tuple[Any, ...]:
        """Add the model to the trace. Values are tensors, or NumPy arrays if they are constant."""
        trace, values = current(), self.constants | dict(given)
        outer = trace.source
        try:
            for number, step in enumerate(self.steps):
                trace.source = Source(f"<{self.name or 'model'}>", number, step.operator)
                values.update(zip(step.outputs, step.run(values), strict=False))
        finally:
            trace.source = outer
        return tuple(tdsl.asarray(values[name]) for name in self.outputs)

    def deciding_values(self) -> set[str]:
        """The names of the values whose elements must be known while tracing."""
        found: set[str] = set()
        for step in reversed(list(self._all_steps())):
            operator = OPERATORS[step.operator]
            if not found.isdisjoint(step.outputs):
                found.update(step.inputs[: operator.inputs_read])
                found.update(name for each in step.branches.values() for name in each.outputs)
            found.update(name for k, name in enumerate(step.inputs) if k in operator.deciding)
            found.discard("")
        return found

    def _all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            for branch in step.branches.values():
                yield from branch._all_steps()
            yield step
