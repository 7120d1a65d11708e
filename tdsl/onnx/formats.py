"""`weights=` and `activations=`: narrower formats than the model was saved in.

A rounded value is widened again at once, so operators see the model's own dtypes. Targets store
such a tensor in the narrow one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tdsl
from tdsl import Tensor
from tdsl.ir.graph.nodes import Reindex
from tdsl.ir.specs import block_float
from tdsl.onnx.extents import is_data

# The inputs of each kind of product that may be weights.
_PRODUCTS = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Einsum"), (0, 1)),
    **dict.fromkeys(("Conv", "FusedConv", "ConvTranspose", "Attention"), (1,)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2)),
}
_TABLES = {"Gather": (0,), "EmbedLayerNormalization": (2, 3, 4)}


@dataclass(frozen=True)
class Formats:
    weights: str | None = None
    activations: str | None = None

    def operands(self, operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        kind, found = operator.rpartition(".")[2], list(inputs)
        for k in (_PRODUCTS | _TABLES).get(kind, ()) if self.weights else ():
            x: Any = inputs[k] if k < len(inputs) else None
            if not _is_float_matrix(x) or (isinstance(x, Tensor) and is_data(x.node)):
                continue
            if kind in _TABLES:
                found[k] = _rounded(x, _unblocked(self.weights))
            elif "Conv" in kind:
                found[k] = _in_rows(x, self.weights, int(kind == "ConvTranspose"))
            else:
                is_turned = kind in ("RNN", "GRU", "LSTM") or attributes.get(f"trans{'AB'[k]}")
                found[k] = (
                    _rounded(x.mT, self.weights).mT if is_turned else _rounded(x, self.weights)
                )
        return found

    def result(self, operator: str, y: Any) -> Any:
        """Vectors are left alone, since shapes are computed in them, and so are mere views."""
        if not (self.activations and isinstance(y, Tensor) and _is_float_matrix(y)):
            return y
        kind = operator.rpartition(".")[2]
        if not is_data(y.node) or (isinstance(y.node, Reindex) and kind not in _PRODUCTS):
            return y
        if "Conv" in kind and block_float(self.activations):
            return tdsl.moveaxis(_rounded(tdsl.moveaxis(y, 1, -1), self.activations), -1, 1)
        # Blocks end a kernel, which is worth it only after a product.
        return _rounded(y, self.activations if kind in _PRODUCTS else _unblocked(self.activations))


def _is_float_matrix(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray) and x.dtype.kind not in "biu" and x.ndim > 1


def _unblocked(name: str | None) -> str | None:
    return "bfloat16" if block_float(name) else name


def _rounded(x: Any, name: Any) -> Any:
    if isinstance(x, np.ndarray) and not block_float(name):
        stored = np.array(x, getattr(tdsl, name))
        stored.flags.writeable = False
        return tdsl.astype(stored, x.dtype)
    return tdsl.astype(x, name).astype(x.dtype)


def _in_rows(filters: Any, name: str | None, outputs: int) -> Any:
    """A convolution multiplies by a matrix that has a column for each output channel."""
    if not block_float(name):
        return _rounded(filters, name)
    axes = [*range(2, filters.ndim), 1 - outputs, outputs]
    turned = tdsl.transpose(filters, axes)
    matrix = _rounded(turned.reshape(math.prod(turned.shape[:-1]), turned.shape[-1]), name)
    return matrix.reshape(turned.shape).transpose(np.argsort(axes).tolist())
