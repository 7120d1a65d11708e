"""The table from ONNX's operators to tdsl's functions."""

from tdsl.onnx.operators import (  # noqa: F401
    attention,
    control,
    draws,
    elementwise,
    fused,
    indexing,
    layers,
    packed,
    quantization,
    quantized,
    recurrent,
    reductions,
    resizing,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
    windows,
)
from tdsl.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
