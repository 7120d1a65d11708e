"""Memory that ends at unreadable pages, so that a stray load or store kills the process."""

import ctypes
import mmap
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import pytest

from tdsl.runtime import host
from tdsl.runtime.native import interfaces

_FENCE = 1 << 20  # wide, because a stray access is often whole rows away
_MARGIN, _POISON = 256, 0xA5
needs_fences = pytest.mark.skipif(not hasattr(mmap, "MAP_PRIVATE"), reason="no mprotect here")


def between_fences(size):
    """At least `size` bytes, with a fence right before and right after them."""
    size = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, size + 2 * _FENCE, mmap.MAP_PRIVATE), np.uint8)
    for fence in (whole, whole[-_FENCE:]):
        address, length = ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(_FENCE)
        assert ctypes.CDLL(None).mprotect(address, length, 0) == 0
    return whole[_FENCE:-_FENCE]


@cache
def _arena(slot, bits):
    """Kept, because page faults would cost more than the kernels."""
    return between_fences(1 << bits)


class Fenced:
    """A copy of `model`, with its strides, that touches a fence until `slot` is used again."""

    def __init__(self, model, slot, at_end, gap=0):
        low, high = np.lib.array_utils.byte_bounds(model) if model.size else (0, 0)
        size = high - low + gap + _MARGIN
        arena = _arena(slot, max(size.bit_length(), 22))
        self._bytes = arena[-size:] if at_end else arena[:size]
        self._bytes[:] = _POISON
        first = (_MARGIN if at_end else gap) + (model.ctypes.data - low if model.size else 0)
        self._layout = model.dtype, first, model.strides
        self.array = self._view(self._bytes, model.shape)
        self.array[...] = model
        self.array.flags.writeable = model.flags.writeable
        self._before = self._bytes.copy()

    def _view(self, memory, shape):
        dtype, first, strides = self._layout
        return np.ndarray(shape, dtype, memory, first, strides)

    def check_surroundings(self):
        """No byte changed between the elements, or on the side that has no fence."""
        self._view(self._before, self.array.shape)[...] = self.array
        assert np.array_equal(self._before, self._bytes), "wrote beside an array"


class _Allocator:
    """Stands in for NumPy's. Each of the runtime's blocks is poisoned, and ends at a fence."""

    def __init__(self):
        word = ctypes.c_size_t
        self.taken, self.spare = {}, {}
        self.malloc = ctypes.PYFUNCTYPE(word, word, word)(self.take)
        self.free = ctypes.PYFUNCTYPE(None, word, word, word)(self.give_back)
        malloc, free = (ctypes.cast(f, ctypes.c_void_p).value for f in (self.malloc, self.free))
        self.table = (word * 5)(0, malloc, 0, 0, free)

    def take(self, context, size):
        # The runtime asks for 88 bytes more than it uses, and puts 16 of them first.
        size = 16 + -(-(size - 88) // 64) * 64
        bits = max(size.bit_length(), 20)
        if bits > 32:
            return 0
        spare = self.spare.setdefault(bits, [])
        arena = spare.pop() if spare else between_fences(1 << bits)
        address = arena[-size:].ctypes.data
        self.taken[address] = bits, arena
        return ctypes.memset(address, _POISON, size)  # NumPy would allocate, and so come back here

    def give_back(self, context, address, size):
        bits, arena = self.taken.pop(address)
        self.spare[bits].append(arena)


@cache
def allocator():
    made = _Allocator()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))  # results may outlive this module
    return made


@cache
def _fenced_runtime():
    symbols = interfaces.symbols() | {"tdsl_default_allocator": ctypes.addressof(allocator().table)}
    with (
        mock.patch.object(interfaces, "symbols", lambda: symbols),
        mock.patch("tdsl.runtime.native.memory.KEPT_BLOCKS", 0),
        mock.patch("tdsl.runtime.native.pool.CYCLES_PER_THREAD", 1),
        mock.patch("tdsl.runtime.native.pool._CYCLES_PER_CLAIM", 1),
        mock.patch("tdsl.runtime.native.pool._SPINS", 1),
        mock.patch("tdsl.runtime.native.launcher._LARGE_RESULT_BYTES", 0),
        no_disk_cache(),
    ):
        return host.Runtime()


@contextmanager
def no_disk_cache():
    with mock.patch.multiple("tdsl.runtime.disk", read=lambda key: None, write=lambda *_: None):
        yield


@contextmanager
def fenced_runtime():
    """Ops made in here get fenced results and temporaries, and threads for the least work."""
    with mock.patch.multiple(host, _runtime=_fenced_runtime(), _threads=3), no_disk_cache():
        host.set_num_threads(3)
        yield
