"""One variant of an op on a GPU: matching it to a call, and launching its kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tdsl.ir.dtypes import INDEX, numpy_dtype
from tdsl.ir.errors import ShapeError
from tdsl.ir.expr.expression import ONE, ZERO
from tdsl.pipeline import Compilation
from tdsl.runtime import host
from tdsl.runtime.cache.binary import Binary, Guards
from tdsl.runtime.calls.recording import Recording
from tdsl.runtime.calls.signature import ArrayLeaf, FixedLeaf, Leaf, NumberLeaf
from tdsl.runtime.calls.writes import Writes
from tdsl.runtime.cuda.arrays import Outline, address_of, outline
from tdsl.runtime.cuda.driver import Gpu, LoadedModule, Stream
from tdsl.runtime.cuda.services import CudaHandler
from tdsl.runtime.frame import captured_arrays, leaf_slots
from tdsl.runtime.native import tables


@dataclass(eq=False)
class CudaVariant:
    """The frame of a call is the host's, and the same generated function checks and fills it."""

    recording: Recording
    compilation: Compilation
    binary: Binary
    guards: Guards
    writes: Writes
    _loaded: dict[Gpu, tuple[LoadedModule, list[int]]] = field(default_factory=dict)

    def frame_for(self, values: Sequence[Any]) -> Any:
        """The frame with all its sizes and no addresses, or None if the call does not fit."""
        leaves = self.recording.signature.leaves
        if len(values) != len(leaves) or not self.recording.traced.script.is_current:
            return None
        words: list[Any] = []
        for leaf, value in zip(leaves, values, strict=True):
            if (found := _words(leaf, value)) is None:
                return None
            words += found
        return self.guards.frame_for(words)

    def results(self, frame: Any) -> list[Outline]:
        """Their shapes and strides, and their addresses once the program has run."""
        found = []
        for slot, name, rank, _ in self.binary.layout.results:
            sizes = frame[slot + 2 : slot + 2 + 2 * rank]
            try:
                found.append(outline(frame[slot], numpy_dtype(name), sizes[:rank], sizes[rank:]))
            except ValueError:
                raise ShapeError(f"a result of shape {tuple(sizes[:rank])} is too big") from None
        return found

    def launch(
        self, stream: Stream, frame: Any, leaves: Sequence[Any], results: Sequence[Outline]
    ) -> None:
        """Every array is on the GPU by now."""
        layout, slot = self.binary.layout, tables.FIRST_LEAF_SLOT
        module, constants = self._on(stream)
        for leaf, value in zip(self.recording.signature.leaves, leaves, strict=True):
            if isinstance(leaf, ArrayLeaf):
                frame[slot] = address_of(value)
            slot += len(leaf_slots(leaf))
        for (slot, *_), result in zip(layout.results, results, strict=True):
            frame[slot] = address_of(result)
        # A kernel is bound to its own number, which the handler looks up.
        bindings = np.array([*range(len(layout.kernels)), *constants], np.uint64)
        handler = CudaHandler(self.compilation, stream, module, layout.kernels)
        driver = tables.Driver.pack(
            function=self.guards.driver,
            services=ctypes.addressof(host.runtime().remote_services),
            bindings=bindings.ctypes.data,
            handler=id(handler),
        )
        host.runtime().run_driver(driver, frame)

    def _on(self, stream: Stream) -> tuple[LoadedModule, list[int]]:
        """The kernels on the stream's GPU, and the address of each constant."""
        if stream.card not in self._loaded:
            layout, captured = self.binary.layout, captured_arrays(self.recording.traced.graph)
            names = [name for name, _, _ in layout.kernels]
            module, constants = LoadedModule(stream.card, self.binary.kernels_code, names), []
            for array in (captured[number].array for number, _ in layout.constants):
                constants.append(module.allocate(array.nbytes))
                stream.upload(constants[-1], address_of(array), array.nbytes)
            if constants:
                stream.wait()  # the next call may be on another stream
            self._loaded[stream.card] = module, constants
        return self._loaded[stream.card]


def _words(leaf: Leaf, value: Any) -> list[Any] | None:
    """What a value puts in the frame, if it is of the leaf's kind."""
    if isinstance(leaf, ArrayLeaf):
        fits = (
            isinstance(value, np.ndarray)
            and value.dtype == leaf.dtype.numpy
            and [n > 1 for n in value.shape] == [e not in (ZERO, ONE) for e in leaf.shape]
        )
        return [0, *value.shape, *(s // value.itemsize for s in value.strides)] if fits else None
    if isinstance(leaf, NumberLeaf):
        if leaf.symbol.dtype is INDEX:
            return [value] if type(value) is int and -(1 << 63) <= value < 1 << 63 else None
        return [value] if type(value) is float else None
    return [] if leaf == FixedLeaf(value) else None
