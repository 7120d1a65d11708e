"""Choosing who takes a call that the launcher did not: the one place that knows every target."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tdsl.ir.device import Device
from tdsl.ir.errors import TraceError
from tdsl.ir.graph.nodes import Assert, Branch, Graph, Loop
from tdsl.ir.graph.regions import all_nodes
from tdsl.ir.specs import TensorSpec
from tdsl.lang.state.guards import Memory
from tdsl.lang.tracer.context import located
from tdsl.lang.tracer.tracing import is_tracing
from tdsl.runtime import host
from tdsl.runtime.cache.causes import Causes
from tdsl.runtime.cache.variants import Cache, Variant
from tdsl.runtime.calls import arguments
from tdsl.runtime.calls.recording import Options, Recorder, Recording
from tdsl.runtime.calls.signature import FixedLeaf
from tdsl.runtime.calls.torch_tensors import NeedsGradient
from tdsl.runtime.calls.writes import launch_into
from tdsl.runtime.cpu.executor import CpuExecutor
from tdsl.runtime.executor import Executor
from tdsl.runtime.tiled.device_tensor import is_stored
from tdsl.runtime.tiled.executor import TiledExecutor
from tdsl.schedule.context import Context
from tdsl.schedule.targets import target_for


def executor_type(device: Device) -> type[Executor]:
    name = target_for(device).executor
    if name == "cuda":
        from tdsl.runtime.cuda.executor import CudaExecutor

        return CudaExecutor
    return TiledExecutor if name == "tiled" else CpuExecutor


class Dispatcher:
    def __init__(self, function: Callable[..., Any], name: str, options: Options) -> None:
        self.recorder, self.cache = Recorder(function, name, options), Cache(name)
        self._executor = executor_type(Device.named(options.device))(self.recorder, self.cache)
        self._causes = Causes(name)
        self._autograd: Dispatcher | None = None  # takes the calls that PyTorch must record
        self.direct: list[Variant] = []  # those that need no script; the launcher reads this list

    def executor(self, given: Sequence[Any] = ()) -> Executor:
        """An op for the host runs where its DeviceTensors are."""
        if type(self._executor) is CpuExecutor and any(map(is_stored, given)):
            return TiledExecutor(self.recorder, self.cache)
        return self._executor

    def call(self, out: Any, *row: Any) -> Any:
        if is_tracing():
            return self.recorder.inline(out, row)
        if (autograd := self._autograd) is not None:
            result = autograd._run_any(autograd.cache.variants[:], out, row)
            if result is not NotImplemented:
                return result
        try:
            return self._call(out, row)
        except NeedsGradient:
            from tdsl.runtime.autograd import Autograd

            self._autograd = autograd = self._autograd or Autograd(self.recorder)
        return autograd._call(out, row)

    def _call(self, out: Any, row: Sequence[Any]) -> Any:
        known = self.cache.variants[:]
        result = self._run_any(known, out, row)
        while result is NotImplemented:
            with host.compiling():
                is_news = any(map(operator.is_not, [*self.cache.variants, None], [*known, None]))
                known = self.cache.variants[:]  # another thread may have made what is needed
                if not is_news:
                    recording, context, given = self.record(row)
                    if any(map(arguments.is_dask_array, given)):
                        from tdsl.dask import lazy_launch

                        launch = lazy_launch(self.recorder, recording, context, out)
                        return _run(recording, launch, None, None, None, row)
                    known = [self._variant_for_call(recording, context, given, row)]
            result = self._run_any(known, out, row)
            if result is NotImplemented and not is_news:
                raise self._changed(known[0], row)
        return result

    def record(self, row: Sequence[Any]) -> tuple[Recording, Context, list[Any]]:
        """A trace, its context and the leaves as given. The caller holds the compile lock."""
        record = partial(self.recorder.record, row, self.convert, host.get_num_threads())
        recording, given = record()
        if self._needs_unrolling(recording.traced.graph, given):
            recording, given = record(unrolls=True)
        if any(map(is_stored, given)):
            owners = [f"{self.recorder.name}: {name}" for name in recording.signature.names]
            recording.signature.leaves[0] = FixedLeaf(self.convert(given, owners)[0])
        return recording, self.executor(given).context(recording), given

    def _needs_unrolling(self, graph: Graph, given: Sequence[Any]) -> bool:
        """Dask has no loops, and a modeled device no extents that change from trip to trip."""
        if not any(isinstance(node, Loop | Branch | Assert) for node in graph.nodes):
            return False
        extents = (length for node in all_nodes(graph.nodes) for length in node.shape)
        is_tiled = isinstance(self.executor(given), TiledExecutor)
        is_lazy = any(map(arguments.is_dask_array, given))
        return is_lazy or (is_tiled and any(length.is_dynamic for length in extents))

    def convert(self, given: Sequence[Any], owners: Sequence[str]) -> list[Any]:
        return self.executor(given).convert(given, owners)[1]

    def variant_for(
        self, recording: Recording, context: Context, given: Sequence[Any], row: Sequence[Any]
    ) -> Variant:
        """The caller holds the compile lock."""
        cause = self._causes.note(self.cache.variants, recording, row)
        variant = self.executor(given).variant_for(recording, context, cause)
        self._connect()
        return variant

    def clear(self) -> None:
        with host.compiling():
            self.cache.clear()
            self._autograd = None
            self.recorder.memory, self._causes = Memory(), Causes(self.recorder.name)
            self._connect()
        self._executor.release_memory()

    def _connect(self) -> None:
        """A call first tries the newest variant's script, or the launcher if it has none."""
        variants = self.cache.variants
        self.direct[:] = [each for each in variants if each.recording.traced.script.is_empty]
        if not self._executor.is_remote:
            first = host.runtime().run
            if variants and not (traced := variants[0].recording.traced).script.is_empty:
                into = partial(launch_into, variants[0].writes, traced)
                first = traced.script.bind(first, variants[:1], into)
            self.recorder.parameters.connect(first)

    def _variant_for_call(
        self, recording: Recording, context: Context, given: Sequence[Any], row: Sequence[Any]
    ) -> Variant:
        if any(isinstance(leaf, TensorSpec) for leaf in given):
            name = self.recorder.name
            raise TraceError(f"{name} needs arrays; a TensorSpec goes to {name}.compile")
        variant = self.variant_for(recording, context, given, row)
        self.cache.misses += 1
        return variant

    def _run_any(self, variants: Sequence[Variant], out: Any, row: Sequence[Any]) -> Any:
        direct = []
        for variant in variants:
            script = variant.recording.traced.script
            if len(row) == len(script.parameters) and script.is_empty:
                direct.append(variant)
            elif len(row) == len(script.parameters):
                result = _run(variant.recording, self.launch, [variant], variant.writes, out, row)
                if result is not NotImplemented:
                    return result
        return self.launch(direct, out, None, *row) if direct else NotImplemented

    def launch(self, variants: list[Any], out: Any, *given: Any) -> Any:
        """As the launcher, for leaves that may have to be converted first."""
        return self.executor(given).launch(variants, out, given)

    def _changed(self, variant: Variant, row: Sequence[Any]) -> Exception:
        script = variant.recording.traced.script
        names = [watch.name for watch in script.watches if not watch.holds()]
        found = names[0] if names else script.gather(row)
        return located(
            TraceError(
                f"{self.recorder.name}: {found if isinstance(found, str) else 'an argument'} "
                "changed while the op was traced, in another thread or in code that an op cannot "
                "follow, such as a function that a library holds; change it outside the op"
            )
        )


def _run(
    recording: Recording, launch: Any, variants: Any, writes: Any, out: Any, row: Sequence[Any]
) -> Any:
    traced = recording.traced
    if traced.script.is_empty:
        return launch(variants, out, None, *row)
    script = traced.script.bind(launch, variants, partial(launch_into, writes, traced))
    return script(None, out, None, *row)
