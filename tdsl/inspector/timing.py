"""Running a variant so that the time of each of its kernels can be read."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tdsl.ir.errors import TraceError
from tdsl.runtime.cpu import host
from tdsl.runtime.cpu.native.tables import FITS_SLOT, Step, Table
from tdsl.runtime.cpu.variant import CpuVariant

_WORD = ctypes.sizeof(ctypes.c_uint64)


def timed_runs(variant: CpuVariant, leaves: Sequence[Any]) -> Iterator[list[float]]:
    """The seconds of each kernel, for one call after another.

    These are the launcher's ordinary calls, with a step that reads the clock after each kernel, so
    every kernel finds the threads and the caches as it would in use.
    """
    ticks: list[int] = []
    # Made of builtins alone, because an interrupt inside a Python callback would be lost.
    tick = functools.partial(next, map(ticks.append, iter(time.perf_counter_ns, None)))
    clock = ctypes.CFUNCTYPE(None)(tick)
    table, launches = variant.table.copy(), ctypes.c_int64()
    steps, positions = _steps_with_clock(table, ctypes.cast(clock, ctypes.c_void_p).value or 0)
    refuse = ctypes.cast(int(table[Table.offset("abort") // _WORD]), ctypes.py_object).value

    def abort(position: int) -> None:
        refuse(positions[position])

    fields = {
        "abort": id(abort),
        "steps": steps.ctypes.data,
        "step_count": len(steps),
        "hits": ctypes.addressof(launches),
    }
    for name, value in fields.items():
        table[Table.offset(name) // _WORD] = value
    written, copies = variant.writes.written, list(leaves)
    for position in written:
        copies[position] = _with_same_strides(leaves[position])
    while True:
        ticks.clear()
        for position in written:
            np.copyto(copies[position], leaves[position])
        if host.runtime().run([variant._replace(table=table)], None, *copies) is NotImplemented:
            raise TraceError("an argument or a name that the op reads changed during the profile")
        _, overhead, *spans = np.diff(ticks).tolist()
        yield [max(span - overhead, 1) * 1e-9 for span in spans]


def _steps_with_clock(
    table: np.ndarray[Any, Any], clock: int
) -> tuple[np.ndarray[Any, Any], dict[int, int]]:
    """The new steps, and the old position of each that is not a reading.

    Three readings come first: one warms the clock up, and the others show what it costs.
    """
    address, count = (int(table[Table.offset(name) // _WORD]) for name in ("steps", "step_count"))
    words = np.frombuffer(ctypes.string_at(address, count * Step.SIZE), np.uint64)
    one = FITS_SLOT  # holds 1 in every call that runs
    reading = Step.pack(function=clock, units_slot=one, work_slot=one, scratch_bytes_slot=one)
    steps, positions = [reading] * 3, {}
    for position, step in enumerate(words.reshape(count, Step.SIZE // _WORD).tolist()):
        positions[len(steps)] = position
        steps += [step, reading] if step[Step.offset("function") // _WORD] else [step]
    return np.array(steps, np.uint64), positions


def _with_same_strides(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Fresh memory that the same code accepts."""
    if not array.size:
        return array
    low, high = byte_bounds(array)
    memory = np.empty(high - low, np.uint8)
    return np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - low, array.strides)
