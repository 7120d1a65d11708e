"""The variants of one op: in memory, on disk, or built."""

from __future__ import annotations

import ctypes
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from tdsl.ir.expr.algebra import evaluate
from tdsl.pipeline import Compilation
from tdsl.runtime.cache import binary, progress
from tdsl.runtime.calls.recording import Recording
from tdsl.runtime.calls.signature import Leaf
from tdsl.runtime.calls.writes import Writes
from tdsl.runtime.cpu.variant import Guards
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
        self, recording: Recording, context: Context, build: Build, load: Load
    ) -> Variant:
        """From memory, from disk, or built. The caller holds the compile lock."""
        leaves, sizes, started = recording.signature.leaves, context.sizes, time.perf_counter()
        key = binary.key_of(leaves, recording.traced.graph, context)
        fresh = [v for v in self.variants if all(w.holds() for w in v.recording.watches)]
        for variant in fresh:
            is_alike = variant.guards.key == key and variant.recording.signature.leaves == leaves
            if is_alike and variant.guards.accept(leaves, sizes):
                return variant
        reason = self._reason(recording) if _log.isEnabledFor(logging.INFO) else ""
        compilation, code, guards, how = self._find_or_build(key, recording, context, build)
        variant = load(recording, compilation, code, guards)
        self.variants[:] = [variant, *fresh[: MOST_VARIANTS - 1]]
        milliseconds = 1000 * (time.perf_counter() - started)
        _log.info("%s %s in %.0f ms: %s", how, self.name, milliseconds, reason)
        return variant

    def _find_or_build(
        self, key: str, recording: Recording, context: Context, build: Build
    ) -> tuple[Compilation, binary.Binary, Guards, str]:
        leaves, sizes = recording.signature.leaves, context.sizes
        number = 0
        for found in binary.stored(key):
            if (guards := Guards(found, key)).accept(leaves, sizes):
                if self._skips_disk:
                    break
                planned = sizes.copy()
                planned.hints = {n: found.hints.get(n.name, h) for n, h in sizes.hints.items()}
                compilation = Compilation(recording.traced.graph, replace(context, sizes=planned))
                self._disk_hits += 1
                return compilation, found, guards, "loaded"
            number += 1
        compilation = Compilation(recording.traced.graph, context)
        with progress.shown(compilation):
            built = build(leaves, compilation)
        self._compiles += 1
        binary.store(key, built, number)
        return compilation, built, Guards(built, key), "compiled"

    def _reason(self, recording: Recording) -> str:
        """The guard that failed in the variant that came nearest to fitting."""
        if not self.variants:
            return "first call"
        signature = recording.signature
        alike = [v for v in self.variants if v.recording.signature.leaves == signature.leaves]
        nearest = (alike or self.variants)[0]
        for watch in nearest.recording.watches:
            if not watch.holds():
                return f"{watch.name} was rebound"
        old_leaves = nearest.recording.signature.leaves
        for name, new, old in zip(signature.names, signature.leaves, old_leaves, strict=False):
            if new != old:
                return f"{name} is {new}, and was {old}"
        for guard in nearest.compilation.after("loops")[1].sizes.guards if alike else ():
            if not evaluate(guard, signature.sizes.hints):
                hints = sorted(f"{n} = {signature.sizes.hints[n]}" for n in guard.free)
                return f"the guard {guard} failed with {', '.join(hints)}"
        return "the arguments differ in number or the trace differs"
