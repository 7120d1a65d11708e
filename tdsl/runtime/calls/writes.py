"""Checks on the caller's arrays before anything is written to them, and returning results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tdsl.ir.errors import DTypeError, ShapeError, WriteError
from tdsl.ir.records import record
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.tracing import Slot
from tdsl.runtime.calls.arguments import as_array
from tdsl.runtime.calls.torch_tensors import mark_written

_OVERLAP_EFFORT: Any = 100_000  # deciding overlap is NP-hard; past this, assume the worst


@record
class Writes:
    """What one variant writes. The launcher calls these for all but the plainest cases."""

    op: str
    names: Sequence[str]  # of the leaves
    written: Sequence[int]  # the leaves that the function updates
    structure: Any

    def check_updates(self, *leaves: Any) -> None:
        for position in self.written:
            array, name = leaves[position], self.names[position]
            _check_writeable(array, f"{self.op} updates {name}, which")
            for other, value in enumerate(leaves):
                if other != position and isinstance(value, np.ndarray) and _overlap(array, value):
                    raise WriteError(
                        f"{self.op} updates {name}, which shares memory with {self.names[other]}; "
                        "pass a copy of one, or take both views inside the op"
                    )

    def check_out(self, out: Any, results: Sequence[np.ndarray[Any, Any]]) -> None:
        targets = self._targets(out)
        if len(targets) != len(results):
            raise ShapeError(
                f"{self.op} has {len(results)} results, but out= holds {len(targets)}; "
                "pass a tuple with an array for each"
            )
        for position, (target, result) in enumerate(zip(targets, results, strict=True)):
            name = f"{self.op}: out" + (f"[{position}]" if len(targets) > 1 else "")
            if target.shape != result.shape:
                raise ShapeError(
                    f"{name} has shape {target.shape}, but the result has {result.shape}; "
                    "pass an array of that shape"
                )
            if target.dtype.newbyteorder("=") != result.dtype:
                raise DTypeError(
                    f"{name} has dtype {target.dtype}, but the result has {result.dtype}; "
                    "pass an array of that dtype, or end the op with astype"
                )
            _check_writeable(target, name)
            if any(_overlap(target, earlier) for earlier in targets[:position]):
                raise WriteError(f"{name} shares memory with another; pass separate arrays")

    def package(self, out: Any, results: Sequence[np.ndarray[Any, Any]]) -> Any:
        if out is None:
            values = [result[()] if result.ndim == 0 else result for result in results]
        else:
            for target, result in zip(self._targets(out), results, strict=True):
                np.copyto(target, result)
            values = self.given(out)
            mark_written(values)
        return nested.map_leaves(
            lambda leaf: values[leaf.position] if isinstance(leaf, Slot) else leaf, self.structure
        )

    def given(self, out: Any) -> list[Any]:
        if isinstance(out, dict) and isinstance(self.structure, dict):
            if out.keys() != self.structure.keys():
                raise ShapeError(f"{self.op}: out= must have the keys {list(self.structure)}")
            out = [out[key] for key in self.structure]
        return nested.leaves(out)

    def _targets(self, out: Any) -> list[np.ndarray[Any, Any]]:
        for given in self.given(out):
            if not (isinstance(given, np.ndarray) or hasattr(given, "__dlpack__")):
                raise DTypeError(f"{self.op}: out= takes arrays, not {type(given).__name__}")
        return [as_array(given, f"{self.op}: out") for given in self.given(out)]


def _check_writeable(array: np.ndarray[Any, Any], subject: str) -> None:
    if not array.flags.writeable:
        raise WriteError(f"{subject} is read-only; pass a writeable array")
    if _overlaps_itself(array):
        raise WriteError(f"{subject} has elements that share memory; pass a copy")


def _overlaps_itself(array: np.ndarray[Any, Any]) -> bool:
    """False for every view that slicing, transposing and reshaping can make."""
    reach = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < reach:
            return array.size > 0
        reach += stride * (extent - 1)
    return False


def _overlap(first: np.ndarray[Any, Any], second: np.ndarray[Any, Any]) -> bool:
    return bool(np.may_share_memory(first, second, max_work=_OVERLAP_EFFORT))
