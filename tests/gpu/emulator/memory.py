"""The emulated GPU's memory, which knows what is allocated and which thread last touched it."""

import numpy as np

# Addresses that the host cannot use: reading a GPU's array as its own would crash the test.
BASE = 1 << 60
_BYTES, _GUARD = 96 << 20, 256
_THREAD_BITS = 32


class Fault(AssertionError):
    """A kernel or a copy did something that is undefined on a real card."""


class Memory:
    def __init__(self):
        self.bytes = np.zeros(_BYTES, np.uint8)
        self.blocks = {}  # start: size
        self._is_allocated = np.zeros(_BYTES, bool)
        # For each byte, when and by which thread it was last read and written.
        self._read, self._written = np.zeros(_BYTES, np.int64), np.zeros(_BYTES, np.int64)
        self.clock = 0

    def allocate(self, size):
        """An address, or None if there is no room."""
        start = _GUARD
        for other in sorted(self.blocks):
            if start + size + _GUARD <= other:
                break
            start = -(-(other + self.blocks[other]) // _GUARD) * _GUARD + _GUARD
        if start + size + _GUARD > _BYTES:
            return None
        self.blocks[start] = size
        self.bytes[start : start + size], self._is_allocated[start : start + size] = 0xFF, True
        return BASE + start

    def free(self, address):
        start = address - BASE
        self._is_allocated[start : start + self.blocks.pop(start)] = False

    def span(self, address, size):
        start = address - BASE
        if not (0 <= start <= _BYTES - size and self._is_allocated[start : start + size].all()):
            raise Fault(f"{size} bytes at {address:#x} are not allocated")
        return self.bytes[start : start + size]

    def tick(self):
        self.clock += 1
        return self.clock

    def access(self, addresses, dtype, count, threads, is_ordered, values=None):
        """Read or write `count` elements at each address.

        `is_ordered(threads, times)` tells whether those earlier accesses surely came first.
        """
        size, starts = count * dtype.itemsize, addresses.view(np.int64) - BASE
        if starts.min() < 0 or starts.max() > _BYTES - size:
            raise Fault("an access is out of bounds")
        if not (self._is_allocated[starts] & self._is_allocated[starts + (size - 1)]).all():
            raise Fault("an access is out of bounds")
        if (starts & size - 1).any():
            raise Fault(f"an access of {size} bytes is not aligned")
        places = starts + np.arange(0, size, dtype.itemsize)[:, None]
        stamps = self.clock << _THREAD_BITS | threads
        for earlier in (self._written,) if values is None else (self._written, self._read):
            found = earlier[places]
            if not is_ordered(found & (1 << _THREAD_BITS) - 1, found >> _THREAD_BITS):
                raise Fault("two threads race for one element")
        elements = self.bytes.view(dtype)
        if values is None:
            self._read[places] = stamps
            return elements[places // dtype.itemsize]
        self._written[places] = stamps
        if (self._written[places] != stamps).any():
            raise Fault("two threads write one element at once")
        elements[places // dtype.itemsize] = values
        return None
