"""Measured times, beside the bytes and the arithmetic that the plan counts."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tdsl.inspector.cuda_timing import timed_gpu_runs
from tdsl.inspector.markup import framed, tag
from tdsl.inspector.quantities import counted, duration, format_table, scaled, shortened
from tdsl.inspector.roofline import roofline
from tdsl.inspector.summary import Summary
from tdsl.inspector.timing import timed_runs
from tdsl.schedule.targets import target_for

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.2, 3, 1000


@dataclass(frozen=True)
class Timing:
    """Measured `seconds`, with the `dram_bytes` and `flops` that `Program.estimate` counts."""

    name: str
    seconds: float
    dram_bytes: int
    flops: int

    @property
    def gb_per_second(self) -> float:
        """The rate of `dram_bytes`. It exceeds what DRAM can do if the data stays in a cache."""
        return self.dram_bytes / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gflops_per_second(self) -> float:
        """The rate of `flops`, among which a function such as `exp` counts as one."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True, repr=False)
class Profile(Timing):
    """What `Program.profile` returns: the sums of `kernels`, each the median of `runs` calls."""

    kernels: tuple[Timing, ...]
    runs: int
    _summary: Summary = field(compare=False)

    def __repr__(self) -> str:
        return f"{self._title()}\n{format_table(self._rows(), '<>>>>><')}"

    def _repr_html_(self) -> str:
        rows = [
            tag("tr", (tag(cell + ".right" * (0 < n < 6), text) for n, text in enumerate(row)))
            for cell, row in zip(
                ["th", *["td"] * (len(self.kernels) + 1)], self._rows(), strict=False
            )
        ]
        table = tag("div.scroll", tag("table", rows))
        if target_for(self._summary.device).is_modeled:  # its roof says nothing of these times
            return str(framed(tag("h4", self._title()), table))
        picture = roofline(self._summary, [each.seconds for each in self.kernels], "measured")
        return str(framed(tag("h4", self._title()), table, picture))

    def _title(self) -> str:
        device = self._summary.device
        where = (
            f"the host, standing in for {device.name}"
            if target_for(device).is_modeled
            else device.name
        )
        return f"{self.name}, measured on {where}: the median of {counted(self.runs, 'run')}"

    def _rows(self) -> list[list[str]]:
        rows = [["kernel", "time", "share", "moved", "GB/s", "GFLOP/s", "calls"]]
        for timing, kernel in zip(self.kernels, self._summary.kernels, strict=True):
            rows.append(
                [timing.name, *self._figures(timing), shortened(", ".join(kernel.functions), 44)]
            )
        return rows if len(self.kernels) == 1 else [*rows, ["total", *self._figures(self), ""]]

    def _figures(self, timing: Timing) -> list[str]:
        return [
            duration(timing.seconds),
            f"{timing.seconds / (self.seconds or 1):.0%}",
            scaled(timing.dram_bytes, "B"),
            f"{timing.gb_per_second:,.1f}",
            f"{timing.gflops_per_second:,.1f}",
        ]


def profile(summary: Summary, variant: Any, leaves: Sequence[Any]) -> Profile:
    """Time the kernels of the variant that `summary` describes."""
    on_gpu = target_for(summary.device).executor == "cuda"
    runs = (timed_gpu_runs if on_gpu else timed_runs)(variant, leaves, len(summary.kernels))
    next(runs)  # pays for fresh pages and sleeping threads
    samples: list[list[float]] = []
    stop = time.perf_counter() + _SECONDS
    while len(samples) < _FEWEST_RUNS or (len(samples) < _MOST_RUNS and time.perf_counter() < stop):
        samples.append(next(runs))
    kernels = tuple(
        Timing(
            each.info.name, statistics.median(times), each.estimate.dram_bytes, each.estimate.flops
        )
        for each, times in zip(summary.kernels, zip(*samples, strict=True), strict=True)
    )
    seconds, total = sum(each.seconds for each in kernels), summary.estimate
    return Profile(
        summary.name, seconds, total.dram_bytes, total.flops, kernels, len(samples), summary
    )
