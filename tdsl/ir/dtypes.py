"""Element types."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from tdsl.ir.records import record


def numpy_dtype(description: Any) -> np.dtype[Any]:
    """`np.dtype`, which knows "bfloat16" only once the slow import of ml_dtypes has been made."""
    if isinstance(description, str) and description == "bfloat16":
        import ml_dtypes

        description = ml_dtypes.bfloat16
    return np.dtype(description)


def is_numpy_number(value: Any) -> bool:
    """Whether it is a numeric NumPy scalar. A bfloat16 is one, though it is no `np.number`."""
    return isinstance(value, np.generic) and not isinstance(value, np.flexible | np.datetime64)


@record(eq=False)
class DType:
    """One of the instances below, so compare with `is`."""

    name: str
    kind: str  # as in NumPy: "b", "i", "u", "f" or "c"
    bytes: int
    numpy_name: str

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_dtype(self.numpy_name)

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
    def is_complex(self) -> bool:
        return self.kind == "c"

    @property
    def is_inexact(self) -> bool:
        return self.kind in "fc"

    @property
    def part(self) -> DType:
        """The dtype of the real part."""
        return self if self.kind != "c" else FLOAT32 if self.bytes == 8 else FLOAT64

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


def _define(name: str, kind: str, numpy_name: str) -> DType:
    return DType(name, kind, np.dtype(numpy_name).itemsize, numpy_name)


BOOL = _define("bool", "b", "bool")
INT8, INT16, INT32, INT64 = (_define(f"i{n}", "i", f"int{n}") for n in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (_define(f"u{n}", "u", f"uint{n}") for n in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (_define(f"f{n}", "f", f"float{n}") for n in (16, 32, 64))
BFLOAT16 = DType("bf16", "f", 2, "bfloat16")
# Only the graph has these, and only until it is promoted.
COMPLEX64, COMPLEX128 = (_define(f"c{n}", "c", f"complex{n}") for n in (64, 128))

# Extents and positions: 64 bits that are assumed never to wrap, so algebra applies to them.
INDEX = _define("index", "i", "int64")

INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
TENSOR_DTYPES = (BOOL, *INTEGERS, *FLOATS)
ALL_DTYPES = (*TENSOR_DTYPES, COMPLEX64, COMPLEX128)


def complex_of(dtype: DType) -> DType:
    """The narrowest complex dtype that holds this float or complex one."""
    return COMPLEX128 if dtype.part is FLOAT64 else COMPLEX64


class _FromNumpy(Mapping[Any, DType]):
    """The tensor dtypes by NumPy's dtype. Looking up the others does not import ml_dtypes."""

    def __init__(self) -> None:
        self._builtin = {dtype.numpy: dtype for dtype in ALL_DTYPES if dtype is not BFLOAT16}

    def __getitem__(self, key: Any) -> DType:
        if key not in self._builtin and str(key) == "bfloat16" and key.isnative:
            return BFLOAT16
        return self._builtin[key]

    def __iter__(self) -> Iterator[np.dtype[Any]]:
        return (dtype.numpy for dtype in ALL_DTYPES)

    def __len__(self) -> int:
        return len(ALL_DTYPES)


FROM_NUMPY = _FromNumpy()


def _named(name: str) -> DType:
    return next(dtype for dtype in (*ALL_DTYPES, INDEX) if dtype.name == name)
