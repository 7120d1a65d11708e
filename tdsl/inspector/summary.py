"""A plan at the sizes of one call, as the plain numbers and names that every view draws on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tdsl.ir.device import Device
from tdsl.ir.expr.algebra import evaluate, substitute
from tdsl.ir.expr.expression import constant, symbol
from tdsl.ir.expr.sizes import typical
from tdsl.ir.graph.nodes import Source
from tdsl.ir.loops.statements import Assign
from tdsl.ir.mesh import chips_in
from tdsl.ir.specs import TensorSpec
from tdsl.ir.stages.stage import Stage
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context
from tdsl.schedule.estimate import Estimate, estimate
from tdsl.schedule.plan import Kernel, Plan, tile_count
from tdsl.schedule.targets import target_for
from tdsl.schedule.text import (
    KernelInfo,
    describe_kernels,
    describe_loops,
    only_checks,
    scratch_parts,
    tile_sizes,
)

_MAP_SIDE = 64  # cells in a map of tiles
_MOST_UNITS = 1 << 18  # that are located to draw one


@dataclass(frozen=True)
class StageSummary:
    functions: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    type: str  # of the first tensor that it writes
    is_local: bool


@dataclass(frozen=True, eq=False)
class KernelSummary:
    info: KernelInfo
    estimate: Estimate
    stages: tuple[StageSummary, ...]
    scratch: dict[str, int]  # bytes by buffer
    held: dict[str, int]  # and by tensor, for those that pass between kernels in local memory
    counts: tuple[int, ...]  # of tiles along each axis
    # Which core of `info.work` has each tile, or a sample of them. Leading axes fold into rows.
    owners: np.ndarray[Any, Any]

    @property
    def functions(self) -> tuple[str, ...]:
        return _distinct(each for stage in self.stages for each in stage.functions)

    @property
    def reads(self) -> tuple[str, ...]:
        own: set[str] = set()
        given: list[str] = []
        for stage in self.stages:  # in order, because a stage may write over what it reads
            given += [each for each in stage.reads if each not in own]
            own.update(stage.writes)
        return _distinct(given)

    def writes(self, is_local: bool) -> tuple[str, ...]:
        return _distinct(each for s in self.stages if s.is_local == is_local for each in s.writes)


@dataclass(frozen=True, eq=False)
class Summary:
    """All that the report and the page say of a program."""

    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Sequence[TensorSpec]
    assumed: dict[str, int]  # the values at which named extents were planned
    device: Device
    peak_flops: float  # nominal, in a second
    residents: dict[str, int]  # the bytes of L1 that each stored tensor takes
    estimate: Estimate
    kernels: tuple[KernelSummary, ...]
    results: tuple[str, ...]
    loops: tuple[str, ...] = ()  # what each became, and why
    calls: tuple[tuple[str, Source | None], ...] = ()  # out of the compiler


def summarize(
    inputs: Mapping[str, TensorSpec], outputs: Sequence[TensorSpec], plan: Plan, context: Context
) -> Summary:
    """Work out the figures of a plan."""
    device, sizes, total = context.device, context.sizes, estimate(plan, context)
    described = zip(plan.kernels, describe_kernels(plan, context), total.kernels, strict=True)
    kernels = [
        KernelSummary(
            info,
            cost,
            tuple(_stage(each, kernel, plan.storage, context) for each in kernel.group.members),
            scratch_parts(kernel, context),
            kernel.held,
            tuple(map(sizes.hint, kernel.counts)),
            _owners(kernel, info, context),
        )
        for kernel, info, cost in described
    ]
    target = target_for(device)
    return Summary(
        plan.name,
        inputs,
        outputs,
        {each.name: sizes.hint(each) for each in sizes.hints if each in sizes.assumed},
        device,
        chips_in(device) * device.cores * device.clock_ghz * 1e9 * target.flops_per_cycle(context),
        target.residents(plan.storage, context),
        total,
        tuple(kernels),
        tuple(each.name for each, _ in plan.storage.results),
        describe_loops(plan),
    )


def by_line(sources: Iterable[Source]) -> dict[Source, tuple[str, ...]]:
    """The functions that each line calls."""
    lines: dict[Source, list[str]] = {}
    for each in sources:
        lines.setdefault(Source(each.file, each.line), []).append(each.function)
    return {line: _distinct(functions) for line, functions in lines.items()}


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, dict.fromkeys(names)))


def _stage(stage: Stage, kernel: Kernel, storage: Storage, context: Context) -> StageSummary:
    first, read = stage.written[0], {each.buffer for each in stage.reads}
    # A call such as max(keepdims=True) ends in a view, which is inlined into its readers.
    reductions = (s for s in kernel.group.members if s.serial and read.intersection(s.written))
    done = [s.sources[-1] for s in reductions if s.sources and not stage.serial]
    sources = [each for each in stage.sources if each not in done] or stage.sources
    shape = ", ".join(str(context.sizes.hint(each)) for each in storage.layouts[first].shape)
    return StageSummary(
        _distinct([only_checks(kernel, storage)])
        or _distinct(each.function for each in sources)
        or (stage.kind.value,),
        _distinct(each.buffer.name for each in stage.reads),
        _distinct(each.name for each in stage.written),
        f"{first.dtype}[{shape}]",
        kernel.group.local.issuperset(stage.written),
    )


def _owners(kernel: Kernel, info: KernelInfo, context: Context) -> np.ndarray[Any, Any]:
    """Found by running the kernel's own arithmetic for where a unit's tile lies."""
    sizes, unit = context.sizes, symbol("unit.number")
    counts = [sizes.hint(each) for each in kernel.counts]
    total = math.prod(counts)
    if total <= 1:
        return np.zeros((total, total), int)
    units = np.arange(min(total, _MOST_UNITS))
    if total > _MOST_UNITS:
        units = np.sort(np.random.default_rng(0).integers(total, size=_MOST_UNITS))
    known = tile_sizes(kernel, context) | {tile_count(k): constant(n) for k, n in enumerate(counts)}
    known = {name: value for name, value in known.items() if name.op == "symbol"}
    values = sizes.hints | {unit: units}
    for statement in kernel.locate(unit):
        assert isinstance(statement, Assign)
        for name, value in zip(statement.variables, statement.values, strict=True):
            values[name] = evaluate(typical(sizes.resolve(substitute(value, known))), values)
    place = np.zeros_like(units)
    for each, tile, count in zip(kernel.grid, info.tile, counts, strict=True):
        place = place * count + evaluate(each.start, values) // tile
    height, width = total // counts[-1], counts[-1]
    most = _MAP_SIDE * (4 if 1 in (height, width) else 1)
    owners = np.zeros((min(height, most), min(width, most)), int)
    rows, columns = np.divmod(place, width)
    cells = rows * owners.shape[0] // height, columns * owners.shape[1] // width
    owners[cells] = np.searchsorted([each.stop for each in info.work.values()], units, "right")
    return owners
