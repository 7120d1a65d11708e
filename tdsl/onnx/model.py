"""A loaded model, which is an op over the model's inputs."""

from __future__ import annotations

import functools
import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

import tdsl
from tdsl.ir.errors import DTypeError, Error, TraceError
from tdsl.ir.specs import TensorSpec, format_named
from tdsl.lang.tracer.context import DomainError, add_check, current
from tdsl.onnx.formats import Formats
from tdsl.onnx.narrow import Narrow, held, holder_of
from tdsl.onnx.network import Context, Input, Network
from tdsl.onnx.operators import OPERATORS
from tdsl.onnx.reading import read_network
from tdsl.runtime.op import Op
from tdsl.runtime.program import Program

_MOST_OPS = 64

# For each input that is passed: its name, how many tensors it has, and if its value decides a
# shape, its dtype, shape and bytes.
Key = tuple[tuple[str, int, Any], ...]


def load(
    source: Any,
    *,
    weights: Any = None,
    activations: Any = None,
    seed: int | None = None,
    **options: Any,
) -> Model:
    """Read an ONNX model from a path, an open file, bytes or an `onnx.ModelProto`.

    `weights` and `activations` name narrower formats to round those to, such as "bfloat16" or
    "bfloat8_b". `seed` makes the random numbers of its calls repeatable. `options` are those of
    `tdsl.op`, such as `device`. Raises `UnsupportedError` with all that the model needs and tdsl
    lacks, or `ModelError` if it is damaged.
    """
    tdsl.op(**options)  # a wrong option is reported here, and not at the first call
    if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
        raise DomainError(f"seed must be None or an integer that is not negative, not {seed!r}")
    formats = Formats(format_named("weights", weights), format_named("activations", activations))
    return Model(read_network(source), options, seed, formats)


class Model:
    """What `load` returns. Call it with its inputs by name, and get a dict of its outputs."""

    input_names: tuple[str, ...]
    """The inputs that a call needs. An input that has a default in the model may be passed too."""

    output_names: tuple[str, ...]
    """The keys of what a call returns."""

    def __init__(
        self,
        network: Network,
        options: Mapping[str, Any],
        seed: Any = None,
        formats: Formats | None = None,
    ) -> None:
        self._network, self._options, self._formats = network, options, formats or Formats()
        self._seeds = _seeds_for(network, seed)
        make = functools.partial(_make_op, network, options, self._formats, self._seeds is not None)
        self._op = functools.lru_cache(_MOST_OPS)(make)
        self._pins_all = False
        self.input_names = tuple(name for name in network.inputs if name not in network.constants)
        self.output_names = network.outputs

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        results = self._apply(lambda op: op, inputs)
        results = {k: _as_result(value) for k, value in results.items()}
        for name, dtype in self._network.narrow_outputs:
            results[name] = results[name].astype(dtype)
        return results

    def compile(self, /, **specs: Any) -> Program:
        """Compile for a `TensorSpec` or an array for each input; by default, as it is declared.

        An input that decides a shape needs its value, and the program accepts no other. The
        program takes the inputs in order, or by their names with `_` for each odd character. If
        the model draws random numbers, it then takes their `seed`, a NumPy uint64.
        """
        declared = {
            name: _declared_spec(self._network.inputs[name])
            for name in self.input_names
            if name not in specs
        }
        program: Program = self._apply(lambda op: op.compile, declared | specs)
        return program

    def _apply(self, method: Callable[[Op], Any], given: Mapping[str, Any]) -> Any:
        op, values = self._bind(given, self._pins_all)
        try:
            return method(op)(*values)
        except Error:
            more = [x for x in self._network.inputs.values() if x.may_decide and not x.decides]
            if self._pins_all or not more:
                raise
        op, values = self._bind(given, pins_all=True)
        result = method(op)(*values)
        self._pins_all = True
        return result

    def _bind(self, given: Mapping[str, Any], pins_all: bool) -> tuple[Op, list[Any]]:
        inputs = self._network.inputs
        unknown = [f"there is no input {name!r}" for name in given if name not in inputs]
        absent = [name for name in self.input_names if given.get(name) is None]
        missing = [f"input {name!r} is missing" for name in absent if not inputs[name].is_optional]
        if unknown or missing:
            raise TraceError(f"{'; '.join(unknown + missing)}; the model takes {self.input_names}")
        key, values = [], list[Any]()
        for name, declared in inputs.items():
            if (value := given.get(name)) is None:
                continue
            if declared.is_sequence and not isinstance(value, list | tuple):
                raise DTypeError(f"input {name!r} is a sequence, so pass a list of arrays")
            arrays = [_as_array(declared, x) for x in (value if declared.is_sequence else [value])]
            is_pinned = declared.decides or (pins_all and declared.may_decide)
            key.append((name, len(arrays), is_pinned and _contents(name, arrays[0])))
            values += arrays
        if self._seeds is not None:
            values.append(self._seeds.integers(1 << 64, dtype=np.uint64))
        return self._op(tuple(key)), values

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._network, self._options, self._seeds, self._formats)

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self.input_names), ", ".join(self.output_names)
        return f"<tdsl.onnx.Model {self._network.name}({inputs}) -> {outputs}>"


