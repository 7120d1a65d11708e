"""The table from ONNX's operators to tdsl's functions."""

from tdsl.onnx.operators import (  # noqa: F401
    elementwise,
    indexing,
    layers,
    quantization,
    reductions,
    resizing,
    shapes,
    windows,
)
from tdsl.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
