"""The record of a machine: a grid of cores, each with local memory and vector registers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

from tdsl.ir.errors import ScheduleError
from tdsl.ir.records import record

KINDS = ["tiled", "host", "gpu"]  # each names a Target, and registering another adds to them


@record
class Processor:
    """What runs the generated code."""

    triple: str
    name: str  # LLVM's name for the CPU
    features: str
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    has_masked_memory: bool  # a masked load or store is one instruction
    l1_cache_bytes: int = 32 << 10
    l2_cache_bytes: int = 512 << 10

    def has(self, feature: str) -> bool:
        """Whether it has a feature, by LLVM's name: "avx2", "avx512f", "neon" ..."""
        return f"+{feature}," in self.features + ","


def whole_number(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ScheduleError(f"{what} must be an integer of at least {least}, not {value!r}")
    return int(value)


def as_grid(value: Any, what: str = "grid") -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ScheduleError(f"{what} must be a pair (x, y) of core counts, not {value!r}")
    across, down = (whole_number(each, f"each side of {what} {tuple(value)}") for each in value)
    return across, down


@dataclass(frozen=True)
class Device:
    """A grid of `grid[0]` by `grid[1]` cores, each with `l1_bytes` of local memory.

    `Device.named` gives the presets. Figures that are left out are Wormhole's, except that no L1
    is reserved. Those after `dram_bank_bytes` affect estimates and the choice of blocks only.
    """

    name: str
    grid: tuple[int, int] = (8, 8)
    l1_bytes: int = 1_499_136
    kind: str = "tiled"  # "host", "tiled" (modeled, and run by the host's threads) or "gpu"
    _: KW_ONLY
    l1_reserved_bytes: int = 0  # for firmware and kernel code
    dram_banks: int = 12
    dram_bank_bytes: int = 1 << 30
    dram_gb_per_second: float = 288
    clock_ghz: float = 1.0
    noc_bytes_per_cycle: float = 32  # of one link
    matrix_flops_per_cycle: float = 4096  # of one core, at the lowest fidelity
    launch_seconds: float = 6e-6  # of one kernel
    page_cycles: float = 30  # for a core to work out where a page lies, and ask for it

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ScheduleError(f"a Device's name must be a string, not {self.name!r}")
        if self.kind not in KINDS:
            *others, last = (f'"{each}"' for each in KINDS)
            raise ScheduleError(f"kind must be {', '.join(others)} or {last}, not {self.kind!r}")
        figures = vars(self)
        figures["grid"] = as_grid(self.grid)
        for name in ("l1_bytes", "l1_reserved_bytes", "dram_banks", "dram_bank_bytes"):
            figures[name] = whole_number(figures[name], name, int(name != "l1_reserved_bytes"))
        for name in _RATES:
            if not isinstance(figures[name], Real) or not 0 < figures[name] < math.inf:
                raise ScheduleError(f"{name} must be a positive number, not {figures[name]!r}")
        if self.l1_reserved_bytes >= self.l1_bytes:
            raise ScheduleError(
                f"l1_reserved_bytes ({self.l1_reserved_bytes:,}) must be less than "
                f"l1_bytes ({self.l1_bytes:,})"
            )

    @property
    def cores(self) -> int:
        """The number of cores in the grid."""
        return self.grid[0] * self.grid[1]

    @property
    def local_memory_bytes(self) -> int:
        """What `l1_bytes` is on any device: a modeled core's L1, a CPU's L2, or shared memory."""
        return self.l1_bytes

    @property
    def dram_bytes(self) -> int:
        """The capacity of all the DRAM banks."""
        return self.dram_banks * self.dram_bank_bytes

    @staticmethod
    def named(name: str | Device) -> Device:
        """The device with one of `Device.names()`. A Device is returned as it is."""
        if isinstance(name, Device):
            return name
        if not isinstance(name, str) or name not in NAMED_DEVICES:
            raise ScheduleError(
                f"there is no device {name!r}; pass a tdsl.Device or one of "
                + ", ".join(NAMED_DEVICES)
            )
        found = NAMED_DEVICES[name]
        return found if isinstance(found, Device) else found()

    @staticmethod
    def names() -> tuple[str, ...]:
        """The names that `Device.named` and `device=` accept."""
        return tuple(sorted(NAMED_DEVICES))


_RATES = (
    "dram_gb_per_second",
    "clock_ghz",
    "noc_bytes_per_cycle",
    "matrix_flops_per_cycle",
    "launch_seconds",
    "page_cycles",
)
_RESERVED = 100 << 10  # an assumption: the makers do not give one figure

# Layers that can look at real hardware add a function here for each device that they run.
NAMED_DEVICES: dict[str, Device | Callable[[], Device]] = {
    device.name: device
    for device in (
        Device(
            "grayskull_e150",
            (12, 9),
            1_048_576,
            l1_reserved_bytes=_RESERVED,
            dram_banks=8,
            dram_gb_per_second=118,
            clock_ghz=1.2,
            matrix_flops_per_cycle=2048,
        ),
        Device("wormhole_n150", (8, 8), l1_reserved_bytes=_RESERVED),
        Device("wormhole_n300", (8, 7), l1_reserved_bytes=_RESERVED),
        Device(
            "blackhole_p150",
            (11, 10),
            1_572_864,
            l1_reserved_bytes=_RESERVED,
            dram_banks=8,
            dram_bank_bytes=4_278_190_080,
            dram_gb_per_second=512,
            clock_ghz=1.35,
            noc_bytes_per_cycle=64,
        ),
        Device(
            "blackhole_p100",
            (11, 10),
            1_572_864,
            l1_reserved_bytes=_RESERVED,
            dram_banks=7,
            dram_bank_bytes=4_278_190_080,
            dram_gb_per_second=448,
            clock_ghz=1.35,
            noc_bytes_per_cycle=64,
            page_cycles=120,  # fitted
        ),
        # An H100's figures, but no more shared memory than every card since Ampere gives a block.
        Device(
            "cuda",
            (132, 1),
            96 << 10,
            "gpu",
            dram_banks=5,
            dram_bank_bytes=16 << 30,
            dram_gb_per_second=3350,
            clock_ghz=1.98,
            matrix_flops_per_cycle=256,
            launch_seconds=4e-6,
        ),
    )
}
