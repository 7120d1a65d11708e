"""The variants of one op: in memory, on disk, or built."""

from __future__ import annotations

import ctypes
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from tdsl.pipeline import Compilation
from tdsl.runtime.cache import binary, progress
from tdsl.runtime.cache.binary import Guards
from tdsl.runtime.calls.recording import Recording
from tdsl.runtime.calls.signature import Leaf
from tdsl.runtime.calls.writes import Writes
from tdsl.schedule.context import Context

MOST_VARIANTS = 64
_log = logging.getLogger("tdsl")


class Variant(Protocol):
    """A trace with its loaded code, in whatever form its executor runs."""

    @property
    def recording(self) -> Recording: ...
    @property
    def compilation(self) -> Compilation: ...
    @property
    def guards(self) -> Guards: ...
    @property
    def writes(self) -> Writes: ...


Build = Callable[[Sequence[Leaf], Compilation], binary.Binary]
Load = Callable[[Recording, Compilation, binary.Binary, Guards], Variant]


class CacheInfo(NamedTuple):
    """Counts since the op was made or its cache was cleared."""

    compiles: int  # times that machine code was built
    hits: int  # calls that found their code in memory
    disk_hits: int  # times that machine code was loaded from the disk cache
    variants: int  # in memory now


class Cache:
    def __init__(self, name: str) -> None:
        self.name = name
        self.variants: list[Variant] = []  # newest first; the launcher reads this very list
        self.calls = ctypes.c_int64()
        self.misses = self._compiles = self._disk_hits = 0
        self._skips_disk = False

    def info(self) -> CacheInfo:
        hits = max(self.calls.value - self.misses, 0)
        return CacheInfo(self._compiles, hits, self._disk_hits, len(self.variants))

    def clear(self) -> None:
        """The caller holds the compile lock."""
        self.variants.clear()
        self.calls.value = self.misses = self._compiles = self._disk_hits = 0
        self._skips_disk = True

    def variant_for(
        self, recording: Recording, context: Context, build: Build, load: Load, cause: str
    ) -> Variant:
        """From memory, from disk, or built. The caller holds the compile lock."""
        leaves, sizes, started = recording.signature.leaves, context.sizes, time.perf_counter()
        key = binary.key_of(leaves, recording.traced.graph, context)
        fresh = [each for each in self.variants if each.recording.traced.script.is_current]
        for variant in fresh:
            is_alike = variant.guards.key == key and variant.recording.signature.leaves == leaves
            if (
                is_alike
                and variant.guards.accept(leaves, sizes)
                and variant.recording.traced.script.is_like(recording.traced.script)
            ):
                return variant
        compilation, code, guards, how = self._find_or_build(key, recording, context, build)
        variant = load(recording, compilation, code, guards)
        self.variants[:] = [variant, *fresh[: MOST_VARIANTS - 1]]
        milliseconds = 1000 * (time.perf_counter() - started)
        _log.info("%s %s in %.0f ms: %s", how, self.name, milliseconds, cause)
        return variant

    def _find_or_build(
        self, key: str, recording: Recording, context: Context, build: Build
    ) -> tuple[Compilation, binary.Binary, Guards, str]:
        leaves, sizes = recording.signature.leaves, context.sizes

        def reused(guards: Guards) -> tuple[Compilation, binary.Binary, Guards, str]:
            planned, hints = sizes.copy(), guards.binary.hints
            planned.hints = {name: hints.get(name.name, hint) for name, hint in sizes.hints.items()}
            compilation = Compilation(recording.traced.graph, replace(context, sizes=planned))
            return compilation, guards.binary, guards, "loaded"

        for variant in self.variants:  # the same program, with other Python around it
            if variant.guards.key == key and variant.guards.accept(leaves, sizes):
                return reused(variant.guards)
        number = 0
        for found in binary.stored(key):
            if (guards := Guards(found, key)).accept(leaves, sizes):
                if self._skips_disk:
                    break
                self._disk_hits += 1
                return reused(guards)
            number += 1
        compilation = Compilation(recording.traced.graph, context)
        with progress.shown(compilation):
            built = build(leaves, compilation)
        self._compiles += 1
        binary.store(key, built, number)
        return compilation, built, Guards(built, key), "compiled"
