"""How long a plan would take, and what limits it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tdsl.ir.dtypes import INDEX
from tdsl.ir.expr.expression import Expr, postorder
from tdsl.ir.expr.scalar_ops import SCALAR_OPS
from tdsl.schedule.context import Context, tiled_rules
from tdsl.schedule.plan import Kernel, Plan
from tdsl.schedule.stages import Stage, Storage, volume

BOUNDS = ("launch", "compute", "dram", "noc")
_ADDITIVE = ("seconds", "dram_bytes", "noc_bytes", "flops")


@dataclass(frozen=True)
class Estimate:
    """A model's prediction for a program or for one of its kernels. It is not a measurement.

    `bound` is "compute", "dram", "noc" or "launch": whichever has the most `busy_seconds`, or for
    a program whichever bounds the most of its time. `basis` says which model was used, and a
    program's `kernels` holds an Estimate for each launch.
    """

    seconds: float
    bound: str
    dram_bytes: int
    noc_bytes: int
    flops: int
    busy_seconds: dict[str, float] = field(repr=False, hash=False)
    basis: str
    kernels: tuple[Estimate, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Cost:
    """What a model finds for one kernel: the seconds that each part is busy, and in all."""

    compute: float
    dram: float
    noc: float
    seconds: float
    dram_bytes: int
    noc_bytes: int


def estimate(plan: Plan, context: Context) -> Estimate:
    is_tiled = context.device.kind == "tiled"
    basis = "tile model" if is_tiled else "roofline with nominal rates"
    kernels = []
    for kernel in plan.kernels:
        if is_tiled:
            cost = tiled_rules().kernel_cost(kernel, context)
        else:
            cost = _roofline(kernel, plan.storage, context)
        times = (context.device.launch_seconds, cost.compute, cost.dram, cost.noc)
        busy = dict(zip(BOUNDS, times, strict=True))
        bound, flops = max(busy, key=busy.__getitem__), _flops(kernel, context)
        kernels.append(
            Estimate(cost.seconds, bound, cost.dram_bytes, cost.noc_bytes, flops, busy, basis)
        )
    return Estimate(
        **{name: sum(getattr(each, name) for each in kernels) for name in _ADDITIVE},
        bound=max(BOUNDS, key=lambda name: sum(k.seconds for k in kernels if k.bound == name)),
        busy_seconds={name: sum(each.busy_seconds[name] for each in kernels) for name in BOUNDS},
        basis=basis,
        kernels=tuple(kernels),
    )


def operations(roots: Sequence[Expr]) -> Iterator[Expr]:
    """The arithmetic on data, which leaves out addresses, masks and conversions."""
    for expr in postorder(roots, lambda expr: expr.dtype is INDEX):
        is_arithmetic = expr.op in SCALAR_OPS or expr.op == "call"
        if is_arithmetic and any(name.op == "buffer" for name in expr.free):
            yield expr


def _points(expr: Expr, stage: Stage, context: Context) -> int:
    """How many different values `expr` has in a stage."""
    axes = [each for each in (*stage.axes, *stage.serial) if each in expr.free]
    return int(context.sizes.hint(volume(axes)))


def _flops(kernel: Kernel, context: Context) -> int:
    total = 0
    for stage in kernel.group.members:
        total += sum(_points(each, stage, context) for each in operations(stage.values))
        total += sum(bool(part.combiner) for part in stage.parts) * context.sizes.hint(stage.points)
    return int(total)


def _roofline(kernel: Kernel, storage: Storage, context: Context) -> Cost:
    """Each element in memory moves once, while all the cores that have work compute."""
    device, hint = context.device, context.sizes.hint
    touched: dict[tuple[Expr, bool], int] = {}
    for stage in kernel.group.members:
        for accesses, is_write in ((stage.reads, False), (stage.targets, True)):
            for access in (each for each in accesses if each.args[0] not in kernel.group.local):
                key = access.args[0], is_write
                touched[key] = touched.get(key, 0) + _points(access, stage, context)
    moved = sum(
        min(elements, hint(storage.layouts[each].size)) * each.dtype.bytes
        for (each, _), elements in touched.items()
    )
    if device.kind == "host":
        cycles = hint(kernel.cycles)
    else:
        cycles = _flops(kernel, context) / device.matrix_flops_per_cycle
    compute = cycles / min(device.cores, hint(kernel.units)) / (device.clock_ghz * 1e9)
    dram = moved / (device.dram_gb_per_second * 1e9)
    return Cost(compute, dram, 0.0, device.launch_seconds + max(compute, dram), int(moved), 0)
