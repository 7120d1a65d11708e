"""A program of stages, before and after they are grouped into kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from tdsl.ir.expr.expression import Expr, axis
from tdsl.ir.records import record
from tdsl.ir.stages.stage import Stage, extent
from tdsl.ir.stages.steps import Routine, Step, Verdict
from tdsl.ir.stages.storage import Storage

# For each stage of a kernel, its own axis for each axis of the kernel's grid.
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

    @property
    def shared(self) -> tuple[Expr, ...]:
        """The axes of the grid."""
        first = self.routine.axes if self.routine else next(iter(self.members.values()))
        return tuple(axis(f"g{slot}", extent(each)) for slot, each in enumerate(first))

    def on_grid(self, buffers: Mapping[Expr, Expr]) -> list[Stage]:
        """The stages over the `shared` axes, with some of their buffers renamed."""
        shared = self.shared
        return [
            stage.renamed({**dict(zip(own, shared, strict=True)), **buffers})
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
