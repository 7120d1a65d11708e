"""A loaded model, which is an op over the model's inputs."""

from __future__ import annotations

import functools
import inspect
import keyword
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import tdsl
from tdsl.ir.errors import DTypeError, TraceError
from tdsl.ir.specs import TensorSpec
from tdsl.lang.tracer.context import DomainError, add_check
from tdsl.onnx.network import Input, Network
from tdsl.onnx.reading import read_network
from tdsl.runtime.op import Op
from tdsl.runtime.program import Program

_MOST_OPS = 64

# For each input that is passed: its name, and its dtype, shape and bytes if they decide a shape.
Key = tuple[tuple[str, Any], ...]


def load(source: Any, **options: Any) -> Model:
    """Read an ONNX model from a path, an open file, bytes or an `onnx.ModelProto`.

    `options` are those of `tdsl.op`, such as `device`. Raises `UnsupportedError` with all that the
    model needs and tdsl lacks, or `ModelError` if it is damaged.
    """
    tdsl.op(**options)  # a wrong option is reported here, and not at the first call
    return Model(read_network(source), options)


class Model:
    """What `load` returns. Call it with its inputs by name, and get a dict of its outputs."""

    input_names: tuple[str, ...]
    """The inputs that a call needs. An input that has a default in the model may be passed too."""

    output_names: tuple[str, ...]
    """The keys of what a call returns."""

    def __init__(self, network: Network, options: Mapping[str, Any]) -> None:
        self._network, self._options = network, options
        self._op = functools.lru_cache(_MOST_OPS)(functools.partial(_make_op, network, options))
        self.input_names = tuple(name for name in network.inputs if name not in network.constants)
        self.output_names = network.outputs

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        op, values = self._bind(inputs)
        return {
            k: np.asarray(v) if isinstance(v, np.generic) else v for k, v in op(*values).items()
        }

    def compile(self, /, **specs: Any) -> Program:
        """Compile for a `TensorSpec` or an array for each input; by default, as it is declared.

        An input that decides a shape needs its value, and the program accepts no other. The
        program takes the inputs in order, or by their names with `_` for each odd character.
        """
        declared = {
            name: _declared_spec(self._network.inputs[name])
            for name in self.input_names
            if name not in specs
        }
        op, values = self._bind(declared | specs)
        return op.compile(*values)

    def _bind(self, given: Mapping[str, Any]) -> tuple[Op, list[Any]]:
        inputs = self._network.inputs
        unknown = [f"there is no input {name!r}" for name in given if name not in inputs]
        missing = [f"input {name!r} is missing" for name in self.input_names if name not in given]
        if unknown or missing:
            raise TraceError(f"{'; '.join(unknown + missing)}; the model takes {self.input_names}")
        values = {n: _as_array(each, given[n]) for n, each in inputs.items() if n in given}
        key = tuple([(n, inputs[n].decides and _contents(n, x)) for n, x in values.items()])
        return self._op(key), list(values.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._network, self._options)

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self.input_names), ", ".join(self.output_names)
        return f"<tdsl.onnx.Model {self._network.name}({inputs}) -> {outputs}>"


def _as_array(declared: Input, value: Any) -> Any:
    """Python numbers and lists have no dtype of their own, so they take the model's."""
    if hasattr(value, "dtype") or hasattr(value, "__dlpack__"):
        return value
    natural = np.asarray(value)
    if declared.dtype is None:
        return natural
    kinds = "biu" if declared.dtype.kind in "iu" else "b" if declared.dtype == bool else "biuf"
    if natural.size and natural.dtype.kind not in kinds:
        raise DTypeError(f"input {declared.name!r} must hold {declared.dtype}, not {natural.dtype}")
    return np.asarray(value, declared.dtype)


def _contents(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, TensorSpec):
        raise TraceError(f"input {name!r} decides a shape, so pass its value and not a TensorSpec")
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def _declared_spec(declared: Input) -> TensorSpec:
    if declared.shape is None or declared.dtype is None:
        raise TraceError(f"the model does not describe input {declared.name!r}; pass a TensorSpec")
    shape = [
        each if isinstance(each, int) else _identifier(each or f"{declared.name}_{axis}")
        for axis, each in enumerate(declared.shape)
    ]
    return TensorSpec(shape, declared.dtype)


def _identifier(name: str) -> str:
    name = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    return f"{name}_" if keyword.iskeyword(name) else name


def _signature(names: Iterable[str]) -> inspect.Signature:
    taken: list[str] = []
    for name in map(_identifier, names):
        while name in taken:
            name += "_"
        taken.append(name)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in taken])


def _make_op(network: Network, options: Mapping[str, Any], key: Key) -> Op:
    def model(*tensors: Any) -> dict[str, Any]:
        values = {}
        for (name, contents), x in zip(key, tensors, strict=True):
            values[name] = x = tdsl.asarray(x)
            network.inputs[name].check(x)
            if contents:
                values[name] = _pinned(name, x, *contents)
        return dict(zip(network.outputs, network.run(values), strict=True))

    model.__name__ = model.__qualname__ = _identifier(network.name or "model")
    model.__signature__ = _signature(name for name, _ in key)  # type: ignore[attr-defined]
    return tdsl.op(model, **options)


def _pinned(name: str, x: Any, dtype: np.dtype[Any], shape: tuple[int, ...], data: bytes) -> Any:
    """A model picks its op by this value, but a Program can be called with any other."""
    value = np.frombuffer(data, dtype).reshape(shape)
    message = f"input {name!r} decides a shape and was {value} when compiled; call the model itself"
    add_check(tdsl.any((x != value) & (x == x)).node, DomainError, message)
    return value
