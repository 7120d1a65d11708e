"""Running hand-written loops as machine code."""

import ctypes
import mmap

import numpy as np
import pytest

from tdsl.codegen.functions import emit_functions
from tdsl.codegen.host import architecture, host_processor, processor_for
from tdsl.codegen.loader import load_object
from tdsl.codegen.machine import compile_object
from tdsl.ir.dtypes import FROM_NUMPY
from tdsl.ir.expr.expression import axis, buffer
from tdsl.ir.loops.statements import Function
from tdsl.ir.loops.verify import verify_function

UNIT = axis("unit", 1)
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def _runnable():
    host = host_processor()
    yield host
    if architecture(host.triple) == "x86_64":
        for name, needs in [("haswell", "avx2"), ("x86-64", "sse2")]:
            lesser = processor_for(host.triple, name)
            if host.has(needs) and lesser.vector_bytes < host.vector_bytes:
                yield lesser


each_processor = pytest.mark.parametrize("processor", list(_runnable()), ids=lambda p: p.name)


def buffer_for(name, array):
    return buffer(name, FROM_NUMPY[array.dtype])


def function_of(parameters, body, locals=(), name="kernel"):
    return Function(name, tuple(parameters), UNIT, tuple(locals), tuple(body))


def build(processor, parameters, body, locals=()):
    """A callable that takes an array for each buffer and a number for each symbol."""
    verify_function(function_of(parameters, body, locals))
    text = emit_functions([function_of(parameters, body, locals)], processor)
    loaded = load_object(compile_object(text, processor))

    def call(*values):
        slots = np.zeros(len(parameters), np.uint64)
        for at, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
            if parameter.op == "buffer":
                slots[at] = value.ctypes.data
            else:
                slots[at : at + 1].view(parameter.dtype.numpy)[0] = value
        scratch = np.zeros(4096, np.uint8)
        _KERNEL(loaded.address("kernel"))(slots.ctypes.data, 0, 1, scratch.ctypes.data)

    return call


def run(processor, values, body, locals=()):
    build(processor, list(values), body, locals)(*values.values())


def fenced(array, at_end=True):
    """A copy that touches a page that cannot be read or written, where the system allows that."""
    if not hasattr(mmap, "PROT_READ"):
        return array.copy()
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + size - array.nbytes if at_end else page
    copy = memory[start : start + array.nbytes].view(array.dtype)
    copy[:] = array
    return copy
