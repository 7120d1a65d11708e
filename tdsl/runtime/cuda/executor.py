"""Calling an op on a GPU: choosing the card and the stream, and moving arrays there and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tdsl.codegen.nvptx import gpu_processor
from tdsl.ir.device import Processor
from tdsl.ir.errors import DeviceError, DTypeError, ScheduleError, ShapeError
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.tracing import Slot
from tdsl.pipeline import Compilation
from tdsl.runtime import host
from tdsl.runtime.cache.binary import Binary, Guards
from tdsl.runtime.cache.variants import Cache
from tdsl.runtime.calls.recording import Options, Recorder, Recording
from tdsl.runtime.calls.torch_tensors import like_arguments, mark_written
from tdsl.runtime.calls.writes import Writes
from tdsl.runtime.cuda import driver as cuda_driver
from tdsl.runtime.cuda.arrays import (
    Outline,
    borrow,
    empty_like,
    library_of,
    ordinal_of,
    outline,
    stream_of,
)
from tdsl.runtime.cuda.driver import Stream
from tdsl.runtime.cuda.transfers import copy_in, copy_out, lie_alike
from tdsl.runtime.cuda.variant import CudaVariant
from tdsl.runtime.executor import Executor
from tdsl.runtime.tiled.device_tensor import is_stored


class CudaExecutor(Executor):
    """The host's launcher is never connected, so every call comes to `launch`."""

    is_remote = True

    def processor(self) -> Processor:
        return gpu_processor(cuda_driver.common_architecture())

    def kernels(self, compilation: Compilation) -> bytes:
        return str(compilation.after("asm")[0]).encode()

    def load(
        self, recording: Recording, compilation: Compilation, built: Binary, guards: Guards
    ) -> CudaVariant:
        traced = recording.traced
        writes = Writes(self.name, recording.signature.names, recording.written, traced.structure)
        return CudaVariant(recording, compilation, built, guards, writes)

    def as_array(self, value: Any, owner: str) -> Any:
        if isinstance(value, Outline):
            return value
        if is_stored(value):
            raise ScheduleError(f"{owner}: {self.device().name} takes only row-major arrays")
        if ordinal_of(value) is None:
            return super().as_array(value, owner)
        return borrow(value, stream_of(value), owner)

    def release_memory(self) -> None:
        super().release_memory()
        cuda_driver.release_memory()

    def launch(self, variants: list[Any], out: Any, given: Sequence[Any]) -> Any:
        resident = [each for each in (*given, *nested.leaves(out)) if ordinal_of(each) is not None]
        ordinals = {ordinal_of(each) or 0 for each in resident} or {cuda_driver.current_ordinal()}
        if len(ordinals) > 1:
            raise DeviceError(
                f"{self.name} got arrays on GPUs {sorted(ordinals)}; move them to one"
            )
        (ordinal,), card = ordinals, cuda_driver.gpu(min(ordinals))
        # The first array that a known library owns decides the stream and the kind of the results.
        resident.sort(key=lambda each: library_of(each) is None)
        library = library_of(resident[0]) if resident else None
        handle = stream_of(resident[0]) if resident else cuda_driver.DEFAULT_STREAM

        def borrowed(value: Any, name: str = "out") -> Any:
            is_resident = ordinal_of(value) is not None
            return borrow(value, handle, f"{self.name}: {name}") if is_resident else value

        try:
            names, owners = variants[0].writes.names, self.owners(variants[0])
            arrays, leaves = self.convert(list(map(borrowed, given, names)), owners)
        except (DTypeError, ShapeError):  # a trace will say what is wrong
            return NotImplemented
        variant, frame = _find(variants, leaves)
        if variant is None or any(isinstance(given[k], list) for k in variant.writes.written):
            return NotImplemented
        self.cache.calls.value += 1
        writes, values = variant.writes, list[Any]()
        self.check_call(variant, given, arrays)

        def place(results: Sequence[Outline]) -> list[Any]:
            """The arrays that the results go to."""
            if out is None:
                values[:] = [empty_like(each, library, ordinal) for each in results]
                return list(map(borrowed, values))
            values[:], outlines = writes.given(out), nested.map_leaves(borrowed, out)
            writes.check_out(outlines, results)
            return [self.as_array(each, f"{self.name}: out") for each in writes.given(outlines)]

        with card.current():
            stream = Stream(card, handle)
            try:
                _run(variant, stream, frame, arrays, leaves, place, is_fresh=out is None)
                # Only the library whose stream this is will wait before it reuses its memory.
                hosted = any(type(each) is np.ndarray for each in leaves)
                if hosted or any(not library or library_of(each) != library for each in resident):
                    stream.wait()
            finally:
                stream.release()
        mark_written([given[position] for position in writes.written])
        if out is None and not library:
            values = like_arguments([x[()] if x.ndim == 0 else x for x in values], given)
        return nested.map_leaves(
            lambda leaf: values[leaf.position] if isinstance(leaf, Slot) else leaf, writes.structure
        )


def _find(variants: Sequence[Any], leaves: Sequence[Any]) -> tuple[Any, Any]:
    """The first variant that fits, and its frame."""
    frames = ((variant, variant.frame_for(leaves)) for variant in tuple(variants))
    return next((pair for pair in frames if pair[1] is not None), (None, None))


def _run(
    variant: CudaVariant,
    stream: Stream,
    frame: Any,
    arrays: Sequence[Any],
    leaves: Sequence[Any],
    place: Callable[[Sequence[Outline]], list[Any]],
    is_fresh: bool,
) -> None:
    """`arrays` are the caller's own memory, and `leaves` what the kernels can read of it."""
    layout, likes = variant.binary.layout, variant.results(frame)
    is_late = any(is_late for *_, is_late in layout.results)
    targets: list[Any] = [None] * len(likes) if is_late else place(likes)
    staged = [copy_in(stream, each) if type(each) is np.ndarray else each for each in leaves]
    resident = [each for each in leaves if isinstance(each, Outline)]
    # A call that a check refuses must leave out= as it was.
    may_write = is_fresh or not layout.may_fail
    results: list[Any] = []
    for like, target in zip(likes, targets, strict=True):
        is_direct = may_write and isinstance(target, Outline) and lie_alike(target, like)
        if is_direct and (is_fresh or not any(np.may_share_memory(target, a) for a in resident)):
            results.append(target)
        else:
            address = stream.allocate(like.nbytes)
            results.append(outline(address, like.dtype, like.shape, like.strides))
    variant.launch(stream, frame, staged, results)
    if is_late:
        results = variant.results(frame)
        targets = place(results)
    updated = [(staged[position], arrays[position]) for position in variant.writes.written]
    for source, target in (*updated, *zip(results, targets, strict=True)):
        if source is not target and target.size:
            (_copy_on_gpu if isinstance(target, Outline) else copy_out)(stream, source, target)


def _assign(target: Any, source: Any) -> None:
    target[...] = source


@cache
def _assignment() -> CudaExecutor:
    return CudaExecutor(
        Recorder(_assign, "assign", Options("cuda", "numpy", None, None)), Cache("assign")
    )


def _copy_on_gpu(stream: Stream, source: Outline, target: Outline) -> None:
    leaves = [None, target, source]
    executor = _assignment()
    variant, frame = _find(executor.cache.variants, leaves)
    if variant is None:
        with host.compiling():
            convert, threads = lambda leaves, owners: leaves, host.get_num_threads()
            recording, _ = executor.recorder.record(leaves[1:], convert, threads)
            variant = executor.variant_for(recording, executor.context(recording))
        variant, frame = _find([variant], leaves)
    variant.launch(stream, frame, leaves, [])
