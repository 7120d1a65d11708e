"""The variants of one op, and everything that happens when a call finds none that fits."""

from __future__ import annotations

import ctypes
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tdsl.codegen.host import host_processor
from tdsl.ir.device import Device, Processor
from tdsl.ir.errors import TraceError, WriteError
from tdsl.ir.expr.algebra import evaluate
from tdsl.ir.records import record
from tdsl.ir.specs import TensorSpec
from tdsl.lang.tracer import nested
from tdsl.lang.tracer.context import current
from tdsl.lang.tracer.tracing import is_tracing, trace
from tdsl.passes.formats import result_formats
from tdsl.pipeline import Compilation
from tdsl.runtime.cache import binary, progress
from tdsl.runtime.calls import arguments, torch_tensors
from tdsl.runtime.calls.parameters import Parameters
from tdsl.runtime.calls.signature import FixedLeaf, Signature
from tdsl.runtime.calls.watches import find_watches
from tdsl.runtime.cpu import host
from tdsl.runtime.cpu.variant import Guards, Recording, Variant, load_variant
from tdsl.runtime.tiled.device_tensor import DeviceTensor, Placement, nesting_of, unwrap
from tdsl.schedule.context import Context
from tdsl.schedule.options import Schedule, check_options

MOST_VARIANTS = 64
_UPDATABLE = np.ndarray | np.generic | DeviceTensor
_log = logging.getLogger("tdsl")


@record
class Options:
    device: Device | str
    promotion: str
    schedule: Schedule | None
    fidelity: str | None


class CacheInfo(NamedTuple):
    """Counts since the op was made or its cache was cleared."""

    compiles: int  # times that machine code was built
    hits: int  # calls that found their code in memory
    disk_hits: int  # times that machine code was loaded from the disk cache
    variants: int  # in memory now


