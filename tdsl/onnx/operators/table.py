"""What an operator is: a function whose signature says all that loading needs to know.

Its positional parameters are the node's inputs, and it gets the attributes by name. So a parameter
such as `axes` serves both the opsets where that is an attribute and those where it is an input.

    x: Tensor              an input, as a tensor
    shape: Numbers         an input that decides a shape, as a flat list of Python numbers
    start: Deciding        one that decides a shape, as a tensor
    value: Value           an input as it is, which for a constant is a NumPy array
    mode: Literal["a"]     an attribute, of which other values are refused
    opset, outputs         the model's opset, and the number of outputs that the node has
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import tdsl
from tdsl import Tensor
from tdsl.onnx.extents import numbers_in

Numbers: TypeAlias = Sequence[Any]
Deciding: TypeAlias = Tensor
Value: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_READERS: dict[str, Callable[[Any], Any]] = {"Numbers": numbers_in, "Value": lambda value: value}


class Operator:
    def __init__(self, name: str, function: Callable[..., Any], inputs_read: int | None) -> None:
        self.name, self.function = name, function
        self.inputs_read = inputs_read  # it needs only the shape or dtype of any further input
        self._parameters = inspect.signature(function).parameters
        kinds = [str(each.annotation).split()[0] for each in self._parameters.values()]
        self.deciding = {k for k, kind in enumerate(kinds) if kind in ("Numbers", "Deciding")}
        self._readers = {k: _READERS[kind] for k, kind in enumerate(kinds) if kind in _READERS}

    def lacks(self, attributes: Mapping[str, Any]) -> Iterator[str]:
        for name, value in attributes.items():
            if name not in self._parameters:
                yield f"{self.name} with the attribute {name}"
            elif str(self._parameters[name].annotation).startswith("Literal"):
                choices = typing.get_args(typing.get_type_hints(self.function)[name])
                if value not in choices:
                    yield f"{self.name} with {name}={value!r}"

    def extras(self, **available: Any) -> dict[str, Any]:
        return {name: value for name, value in available.items() if name in self._parameters}

    def __call__(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
        args = [
            None if each is None else self._readers.get(k, tdsl.asarray)(each)
            for k, each in enumerate(inputs)
        ]
        result = self.function(*args, **attributes)
        return tuple(result) if isinstance(result, tuple | list) else (result,)


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, inputs_read: int | None = None) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update({name: Operator(name, function, inputs_read) for name in names})
        return function

    return register


def is_float(x: Tensor) -> bool:
    return x.dtype.kind not in "biu"
