"""Where NumPy keeps its compiled loops, by the layouts of its C interface for all of version 2.

A program gets an address as data, since its code outlives this process in the disk cache.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from tdsl.ir.dtypes import FROM_NUMPY, DType

_GET_ARRAY_FUNCTIONS, _GET_FLOAT_ERRORS = 365, 28  # in the tables of arrays and of ufuncs
_FIRST_SORT, _KINDS = 33, ("quicksort", "heapsort", "stable")  # in PyArray_ArrFuncs


class _Ufunc(ctypes.Structure):
    """The start of PyUFuncObject."""

    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("functions", "data")),
        ("ntypes", ctypes.c_int),
    )


def _entry(table: str, number: int) -> int:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = getattr(np._core._multiarray_umath, table)  # type: ignore[attr-defined]
    start = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return ctypes.c_int64.from_address(start + 8 * number).value


def ufunc_loop(ufunc: Any, dtypes: tuple[DType, ...]) -> list[int] | None:
    """The inner loop, its data, and the function that takes a thread's floating-point flags."""
    if not isinstance(ufunc, np.ufunc):
        return None
    fields = _Ufunc.from_address(id(ufunc))
    if (fields.nargs, fields.ntypes) != (ufunc.nargs, ufunc.ntypes) or not fields.functions:
        return None
    for number, codes in enumerate(ufunc.types):
        if tuple(FROM_NUMPY.get(np.dtype(c)) for c in codes.replace("->", "")) == dtypes:
            found = [fields.functions[number], fields.data[number] if fields.data else 0]
            return [*found, _entry("_UFUNC_API", _GET_FLOAT_ERRORS)] if found[0] else None
    return None


def sort_loop(name: str, dtype: DType, kind: str) -> list[int] | None:
    """`name` is "sort" or "argsort"."""
    if dtype.numpy.kind not in "biuf" or kind == "heapsort":  # which later versions ignore
        return None
    get = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object)
    functions = get(_entry("_ARRAY_API", _GET_ARRAY_FUNCTIONS))(dtype.numpy)
    address = functions[_FIRST_SORT + len(_KINDS) * (name == "argsort") + _KINDS.index(kind)]
    return [address, 0, 0] if address else None
