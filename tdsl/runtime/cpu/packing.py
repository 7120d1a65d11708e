"""Captured matrices in the order that the kernels stream them."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tdsl.ir.loops.statements import Panels

_ALIGNMENT = 64
# The variants of an op share these. Each also holds the original, so its address is not reused.
_packed: WeakValueDictionary[Any, np.ndarray[Any, Any]] = WeakValueDictionary()


def packed(array: np.ndarray[Any, Any], panels: Panels) -> np.ndarray[Any, Any]:
    if (found := _packed.get(key := (array.ctypes.data, array.dtype, panels))) is not None:
        return found
    start, rows, columns, row_stride, column_stride, width = panels
    strides = row_stride * array.itemsize, column_stride * array.itemsize
    matrix = np.ndarray(
        (rows, columns),
        array.dtype,
        array.reshape(-1).view(np.uint8),
        start * array.itemsize,
        strides,
    )
    count = -(-columns // width)
    memory = np.zeros(count * rows * width * array.itemsize + _ALIGNMENT, np.uint8)
    result = np.ndarray((count, rows, width), array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    for panel, first in zip(result, range(0, columns, width), strict=True):
        panel[:, : columns - first] = matrix[:, first : first + width]
    return _packed.setdefault(key, result)
