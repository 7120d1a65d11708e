"""From a path, bytes or a proto to a proto whose functions are inlined."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner

from tdsl.ir.errors import TraceError
from tdsl.onnx.errors import ModelError
from tdsl.onnx.operators import OPERATORS

STANDARD_DOMAINS = ("", "ai.onnx")
_LARGEST_SHAPE_TENSOR = 64


def open_model(source: Any) -> tuple[onnx.ModelProto, str, Path | None]:
    """The proto, what to call it in messages, and its file if it has one."""
    is_path = isinstance(source, str | os.PathLike)
    path = os.fspath(source) if is_path else getattr(source, "name", None)
    name = path if isinstance(path, str) else "the model"
    if not (is_path or isinstance(source, onnx.ModelProto | bytes) or hasattr(source, "read")):
        raise TraceError(
            f"expected a path, a file, bytes or an onnx.ModelProto, not a {type(source).__name__}"
        )
    try:
        if isinstance(source, bytes):
            source = onnx.load_model_from_string(source)
        elif not isinstance(source, onnx.ModelProto):
            source = onnx.load(source, load_external_data=False)
    except OSError:
        raise
    except Exception as error:  # each of onnx's file formats has its own parse error
        raise ModelError(f"{name} is damaged or is not an ONNX file: {error}") from error
    if not (source.graph.output and source.opset_import):
        missing = "opset" if source.graph.output else "graph with outputs"
        raise ModelError(f"{name} is damaged or is not an ONNX model: it has no {missing}")
    return source, name, Path(name).absolute() if name is path else None


def read_tensor(tensor: onnx.TensorProto, model: Path | None) -> Any:
    """Its elements, which may be in a file beside the model's.

    onnx follows no symbolic link, lest a model read any file of the user's. One is followed here if
    it stays in the model's folder, or leads beside the file that the model's own link leads to.
    """
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return onnx.numpy_helper.to_array(tensor)
    if model is None:
        raise ModelError("it is in another file; load the model by its path")
    folder, located = model.parent.resolve(), copy.copy(tensor)
    entries = {entry.key: entry for entry in located.external_data}
    location = Path(entries["location"].value)
    target = (folder / location).resolve()
    if target != folder / location and not location.anchor and ".." not in location.parts:
        if not (target.is_relative_to(folder) or target.parent == model.resolve().parent):
            raise ModelError(
                f"{location} is a symbolic link that leaves the model's folder, for {target}; "
                "if you trust the model, put a copy of that file in place of the link"
            )
        folder, entries["location"].value = target.parent, target.name
    return onnx.numpy_helper.to_array(located, str(folder))


def operator_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from all_nodes(attribute.g)


def with_functions_inlined(model: onnx.ModelProto) -> onnx.GraphProto:
    """Expand the model's own functions, and operators that the standard defines by others.

    The graph that comes back may lack the large initializers, which would only be copied about.
    """
    if model.functions:
        model = onnx.inliner.inline_local_functions(_without_weights(model))
    tried: set[tuple[str, str]] = set()
    while defined := _defined_operators(model.graph) - tried:
        tried |= defined
        model = onnx.inliner.inline_selected_functions(
            _without_weights(model), sorted(defined), inline_schema_functions=True
        )
    return model.graph


def _defined_operators(graph: onnx.GraphProto) -> set[tuple[str, str]]:
    used = {
        (node.op_type, "" if node.domain in STANDARD_DOMAINS else node.domain)
        for node in all_nodes(graph)
        if operator_of(node) not in OPERATORS
    }
    schemas: list[Any] = [onnx.defs.get_schema(*each) for each in used if onnx.defs.has(*each)]
    return {
        (s.domain, s.name) for s in schemas if s.has_function or s.has_context_dependent_function
    }


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    graph, small = model.graph, []
    inputs = {each.name: each for each in graph.input}
    for tensor in graph.initializer:
        is_inside = tensor.data_location != onnx.TensorProto.EXTERNAL
        if is_inside and len(tensor.dims) < 2 and sum(tensor.dims) <= _LARGEST_SHAPE_TENSOR:
            small.append(tensor)
        else:
            described = (tensor.name, tensor.data_type, tensor.dims)
            inputs.setdefault(tensor.name, onnx.helper.make_tensor_value_info(*described))
    light = onnx.helper.make_graph(
        graph.node, graph.name, [*inputs.values()], graph.output, small, value_info=graph.value_info
    )
    return onnx.helper.make_model(
        light,
        opset_imports=model.opset_import,
        functions=model.functions,
        ir_version=model.ir_version,
    )
