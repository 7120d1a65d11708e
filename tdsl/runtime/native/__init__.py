"""The part of the runtime that is machine code: compiled once, and kept in the disk cache."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tdsl.codegen.host import host_processor
from tdsl.codegen.loader import load_object
from tdsl.codegen.machine import compile_object
from tdsl.ir.device import Processor
from tdsl.ir.errors import DeviceError
from tdsl.runtime import disk
from tdsl.runtime.native import interfaces, launcher, memory, pool, runs, services
from tdsl.runtime.native.words import Native, module_text

_METH_FASTCALL = 0x80


def _words(*values: int) -> ctypes.Array[ctypes.c_uint64]:
    return (ctypes.c_uint64 * len(values))(*values)


def _store(address: int, value: int) -> None:
    ctypes.c_uint64.from_address(address).value = value


def compile_runtime(processor: Processor) -> bytes:
    roots = [launcher.run, launcher.find, *memory.HANDLER_FUNCTIONS]
    roots += dict.fromkeys([*services.LOCAL, *services.REMOTE])
    return compile_object(module_text(roots, processor.triple), processor, optimize=False)


def _machine_code() -> bytes:
    processor = host_processor()
    key = disk.key_of("runtime", repr(processor))
    code = disk.read(key)
    if code is None:
        code = compile_runtime(processor)
        disk.write(key, code)
    return code


def _require_gil() -> None:
    """Nothing else protects the kept blocks, the pool's seats and the lists of variants."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise DeviceError(
            "tdsl needs the GIL, which is off in this free-threaded Python; set PYTHON_GIL=1 "
            "or pass -X gil=1. Kernels release it while they run"
        )


class Runtime:
    """The loaded code. `run` and `find` are the launcher's builtins."""

    def __init__(self) -> None:
        _require_gil()
        self._code = load_object(_machine_code(), interfaces.symbols())
        self._structures: list[Any] = []  # C structures that CPython and NumPy point into
        self.run, self.find = self._builtin(launcher.run), self._builtin(launcher.find)
        self._pool_address = self._code.address("tdsl_pool")
        self._install_memory_handler()
        self._note_main_thread(threading.main_thread().ident or 0)
        self.local_services, self.remote_services = (
            _words(*[self._code.address(each.name) for each in table])
            for table in (services.LOCAL, services.REMOTE)
        )
        # Workers and arrays use this code until the process ends, well after modules are cleared.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def run_driver(self, driver: Sequence[int], frame: Any) -> None:
        """For a target whose own Python holds the memory. `driver` is a `tables.Driver`."""
        run = ctypes.create_string_buffer(runs.Run.SIZE)
        prototype = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)
        prototype(self._code.address(services.run_driver.name))(_words(*driver), frame, run)

    def set_threads(self, threads: int) -> None:
        _store(self._pool_address + pool.Pool.offset("threads"), threads)

    def release_memory(self) -> None:
        """Free the blocks that are kept for reuse."""
        ctypes.PYFUNCTYPE(None, ctypes.c_int64)(self._code.address(memory.trim.name))(0)

    def forget_workers(self) -> None:
        """A forked child has none of the threads, and starts its own when it needs them."""
        start = self._pool_address + pool.Pool.offset("seats")
        ctypes.memset(start, 0, pool.JOB_OFFSET + pool.Job.SIZE - pool.Pool.offset("seats"))
        self._note_main_thread(threading.get_ident())

    def _note_main_thread(self, identifier: int) -> None:
        _store(self._code.address("tdsl_main_thread"), identifier)

    def _builtin(self, function: Native) -> Callable[..., Any]:
        name = ctypes.create_string_buffer(function.name.encode())
        method = _words(
            ctypes.addressof(name), self._code.address(function.name), _METH_FASTCALL, 0
        )
        self._structures += [name, method]
        pointer = ctypes.c_void_p
        new = interfaces.python_function("PyCFunction_NewEx", ctypes.py_object, *[pointer] * 3)
        return new(method, None, None)

    def _install_memory_handler(self) -> None:
        allocator = _words(0, *[self._code.address(f.name) for f in memory.HANDLER_FUNCTIONS])
        name_and_version = b"tdsl".ljust(127, b"\0") + b"\1"
        handler = ctypes.create_string_buffer(name_and_version + bytes(allocator))
        label = ctypes.create_string_buffer(b"mem_handler")
        new = interfaces.python_function("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
        capsule = new(handler, label, None)
        self._structures += [handler, label, capsule]
        _store(self._code.address("tdsl_kept") + memory.Kept.offset("handler"), id(capsule))
