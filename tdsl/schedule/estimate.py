"""How long a plan would take, and what limits it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from tdsl.ir.mesh import chips_in
from tdsl.ir.stages.steps import trips_around
from tdsl.schedule.context import Context
from tdsl.schedule.costs import Traffic
from tdsl.schedule.plan import Plan
from tdsl.schedule.targets import target_for

BOUNDS = ("launch", "compute", "dram", "noc")
_ADDITIVE = ("seconds", "dram_bytes", "noc_bytes", "flops", "kernel_seconds", "link_bytes")


@dataclass(frozen=True)
class Estimate:
    """A model's prediction for a program or for one of its kernels. It is not a measurement.

    `bound` is "compute", "dram", "noc" or "launch": whichever has the most `busy_seconds`, or for
    a program whichever bounds the most of its time. `basis` says which model was used, and a
    program's `kernels` holds an Estimate for each kernel, over all the trips of its loops.
    `kernel_seconds` leaves out the dispatch between kernels. On a modeled device, a kernel's
    `traffic` has the bytes that it moves from or to each tensor. On a mesh, bytes and flops are
    those of all the chips, `link_bytes` pass between them, and `bound` may be "link".
    """

    seconds: float
    bound: str
    dram_bytes: int
    noc_bytes: int
    flops: int
    busy_seconds: dict[str, float] = field(repr=False, hash=False)
    basis: str
    kernels: tuple[Estimate, ...] = field(default=(), repr=False)
    kernel_seconds: float = field(default=0, repr=False, compare=False)
    link_bytes: int = field(default=0, repr=False)
    traffic: tuple[Traffic, ...] = field(default=(), repr=False, compare=False)


def estimate(plan: Plan, context: Context) -> Estimate:
    target, kernels = target_for(context.device), []
    basis, bounds = target.cost_basis, BOUNDS + ("link",) * (chips_in(context.device) > 1)
    launches = trips_around(plan.steps)
    for number, kernel in enumerate(plan.kernels):
        cost = target.cost(kernel, plan.storage, context)
        count = context.sizes.hint(launches[number])
        times = (context.device.launch_seconds, cost.compute, cost.dram, cost.noc, cost.link)
        busy = {name: count * time for name, time in zip(bounds, times, strict=False)}
        bound, flops = max(busy, key=busy.__getitem__), target.flops(kernel, context)
        dram, noc = count * cost.dram_bytes, count * cost.noc_bytes
        own = count * (cost.seconds - context.device.launch_seconds + cost.start)
        traffic = tuple(replace(each, bytes=count * each.bytes) for each in cost.traffic)
        figures = count * cost.seconds, bound, dram, noc, count * flops, busy, basis
        kernels.append(
            Estimate(
                *figures, kernel_seconds=own, link_bytes=count * cost.link_bytes, traffic=traffic
            )
        )
    totals: dict[str, Any] = {name: sum(getattr(k, name) for k in kernels) for name in _ADDITIVE}
    return Estimate(
        **totals,
        bound=max(bounds, key=lambda name: sum(k.seconds for k in kernels if k.bound == name)),
        busy_seconds={name: sum(each.busy_seconds[name] for each in kernels) for name in bounds},
        basis=basis,
        kernels=tuple(kernels),
    )
