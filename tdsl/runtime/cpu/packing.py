"""Captured matrices in the order that the kernels stream them."""

from __future__ import annotations

import math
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
    start, rows, columns, row_stride, column_stride, width, group = panels
    strides = row_stride * array.itemsize, column_stride * array.itemsize
    matrix = np.ndarray(
        (rows, columns),
        array.dtype,
        array.reshape(-1).view(np.uint8),
        start * array.itemsize,
        strides,
    )
    if not width:
        return _packed.setdefault(key, matrix.sum(0, np.int32))
    shape = -(-columns // width), -(-rows // group), width, group
    memory = np.zeros(math.prod(shape) * array.itemsize + _ALIGNMENT, np.uint8)
    result = np.ndarray(shape, array.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
    for panel, first in zip(result, range(0, columns, width), strict=True):
        for k in range(group):
            piece = matrix[k::group, first : first + width]
            panel[: len(piece), : columns - first, k] = piece
    return _packed.setdefault(key, result)
