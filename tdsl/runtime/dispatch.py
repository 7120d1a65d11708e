"""Choosing who takes a call that the launcher did not: the one place that knows every target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tdsl.ir.device import Device
from tdsl.lang.tracer.tracing import is_tracing
from tdsl.runtime.cache.variants import Cache
from tdsl.runtime.calls import arguments
from tdsl.runtime.calls.recording import Options, Recorder
from tdsl.runtime.cpu.executor import CpuExecutor
from tdsl.runtime.executor import Executor
from tdsl.runtime.tiled.device_tensor import is_stored
from tdsl.runtime.tiled.executor import TiledExecutor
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

    def executor(self, given: Sequence[Any] = ()) -> Executor:
        """An op for the host runs where its DeviceTensors are."""
        if type(self._executor) is CpuExecutor and any(map(is_stored, given)):
            return TiledExecutor(self.recorder, self.cache)
        return self._executor

    def call(self, out: Any, *row: Any) -> Any:
        if is_tracing():
            return self.recorder.inline(out, row)
        given = arguments.flatten(row)
        if all(map(arguments.is_clean, given[1:])):
            return self._executor.call(out, given)
        if any(map(arguments.is_dask_array, given)):
            from tdsl.dask import call_lazily

            return call_lazily(self.executor(given), out, given)
        return self.executor(given).call(out, given)
