"""What an operator is: a function whose signature says all that loading needs to know.

Its positional parameters are the node's inputs, and it gets the attributes by name. So a parameter
such as `axes` serves both the opsets where that is an attribute and those where it is an input.

    x: Tensor              an input, as a tensor
    shape: Numbers         an input that decides a shape, as a flat list of Python numbers
    start: Deciding        one that decides a shape, as a tensor
    value: Value           an input as it is, which for a constant is a NumPy array
    cache: Absent          an input that is refused
    mode: Literal["a"]     an attribute, of which other values are refused
    opset, outputs         the model's opset, and the number of outputs that the node has
    stream                 a seed that differs for each node, each call and each trip of a loop
    **options              the attributes of the function that is given as `like`

An operator of another domain than the standard one is named as in "com.microsoft.Gelu".
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tdsl import Tensor
from tdsl.onnx.extents import numbers_in
from tdsl.onnx.narrow import Narrow, held

Numbers: TypeAlias = Sequence[Any]
Deciding: TypeAlias = Tensor
Value: TypeAlias = Any
Absent: TypeAlias = None
Function = TypeVar("Function", bound=Callable[..., Any])

_READERS: dict[str, Callable[[Any], Any]] = {"Numbers": numbers_in, "Value": lambda value: value}
# These only move elements about, so they keep a narrow type.
_MOVERS = ("Flatten", "Gather", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class Operator:
    def __init__(
        self, name: str, function: Callable[..., Any], inputs_read: int | None, like: Any
    ) -> None:
        self.name, self.function = name, function
        self.inputs_read = inputs_read  # it needs only the shape or dtype of any further input
        own = inspect.signature(function).parameters.values()
        self._parameters: dict[str, Any] = {}
        for other in like if isinstance(like, tuple) else filter(None, [like]):
            taken = inspect.signature(other).parameters.values()
            self._parameters |= {p.name: (other, p) for p in taken if p.kind is p.KEYWORD_ONLY}
        self._parameters |= {p.name: (function, p) for p in own}
        inputs = [p for p in own if p.kind <= p.VAR_POSITIONAL]
        self._kinds = {k: str(each.annotation).split()[0] for k, each in enumerate(inputs)}
        is_variadic = any(each.kind is each.VAR_POSITIONAL for each in inputs)
        self._further = self._kinds[len(inputs) - 1] if is_variadic else "Absent"
        self.deciding = {k for k, kind in self._kinds.items() if kind in ("Numbers", "Deciding")}
        self.draws = "stream" in self._parameters

    def lacks(self, inputs: Sequence[str], attributes: Mapping[str, Any]) -> Iterator[str]:
        for k, name in enumerate(inputs):
            if name and self._kinds.get(k, self._further) == "Absent":
                yield f"{self.name} with an input at position {k}"
        for name, value in attributes.items():
            if name not in self._parameters:
                yield f"{self.name} with the attribute {name}"
                continue
            function, parameter = self._parameters[name]
            if str(parameter.annotation).startswith("Literal") and value not in typing.get_args(
                typing.get_type_hints(function)[name]
            ):
                yield f"{self.name} with {name}={value!r}"

    def extras(self, **available: Any) -> dict[str, Any]:
        return {name: value for name, value in available.items() if name in self._parameters}

    def __call__(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
        args = [
            None if each is None else _READERS.get(self._kinds.get(k, self._further), held)(each)
            for k, each in enumerate(inputs)
        ]
        result = self.function(*args, **attributes)
        if self.name in _MOVERS and isinstance(inputs[0], Narrow):
            result = Narrow(result, inputs[0].dtype)
        return tuple(result) if isinstance(result, tuple | list) else (result,)


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, inputs_read: int | None = None, like: Any = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update({name: Operator(name, function, inputs_read, like) for name in names})
        return function

    return register


def is_float(x: Tensor) -> bool:
    return x.dtype.kind not in "biu"
