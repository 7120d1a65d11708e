"""The record of a machine: a grid of cores, each with local memory and vector registers."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Device:
    """A grid of `grid[0]` by `grid[1]` cores, each with `l1_bytes` of local memory."""

    name: str
    grid: tuple[int, int]
    l1_bytes: int
    kind: str = "tiled"  # "host", "tiled" (modeled, and run by the host's threads) or "gpu"

    @property
    def cores(self) -> int:
        return self.grid[0] * self.grid[1]
