"""The onnx package's interface for back ends."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tdsl.ir.errors import TraceError
from tdsl.onnx.errors import UnsupportedError
from tdsl.onnx.model import Model, load

# Other keywords are meant for other back ends; onnx's test runner passes its tolerances too.
_OPTIONS = ("schedule", "fidelity")


class _Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a sequence or one array. The result is indexed by position or name."""
        results = self.model(**_named(self.model.input_names, inputs))
        return self._outputs(*[results[name] for name in self.model.output_names])


def _named(names: tuple[str, ...], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise TraceError(f"got {len(values)} inputs, but the model takes {names}")
    return dict(zip(names, values, strict=True))


class Backend(base.Backend):
    """tdsl as an `onnx.backend.base.Backend`, on the device "CPU"."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether `device`, in onnx's spelling, is the CPU."""
        return device.partition(":")[0].upper() == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether tdsl has all that `model` needs."""
        try:
            cls.prepare(model, device)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        """Load `model`. The result has `run(inputs)`."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"Backend runs on 'CPU', not {device!r}; see load(device=...)")
        return _Prepared(load(model, **{key: kwargs[key] for key in _OPTIONS if key in kwargs}))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, under the opset `opset_version` or else the newest."""
        named = _named(tuple(filter(None, node.input)), inputs)
        arrays = {name: np.asarray(value) for name, value in named.items()}
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype.newbyteorder("=")), x.shape
            )
            for name, x in arrays.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
        return cls.prepare(model, device, **kwargs).run(arrays)
