"""Running a variant so that the time of each of its kernels can be read."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tdsl.ir.errors import TraceError
from tdsl.pipeline import Compilation
from tdsl.runtime import host
from tdsl.runtime.cpu.variant import CpuVariant
from tdsl.runtime.native.tables import Driver, Table
from tdsl.runtime.services import Handler, words_at


class _Clock(Handler):
    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation)
        self.marks: list[tuple[int, int]] = []  # the number of a launch, and when it ended

    def mark_time(self, launch: int) -> None:
        self.marks.append((launch, time.perf_counter_ns()))


def timed_runs(variant: CpuVariant, leaves: Sequence[Any], launches: int) -> Iterator[list[float]]:
    """The seconds of each launch, over all its turns, for one call after another.

    These are the launcher's ordinary calls, but for reading the clock after each kernel, so every
    kernel finds the threads and the caches as it would in use.
    """
    table, hits, clock = variant.table.copy(), ctypes.c_int64(), _Clock(variant.compilation)
    driver = np.array(words_at(int(table[Table.index("driver")]), Driver.SIZE // 8))
    driver[[Driver.index("handler"), Driver.index("is_timed")]] = id(clock), 1
    table[[Table.index("driver"), Table.index("hits")]] = driver.ctypes.data, ctypes.addressof(hits)
    written, copies = variant.writes.written, list(leaves)
    for position in written:
        copies[position] = _with_same_strides(leaves[position])
    while True:
        clock.marks.clear()
        for position in written:
            np.copyto(copies[position], leaves[position])
        if host.runtime().run([variant._replace(table=table)], None, *copies) is NotImplemented:
            raise TraceError("an argument or a name that the op reads changed during the profile")
        numbers, ticks = np.array(clock.marks).T
        _, overhead, *spans = np.diff(ticks)
        seconds = np.maximum(np.array(spans) - overhead, 1) * 1e-9
        yield np.bincount(numbers[3:] + 1, seconds, launches + 1)[1:].tolist()  # -1 is a library's


def _with_same_strides(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Fresh memory that the same code accepts."""
    if not array.size:
        return array
    low, high = byte_bounds(array)
    memory = np.empty(high - low, np.uint8)
    return np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - low, array.strides)