class Cache:
    def __init__(self, function: Callable[..., Any], name: str, options: Options) -> None:
        self.function, self.name, self.options = function, name, options
        self.parameters = Parameters(function, name)
        self.variants: list[Variant] = []  # newest first; the launcher reads this very list
        self._launches = ctypes.c_int64()
        self._misses = self._compiles = self._disk_hits = 0
        self._skips_disk = self._pins = False

    def info(self) -> CacheInfo:
        hits = max(self._launches.value - self._misses, 0)
        return CacheInfo(self._compiles, hits, self._disk_hits, len(self.variants))

    def clear(self) -> None:
        with host.compiling():
            self.variants.clear()
            self._launches.value = self._misses = self._compiles = self._disk_hits = 0
            self._skips_disk = True
        host.release_memory()

    def call(self, out: Any, *row: Any) -> Any:
        """A call whose arguments the launcher could not take as they were."""
        if is_tracing():
            return self._inline(out, row)
        given = arguments.flatten(row)
        if all(map(arguments.is_clean, given[1:])):
            arrays = leaves = given
        elif any(map(arguments.is_dask_array, given)):
            from tdsl.dask import call_lazily

            return call_lazily(self, out, given)
        else:
            arrays, leaves = self.convert(given)
        runtime = host.runtime()
        variant = runtime.find(self.variants, None, *leaves)
        if variant is NotImplemented:
            try:
                variant = self._variant_for_call(leaves)
            except TraceError:
                if not self.start_pinning(given):
                    raise
        if variant is NotImplemented:
            return self.call(out, *row)
        written = variant.writes.written
        if written and arrays is not given:
            self._check_converted(given, variant)
            variant.writes.check_updates(*arrays)
        result = runtime.run([variant], out, *leaves)
        if result is NotImplemented:
            raise TraceError(
                f"{self.name}: an argument or a name that it reads changed in the call"
            )
        for position in written:
            if leaves[position] is not arrays[position]:
                np.copyto(arrays[position], leaves[position])
        torch_tensors.mark_written([given[position] for position in written])
        return torch_tensors.like_arguments(result, given) if out is None else result

    def names(self, leaves: Sequence[Any]) -> list[str]:
        nesting = nesting_of(leaves[0])
        row_length = len(leaves) - 1 if nesting is None else len(nesting)
        return arguments.leaf_names(nesting, self.parameters.names(row_length))

    def convert(self, given: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The leaves as arrays over the caller's memory, and as the launcher can read them."""
        owners = [f"{self.name}: {name}" for name in self.names(given)]
        given = list(map(arguments.pinned, given)) if self._pins else given
        arrays = list(map(self.as_array, unwrap(given, owners, self.options.device), owners))
        return arrays, list(map(arguments.cleaned, arrays, owners))

    def start_pinning(self, given: Sequence[Any]) -> bool:
        """Whether a failed trace may do better with the values of NumPy scalars and lists."""
        if self._pins or all(arguments.pinned(value) is value for value in given):
            return False
        self._pins = True
        return True

    def as_array(self, value: Any, owner: str) -> Any:
        return arguments.as_array(value, owner)

    def processor(self) -> Processor:
        return host_processor()

    def load(
        self, recording: Recording, compilation: Compilation, built: binary.Binary, guards: Guards
    ) -> Variant:
        self.parameters.connect(host.runtime().run)
        return load_variant(recording, compilation, built, guards, self._launches)

    def record(self, leaves: Sequence[Any]) -> tuple[Recording, Context]:
        signature = Signature(leaves, self.names(leaves), host.get_num_threads())
        fixed = [leaf.value for leaf in signature.leaves[1:] if isinstance(leaf, FixedLeaf)]
        watches = find_watches(self.function, fixed)
        stand_ins = [nesting_of(leaves[0]), *signature.stand_ins()[1:]]
        stand_ins = [s.value if type(s) is arguments.Pinned else s for s in stand_ins]
        args, kwargs = self.parameters.spread(arguments.unflatten(stand_ins))
        sizes, device, promotion = signature.sizes, self.options.device, self.options.promotion
        traced = trace(self.function, args, kwargs, sizes, name=self.name, promotion=promotion)
        if type(leaves[0]) is Placement:  # the host too reads pages as a modeled device does
            device = replace(leaves[0].device, kind="tiled")
            check_options(device, self.options.schedule, self.options.fidelity)
        context = Context(
            sizes,
            Device.named(device),
            self.processor(),
            self.options.schedule or Schedule(),
            self.options.fidelity,
            result_formats(traced.graph),
        )
        key = binary.key_of(signature.leaves, traced.graph, context)
        # What the function itself rebinds, such as a counter, would otherwise never hold.
        return Recording(signature, traced, [w for w in watches if w.holds()], key), context

    def variant_for(self, recording: Recording, context: Context) -> Variant:
        """From memory, from disk, or built. The caller holds the compile lock."""
        leaves, sizes, started = recording.signature.leaves, context.sizes, time.perf_counter()
        fresh = [v for v in self.variants if all(w.holds() for w in v.recording.watches)]
        for variant in fresh:
            known = variant.recording
            is_alike = known.key == recording.key and known.signature.leaves == leaves
            if is_alike and variant.guards.accept(leaves, sizes):
                return variant
        reason = self._reason(recording) if _log.isEnabledFor(logging.INFO) else ""
        variant, how = self._load_or_build(recording, context)
        self.variants[:] = [variant, *fresh[: MOST_VARIANTS - 1]]
        milliseconds = 1000 * (time.perf_counter() - started)
        _log.info("%s %s in %.0f ms: %s", how, self.name, milliseconds, reason)
        return variant

    def _load_or_build(self, recording: Recording, context: Context) -> tuple[Variant, str]:
        leaves, sizes = recording.signature.leaves, context.sizes
        number = 0
        for found in binary.stored(recording.key):
            if (guards := Guards(found)).accept(leaves, sizes):
                if self._skips_disk:
                    break
                planned = sizes.copy()
                planned.hints = {n: found.hints.get(n.name, h) for n, h in sizes.hints.items()}
                compilation = Compilation(recording.traced.graph, replace(context, sizes=planned))
                self._disk_hits += 1
                return self.load(recording, compilation, found, guards), "loaded"
            number += 1
        compilation = Compilation(recording.traced.graph, context)
        with progress.shown(compilation):
            built = binary.build(leaves, compilation)
        self._compiles += 1
        binary.store(recording.key, built, number)
        return self.load(recording, compilation, built, Guards(built)), "compiled"

    def _variant_for_call(self, leaves: Sequence[Any]) -> Variant:
        if any(isinstance(leaf, TensorSpec) for leaf in leaves):
            raise TraceError(f"{self.name} needs arrays; a TensorSpec goes to {self.name}.compile")
        with host.compiling():
            variant = host.runtime().find(self.variants, None, *leaves)  # another thread's work
            if variant is NotImplemented:
                variant = self.variant_for(*self.record(leaves))
                self._misses += 1
        return variant

    def _check_converted(self, given: Sequence[Any], variant: Variant) -> None:
        """A NumPy scalar may be updated in its copy, since `x += 1` only rebinds the name."""
        for position in variant.writes.written:
            value = given[position]
            if not (isinstance(value, _UPDATABLE) or hasattr(value, "__dlpack__")):
                raise WriteError(
                    f"{self.name} updates {variant.writes.names[position]}, which is a "
                    f"{type(value).__name__}; pass a NumPy array"
                )

    def _inline(self, out: Any, row: Sequence[Any]) -> Any:
        args, kwargs = self.parameters.spread(row)
        outer = current()
        promotion, outer.promotion = outer.promotion, self.options.promotion
        try:
            result = self.function(*args, **kwargs)
        finally:
            outer.promotion = promotion
        if out is None:
            return result
        targets, values = nested.leaves(out), nested.leaves(result)
        if len(targets) != len(values):
            raise TraceError(
                f"{self.name} has {len(values)} results, but out= holds {len(targets)}"
            )
        for target, value in zip(targets, [value.copy() for value in values], strict=True):
            target[...] = value
        return out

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
