"""How long a plan would take, and what limits it."""

from __future__ import annotations

from dataclasses import dataclass, field

from tdsl.schedule.context import Context
from tdsl.schedule.costs import count_flops
from tdsl.schedule.plan import Plan
from tdsl.schedule.targets import target_for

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


def estimate(plan: Plan, context: Context) -> Estimate:
    target, kernels = target_for(context.device), []
    basis = target.cost_basis
    for kernel in plan.kernels:
        cost = target.cost(kernel, plan.storage, context)
        times = (context.device.launch_seconds, cost.compute, cost.dram, cost.noc)
        busy = dict(zip(BOUNDS, times, strict=True))
        bound, flops = max(busy, key=busy.__getitem__), count_flops(kernel, context)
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
