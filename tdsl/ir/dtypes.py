"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """One of the instances below, so compare with `is`."""

    name: str
    kind: str  # as in NumPy: "b", "i", "u" or "f"
    bytes: int
    numpy: np.dtype[Any]

    @property
    def bits(self) -> int:
        return 8 * self.bytes

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def lowest(self) -> int | float:
        if self.is_float:
            return -np.inf
        return -(1 << self.bits - 1) if self.kind == "i" else 0

    @property
    def highest(self) -> int | float:
        if self.is_float:
            return np.inf
        return 1 if self.kind == "b" else (1 << self.bits - (self.kind == "i")) - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _define(name: str, kind: str, scalar_type: Any) -> DType:
    dtype = np.dtype(scalar_type)
    return DType(name, kind, dtype.itemsize, dtype)


BOOL = _define("bool", "b", np.bool_)
INT8, INT16, INT32, INT64 = (_define(f"i{n}", "i", f"int{n}") for n in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (_define(f"u{n}", "u", f"uint{n}") for n in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (_define(f"f{n}", "f", f"float{n}") for n in (16, 32, 64))
BFLOAT16 = _define("bf16", "f", ml_dtypes.bfloat16)

# Extents and positions: 64 bits that are assumed never to wrap, so algebra applies to them.
INDEX = _define("index", "i", np.int64)

INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
TENSOR_DTYPES = (BOOL, *INTEGERS, *FLOATS)
FROM_NUMPY = {dtype.numpy: dtype for dtype in TENSOR_DTYPES}


def _named(name: str) -> DType:
    return next(dtype for dtype in (*TENSOR_DTYPES, INDEX) if dtype.name == name)
