"""A program of stages, before and after they are grouped into kernels."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TypeAlias

from tdsl.ir.expr.expression import Expr, axis
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, extent
from tdsl.ir.stages.steps import Routine, Step, Verdict, trips_around
from tdsl.ir.stages.storage import Storage

# For each stage of a kernel, its own axis for each axis of the kernel's grid. One may be longer
# than the grid's by a constant, its halo, and the stage then runs that far beyond each tile.
Members: TypeAlias = dict[Stage, tuple[Expr, ...]]


@record(eq=False)
class Staged:
    """The stages run in order. Only a scatter writes a buffer that has been written before."""

    name: str
    stages: list[Step]  # all of them stages, unless the program has loops or branches
    storage: Storage
    verdicts: tuple[Verdict, ...] = ()


@record
class Refusal:
    """Why `stage` did not join the kernel of `producer`."""

    stage: Stage
    producer: Stage
    reason: str


@record(eq=False)
class Group:
    """The stages of one kernel, in order."""

    members: Members
    refusals: tuple[Refusal, ...] = ()
    local: frozenset[Expr] = frozenset()  # buffers that no other kernel sees
    routine: Routine | None = None  # the loop that its stages are in, if the kernel holds one

    @cached_property
    def shared(self) -> tuple[Expr, ...]:
        """The axes of the grid."""
        shared, own = [], [self.routine.axes] if self.routine else self.members.values()
        for slot, axes in enumerate(zip(*own, strict=True)):
            first, *others = dict.fromkeys(map(extent, axes))
            shortest = min([0, *((each - first).value for each in others)])
            shared.append(axis(f"g{slot}", first + shortest))
        return tuple(shared)

    def halos(self, stage: Stage) -> tuple[int, ...]:
        pairs = zip(map(extent, self.members[stage]), map(extent, self.shared), strict=False)
        return tuple(0 if own is grid else (own - grid).value for own, grid in pairs)

    @property
    def trips(self) -> dict[Stage, Expr]:
        """About how often each stage runs in one launch."""
        return trips_around(self.routine.body if self.routine else self.members)

    def on_grid(self, buffers: Mapping[Expr, Expr]) -> list[Stage]:
        """The stages with the names of the `shared` axes, and some of their buffers renamed."""
        return [
            stage.renamed({**{a: axis(f"g{k}", extent(a)) for k, a in enumerate(own)}, **buffers})
            for stage, own in self.members.items()
        ]


@record(eq=False)
class Fused:
    name: str
    groups: list[Group]
    storage: Storage
    steps: tuple[Step, ...]  # the driver: control flow around the numbers of the groups
    verdicts: tuple[Verdict, ...]

    @property
    def stages(self) -> list[Stage]:
        return [stage for group in self.groups for stage in group.members]
