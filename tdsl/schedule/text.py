"""The plan as text, and the summary of each kernel that users get."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tdsl.ir.expr.algebra import substitute
from tdsl.ir.expr.expression import Expr, constant
from tdsl.ir.graph.nodes import Source
from tdsl.ir.stages.storage import Storage
from tdsl.ir.stages.text import format_refusals, format_steps
from tdsl.schedule.context import Context
from tdsl.schedule.lowering import scratch_bytes
from tdsl.schedule.plan import Kernel, Plan


@dataclass(frozen=True)
class KernelInfo:
    """One launch, at the sizes that the program was compiled for."""

    name: str
    shape: tuple[int, ...]  # of the axes that its stages share
    tile: tuple[int, ...]
    work: dict[tuple[int, int], range]  # the tiles of each busy core
    local_bytes: int  # the scratch of each core
    sources: tuple[Source, ...]
    refusals: tuple[str, ...]  # why it was not fused with the kernels that it reads


def describe_kernels(plan: Plan, context: Context) -> tuple[KernelInfo, ...]:
    refusals = format_refusals([kernel.group for kernel in plan.kernels])
    return tuple(_describe(kernel, next(refusals), context) for kernel in plan.kernels)


def _describe(kernel: Kernel, refusals: tuple[str, ...], context: Context) -> KernelInfo:
    hint = context.sizes.hint
    shape = tuple(hint(each.extent) for each in kernel.grid)
    return KernelInfo(
        kernel.name,
        shape,
        tuple(map(min, shape, map(hint, kernel.tiles))),
        kernel.work(context),
        hint(scratch_bytes(kernel)),
        tuple({source: None for stage in kernel.group.members for source in stage.sources}),
        refusals,
    )


def only_checks(kernel: Kernel, storage: Storage) -> str:
    """What to say of a kernel that leaves nothing behind but the outcome of checks."""
    kept = {x for stage in kernel.group.members for x in stage.written} - kernel.group.local
    if not kept or not kept <= storage.checks.keys():
        return ""
    is_bounds = all(issubclass(storage.checks[each].error, IndexError) for each in kept)
    return "only checks bounds" if is_bounds else "only checks for an error"


def format_plan(plan: Plan, context: Context) -> str:
    device = context.device
    lines = [f"device {device.name}: {by(device.grid)} cores"]
    for kernel, info in zip(plan.kernels, describe_kernels(plan, context), strict=True):
        buffers = ", ".join(f"{name} {n:,}" for name, n in scratch_parts(kernel, context).items())
        lines += [
            "",
            f"{kernel.name}: {only_checks(kernel, plan.storage)}".rstrip(),
            f"  tiles    {by(info.shape)} in tiles of {by(info.tile)}"
            + (", a row of each stage in turn" if kernel.lags else ""),
            f"  cores    {format_work(info.work)}",
            f"  scratch  {info.local_bytes:,} bytes a core" + (buffers and f" ({buffers})"),
        ]
        lines += [f"  {n.stage.kind:8} {n.stage.name}: {n.describe()}" for n in kernel.nests]
    return "\n".join(lines) + "\n"


def format_driver(plan: Plan) -> str:
    """The control flow around the kernels, if there is any, and what became of each loop."""
    if not plan.verdicts and all(isinstance(step, int) for step in plan.steps):
        return ""
    steps = format_steps(plan.steps, lambda number: [plan.kernels[number].name])
    lines = ["", "driver:", *(f"  {line}" for line in steps), "", *describe_loops(plan)]
    return "\n".join(lines).rstrip() + "\n"


def describe_loops(plan: Plan) -> tuple[str, ...]:
    ordered = sorted(
        plan.verdicts, key=lambda x: (x.source.file, x.source.line) if x.source else ("", 0)
    )
    lines = (
        f"{x.source.place if x.source else 'a loop'} became {x.became}: {x.reason}" for x in ordered
    )
    return tuple(dict.fromkeys(lines))


def by(numbers: Sequence[int]) -> str:
    return " x ".join(map(str, numbers)) or "1"


def format_work(work: dict[tuple[int, int], range]) -> str:
    shares = Counter(map(len, work.values()))
    return ", ".join(
        f"{cores} with {units:,} {'unit' if units == 1 else 'units'}{' each' * (cores > 1)}"
        for units, cores in shares.items()
    )


def tile_sizes(kernel: Kernel, context: Context) -> dict[Expr, Expr]:
    """The substitution that makes a kernel's tile a whole one, at the sizes of this call."""
    whole: dict[Expr, Expr] = {}
    for each, tile in zip(kernel.grid, kernel.tiles, strict=True):
        if not each.tile.is_constant:
            whole |= each.named(constant(context.sizes.hint(tile)))
    return whole


def scratch_parts(kernel: Kernel, context: Context) -> dict[str, int]:
    """The bytes of each buffer in a core's scratch, during the stage that needs the most."""
    whole = tile_sizes(kernel, context)

    def in_bytes(buffers: dict[Expr, Expr]) -> dict[str, int]:
        return {
            each.name: int(context.sizes.hint(substitute(elements, whole))) * each.dtype.bytes
            for each, elements in buffers.items()
        }

    own = (in_bytes(nest.scratch) for nest in kernel.nests)
    return in_bytes(kernel.local) | max(own, key=lambda sizes: sum(sizes.values()), default={})
