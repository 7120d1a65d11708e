"""Calling an op on this machine's cores, when the launcher could not take the call as it was."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tdsl.codegen.host import host_processor
from tdsl.codegen.machine import compile_object
from tdsl.ir.device import Processor
from tdsl.ir.errors import Error
from tdsl.pipeline import Compilation
from tdsl.runtime import host
from tdsl.runtime.cache.binary import Binary, Guards
from tdsl.runtime.calls import arguments, torch_tensors
from tdsl.runtime.calls.recording import Recording
from tdsl.runtime.calls.writes import Writes
from tdsl.runtime.cpu.variant import CpuVariant, load_variant
from tdsl.runtime.executor import Executor


class CpuExecutor(Executor):
    def processor(self) -> Processor:
        return host_processor()

    def kernels(self, compilation: Compilation) -> bytes:
        text, context = compilation.after("llvm")
        return compile_object(text, context.processor)

    def load(
        self, recording: Recording, compilation: Compilation, binary: Binary, guards: Guards
    ) -> CpuVariant:
        writes = self.writes(recording, compilation)
        return load_variant(recording, compilation, binary, guards, writes, self.cache.calls)

    def writes(self, recording: Recording, compilation: Compilation) -> Writes:
        names, structure = recording.signature.names, recording.traced.structure
        return Writes(self.name, names, recording.written, structure)

    def launch(self, variants: list[Any], out: Any, given: Sequence[Any]) -> Any:
        runtime = host.runtime()
        if all(map(arguments.is_clean, given)):
            return runtime.run(variants, out, *given)
        try:
            arrays, leaves = self.convert(given, self.owners(variants[0]))
        except Error:  # a trace will say what is wrong, or take the value in another way
            return NotImplemented
        if (variant := runtime.find(variants, None, *leaves)) is NotImplemented:
            return NotImplemented
        written = variant.writes.written
        if any(isinstance(given[position], list) for position in written):
            return NotImplemented
        self.check_call(variant, given, arrays)
        result = runtime.run([variant], out, *leaves)
        for position in written:
            if leaves[position] is not arrays[position]:
                np.copyto(arrays[position], leaves[position])
        torch_tensors.mark_written([given[position] for position in written])
        return torch_tensors.like_arguments(result, given) if out is None else result
