"""The limits of the floating-point dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdsl.ir.dtypes import BFLOAT16
from tdsl.lang.tracer.primitives import as_dtype


def finfo(dtype: Any) -> Any:
    """As `np.finfo`, for bfloat16 too. It takes a dtype, an array or a tensor."""
    element = as_dtype(dtype if isinstance(dtype, type) else getattr(dtype, "dtype", dtype))
    if element is not BFLOAT16:
        return np.finfo(element.numpy)
    import ml_dtypes

    return ml_dtypes.finfo(element.numpy)