def _seeds_for(network: Network, seed: Any) -> np.random.Generator | None:
    """The source of a seed for each call, if the model draws."""
    # Dropout draws only when it is told to train.
    steps = [step for step in network.all_steps() if OPERATORS[step.operator].draws]
    steps = [step for step in steps if step.operator != "Dropout" or len(step.inputs) > 2]
    own = [step.attributes.get("seed") for step in steps]
    if seed is None and steps and None not in own:
        seed = np.array(own, np.float64).view(np.uint64)
    return np.random.default_rng(seed) if steps else None


def _as_result(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(np.asarray, value))
    return np.asarray(value) if isinstance(value, np.generic) else value


def _as_array(declared: Input, value: Any) -> Any:
    """Python numbers and lists have no dtype of their own, so they take the model's."""
    if (holder := holder_of(declared.dtype)) and not isinstance(value, TensorSpec):
        if getattr(value, "dtype", declared.dtype) != declared.dtype:
            raise DTypeError(
                f"input {declared.name!r} must hold {declared.dtype}, not {value.dtype}"
            )
        return np.asarray(value, declared.dtype).astype(holder)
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
    if declared.is_sequence:
        raise TraceError(f"input {declared.name!r} is a sequence; pass a list of TensorSpecs")
    if declared.shape is None or declared.dtype is None:
        raise TraceError(f"the model does not describe input {declared.name!r}; pass a TensorSpec")
    shape = [
        each if isinstance(each, int) else _identifier(each or f"{declared.name}_{axis}")
        for axis, each in enumerate(declared.shape)
    ]
    return TensorSpec(shape, holder_of(declared.dtype) or declared.dtype)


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


def _make_op(
    network: Network, options: Mapping[str, Any], formats: Formats, draws: bool, key: Key
) -> Op:
    def model(*tensors: Any) -> dict[str, Any]:
        rest, values = iter(tensors), dict.fromkeys(network.inputs.keys() - network.constants)
        for name, count, contents in key:
            declared = network.inputs[name]
            items = [_traced_input(declared, next(rest), contents) for _ in range(count)]
            values[name] = tuple(items) if declared.is_sequence else formats.result("", items[0])
        results = network.run(values, Context(network.sources(), formats, tuple(rest)))
        return dict(zip(network.outputs, map(_traced_result, results), strict=True))

    names = [name for name, count, _ in key for _ in range(count)] + ["seed"] * draws
    model.__name__ = model.__qualname__ = _identifier(network.name or "model")
    model.__signature__ = _signature(names)  # type: ignore[attr-defined]
    return tdsl.op(model, **options)


def _traced_input(declared: Input, x: Any, contents: Any) -> Any:
    declared.check(x := tdsl.asarray(x))
    for extent, wanted in zip(x.extents, declared.shape or (), strict=False):
        if isinstance(wanted, str):
            current().sizes.varying.update(extent.free)
    x = _pinned(declared.name, x, *contents) if contents else x
    return Narrow(x, np.dtype(declared.dtype)) if holder_of(declared.dtype) else x


def _traced_result(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(held, value))
    return None if value is None else held(value)


def _pinned(name: str, x: Any, dtype: np.dtype[Any], shape: tuple[int, ...], data: bytes) -> Any:
    """A model picks its op by this value, but a Program can be called with any other."""
    value = np.frombuffer(data, dtype).reshape(shape)
    message = f"input {name!r} decides a shape and was {value} when compiled; call the model itself"
    add_check(tdsl.any((x != value) & (x == x)).node, DomainError, message)
    return value
