"""What the runtime needs of a target: to build a variant of an op, to load it, and to run it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tdsl.ir.device import Device, Processor
from tdsl.ir.errors import WriteError
from tdsl.lang.tracer.foreign import check_labels
from tdsl.passes.formats import result_formats
from tdsl.pipeline import Compilation
from tdsl.runtime import host
from tdsl.runtime.cache.binary import Binary, Guards, build
from tdsl.runtime.cache.variants import Cache, Variant
from tdsl.runtime.calls import arguments
from tdsl.runtime.calls.recording import Recorder, Recording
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
    def launch(self, variants: list[Any], out: Any, given: Sequence[Any]) -> Any:
        """Run the first that fits, or give NotImplemented. `given` holds the unconverted leaves."""

    def release_memory(self) -> None:
        host.release_memory()

    def as_array(self, value: Any, owner: str) -> Any:
        return arguments.as_array(value, owner)

    def owners(self, variant: Variant) -> list[str]:
        """What an error calls each leaf."""
        return [f"{self.name}: {name}" for name in variant.writes.names]

    def convert(self, given: Sequence[Any], owners: Sequence[str]) -> tuple[list[Any], list[Any]]:
        """The leaves as arrays over the caller's memory, and as the launcher can read them."""
        arrays = list(map(self.as_array, given, owners))
        return arrays, list(map(arguments.cleaned, arrays, owners))

    def device(self, placement: Any = None) -> Device:
        return Device.named(self.recorder.options.device)

    def context(self, recording: Recording) -> Context:
        options, device = self.recorder.options, self.device(recording.signature.placement)
        return Context(
            recording.signature.sizes,
            device,
            self.processor(),
            target_for(device).tuning,
            options.schedule or Schedule(),
            options.fidelity,
            result_formats(recording.traced.graph),
        )

    def variant_for(self, recording: Recording, context: Context, cause: str = "") -> Variant:
        """The caller holds the compile lock."""
        make = partial(build, kernels=self.kernels, is_remote=self.is_remote)
        return self.cache.variant_for(recording, context, make, self.load, cause)

    def can_update(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) or hasattr(value, "__dlpack__")

    def check_call(self, variant: Variant, given: Sequence[Any], arrays: Sequence[Any]) -> None:
        """What the launcher cannot tell from the converted leaves."""
        writes = variant.writes
        check_labels(self.name, dict(zip(writes.names, given, strict=True)))
        for position in writes.written:
            if not self.can_update(given[position]):
                raise WriteError(
                    f"{self.name} updates {writes.names[position]}, which is a "
                    f"{type(given[position]).__name__}; pass a NumPy array"
                )
        writes.check_updates(*arrays)
