"""One loaded variant of an op: its machine code, and the tables that the launcher reads."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from tdsl.codegen.loader import load_object
from tdsl.ir.dtypes import INDEX, numpy_dtype
from tdsl.ir.expr.expression import ONE, ZERO
from tdsl.ir.loops.statements import Panels
from tdsl.lang.state.script import MISSING, Watch
from tdsl.lang.tracer.tracing import Slot
from tdsl.pipeline import Compilation
from tdsl.runtime import host
from tdsl.runtime.cache.binary import Binary, Guards
from tdsl.runtime.calls.recording import Recording
from tdsl.runtime.calls.signature import ArrayLeaf, Leaf, NumberLeaf
from tdsl.runtime.calls.writes import Writes
from tdsl.runtime.cpu.packing import packed
from tdsl.runtime.frame import captured_arrays, leaf_slots
from tdsl.runtime.native import tables
from tdsl.runtime.native.interfaces import HEAD, dtype_code, function_offset
from tdsl.runtime.services import Handler


class CpuVariant(NamedTuple):
    """A tuple, because the launcher reads its first item. It holds all that the table points to."""

    table: np.ndarray[Any, Any]
    recording: Recording
    compilation: Compilation
    guards: Guards
    writes: Writes
    referents: list[Any]


def load_variant(
    recording: Recording,
    compilation: Compilation,
    binary: Binary,
    guards: Guards,
    writes: Writes,
    hits: ctypes.c_int64,
) -> CpuVariant:
    graph, structure, layout = recording.traced.graph, recording.traced.structure, binary.layout
    # The launcher returns bare arrays itself, and leaves all else to `writes`.
    bare = structure if type(writes) is Writes else None
    keep = _Referents([hits])
    code = keep.hold(load_object(binary.kernels_code))
    captured = [node.array for node in captured_arrays(graph)]
    bindings = [code.address(name) for name, _, _ in layout.kernels]
    for number, panels in layout.constants:
        array = captured[number]
        bindings.append(keep.hold(packed(array, Panels(*panels)) if panels else array).ctypes.data)
    driver = tables.Driver.pack(
        function=guards.driver,
        services=ctypes.addressof(host.runtime().local_services),
        bindings=keep.words(bindings),
        handler=id(keep.hold(Handler(compilation))),
        first_owned=layout.owned[0],
        stop_owned=layout.owned[1],
    )
    has_late_results = any(is_late for *_, is_late in layout.results)
    parts: dict[tuple[str, str], Sequence[Any]] = {
        ("leaves", "leaf_count"): _leaves(recording.signature.leaves, writes.written),
        ("watches", "watch_count"): [_watch(watch) for watch in recording.traced.script.watches],
        ("results", "result_count"): [_result(*result) for result in layout.results],
    }
    table = tables.Table.pack(
        **{name: keep.words(records) for (name, _), records in parts.items()},
        **{count: len(records) for (_, count), records in parts.items()},
        sizes=guards.address,
        frame_words=layout.words,
        has_late_results=has_late_results,
        driver=keep.words(driver),
        hits=ctypes.addressof(hits),
        writes_arguments=bool(writes.written),
        may_write_out=not (layout.may_fail or has_late_results),
        returns_none=structure is None,
        returns_array=isinstance(bare, Slot),
        returns_tuple=type(bare) is tuple and all(isinstance(each, Slot) for each in bare),
        check_updates=id(keep.hold(writes.check_updates)),
        check_out=id(keep.hold(writes.check_out)),
        package=id(keep.hold(writes.package)),
    )
    return CpuVariant(np.array(table, np.uint64), recording, compilation, guards, writes, keep)


class _Referents(list[Any]):
    def hold(self, value: Any) -> Any:
        self.append(value)
        return value

    def words(self, records: Iterable[Any]) -> int:
        return int(self.hold(np.array(records, np.uint64)).ctypes.data)


def _leaves(leaves: Sequence[Leaf], written: Sequence[int]) -> list[list[int]]:
    records, slot = [], tables.FIRST_LEAF_SLOT
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, ArrayLeaf):
            dtype, is_written = leaf.dtype.numpy, position in written
            fields = _element_fields(dtype, len(leaf.shape)) | {
                "kind": tables.ARRAY,
                "expected": 0 if leaf.shape or is_written else id(dtype.type),
                "long_axes": sum(1 << n for n, e in enumerate(leaf.shape) if e not in (ZERO, ONE)),
                "is_written": is_written,
            }
        elif isinstance(leaf, NumberLeaf):
            kind, expected = (
                (tables.INT, int) if leaf.symbol.dtype is INDEX else (tables.FLOAT, float)
            )
            fields = {"kind": kind, "expected": id(expected)}
        else:
            fields = {"kind": tables.EQUAL, "expected": id(leaf.value)}
        records.append(tables.Leaf.pack(slot=slot, **fields))
        slot += len(leaf_slots(leaf))
    return records


def _element_fields(dtype: np.dtype[Any], rank: int) -> dict[str, int]:
    shift = dtype.itemsize.bit_length() - 1
    return {"dtype_code": dtype_code(dtype), "item_shift": shift, "rank": rank}


def _watch(watch: Watch) -> list[int]:
    holder, expected = id(watch.holder), 0 if watch.expected is MISSING else id(watch.expected)
    if isinstance(watch.holder, dict):
        return tables.Watch.pack(holder=holder, key=id(watch.name), expected=expected)
    if type(watch.holder) is CellType:
        return tables.Watch.pack(holder=holder + HEAD, expected=expected)
    field = holder + function_offset(watch.name)
    return tables.Watch.pack(holder=field, expected=0 if watch.expected is None else expected)


def _result(slot: int, name: str, rank: int, is_late: bool) -> list[int]:
    dtype = numpy_dtype(name)  # one of NumPy's singletons, which are never freed
    return tables.Result.pack(
        slot=slot, dtype=id(dtype), is_late=is_late, **_element_fields(dtype, rank)
    )
