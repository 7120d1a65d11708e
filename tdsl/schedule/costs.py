"""What the cost models share: counts of arithmetic, and a roofline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.expression import ONE, Expr, postorder
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, volume
from tdsl.ir.stages.storage import Storage
from tdsl.schedule.context import Context
from tdsl.schedule.plan import Kernel


@record
class Traffic:
    """The bytes that a kernel moves from or to one tensor, which has `size` bytes."""

    tensor: str
    is_write: bool
    memory: str
    size: int
    bytes: int


@record
class Cost:
    """What a model finds for one kernel: the seconds that each part is busy, and in all."""

    compute: float
    dram: float
    noc: float
    seconds: float
    dram_bytes: int
    noc_bytes: int
    start: float = 0  # how much of the launch is the kernel's own, and not dispatch
    link: float = 0  # between the chips of a mesh
    link_bytes: int = 0
    traffic: tuple[Traffic, ...] = ()


def operations(roots: Sequence[Expr]) -> Iterator[Expr]:
    """The arithmetic on data, which leaves out addresses, masks and conversions."""
    for expr in postorder(roots, lambda expr: expr.dtype is INDEX):
        is_arithmetic = expr.op in SCALAR_OPS or expr.op == "call"
        if is_arithmetic and any(name.op == "buffer" for name in expr.free):
            yield expr


def _points(expr: Expr, stage: Stage, trips: Expr, context: Context) -> int:
    """How many different values `expr` has in a stage."""
    axes = [each for each in (*stage.axes, *stage.serial) if each in expr.free]
    return int(context.sizes.hint(volume(axes) * trips))


def stage_flops(stage: Stage, context: Context, trips: Expr = ONE) -> int:
    total = sum(_points(each, stage, trips, context) for each in operations(stage.values))
    combined = sum(bool(part.combiner) for part in stage.parts)
    return int(total + combined * context.sizes.hint(stage.points * trips))


def count_flops(kernel: Kernel, context: Context) -> int:
    return sum(stage_flops(stage, context, trips) for stage, trips in kernel.group.trips.items())


def roofline(kernel: Kernel, cycles: float, storage: Storage, context: Context) -> Cost:
    """Each element in memory moves once, while all the cores that have work compute."""
    device, hint = context.device, context.sizes.hint
    touched: dict[tuple[Expr, bool], int] = {}
    for stage, trips in kernel.group.trips.items():
        for accesses, is_write in ((stage.reads, False), (stage.targets, True)):
            for access in (each for each in accesses if each.buffer not in kernel.group.local):
                key = access.buffer, is_write
                touched[key] = touched.get(key, 0) + _points(access, stage, trips, context)
    moved = sum(
        min(elements, hint(storage.layouts[each].size)) * each.dtype.bytes
        for (each, _), elements in touched.items()
    )
    compute = cycles / min(device.cores, hint(kernel.units)) / (device.clock_ghz * 1e9)
    dram = moved / (device.dram_gb_per_second * 1e9)
    return Cost(compute, dram, 0.0, device.launch_seconds + max(compute, dram), int(moved), 0)
