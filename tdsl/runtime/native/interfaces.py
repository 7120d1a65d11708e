"""What native code uses of the C interfaces of CPython and NumPy 2."""

from __future__ import annotations

import ctypes
import functools
import sys
import time
from typing import Any

import numpy as np

from tdsl.runtime.native.words import Value, Word, outside_address, outside_call, stack_words

HEAD = object.__basicsize__  # an object's own fields start here, and its type is just before
CONTIGUOUS, ALIGNED, WRITEABLE = 0x3, 0x100, 0x400  # flags of an array; the first in either order

_PYTHON_FUNCTIONS: list[str] = []
_NUMPY_FUNCTIONS = {"PyArray_Return": 76, "PyArray_NewFromDescr": 94, "PyDataMem_SetHandler": 304}
_NUMPY_DEFAULT_HANDLER = 306
_OBJECTS = {"None": None, "NotImplemented": NotImplemented, "ndarray": np.ndarray, "tuple": tuple}


class _Function:
    def __init__(self, name: str, returns: str = "i64") -> None:
        self.name, self.returns = name, returns
        if name not in _NUMPY_FUNCTIONS:
            _PYTHON_FUNCTIONS.append(name)

    def __call__(self, *arguments: Value) -> Word:
        return outside_call(f"tdsl_{self.name}", arguments, self.returns)


hold, drop = _Function("Py_IncRef"), _Function("Py_DecRef")  # both accept null
call_object = _Function("PyObject_Vectorcall")
compare = _Function("PyObject_RichCompareBool", "i32")
clear_error = _Function("PyErr_Clear")
fetch_error, restore_error = _Function("PyErr_Fetch"), _Function("PyErr_Restore")
check_signals = _Function("PyErr_CheckSignals", "i32")
no_memory = _Function("PyErr_NoMemory")
dict_item = _Function("PyDict_GetItem")
int_value, new_int = _Function("PyLong_AsLongLongAndOverflow"), _Function("PyLong_FromLongLong")
new_tuple = _Function("PyTuple_New")
malloc, free = _Function("PyMem_Malloc"), _Function("PyMem_Free")
release_gil, acquire_gil = _Function("PyEval_SaveThread"), _Function("PyEval_RestoreThread")
start_thread = _Function("PyThread_start_new_thread", "i32")  # a C long, so compare the low half
new_lock = _Function("PyThread_allocate_lock")
lock = _Function("PyThread_acquire_lock_timed", "i32")  # (lock, microseconds or -1, 0)
unlock = _Function("PyThread_release_lock")
_thread_id = _Function("PyThread_get_thread_ident")
new_array, scalar_if_0d = _Function("PyArray_NewFromDescr"), _Function("PyArray_Return")
set_memory_handler = _Function("PyDataMem_SetHandler")
EQUAL = 2  # Py_EQ


def stacked(*words: Value) -> Word:
    vector = stack_words(len(words))
    for position, word in enumerate(words):
        vector[position] = word
    return vector


def call_python(function: Word, *arguments: Value) -> Word:
    return call_object(function, stacked(*arguments), len(arguments), 0)


def python_object(name: str) -> Word:
    assert name in _OBJECTS
    return outside_address(f"tdsl_{name}")


def default_allocator() -> Word:
    """NumPy's own PyDataMemAllocator, which asks for huge pages where they help."""
    return outside_address("tdsl_default_allocator")


def yield_core() -> None:
    outside_call("tdsl_yield", (), "i32")


def thread_id() -> Word:
    return _thread_id() & (0xFFFFFFFF if sys.platform == "win32" else -1)  # a C long


def copy(target: Word, source: Word, size: Word) -> None:
    outside_call("tdsl_copy", (target, source, size), "i64")


def milliseconds() -> Word:
    """By a clock that never goes back."""
    if sys.platform == "win32":
        return outside_call("tdsl_clock", (), "i64")
    now = stack_words(2)
    outside_call("tdsl_clock", (time.CLOCK_MONOTONIC, now), "i32")
    return now[0] * 1000 + (now[1] >> 20)


def _system_functions() -> dict[str, Any]:
    if sys.platform == "win32":
        system = ctypes.windll.kernel32
        return {"yield": system.SwitchToThread, "clock": system.GetTickCount64}
    system = ctypes.CDLL(None)
    return {"yield": system.sched_yield, "clock": system.clock_gettime}


def type_of(value: Word) -> Word:
    return (value + HEAD)[-1]


def first_field(value: Word) -> Word:
    """The length of a list or tuple, the bits of a float, or the contents of a cell."""
    return (value + HEAD)[0]


def list_items(value: Word) -> Word:
    return (value + HEAD)[1]


def tuple_items(value: Word) -> Word:
    return value + tuple.__basicsize__


class Array:
    """The fields of an ndarray."""

    def __init__(self, address: Word) -> None:
        fields = address + HEAD
        self.data, self.shape, self.byte_strides = fields[0], fields[2], fields[3]
        self.rank, self.flags = (fields + 8).load_narrow(32), (fields + 48).load_narrow(32)
        self._dtype = fields[5]

    @property
    def dtype_code(self) -> Word:
        return (self._dtype + HEAD)[1]


def dtype_code(dtype: np.dtype[Any]) -> int:
    """The word of a dtype that holds its kind, byte order and type number."""
    return ctypes.c_int64.from_address(id(dtype) + HEAD + 8).value


@functools.cache
def function_offset(attribute: str) -> int:
    """Where a Python function keeps `__code__`, `__defaults__` or `__kwdefaults__`."""

    def probe(positional: int = 0, *, named: int = 0) -> None: ...

    words = (ctypes.c_uint64 * (type(probe).__basicsize__ // 8)).from_address(id(probe))
    return 8 * list(words).index(id(getattr(probe, attribute)))


def python_function(name: str, returns: Any, *parameters: Any) -> Any:
    """A prototype of our own, because those on `ctypes.pythonapi` are shared with other code."""
    return ctypes.PYFUNCTYPE(returns, *parameters)((name, ctypes.pythonapi))


def symbols() -> dict[str, int]:
    """The address of everything above."""
    pointer, name = ctypes.c_void_p, ctypes.c_char_p
    unwrap = python_function("PyCapsule_GetPointer", pointer, ctypes.py_object, name)
    table: Any = (pointer * 307).from_address(unwrap(np._core.multiarray._ARRAY_API, None))  # type: ignore[attr-defined]
    handler = ctypes.py_object.from_address(table[_NUMPY_DEFAULT_HANDLER]).value
    addresses = {
        **{n: ctypes.cast(ctypes.pythonapi[n], pointer).value for n in _PYTHON_FUNCTIONS},
        **{n: table[position] for n, position in _NUMPY_FUNCTIONS.items()},
        **{n: id(value) for n, value in _OBJECTS.items()},
        **{n: ctypes.cast(f, pointer).value for n, f in _system_functions().items()},
        "copy": ctypes.cast(ctypes.memmove, pointer).value,
        "default_allocator": unwrap(handler, b"mem_handler") + 128,  # past its name and version
    }
    return {f"tdsl_{n}": address for n, address in addresses.items()}
