"""Checks on the caller's arrays before anything is written to them, and returning results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tdsl.ir.errors import DTypeError, ShapeError, WriteError
from tdsl.ir.records import record
from tdsl.lang.state.arrays import overlap
from tdsl.lang.state.tracing import Traced
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import located
from tdsl.lang.tracer.tracing import Slot
from tdsl.runtime.calls.arguments import as_array
from tdsl.runtime.calls.torch_tensors import mark_written


@record
class Writes:
    """What one variant writes. The launcher calls these for all but the plainest cases."""

    op: str
    names: Sequence[str]  # of the leaves
    written: Sequence[int]  # the leaves that the function updates
    structure: Any  # a Slot, a tuple of them, or None

    def check_updates(self, *leaves: Any) -> None:
        for position in self.written:
            array, name = leaves[position], self.names[position]
            _check_writeable(array, f"{self.op} updates {name}, which")
            for other, value in enumerate(leaves):
                if other != position and overlap(array, value):
                    raise located(
                        WriteError(
                            f"{self.op} updates {name}, which shares memory with "
                            f"{self.names[other]}; pass a copy of one, or take both views inside"
                        )
                    )

    def check_out(self, out: Any, results: Sequence[np.ndarray[Any, Any]]) -> None:
        targets = self._targets(out)
        if len(targets) != len(results):
            raise located(
                ShapeError(
                    f"{self.op} has {len(results)} results, but out= holds {len(targets)}; "
                    "pass a tuple with an array for each"
                )
            )
        for position, (target, result) in enumerate(zip(targets, results, strict=True)):
            name = f"{self.op}: out" + (f"[{position}]" if len(targets) > 1 else "")
            if target.shape != result.shape:
                raise located(
                    ShapeError(
                        f"{name} has shape {target.shape}, but the result has {result.shape}; "
                        "pass an array of that shape"
                    )
                )
            if target.dtype.newbyteorder("=") != result.dtype:
                raise located(
                    DTypeError(
                        f"{name} has dtype {target.dtype}, but the result has {result.dtype}; "
                        "pass an array of that dtype, or end the op with astype"
                    )
                )
            _check_writeable(target, name)
            if any(overlap(target, earlier) for earlier in targets[:position]):
                raise located(
                    WriteError(f"{name} shares memory with another; pass separate arrays")
                )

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
        return nested.leaves(out)

    def _targets(self, out: Any) -> list[np.ndarray[Any, Any]]:
        for given in self.given(out):
            if not (isinstance(given, np.ndarray) or hasattr(given, "__dlpack__")):
                raise located(
                    DTypeError(f"{self.op}: out= takes arrays, not {type(given).__name__}")
                )
        return [as_array(given, f"{self.op}: out") for given in self.given(out)]


def _check_writeable(array: np.ndarray[Any, Any], subject: str) -> None:
    if not array.flags.writeable:
        raise located(WriteError(f"{subject} is read-only; pass a writeable array"))
    if _overlaps_itself(array):
        raise located(WriteError(f"{subject} has elements that share memory; pass a copy"))


def _overlaps_itself(array: np.ndarray[Any, Any]) -> bool:
    """False for every view that slicing, transposing and reshaping can make."""
    reach = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < reach:
            return array.size > 0
        reach += stride * (extent - 1)
    return False


def launch_into(
    writes: Writes, traced: Traced, launch: Any, variants: Any, out: Any, *leaves: Any
) -> Any:
    """The launch of a script that was given `out=`, which holds only what the function returns."""
    if isinstance(out, dict) and traced.keys is not None:
        if out.keys() != set(traced.keys):
            raise located(ShapeError(f"{writes.op}: out= must have the keys {list(traced.keys)}"))
        out = [out[key] for key in traced.keys]
    targets, count = tuple(nested.leaves(out)), traced.returned_count
    if count == len(traced.graph.results):
        return launch(variants, targets, None, *leaves)
    if (results := launch(variants, None, None, *leaves)) is NotImplemented:
        return results
    host = Writes(writes.op, writes.names, (), tuple(map(Slot, range(count))))
    returned = [np.asarray(each) for each in results[:count]]
    host.check_out(targets, returned)
    return (*host.package(targets, returned), *results[count:])
