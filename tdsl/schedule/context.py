"""What every scheduling decision may consult."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from tdsl.ir.device import Device, Processor
from tdsl.ir.sizes import Sizes

# Below this many elements any plan is quick, so small calls all share the general one.
SMALL_WORK = 1 << 15


@dataclass(frozen=True)
class Context:
    sizes: Sizes
    device: Device
    processor: Processor


def gpu_rules() -> Any:
    """The package with a GPU's own decisions, which programs for a CPU never wait to import."""
    return import_module("tdsl.schedule.gpu")
