"""From a proto to plain data, with a list of all that tdsl lacks to run it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tdsl.ir.dtypes import FROM_NUMPY
from tdsl.onnx.deciding import with_deciding_marked
from tdsl.onnx.errors import ModelError, UnsupportedError
from tdsl.onnx.files import (
    STANDARD_DOMAINS,
    open_model,
    operator_of,
    read_tensor,
    with_functions_inlined,
)
from tdsl.onnx.narrow import Narrow, holder_of
from tdsl.onnx.network import Array, Input, Network, Step
from tdsl.onnx.old_opsets import OLDEST_CURRENT_OPSET, upgraded
from tdsl.onnx.operators import OPERATORS

_DAMAGE = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, KeyError)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")


def read_network(source: Any) -> Network:
    model, name, path = open_model(source)
    reader = _Reader(model, name, path)
    try:
        network = reader.read(model)
    except (*_DAMAGE, TypeError, OSError, RuntimeError) as error:
        if isinstance(error, _Unreadable):
            raise ModelError(str(error)) from error.__cause__
        raise ModelError(f"{name} is damaged or is not a valid model: {error}") from error
    if reader.lacks:
        listed = "".join(f"\n  - {lack}" for lack in reader.lacks.values())
        raise UnsupportedError(f"tdsl cannot run {name}. It lacks:{listed}")
    return network


class _Unreadable(ModelError):
    """Weights that cannot be read, though the model may be sound."""


@dataclass
class _Lack:
    what: str
    first_use: str
    uses: int = 0

    def __str__(self) -> str:
        others = f" and {self.uses - 1} more" if self.uses > 1 else ""
        return f"{self.what} ({self.first_use}{others})"


class _Reader:
    def __init__(self, model: onnx.ModelProto, name: str, path: Path | None) -> None:
        self.lacks: dict[str, _Lack] = {}
        self.name, self.path = name, path
        versions = [o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS]
        self.opset = max(versions, default=OLDEST_CURRENT_OPSET)
        self.checker = onnx.checker.C.CheckerContext()
        self.checker.ir_version, self.checker.opset_imports = onnx.IR_VERSION, {"": self.opset}

    def lack(self, what: str, where: str) -> None:
        self.lacks.setdefault(what, _Lack(what, where)).uses += 1

    def read(self, model: onnx.ModelProto) -> Network:
        if self.opset > (newest := onnx.defs.onnx_opset_version()):
            self.lack(f"opset {self.opset}", f"the installed onnx package knows up to {newest}")
        inputs = {each.name: self.input(each) for each in model.graph.input}
        network = self.graph(with_functions_inlined(model), model.graph, set(inputs))
        outputs = [self.input(each, "output") for each in model.graph.output]
        narrow: Any = tuple((each.name, each.dtype) for each in outputs if holder_of(each.dtype))
        inputs = with_deciding_marked(network, inputs)
        return replace(network, inputs=inputs, narrow_outputs=narrow)

    def graph(self, graph: onnx.GraphProto, weights: onnx.GraphProto, outer: set[str]) -> Network:
        constants = {t.name: self.array(t, f"weight {t.name!r}") for t in weights.initializer}
        for sparse in weights.sparse_initializer:
            constants[sparse.values.name] = self.dense(sparse, f"weight {sparse.values.name!r}")
        _require_names([each.name for each in weights.input], "input")
        _require_names([each.name for each in weights.initializer], "weight")
        given = {*constants, *(each.name for each in graph.input)}
        _require_names([*given, *(name for n in graph.node for name in n.output if name)], "value")
        _require_names({each.name for each in graph.output}, "output")
        defined, steps = {"", *outer, *given}, []
        for node in graph.node:
            where = f"node {node.name or ', '.join(node.output)!r}"
            _require_defined(node.input, defined, where)
            steps += self.steps(node, where, defined)
            defined.update(node.output)
        outputs = tuple(each.name for each in graph.output)
        _require_defined(outputs, defined, "an output")
        inputs = {each.name: Input(each.name, None, None) for each in graph.input}
        return Network(graph.name, inputs, constants, tuple(steps), outputs)

    def steps(self, node: onnx.NodeProto, where: str, defined: set[str]) -> list[Step]:
        if (name := operator_of(node)) not in OPERATORS:
            self.lack(_missing(name), where)
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.GRAPH:
                    self.graph(attribute.g, attribute.g, defined)
            return []
        # The checker would need a subgraph's scope, and the folder of a Constant's data. ONNX
        # Runtime writes some operators into opsets that do not have them.
        is_plain = not any(a.HasField("g") or a.HasField("t") for a in node.attribute)
        if is_plain and not node.domain and onnx.defs.has(name, self.opset):
            onnx.checker.check_node(node, self.checker)
        attributes = {each.name: self.attribute(each, where, defined) for each in node.attribute}
        steps = [Step(name, where, _named(node.input), attributes, _named(node.output))]
        if self.opset < OLDEST_CURRENT_OPSET:
            steps = upgraded(steps[0], self.opset)
        for step in steps:
            operator = OPERATORS[step.operator]
            for lack in operator.lacks(step.inputs, step.attributes):
                self.lack(lack, where)
            extras = operator.extras(opset=self.opset, outputs=len(step.outputs))
            step.attributes.update(extras | step.attributes)
        return steps

    def attribute(self, attribute: onnx.AttributeProto, where: str, defined: set[str]) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name in _TYPE_ATTRIBUTES:
            code = onnx.TensorProto.DataType.Value(value.decode()) if attribute.s else value
            return self.dtype(code, where) if code else None
        if attribute.strings:
            return [each.decode() for each in value]
        if isinstance(value, onnx.TensorProto):
            return self.array(value, where)
        if isinstance(value, onnx.SparseTensorProto):
            return self.dense(value, where)
        if isinstance(value, onnx.GraphProto):
            return self.graph(value, value, defined)
        return value.decode() if isinstance(value, bytes) else value

    def dtype(self, code: int, where: str) -> np.dtype[Any]:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
        if not (dtype in FROM_NUMPY or holder_of(dtype)) or dtype.kind == "c":
            self.lack(f"element type {onnx.TensorProto.DataType.Name(code).lower()}", where)
        return dtype

    def input(self, info: onnx.ValueInfoProto, role: str = "input") -> Input:
        declared, where = info.type, f"{role} {info.name!r}"
        if is_optional := declared.HasField("optional_type"):
            declared = declared.optional_type.elem_type
        if is_sequence := declared.HasField("sequence_type"):
            declared = declared.sequence_type.elem_type
        if (kind := declared.WhichOneof("value")) not in ("tensor_type", None):
            self.lack(f"values of {str(kind).replace('_', ' ')}", where)
        tensor = declared.tensor_type
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
            for dim in tensor.shape.dim
        )
        return Input(
            info.name,
            self.dtype(tensor.elem_type, where) if tensor.elem_type else None,
            # Exporters describe a sequence's tensors loosely, and ONNX Runtime does not check.
            shape if tensor.HasField("shape") and not is_sequence else None,
            is_sequence=is_sequence,
            is_optional=is_optional,
        )

    def array(self, tensor: onnx.TensorProto, where: str) -> Any:
        dtype = self.dtype(tensor.data_type, where)
        try:
            array = read_tensor(tensor, self.path)
        except (*_DAMAGE, OSError, RuntimeError) as error:
            raise _Unreadable(
                f"{self.name}: the data of {where} cannot be read: {error}"
            ) from error
        holder = holder_of(dtype)
        return Narrow(_frozen(array.astype(holder)), dtype) if holder else _frozen(array)

    def dense(self, sparse: onnx.SparseTensorProto, where: str) -> Array:
        values, indices = self.array(sparse.values, where), self.array(sparse.indices, where)
        array = np.zeros(sparse.dims, values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
        np.put(array, flat, values)
        return _frozen(array)


def _frozen(array: Array) -> Array:
    """A trace would take its own snapshot of an array that can be written to."""
    array = np.require(array, requirements=["C", "A"])
    array.flags.writeable = False
    return array


def _missing(name: str) -> str:
    if name.startswith("com.microsoft.nchwc."):
        return "one processor's own layout; optimize to ORT_ENABLE_EXTENDED and no further"
    return f"operator {name}"


def _named(names: Sequence[str]) -> tuple[str, ...]:
    """Without those that are left out at the end."""
    return tuple(names[: max((k + 1 for k, name in enumerate(names) if name), default=0)])


def _require_names(names: Iterable[str], kind: str) -> None:
    for name, uses in Counter(names).items():
        if not name or uses > 1:
            raise ModelError(f"{kind} {name!r} {'is defined twice' if name else 'needs a name'}")


def _require_defined(names: Sequence[str], defined: set[str], where: str) -> None:
    for name in names:
        if name not in defined:
            raise ModelError(f"{where} reads {name!r}, which nothing before it defines")
