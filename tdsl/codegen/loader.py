"""Putting machine code into this process. No page is ever both writable and executable."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tdsl.codegen.linker import ObjectFile
from tdsl.ir.errors import DeviceError

# A process has a limited number of mappings. Objects lie side by side in arenas, where the system
# joins their pages into one mapping, and a freed run of pages waits for another of its size.
_ARENA_BYTES = 8 << 20
_unused: list[range] = []
_freed: dict[int, list[int]] = defaultdict(list)
_WORD = ctypes.c_size_t


class LoadedObject:
    """Machine code, which stays in memory for as long as this handle does."""

    def __init__(self, exports: Mapping[str, int]) -> None:
        self._exports = exports

    def address(self, name: str) -> int:
        """Where a function or a global variable is."""
        if name not in self._exports:
            raise KeyError(f"the object does not define {name!r}")
        return self._exports[name]


def load_object(code: bytes, symbols: Mapping[str, int] | None = None) -> LoadedObject:
    """Names that the code only declares are looked up in `symbols`, then in this process."""
    linked, given = ObjectFile(code, mmap.PAGESIZE), symbols or {}
    size = 1 << (linked.size - 1).bit_length()
    try:
        base = _take(size)
        loaded = LoadedObject(linked.exports(base))
        weakref.finalize(loaded, _freed[size].append, base).atexit = False
        image = linked.image(base, lambda name: given.get(name) or _find(name))
        _protect(base, size, executable=False)
        ctypes.memmove(base, bytes(image), len(image))
        _protect(base, size if linked.size == linked.fixed_bytes else linked.fixed_bytes, True)
    except OSError as error:
        if error.errno in (errno.ENOMEM, errno.EAGAIN):
            raise MemoryError("there is no memory, or no mapping, left for machine code") from None
        raise DeviceError(
            f"this process may not make executable memory ({error.strerror}), as under SELinux "
            "or systemd's MemoryDenyWriteExecute; tdsl cannot run without it"
        ) from None
    return loaded


def _take(size: int) -> int:
    """Threads need no lock, because each owns what it pops."""
    try:
        return _freed[size].pop()
    except IndexError:
        pass
    try:
        room = _unused.pop()
    except IndexError:
        room = range(0)
    if len(room) < size:
        llvm.check_jit_execution()
        start = _map(max(size, _ARENA_BYTES))
        room = range(start, start + max(size, _ARENA_BYTES))
    _unused.append(room[size:])
    return room.start


def _find(name: str) -> int:
    if address := llvm.address_of_symbol(name):  # numba names some of its own
        return int(address)
    for library in _libraries():
        if hasattr(library, name):
            return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
    raise DeviceError(f"the generated code calls {name}, which this system does not have")


if sys.platform == "win32":

    @cache
    def _libraries() -> list[Any]:
        names = "kernel32", "ucrtbase", "ntdll"
        return [ctypes.WinDLL(name, use_last_error=True) for name in names]

    def _system(name: str, *arguments: int) -> int:
        function = ctypes.WINFUNCTYPE(_WORD, *[_WORD] * len(arguments), use_last_error=True)
        if result := function((name, _libraries()[0]))(*arguments):
            return result
        is_memory = ctypes.get_last_error() in (8, 14, 1455)  # of RAM, or of the paging file
        raise OSError(errno.ENOMEM if is_memory else errno.EPERM, ctypes.FormatError())

    def _map(size: int) -> int:
        return _system("VirtualAlloc", 0, size, 0x3000, 4)  # reserve and commit, to read and write

    def _protect(start: int, size: int, executable: bool) -> None:
        old = ctypes.c_uint32()
        _system("VirtualProtect", start, size, 0x20 if executable else 4, ctypes.addressof(old))
        _system("FlushInstructionCache", _WORD(-1).value, start, size)

else:

    @cache
    def _libraries() -> list[Any]:
        library = ctypes.CDLL(None, use_errno=True)
        library.mmap.restype = ctypes.c_ssize_t
        return [library]

    def _checked(result: int) -> int:
        if result == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result

    def _map(size: int) -> int:
        how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        return _checked(_libraries()[0].mmap(None, _WORD(size), *how, -1, _WORD(0)))

    def _protect(start: int, size: int, executable: bool) -> None:
        library = _libraries()[0]
        how = mmap.PROT_READ | (mmap.PROT_EXEC if executable else mmap.PROT_WRITE)
        _checked(library.mprotect(_WORD(start), _WORD(size), how))
        if executable and sys.platform == "darwin":
            library.sys_icache_invalidate(_WORD(start), _WORD(size))
        elif executable and os.uname().machine != "x86_64":
            ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](_WORD(start), _WORD(start + size))
