"""Calling an op on a modeled device, whose cores the host's threads play."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tdsl.ir.device import Device
from tdsl.pipeline import Compilation
from tdsl.runtime.calls.recording import Recording
from tdsl.runtime.calls.signature import Placement
from tdsl.runtime.calls.writes import Writes
from tdsl.runtime.cpu.executor import CpuExecutor
from tdsl.runtime.tiled.device_tensor import DeviceTensor, DeviceWrites, unwrap
from tdsl.schedule.targets import check_options


class TiledExecutor(CpuExecutor):
    """It also takes the calls of an op for the host that are given pages."""

    def convert(self, given: Sequence[Any], owners: Sequence[str]) -> tuple[list[Any], list[Any]]:
        return super().convert(unwrap(given, owners, self.recorder.options.device), owners)

    def device(self, placement: Any = None) -> Device:
        if placement is None:
            return super().device()
        device, options = placement.device, self.recorder.options
        if device.kind != "tiled":
            device = replace(device, kind="tiled")
        check_options(device, options.schedule, options.fidelity)
        return device

    def can_update(self, value: Any) -> bool:
        return isinstance(value, DeviceTensor) or super().can_update(value)

    def writes(self, recording: Recording, compilation: Compilation) -> Writes:
        writes, placement = (
            super().writes(recording, compilation),
            recording.signature.placement,
        )
        if type(placement) is not Placement:
            return writes
        graph, context = compilation.after("traced")
        specs = [
            replace(spec, shape=tuple(map(context.sizes.hint, node.shape)))
            for spec, node in zip(context.result_formats, graph.results, strict=True)
        ]
        return DeviceWrites(**vars(writes), device=placement.device, specs=specs)
