"""What every scheduling decision may consult."""

from __future__ import annotations

from dataclasses import field
from importlib import import_module
from typing import Any

from tdsl.ir.device import Device, Processor
from tdsl.ir.expr.sizes import Sizes
from tdsl.ir.records import record
from tdsl.ir.specs import TensorSpec
from tdsl.schedule.options import Schedule

# Below this many elements any plan is quick, so small calls all share the general one.
SMALL_WORK = 1 << 15


@record
class Context:
    sizes: Sizes
    device: Device
    processor: Processor
    schedule: Schedule = field(default_factory=Schedule)
    fidelity: str | None = None
    result_formats: tuple[TensorSpec, ...] = ()  # if the results are a device's pages


def tiled_rules() -> Any:
    """The package with a modeled device's own decisions, imported when one is first used."""
    return import_module("tdsl.schedule.tiled")


def gpu_rules() -> Any:
    """The package with a GPU's own decisions, which programs for a CPU never wait to import."""
    return import_module("tdsl.schedule.gpu")
