"""What must hold of the stages after each pass."""

from __future__ import annotations

from collections.abc import Iterator

from tdsl.ir.dtypes import BOOL, INDEX
from tdsl.ir.expr.expression import ZERO, Expr, postorder
from tdsl.ir.stages.program import Fused, Group, Staged
from tdsl.ir.stages.stage import Kind, Stage, extent
from tdsl.ir.stages.steps import stages_in
from tdsl.ir.stages.storage import Storage


class InvalidStages(AssertionError):
    """A fault in the compiler, not in the user's program."""


def verify_stages(program: Staged | Fused, after: str) -> None:
    """Raise InvalidStages, naming the pass `after`, at the first stage that breaks a rule."""
    storage = program.storage
    # A home is written by whichever side of a branch runs, and an alias under another name.
    shared = {*storage.pinned, *storage.aliases}
    filled = {*storage.arguments, *storage.constants, *storage.blanks, *shared}
    groups = program.groups if isinstance(program, Fused) else []
    homes = {stage: group for group in groups for stage in group.members}
    owners = {each: group for group in groups for each in group.local}
    for stage in stages_in(program.stages):
        faults = [*_own_faults(stage), *_buffer_faults(stage, storage, filled)]
        if stage in homes and not homes[stage].routine:
            faults += _kernel_faults(stage, homes[stage], owners)
        elif stage.kind is not Kind.SCATTER and (filled - shared).intersection(stage.written):
            faults.append("only a scatter may write a buffer again")
        if faults:
            shown = "\n".join(map(str, stage.expressions))
            raise InvalidStages(
                f"after {after}, in {stage.kind} {stage.name}: {faults[0]}\n{shown}"
            )
        filled.update(stage.written)
    needed = [*storage.checks, *(each for each, shape in storage.results if ZERO not in shape)]
    for each in needed:
        if each not in filled or each in owners:
            raise InvalidStages(f"after {after}, no stage leaves {each.name} in memory")


def _own_faults(stage: Stage) -> Iterator[str]:
    axes, kind = (*stage.axes, *stage.serial), stage.kind
    if len(set(axes)) < len(axes) or any(each.op != "axis" for each in axes):
        yield "its axes are not distinct axes"
    summed = {each.args[0] for each in postorder(stage.values) if each.op == "inner_sum"}
    for name in frozenset().union(*(each.free for each in (*axes, *stage.expressions))) - summed:
        if name.op not in ("symbol", "buffer") and name not in axes:
            yield f"{name} is not one of its axes"
    if kind is not Kind.REDUCE and len(stage.parts) != 1:
        yield "only a reduction has several parts"
    if len(stage.serial) != {Kind.MAP: 0, Kind.SCAN: 1}.get(kind, len(stage.serial)):
        yield f"it has {len(stage.serial)} serial axes"
    for part in stage.parts:
        state = part.combiner.identity(part.values[0].dtype) if part.combiner else part.targets
        if kind is not Kind.SCATTER and (part.combiner is None) != (kind is Kind.MAP):
            yield "reductions and scans have combiners, and maps do not"
        if not 0 < len(part.targets) <= len(part.values) == len(state):
            yield "its targets and values do not match in number"
        elif kind is not Kind.REDUCE and part.targets[0].dtype is not part.values[0].dtype:
            yield f"it puts {part.values[0].dtype} in a buffer of {part.targets[0].dtype}"
    spanned = set(stage.axes if kind is Kind.REDUCE else axes)
    for target in stage.targets:
        if kind is not Kind.SCATTER and not spanned <= target.free:
            yield f"{target} is not a different element at each point"


def _buffer_faults(stage: Stage, storage: Storage, filled: set[Expr]) -> Iterator[str]:
    for access in stage.accesses:
        if access.buffer not in storage.layouts:
            yield f"{access.buffer} is not declared"
        elif access.op == "read" and len(access.indices) != len(
            storage.layouts[access.buffer].shape
        ):
            yield f"{access} has the wrong number of indices"
        if access.mask.dtype is not BOOL or any(at.dtype is not INDEX for at in access.indices):
            yield f"{access} needs a bool for its mask, and indices for its position"
    for access in stage.accesses if stage.kind is Kind.SCATTER else stage.reads:
        if access.buffer not in filled:
            yield f"{access.buffer} is used before any stage has written it"


def _kernel_faults(stage: Stage, group: Group, owners: dict[Expr, Group]) -> Iterator[str]:
    own = group.members[stage]
    beyond = [extent(a) - extent(b) for a, b in zip(own, group.shared, strict=True)]
    if not all(each.is_constant for each in beyond) or not set(own) <= set(stage.axes):
        yield "its kernel's grid is not made of its parallel axes"
    elif any(group.halos(stage)) and not group.local.issuperset(stage.written):
        yield "its tiles overlap, so it may write only local buffers"
    for access in stage.accesses:
        if owners.get(access.buffer, group) is not group:
            yield f"{access.buffer} is local to another kernel"
