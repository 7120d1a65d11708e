"""What the runtime needs of a target: to build a variant of an op, to load it, and to run it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tdsl.ir.device import Device, Processor
from tdsl.ir.errors import TraceError, WriteError
from tdsl.ir.specs import TensorSpec
from tdsl.passes.formats import result_formats
from tdsl.pipeline import Compilation
from tdsl.runtime.cache.binary import Binary, build
from tdsl.runtime.cache.variants import Cache, Variant
from tdsl.runtime.calls import arguments
from tdsl.runtime.calls.recording import Recorder, Recording
from tdsl.runtime.calls.writes import Writes
from tdsl.runtime.cpu import host
from tdsl.runtime.cpu.variant import Guards
from tdsl.schedule.context import Context
from tdsl.schedule.options import Schedule
from tdsl.schedule.targets import target_for


class Executor(ABC):
    """Runs one op on one target. All that lasts between calls is in the recorder and the cache."""

    is_remote = False  # whether its memory is out of the host's reach

    def __init__(self, recorder: Recorder, cache: Cache) -> None:
        self.recorder, self.cache, self.name = recorder, cache, recorder.name

    @abstractmethod
    def processor(self) -> Processor:
        """What the kernels are generated for."""

    @abstractmethod
    def kernels(self, compilation: Compilation) -> bytes:
        """The code of the kernels, as the disk cache holds it and `load` gets it."""

    @abstractmethod
    def load(
        self, recording: Recording, compilation: Compilation, binary: Binary, guards: Guards
    ) -> Variant: ...

    @abstractmethod
    def call(self, out: Any, given: Sequence[Any]) -> Any:
        """`given` holds the leaves as the caller passed them."""

    def release_memory(self) -> None:
        host.release_memory()

    def as_array(self, value: Any, owner: str) -> Any:
        return arguments.as_array(value, owner)

    def convert(self, given: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The leaves as arrays over the caller's memory, and as the launcher can read them."""
        owners = self.recorder.owners(given)
        arrays = list(map(self.as_array, self.recorder.pinned(given), owners))
        return arrays, list(map(arguments.cleaned, arrays, owners))

    def device(self, leaves: Sequence[Any]) -> Device:
        return Device.named(self.recorder.options.device)

    def record(self, leaves: Sequence[Any]) -> tuple[Recording, Context]:
        recording = self.recorder.record(leaves, host.get_num_threads())
        options, device = self.recorder.options, self.device(leaves)
        return recording, Context(
            recording.signature.sizes,
            device,
            self.processor(),
            target_for(device).tuning,
            options.schedule or Schedule(),
            options.fidelity,
            result_formats(recording.traced.graph),
        )

    def variant_for(self, recording: Recording, context: Context) -> Variant:
        """The caller holds the compile lock."""
        make = partial(build, kernels=self.kernels, is_remote=self.is_remote)
        return self.cache.variant_for(recording, context, make, self.load)

    def missed(self, leaves: Sequence[Any]) -> Variant:
        """The variant for a call that found none. The caller holds the compile lock."""
        if any(isinstance(leaf, TensorSpec) for leaf in leaves):
            raise TraceError(f"{self.name} needs arrays; a TensorSpec goes to {self.name}.compile")
        variant = self.variant_for(*self.record(leaves))
        self.cache.misses += 1
        return variant

    def changed(self) -> TraceError:
        return TraceError(f"{self.name}: an argument or a name that it reads changed in the call")

    def can_update(self, value: Any) -> bool:
        """A NumPy scalar may be updated in its copy, since `x += 1` only rebinds the name."""
        return isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__")

    def check_updates(self, writes: Writes, given: Sequence[Any], arrays: Sequence[Any]) -> None:
        for position in writes.written:
            if not self.can_update(given[position]):
                raise WriteError(
                    f"{self.name} updates {writes.names[position]}, which is a "
                    f"{type(given[position]).__name__}; pass a NumPy array"
                )
        writes.check_updates(*arrays)
