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
from tdsl.onnx.errors import ModelError, UnsupportedError
from tdsl.onnx.files import STANDARD_DOMAINS, open_model, read_tensor, with_functions_inlined
from tdsl.onnx.network import Array, Input, Network, Step
from tdsl.onnx.operators import OPERATORS

OLDEST_OPSET = 11
_DAMAGE = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, KeyError)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def read_network(source: Any) -> Network:
    model, name, path = open_model(source)
    reader = _Reader(model, name, path)
    try:
        network = reader.read(model)
    except ModelError:
        raise
    except (*_DAMAGE, TypeError, OSError, RuntimeError) as error:
        raise ModelError(f"{name} is damaged or is not a valid model: {error}") from error
    if reader.lacks:
        listed = "".join(f"\n  - {lack}" for lack in reader.lacks.values())
        raise UnsupportedError(f"tdsl cannot run {name}. It lacks:{listed}")
    return network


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
        self.opset = max(versions, default=OLDEST_OPSET)
        self.checker = onnx.checker.C.CheckerContext()
        self.checker.ir_version, self.checker.opset_imports = onnx.IR_VERSION, {"": self.opset}

    def lack(self, what: str, where: str) -> None:
        self.lacks.setdefault(what, _Lack(what, where)).uses += 1

    def read(self, model: onnx.ModelProto) -> Network:
        if self.opset > (newest := onnx.defs.onnx_opset_version()):
            self.lack(f"opset {self.opset}", f"the installed onnx package knows up to {newest}")
        inputs = {each.name: self.input(each) for each in model.graph.input}
        network = self.graph(with_functions_inlined(model), model.graph, set(inputs))
        for each in model.graph.output:
            if each.type.WhichOneof("value"):
                self.element_type(each.type, f"output {each.name!r}")
        for name in network.deciding_values() & inputs.keys():
            # Every new value compiles, which is fine for a list of extents and not for data.
            if len(inputs[name].shape or ()) > 1:
                self.lack("a shape or branch that depends on a tensor's data", f"input {name!r}")
            inputs[name] = replace(inputs[name], decides=True)
        return replace(network, inputs=inputs)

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
            if (step := self.step(node, where, defined)) is not None:
                steps.append(step)
            defined.update(node.output)
        outputs = tuple(each.name for each in graph.output)
        _require_defined(outputs, defined, "an output")
        return Network(graph.name, {}, constants, tuple(steps), outputs)

    def step(self, node: onnx.NodeProto, where: str, defined: set[str]) -> Step | None:
        name, is_standard = node.op_type, node.domain in STANDARD_DOMAINS
        if not (is_standard and name in OPERATORS):
            self.lack(f"operator {name if is_standard else f'{node.domain}.{name}'}", where)
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.GRAPH:
                    self.graph(attribute.g, attribute.g, defined)
            return None
        if self.opset < OLDEST_OPSET and _version(name, self.opset) != _version(name, OLDEST_OPSET):
            self.lack(f"{name} of opset {self.opset}, which is older than {OLDEST_OPSET}", where)
            return None
        # The checker would need a subgraph's scope, and the folder of a Constant's data.
        if not (node.domain or any(a.HasField("g") or a.HasField("t") for a in node.attribute)):
            onnx.checker.check_node(node, self.checker)
        operator = OPERATORS[name]
        attributes = {each.name: self.attribute(each, where, defined) for each in node.attribute}
        for lack in operator.lacks(attributes):
            self.lack(lack, where)
        outputs = list(node.output)
        while outputs and not outputs[-1]:
            outputs.pop()
        attributes |= operator.extras(opset=self.opset, outputs=len(outputs))
        return Step(name, where, tuple(node.input), attributes, tuple(outputs))

    def attribute(self, attribute: onnx.AttributeProto, where: str, defined: set[str]) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name in _TYPE_ATTRIBUTES:
            return self.dtype(value, where) if value else None
        if isinstance(value, onnx.TensorProto):
            return self.array(value, where)
        if isinstance(value, onnx.SparseTensorProto):
            return self.dense(value, where)
        if isinstance(value, onnx.GraphProto):
            return self.graph(value, value, defined)
        return value.decode() if isinstance(value, bytes) else value

    def dtype(self, code: int, where: str) -> np.dtype[Any]:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
        if dtype not in FROM_NUMPY or dtype.kind == "c":
            self.lack(f"element type {onnx.TensorProto.DataType.Name(code).lower()}", where)
        return dtype

    def element_type(self, declared: onnx.TypeProto, where: str) -> np.dtype[Any] | None:
        kind = declared.WhichOneof("value")
        if kind not in ("tensor_type", None):
            self.lack(f"values of {str(kind).replace('_', ' ')}", where)
        code = declared.tensor_type.elem_type
        return self.dtype(code, where) if code else None

    def input(self, info: onnx.ValueInfoProto) -> Input:
        declared = info.type.tensor_type
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
            for dim in declared.shape.dim
        )
        dtype = self.element_type(info.type, f"input {info.name!r}")
        return Input(info.name, dtype, shape if declared.HasField("shape") else None)

    def array(self, tensor: onnx.TensorProto, where: str) -> Array:
        self.dtype(tensor.data_type, where)
        try:
            return _frozen(read_tensor(tensor, self.path))
        except (*_DAMAGE, OSError, RuntimeError) as error:
            raise ModelError(f"{self.name}: the data of {where} cannot be read: {error}") from error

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


def _version(name: str, opset: int) -> int | None:
    return onnx.defs.get_schema(name, opset).since_version if onnx.defs.has(name, opset) else None


def _require_names(names: Iterable[str], kind: str) -> None:
    for name, uses in Counter(names).items():
        if not name or uses > 1:
            raise ValueError(f"{kind} {name!r} {'is defined twice' if name else 'needs a name'}")


def _require_defined(names: Sequence[str], defined: set[str], where: str) -> None:
    for name in names:
        if name not in defined:
            raise ValueError(f"{where} reads {name!r}, which nothing before it defines")
