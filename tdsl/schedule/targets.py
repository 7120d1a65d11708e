"""The one place that picks a target for a device."""

from __future__ import annotations

from tdsl.ir.device import KINDS, Device
from tdsl.ir.errors import ScheduleError
from tdsl.schedule.cpu.target import CpuTarget
from tdsl.schedule.options import Schedule, check_fidelity
from tdsl.schedule.target import Target

_targets: dict[str, Target] = {CpuTarget.kind: CpuTarget()}


def register(target: type[Target]) -> type[Target]:
    """Let a Device of `target.kind` be made, and compile for it with this class."""
    if target.kind not in KINDS:
        KINDS.append(target.kind)
    _targets[target.kind] = target()
    return target


def target_for(device: Device) -> Target:
    # Programs for a CPU never wait to import the others.
    if device.kind == "tiled" and "tiled" not in _targets:
        from tdsl.schedule.tiled.target import TiledTarget

        register(TiledTarget)
    if device.kind == "gpu" and "gpu" not in _targets:
        from tdsl.schedule.gpu.target import GpuTarget

        register(GpuTarget)
    return _targets[device.kind]


def check_options(device: Device, schedule: object, fidelity: object) -> None:
    if not isinstance(schedule, Schedule | None):
        raise ScheduleError(f"schedule must be a tdsl.Schedule, not {schedule!r}")
    check_fidelity(fidelity)
    if schedule is not None:
        target_for(device).check_schedule(schedule, device)
